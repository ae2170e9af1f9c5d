/* Takes steps through the C interface, as crates/whaam-c/examples/steps.rs does from Rust.
 *
 *     steps DIGITS.onnx COUNT
 */

#include <stdio.h>
#include <stdlib.h>
#include <whaam.h>

enum { ROWS = 32, PIXELS = 64 };

int main(int argc, char **argv) {
    static float pixels[ROWS * PIXELS];
    static int64_t labels[ROWS];
    for (int at = 0; at < ROWS * PIXELS; at++) pixels[at] = (float)(at * at % 17);
    for (int row = 0; row < ROWS; row++) labels[row] = row % 10;
    const size_t shape[] = {ROWS, PIXELS};
    const whaam_tensor batch[] = {
        {"pixels", "float32", shape, 2, pixels, sizeof pixels},
        {"labels", "int64", shape, 1, labels, sizeof labels},
    };

    const char *options = "{\"loss\": {\"type\": \"CrossEntropy\", \"output\": \"logits\"}, \"threads\": 1}";
    whaam_model *model;
    whaam_trainer *trainer;
    int has_failed = argc != 3 || whaam_model_load(argv[1], &model) || whaam_trainer_new(model, options, &trainer);
    for (int step = 0; !has_failed && step < atoi(argv[2]); step++) {
        has_failed = whaam_trainer_step(trainer, batch, 2, NULL);
    }
    fputs(whaam_last_error(), stderr);
    return has_failed;
}
