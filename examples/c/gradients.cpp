// Follows the gradient of a digit recogniser's loss with respect to its input, to draw what the model
// takes for a digit.
//
//     gradients MODEL.onnx DIGIT

#include <whaam.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

constexpr size_t side = 8;
constexpr float full_ink = 16;
using Picture = std::array<float, side * side>;

// Calls a function that gives a result through its last argument, and takes that over.
template <typename Result, typename Function, typename... Arguments>
auto made_by(void (*free)(Result *), Function function, Arguments... arguments) {
    Result *result;
    if (function(arguments..., &result) != WHAAM_OK) throw std::runtime_error(whaam_last_error());
    return std::unique_ptr<Result, decltype(free)>(result, free);
}

const float *floats_of(const whaam_tensors *outputs, const std::string &name) {
    const whaam_tensor *found = whaam_tensors_find(outputs, name.c_str());
    if (!found) throw std::runtime_error("the model has no output " + name);
    return static_cast<const float *>(found->data);
}

void draw(const char *path, int64_t digit) {
    const char *wanted = R"({"of": {"type": "CrossEntropy", "output": "logits"}, "wrt": ["pixels"]})";
    auto model = made_by(whaam_model_free, whaam_model_load, path);
    auto with_gradient = made_by(whaam_model_free, whaam_model_grad, model.get(), wanted);
    auto session = made_by(whaam_session_free, whaam_session_new, with_gradient.get(), nullptr);

    Picture picture{};
    size_t shape[] = {1, picture.size()};
    whaam_tensor inputs[] = {
        {"pixels", "float32", shape, 2, picture.data(), sizeof picture},
        {"labels", "int64", shape, 1, &digit, sizeof digit},
    };
    long seen = 0;
    for (int step = 0; step < 50; step++) {
        auto outputs = made_by(whaam_tensors_free, whaam_session_run, session.get(), inputs, 2);
        const float *logits = floats_of(outputs.get(), "logits");
        seen = std::max_element(logits, logits + 10) - logits;
        const float *gradient = floats_of(outputs.get(), "grad/pixels");
        for (size_t at = 0; at < picture.size(); at++) {
            picture[at] = std::clamp(picture[at] + (gradient[at] < 0 ? 0.3f : -0.3f), 0.0f, full_ink);
        }
    }

    for (size_t at = 0; at < picture.size(); at++) {
        std::cout << std::string(2, " .+#"[int(picture[at] / full_ink * 3.99f)]);
        if (at % side == side - 1) std::cout << '\n';
    }
    std::cout << "The model reads this as " << seen << ".\n";
}

int main(int argc, char **argv) {
    try {
        if (argc != 3) throw std::runtime_error("usage: gradients MODEL.onnx DIGIT");
        draw(argv[1], std::stoi(argv[2]));
    } catch (const std::exception &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
