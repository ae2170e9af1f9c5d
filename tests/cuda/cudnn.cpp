// A stand-in for the graph API of cuDNN 9, for convolutions and both their gradients.
//
// The rules for descriptors are those of cudnn_graph.h. It has engines for the graphs that the real
// library's precompiled ones take, and offers the unsuitable ones first. Tests may set:
//
// - STAND_IN_CUDNN_CUDA, the major version of CUDA that it claims to be for.
// - STAND_IN_CUDNN_OPERATIONS, the most operations in a graph that it has an engine for.
// - STAND_IN_CUDNN_FAULT, which gives wrong results for grouped convolutions of volumes.

#include "cudnn.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "stand_in.h"

namespace {

using Integers = std::vector<int64_t>;

struct Handle {
    CUstream stream;
};

struct AttributeRule {
    AttributeName name;
    AttributeType type;
    bool is_required = true;
};

// The attributes of a convolution's operation, which has other names for them in each direction.
struct ConvolutionNames {
    AttributeName alpha;
    AttributeName beta;
    AttributeName geometry;
    AttributeName x;
    AttributeName weight;
    AttributeName y;

    std::vector<AttributeRule> rules() const {
        auto part = CUDNN_TYPE_BACKEND_DESCRIPTOR;
        return {{alpha, CUDNN_TYPE_FLOAT}, {beta, CUDNN_TYPE_FLOAT}, {geometry, part},
                {x, part}, {weight, part}, {y, part}};
    }
};

constexpr auto FORWARD = CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR;
constexpr auto INPUT_GRAD = CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR;
constexpr auto WEIGHT_GRAD = CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR;

#define NAMES(pass, x, weight, y)                                                             \
    {CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA, \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x, \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##weight, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y}
const std::map<DescriptorKind, ConvolutionNames> CONVOLUTION_NAMES = {
    {FORWARD, NAMES(FORWARD, X, W, Y)},
    {INPUT_GRAD, NAMES(BWD_DATA, DX, W, DY)},
    {WEIGHT_GRAD, NAMES(BWD_FILTER, X, DW, DY)},
};

// What may be set in each kind of descriptor.
const std::map<DescriptorKind, std::vector<AttributeRule>> RULES = {
    {CUDNN_BACKEND_TENSOR_DESCRIPTOR,
     {{CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE},
      {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, false}}},
    {CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
     {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE},
      {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE},
      {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64}}},
    {FORWARD, CONVOLUTION_NAMES.at(FORWARD).rules()},
    {INPUT_GRAD, CONVOLUTION_NAMES.at(INPUT_GRAD).rules()},
    {WEIGHT_GRAD, CONVOLUTION_NAMES.at(WEIGHT_GRAD).rules()},
    {CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
     {{CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE},
      {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE},
      {CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, false}}},
    {CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
     {{CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR, false},
      {CUDNN_ATTR_OPERATION_POINTWISE_YDESC, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
     {{CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE},
      {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
     {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE}}},
    {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, {}},
    {CUDNN_BACKEND_ENGINE_DESCRIPTOR, {}},
    {CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
     {{CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE},
      {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR}}},
    {CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
     {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64},
      {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR},
      {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR}}},
};

size_t value_bytes(AttributeType type) {
    if (type == CUDNN_TYPE_BOOLEAN) return 1;
    bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE ||
                   type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    return is_wide ? 8 : 4;
}

float as_float(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

struct Tensor {
    int64_t id;
    int64_t type;
    int64_t alignment;
    bool is_virtual;
    Integers shape;
    Integers strides;

    int64_t count() const {
        int64_t count = 1;
        for (int64_t len : shape) count *= len;
        return count;
    }

    size_t bytes() const {
        return count() * (type == CUDNN_DATA_BFLOAT16 ? 2 : 4);
    }

    // Whether it lies without gaps, with its channels last.
    bool is_packed() const {
        int64_t stride = shape[1];
        for (size_t axis = shape.size() - 1; axis >= 2; axis--) {
            if (strides[axis] != stride) return false;
            stride *= shape[axis];
        }
        return strides[1] == 1 && strides[0] == stride;
    }

    std::vector<float> load(const void* data, bool rounds_to_tf32 = false) const {
        std::vector<float> values(count());
        for (size_t i = 0; i < values.size(); i++) {
            uint32_t bits = type == CUDNN_DATA_BFLOAT16 ? (uint32_t)((const uint16_t*)data)[i] << 16
                                                        : ((const uint32_t*)data)[i];
            // TF32 keeps 10 of a float's 23 bits of fraction.
            bool is_finite = (bits & 0x7f800000) != 0x7f800000;
            values[i] = as_float(rounds_to_tf32 && is_finite ? (bits + 0x1000) & ~0x1fffu : bits);
        }
        return values;
    }

    void store(void* data, int64_t index, float value) const {
        uint32_t bits = __builtin_bit_cast(uint32_t, value);
        if (type == CUDNN_DATA_FLOAT) {
            ((float*)data)[index] = value;
        } else {
            // To the nearest, and a tie to the even one.
            ((uint16_t*)data)[index] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
    }
};

// An operation after the convolution: the addition of a tensor, or else Relu.
struct Pointwise {
    bool adds;
    Tensor addend;
    bool keeps_nan;
};

// A graph of operations: one convolution or gradient, and a chain of pointwise operations after it.
struct Graph {
    DescriptorKind pass;
    float alpha;
    float beta;
    Tensor x;
    Tensor weight;
    Tensor y;
    Integers strides;
    Integers dilations;
    Integers pads_before;
    std::vector<Pointwise> chain;
    Tensor result;

    // The two that are multiplied, the addends, and last the result.
    std::vector<Tensor> tensors_in_memory() const {
        std::vector<Tensor> tensors = {pass == INPUT_GRAD ? y : x, pass == WEIGHT_GRAD ? y : weight};
        for (const Pointwise& operation : chain) {
            if (operation.adds) tensors.push_back(operation.addend);
        }
        tensors.push_back(result);
        return tensors;
    }
};

struct Engine {
    Integers numerical_notes;
    Integers behaviour_notes;
    size_t workspace_bytes;
    // Whether its execution plan is refused, which the real library also does for some that it ranks.
    bool is_refused;
    // Whether whaam's promises rule it out.
    bool is_unsuitable;

    bool uses_tensor_cores() const {
        return std::count(numerical_notes.begin(), numerical_notes.end(), CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    }
};

struct Descriptor {
    DescriptorKind kind;
    bool is_finalized;
    // The bits of each attribute's values.
    std::map<AttributeName, Integers> attributes;
    // These are filled in by the library, for the kinds that have them.
    std::shared_ptr<Graph> graph;
    Engine engine;

    int64_t single(AttributeName name) const {
        REQUIRE(attributes.at(name).size() == 1);
        return attributes.at(name)[0];
    }

    const Descriptor& part(AttributeName name, DescriptorKind kind) const;

    Tensor tensor(AttributeName name) const {
        const Descriptor& tensor = part(name, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
        bool is_virtual = tensor.attributes.count(CUDNN_ATTR_TENSOR_IS_VIRTUAL) &&
                          tensor.single(CUDNN_ATTR_TENSOR_IS_VIRTUAL);
        return {tensor.single(CUDNN_ATTR_TENSOR_UNIQUE_ID),
                tensor.single(CUDNN_ATTR_TENSOR_DATA_TYPE),
                tensor.single(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
                is_virtual,
                tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
                tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES)};
    }
};

std::mutex live_mutex;
std::set<const Descriptor*> live_descriptors;

bool is_alive(const Descriptor* descriptor) {
    std::lock_guard lock(live_mutex);
    return live_descriptors.count(descriptor);
}

const Descriptor& finalized(int64_t address) {
    auto descriptor = (const Descriptor*)address;
    REQUIRE(is_alive(descriptor) && descriptor->is_finalized);
    return *descriptor;
}

const Descriptor& Descriptor::part(AttributeName name, DescriptorKind kind) const {
    const Descriptor& found = finalized(single(name));
    REQUIRE(found.kind == kind);
    return found;
}

void check_tensor(const Descriptor& tensor) {
    const Integers& shape = tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS);
    const Integers& strides = tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES);
    REQUIRE(shape.size() == strides.size() && shape.size() <= 8);
    for (size_t axis = 0; axis < shape.size(); axis++) REQUIRE(shape[axis] > 0 && strides[axis] > 0);
    int64_t type = tensor.single(CUDNN_ATTR_TENSOR_DATA_TYPE);
    REQUIRE(type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_BFLOAT16);
    REQUIRE(tensor.single(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) % (type == CUDNN_DATA_FLOAT ? 4 : 2) == 0);
}

// Reads the first operation of a graph, and checks that its tensors make a convolution.
Graph read_convolution(const Descriptor& operation) {
    REQUIRE(CONVOLUTION_NAMES.count(operation.kind));
    const ConvolutionNames& names = CONVOLUTION_NAMES.at(operation.kind);
    const Descriptor& geometry = operation.part(names.geometry, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    REQUIRE(geometry.single(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT);
    REQUIRE(geometry.single(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION);

    Graph graph;
    graph.pass = operation.kind;
    graph.alpha = as_float(operation.single(names.alpha));
    graph.beta = as_float(operation.single(names.beta));
    graph.x = operation.tensor(names.x);
    graph.weight = operation.tensor(names.weight);
    graph.y = operation.tensor(names.y);
    graph.strides = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    graph.dilations = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    graph.pads_before = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    graph.result = graph.pass == FORWARD ? graph.y : graph.pass == INPUT_GRAD ? graph.x : graph.weight;
    const Integers& pads_after = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);

    size_t rank = geometry.single(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS);
    REQUIRE(rank == 2 || rank == 3);
    for (auto& list : {graph.strides, graph.dilations, graph.pads_before, pads_after}) {
        REQUIRE(list.size() == rank);
    }
    const Integers& x = graph.x.shape;
    const Integers& weight = graph.weight.shape;
    const Integers& y = graph.y.shape;
    REQUIRE(x.size() == rank + 2 && weight.size() == rank + 2 && y.size() == rank + 2);
    REQUIRE(x[0] == y[0] && y[1] == weight[0] && x[1] % weight[1] == 0 && y[1] % (x[1] / weight[1]) == 0);
    for (size_t axis = 0; axis < rank; axis++) {
        REQUIRE(graph.strides[axis] > 0 && graph.dilations[axis] > 0);
        REQUIRE(graph.pads_before[axis] >= 0 && pads_after[axis] >= 0);
        int64_t padded = graph.pads_before[axis] + x[axis + 2] + pads_after[axis];
        int64_t extent = (weight[axis + 2] - 1) * graph.dilations[axis] + 1;
        REQUIRE(padded >= extent && y[axis + 2] == (padded - extent) / graph.strides[axis] + 1);
    }
    return graph;
}

void append_pointwise(Graph& graph, const Descriptor& operation) {
    REQUIRE(operation.kind == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    const Descriptor& function =
        operation.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    REQUIRE(function.single(CUDNN_ATTR_POINTWISE_MATH_PREC) == CUDNN_DATA_FLOAT);
    int64_t mode = function.single(CUDNN_ATTR_POINTWISE_MODE);
    REQUIRE(mode == CUDNN_POINTWISE_ADD || mode == CUDNN_POINTWISE_RELU_FWD);

    // Operations are connected by virtual tensors, which they know by their ids.
    Tensor input = operation.tensor(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    REQUIRE(input.id == graph.result.id && input.is_virtual && graph.result.is_virtual);
    REQUIRE(input.type == CUDNN_DATA_FLOAT && input.shape == graph.result.shape);
    graph.result = operation.tensor(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    REQUIRE(graph.result.id != input.id && graph.result.shape == input.shape);

    Pointwise pointwise = {};
    pointwise.adds = mode == CUDNN_POINTWISE_ADD;
    pointwise.keeps_nan = function.attributes.count(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION) &&
                          function.single(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION) == CUDNN_PROPAGATE_NAN;
    REQUIRE(operation.attributes.count(CUDNN_ATTR_OPERATION_POINTWISE_BDESC) == pointwise.adds);
    if (pointwise.adds) {
        pointwise.addend = operation.tensor(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
        const Integers& shape = pointwise.addend.shape;
        REQUIRE(shape.size() == input.shape.size());
        for (size_t axis = 0; axis < shape.size(); axis++) {
            REQUIRE(shape[axis] == 1 || shape[axis] == input.shape[axis]);
        }
    }
    graph.chain.push_back(pointwise);
}

std::shared_ptr<Graph> read_graph(const Integers& operations) {
    auto graph = std::make_shared<Graph>(read_convolution(finalized(operations[0])));
    for (size_t i = 1; i < operations.size(); i++) append_pointwise(*graph, finalized(operations[i]));
    std::set<int64_t> ids;
    for (const Tensor& tensor : graph->tensors_in_memory()) {
        REQUIRE(!tensor.is_virtual && ids.insert(tensor.id).second);
    }
    return graph;
}

// Whether a precompiled engine takes the graph. It must have one type, and after a forward pass at most
// a residual, a bias and Relu, in that order. Neither of the other two comes without the bias.
bool is_supported(const Graph& graph) {
    const char* most_operations = getenv("STAND_IN_CUDNN_OPERATIONS");
    if (most_operations && 1 + graph.chain.size() > (size_t)atoi(most_operations)) return false;
    for (const Tensor& tensor : graph.tensors_in_memory()) {
        if (tensor.type != graph.result.type || !tensor.is_packed()) return false;
    }
    std::vector<Pointwise> chain = graph.chain;
    if (chain.empty()) return true;
    if (graph.pass != FORWARD || graph.beta != 0) return false;

    if (!chain.back().adds) chain.pop_back();
    if (chain.empty() || !chain.back().adds) return false;
    const Tensor& bias = chain.back().addend;
    if (bias.count() != graph.result.shape[1] || bias.shape[1] != bias.count()) return false;
    chain.pop_back();
    return chain.empty() ||
           (chain.size() == 1 && chain[0].adds && chain[0].addend.shape == graph.result.shape);
}

// From the one that claims to be fastest.
std::vector<Engine> engines_for(const Graph& graph) {
    if (!is_supported(graph)) return {};
    // The real engines for a weight's gradient keep partial sums in their workspace.
    size_t workspace_bytes = graph.pass == WEIGHT_GRAD ? graph.weight.count() * sizeof(float) : 0;
    std::vector<Engine> engines;
    for (int64_t note : {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
                         CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION}) {
        engines.push_back({{CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, note}, {}, 0, false, true});
    }
    engines.push_back({{}, {CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION}, 0, false, true});
    engines.push_back({{}, {}, size_t(1) << 40, false, true});
    engines.push_back({{}, {}, 0, true, true});
    engines.push_back({{CUDNN_NUMERICAL_NOTE_TENSOR_CORE}, {}, workspace_bytes, false, false});
    engines.push_back({{}, {}, workspace_bytes + 4, false, false});
    return engines;
}

// Calls `visit` with the offsets of the first channel in x, the weight and y, for each tap of each
// output position that does not lie in the padding. An image counts as a volume of depth 1.
template <class Visit> void for_each_tap(const Graph& graph, Visit visit) {
    auto spatial = [](const Integers& list, size_t skipped, int64_t filler) {
        std::array<int64_t, 3> three = {filler, filler, filler};
        std::copy_backward(list.begin() + skipped, list.end(), three.end());
        return three;
    };
    auto inputs = spatial(graph.x.shape, 2, 1);
    auto taps = spatial(graph.weight.shape, 2, 1);
    auto outputs = spatial(graph.y.shape, 2, 1);
    auto strides = spatial(graph.strides, 0, 1);
    auto dilations = spatial(graph.dilations, 0, 1);
    auto pads = spatial(graph.pads_before, 0, 0);

    int64_t pixels = outputs[0] * outputs[1] * outputs[2];
    for (int64_t pixel = 0; pixel < graph.y.shape[0] * pixels; pixel++) {
        for (int64_t tap = 0; tap < taps[0] * taps[1] * taps[2]; tap++) {
            int64_t input = pixel / pixels;
            int64_t inner_pixels = pixels;
            int64_t inner_taps = taps[0] * taps[1] * taps[2];
            bool is_inside = true;
            for (int axis = 0; axis < 3; axis++) {
                inner_pixels /= outputs[axis];
                inner_taps /= taps[axis];
                int64_t index = pixel / inner_pixels % outputs[axis] * strides[axis] +
                                tap / inner_taps % taps[axis] * dilations[axis] - pads[axis];
                is_inside &= index >= 0 && index < inputs[axis];
                input = input * inputs[axis] + index;
            }
            if (is_inside) {
                visit(input * graph.x.shape[1], tap * graph.weight.shape[1], pixel * graph.y.shape[1]);
            }
        }
    }
}

// The convolution or gradient of its two factors, before any scaling.
std::vector<double> convolve(const Graph& graph, const std::vector<float>& first,
                             const std::vector<float>& second) {
    std::vector<double> sums(graph.result.count());
    int64_t group_inputs = graph.weight.shape[1];
    int64_t group_outputs = graph.y.shape[1] / (graph.x.shape[1] / group_inputs);
    for_each_tap(graph, [&](int64_t in_x, int64_t in_weight, int64_t in_y) {
        for (int64_t output = 0; output < graph.y.shape[1]; output++) {
            int64_t x = in_x + output / group_outputs * group_inputs;
            int64_t weight = in_weight + output * graph.weight.strides[0];
            int64_t y = in_y + output;
            for (int64_t input = 0; input < group_inputs; input++) {
                if (graph.pass == FORWARD) sums[y] += first[x + input] * second[weight + input];
                if (graph.pass == INPUT_GRAD) sums[x + input] += first[y] * second[weight + input];
                if (graph.pass == WEIGHT_GRAD) sums[weight + input] += first[x + input] * second[y];
            }
        }
    });
    return sums;
}

// `data` has the address of each of the graph's tensors in memory.
void compute(const Graph& graph, const std::vector<void*>& data, bool rounds_to_tf32) {
    std::vector<Tensor> tensors = graph.tensors_in_memory();
    std::vector<double> values =
        convolve(graph, tensors[0].load(data[0], rounds_to_tf32), tensors[1].load(data[1], rounds_to_tf32));
    bool is_grouped_volume = graph.strides.size() == 3 && graph.x.shape[1] > graph.weight.shape[1];
    bool is_faulty = is_grouped_volume && getenv("STAND_IN_CUDNN_FAULT");
    std::vector<float> earlier = graph.result.load(data.back());
    for (size_t i = 0; i < values.size(); i++) {
        values[i] *= is_faulty ? -graph.alpha : graph.alpha;
        // With a beta of 0, the result's memory may hold anything.
        if (graph.beta != 0) values[i] += graph.beta * earlier[i];
    }

    size_t next_tensor = 2;
    for (const Pointwise& operation : graph.chain) {
        if (operation.adds) {
            // With the channels last, a bias repeats with its own length.
            std::vector<float> addend = operation.addend.load(data[next_tensor++]);
            for (size_t i = 0; i < values.size(); i++) values[i] += addend[i % addend.size()];
            continue;
        }
        for (double& value : values) {
            if (value < 0 || (value != value && !operation.keeps_nan)) value = 0;
        }
    }
    for (size_t i = 0; i < values.size(); i++) graph.result.store(data.back(), i, values[i]);
}

bool overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes) {
    return (const char*)first < (const char*)second + second_bytes &&
           (const char*)second < (const char*)first + first_bytes;
}

void write_integers(const Integers& found, AttributeType type, int64_t capacity, int64_t* count,
                    void* values) {
    *count = capacity == 0 ? found.size() : std::min<int64_t>(capacity, found.size());
    for (int64_t i = 0; i < std::min(capacity, *count); i++) {
        memcpy((char*)values + i * value_bytes(type), &found[i], value_bytes(type));
    }
}

// Fills in an empty descriptor that the caller has made for a result.
void hand_out(Descriptor* target, DescriptorKind kind, std::shared_ptr<Graph> graph, Engine engine) {
    REQUIRE(is_alive(target) && target->kind == kind && !target->is_finalized);
    *target = {kind, true, {}, graph, engine};
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() {
    return 90000;
}

size_t cudnnGetCudartVersion() {
    if (const char* major = getenv("STAND_IN_CUDNN_CUDA")) return 1000 * atoi(major);
    int driver_version;
    cuDriverGetVersion(&driver_version);
    return driver_version;
}

void cudnnGetLastErrorString(char* message, size_t capacity) {
    snprintf(message, capacity, "not supported");
}

Status cudnnCreate(Handle** handle) {
    // A handle is for the device of the current context, and this call requires one.
    size_t free_bytes;
    size_t total_bytes;
    cuMemGetInfo(&free_bytes, &total_bytes);
    *handle = new Handle{};
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnSetStream(Handle* handle, CUstream stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendCreateDescriptor(DescriptorKind kind, Descriptor** created) {
    REQUIRE(RULES.count(kind));
    *created = new Descriptor{kind};
    std::lock_guard lock(live_mutex);
    live_descriptors.insert(*created);
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
    std::lock_guard lock(live_mutex);
    REQUIRE(live_descriptors.erase(descriptor) == 1);
    delete descriptor;
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendSetAttribute(Descriptor* descriptor, AttributeName name, AttributeType type,
                                int64_t count, const void* values) {
    REQUIRE(is_alive(descriptor) && !descriptor->is_finalized && count > 0);
    const auto& rules = RULES.at(descriptor->kind);
    auto allows = [&](AttributeRule rule) { return rule.name == name && rule.type == type; };
    REQUIRE(std::any_of(rules.begin(), rules.end(), allows));

    Integers bits(count);
    for (int64_t i = 0; i < count; i++) {
        memcpy(&bits[i], (const char*)values + i * value_bytes(type), value_bytes(type));
        if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) finalized(bits[i]);
        if (type == CUDNN_TYPE_HANDLE) REQUIRE(bits[i] != 0);
    }
    descriptor->attributes[name] = bits;
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendFinalize(Descriptor* descriptor) {
    REQUIRE(is_alive(descriptor) && !descriptor->is_finalized);
    for (AttributeRule rule : RULES.at(descriptor->kind)) {
        REQUIRE(!rule.is_required || descriptor->attributes.count(rule.name));
    }
    if (descriptor->kind == CUDNN_BACKEND_TENSOR_DESCRIPTOR) {
        check_tensor(*descriptor);
    } else if (descriptor->kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
        descriptor->graph = read_graph(descriptor->attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS));
    } else if (descriptor->kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
        REQUIRE(descriptor->single(CUDNN_ATTR_ENGINEHEUR_MODE) == CUDNN_HEUR_MODE_A);
        auto name = CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH;
        descriptor->graph = descriptor->part(name, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR).graph;
    } else if (descriptor->kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        auto name = CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
        const Descriptor& chosen = descriptor->part(name, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
        if (chosen.engine.is_refused) return CUDNN_STATUS_NOT_SUPPORTED;
        descriptor->graph = chosen.graph;
        descriptor->engine = chosen.engine;
    }
    descriptor->is_finalized = true;
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendGetAttribute(Descriptor* descriptor, AttributeName name, AttributeType type,
                                int64_t capacity, int64_t* count, void* values) {
    REQUIRE(is_alive(descriptor) && descriptor->is_finalized && (capacity == 0 || values));
    auto asks_for = [&](DescriptorKind its_kind, AttributeName its_name, AttributeType its_type) {
        return descriptor->kind == its_kind && name == its_name && type == its_type;
    };
    const Engine& engine = descriptor->engine;
    auto targets = (Descriptor**)values;
    auto part = CUDNN_TYPE_BACKEND_DESCRIPTOR;

    if (asks_for(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_RESULTS, part)) {
        std::vector<Engine> engines = engines_for(*descriptor->graph);
        *count = capacity == 0 ? engines.size() : std::min<int64_t>(capacity, engines.size());
        for (int64_t i = 0; i < std::min(capacity, *count); i++) {
            hand_out(targets[i], CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, descriptor->graph, engines[i]);
        }
    } else if (asks_for(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_ATTR_ENGINECFG_ENGINE, part)) {
        REQUIRE(capacity == 1);
        hand_out(targets[0], CUDNN_BACKEND_ENGINE_DESCRIPTOR, descriptor->graph, engine);
        *count = 1;
    } else if (asks_for(CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                        CUDNN_TYPE_NUMERICAL_NOTE)) {
        write_integers(engine.numerical_notes, type, capacity, count, values);
    } else if (asks_for(CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                        CUDNN_TYPE_BEHAVIOR_NOTE)) {
        write_integers(engine.behaviour_notes, type, capacity, count, values);
    } else {
        REQUIRE(asks_for(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                         CUDNN_TYPE_INT64));
        write_integers({(int64_t)engine.workspace_bytes}, type, capacity, count, values);
    }
    return CUDNN_STATUS_SUCCESS;
}

Status cudnnBackendExecute(Handle* handle, Descriptor* plan, Descriptor* pointers) {
    REQUIRE(finalized((int64_t)plan).kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    REQUIRE(finalized((int64_t)pointers).kind == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    // The default stream cannot be recorded.
    REQUIRE(handle->stream != nullptr && !plan->engine.is_unsuitable);

    size_t workspace_bytes = plan->engine.workspace_bytes;
    void* workspace = (void*)pointers->single(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    if (workspace_bytes > 0) {
        REQUIRE((size_t)workspace % 128 == 0 && stand_in::is_on_device(workspace, workspace_bytes));
    }

    std::vector<Tensor> tensors = plan->graph->tensors_in_memory();
    const Integers& ids = pointers->attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const Integers& addresses = pointers->attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    REQUIRE(ids.size() == tensors.size() && addresses.size() == tensors.size());
    std::vector<void*> data;
    for (const Tensor& tensor : tensors) {
        auto found = std::find(ids.begin(), ids.end(), tensor.id);
        REQUIRE(found != ids.end());
        void* start = (void*)addresses[found - ids.begin()];
        REQUIRE((size_t)start % tensor.alignment == 0 && stand_in::is_on_device(start, tensor.bytes()));
        REQUIRE(workspace_bytes == 0 || !overlap(start, tensor.bytes(), workspace, workspace_bytes));
        data.push_back(start);
    }
    for (size_t i = 0; i + 1 < tensors.size(); i++) {
        REQUIRE(!overlap(data[i], tensors[i].bytes(), data.back(), tensors.back().bytes()));
    }

    bool rounds_to_tf32 = plan->engine.uses_tensor_cores() && tensors[0].type == CUDNN_DATA_FLOAT;
    stand_in::trace("convolution");
    if (stand_in::skips_computation()) return CUDNN_STATUS_SUCCESS;
    stand_in::enqueue(handle->stream, [=] {
        // A recorded graph refers to the plan's kernels.
        REQUIRE(is_alive(plan));
        if (workspace_bytes > 0) memset(workspace, 0xff, workspace_bytes);
        compute(*plan->graph, data, rounds_to_tf32);
    });
    return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
