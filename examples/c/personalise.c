/* Personalises a digit recogniser. This user's tablet records mirror images, so the application
 * learns from their corrections, and stores a model that is theirs.
 *
 *     personalise SHIPPED.onnx DRAWINGS.csv THEIRS.onnx
 */

#include <stdio.h>
#include <stdlib.h>
#include <whaam.h>

enum { SIDE = 8, PIXELS = SIDE * SIDE, MOST_DRAWINGS = 1000, CORRECTIONS = 200 };

static float pixels[MOST_DRAWINGS][PIXELS];
static int64_t digits[MOST_DRAWINGS];

static void check(whaam_status status) {
    if (status != WHAAM_OK) {
        fprintf(stderr, "%s\n", whaam_last_error());
        exit(1);
    }
}

/* Reads rows of pixels and a digit, mirrors them, and returns their number. */
static size_t read_drawings(FILE *file) {
    size_t count = 0;
    if (fscanf(file, "%*[^\n]") == EOF) return 0;
    for (; count < MOST_DRAWINGS; count++) {
        for (int at = 0; at < PIXELS; at++) {
            float *mirrored = &pixels[count][at / SIDE * SIDE + SIDE - 1 - at % SIDE];
            if (fscanf(file, "%f,", mirrored) != 1) return count;
        }
        int digit;
        if (fscanf(file, "%d", &digit) != 1) return count;
        digits[count] = digit;
    }
    return count;
}

/* Describes some of the drawings, which stay where they are. shape is {count, PIXELS}. */
static void describe(whaam_tensor batch[2], size_t first, const size_t shape[2]) {
    batch[0] = (whaam_tensor){"pixels", "float32", shape, 2, pixels[first], shape[0] * sizeof *pixels};
    batch[1] = (whaam_tensor){"labels", "int64", shape, 1, &digits[first], shape[0] * sizeof *digits};
}

static void show_scores(const char *when, const whaam_trainer *trainer, const whaam_tensor batch[2]) {
    whaam_bytes *json;
    check(whaam_trainer_evaluate(trainer, batch, 2, &json));
    printf("%s: %s\n", when, json->data);
    whaam_bytes_free(json);
}

int main(int argc, char **argv) {
    FILE *file = argc == 4 ? fopen(argv[2], "r") : NULL;
    size_t count = file ? read_drawings(file) : 0;
    if (file) fclose(file);
    if (count <= CORRECTIONS) {
        fprintf(stderr, "usage: personalise SHIPPED.onnx DRAWINGS.csv THEIRS.onnx\n");
        return 2;
    }
    size_t corrected_shape[] = {CORRECTIONS, PIXELS};
    size_t later_shape[] = {count - CORRECTIONS, PIXELS};
    whaam_tensor corrected[2];
    whaam_tensor drawn_later[2];
    describe(corrected, 0, corrected_shape);
    describe(drawn_later, CORRECTIONS, later_shape);

    const char *options = "{\"loss\": {\"type\": \"CrossEntropy\", \"output\": \"logits\"},"
                          " \"optimizer\": {\"type\": \"AdamW\", \"lr\": 0.005}}";
    whaam_model *model;
    whaam_trainer *trainer;
    check(whaam_model_load(argv[1], &model));
    check(whaam_trainer_new(model, options, &trainer));
    whaam_model_free(model);

    show_scores("as shipped", trainer, drawn_later);
    for (int step = 0; step < 60; step++) {
        check(whaam_trainer_step(trainer, corrected, 2, NULL));
    }
    show_scores("personalised", trainer, drawn_later);

    check(whaam_trainer_export(trainer, argv[3]));
    whaam_trainer_free(trainer);
    return 0;
}
