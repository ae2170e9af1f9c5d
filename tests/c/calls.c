/* Calls every function of whaam.h, rightly and wrongly, and frees all that it gets.
 *
 *     calls REPOSITORY SCRATCH_FOLDER
 */

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <whaam.h>

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define SUCCEEDS(call) EXPECT((call) == WHAAM_OK && !*whaam_last_error())
#define FAILS(call, status, words) EXPECT((call) == WHAAM_ERROR_##status && strstr(whaam_last_error(), words))
/* Makes JSON of its tokens. */
#define JSON(...) #__VA_ARGS__

enum { ROWS = 8, PIXELS = 64, PATH_SIZE = 4096 };

static const char *repository;
static const char *scratch;
static float pixels[ROWS * PIXELS];
static int64_t labels[ROWS];
static const size_t shape[] = {ROWS, PIXELS};
static const whaam_tensor batch[] = {
    {"pixels", "float32", shape, 2, pixels, sizeof pixels},
    {"labels", "int64", shape, 1, labels, sizeof labels},
};
static const char *const PLAIN = JSON({"loss": {"type": "CrossEntropy", "output": "logits"}, "threads": 1});

static void expect(int holds, const char *condition, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\n%s\n", line, condition, whaam_last_error());
        exit(1);
    }
}

/* The result is valid until the next call. */
static const char *path_in(const char *folder, const char *name) {
    static char path[PATH_SIZE];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static whaam_model *loaded(const char *name) {
    whaam_model *model;
    SUCCEEDS(whaam_model_load(path_in(repository, name), &model));
    return model;
}

static int are_equal(const whaam_tensor *left, const whaam_tensor *right) {
    return left->byte_count == right->byte_count && memcmp(left->data, right->data, left->byte_count) == 0;
}

static double step(whaam_trainer *trainer) {
    double loss;
    SUCCEEDS(whaam_trainer_step(trainer, batch, 2, &loss));
    return loss;
}

static void check_models(const whaam_model *model) {
    whaam_bytes *bytes;
    whaam_model *other;
    SUCCEEDS(whaam_model_to_bytes(model, &bytes));
    FAILS(whaam_model_from_bytes(bytes->data, bytes->size / 2, &other), MODEL, "");
    EXPECT(other == NULL);
    FAILS(whaam_model_from_bytes(NULL, 5, &other), OPTIONS, "data is NULL");
    FAILS(whaam_model_from_bytes(bytes->data, SIZE_MAX, &other), OPTIONS, "length");
    FAILS(whaam_model_from_bytes(bytes->data, bytes->size, NULL), OPTIONS, "result is NULL");
    SUCCEEDS(whaam_model_from_bytes(bytes->data, bytes->size, &other));
    whaam_bytes_free(bytes);
    SUCCEEDS(whaam_model_save(other, path_in(scratch, "saved.onnx")));
    whaam_model_free(other);

    FAILS(whaam_model_load(NULL, &other), OPTIONS, "path is NULL");
    FAILS(whaam_model_load("\xff", &other), OPTIONS, "UTF-8");
    FAILS(whaam_model_load(path_in(scratch, "missing.onnx"), &other), IO, "missing.onnx");
    FAILS(whaam_model_save(NULL, "unused.onnx"), OPTIONS, "model is NULL");
    FAILS(whaam_model_grad(model, JSON({"wrt": ["pixels"]}), &other), OPTIONS, "'of'");
    FAILS(whaam_model_with_head(model, JSON({"clases": 2}), &other), OPTIONS, "clases");

    SUCCEEDS(whaam_model_with_head(model, JSON({"classes": ["odd", "even"]}), &other));
    SUCCEEDS(whaam_model_describe(other, &bytes));
    EXPECT(strstr(bytes->data, JSON("classes":["odd","even"])) && strlen(bytes->data) == bytes->size);
    EXPECT(strstr(bytes->data, JSON("name":"pixels","dtype":"float32")) != NULL);
    whaam_bytes_free(bytes);
    whaam_model_free(other);
}

static void *run_elsewhere(void *session) {
    whaam_tensors *outputs;
    EXPECT(!*whaam_last_error());
    SUCCEEDS(whaam_session_run(session, batch, 1, &outputs));
    return outputs;
}

static void check_sessions(const whaam_model *model) {
    whaam_session *session;
    whaam_tensors *outputs;
    FAILS(whaam_session_new(model, "{", &session), OPTIONS, "JSON");
    FAILS(whaam_session_new(model, "[]", &session), OPTIONS, "JSON");
    FAILS(whaam_session_new(model, JSON({"thread": 1}), &session), OPTIONS, "thread");
    FAILS(whaam_session_new(model, JSON({"freeze": "*"}), &session), OPTIONS, "freeze");
    SUCCEEDS(whaam_session_new(model, JSON({"threads": 1}), &session));

    const size_t endless[] = {SIZE_MAX / 2, PIXELS};
    const struct { whaam_tensor tensor; const char *words; } wrong[] = {
        {{NULL, "float32", shape, 2, pixels, sizeof pixels}, "name is NULL"},
        {{"pixels", NULL, shape, 2, pixels, sizeof pixels}, "dtype is NULL"},
        {{"pixels", "float", shape, 2, pixels, sizeof pixels}, "no dtype 'float'"},
        {{"pixels", "float32", NULL, 2, pixels, sizeof pixels}, "shape is NULL"},
        {{"pixels", "float32", shape, 2, NULL, sizeof pixels}, "data is NULL"},
        {{"pixels", "float32", shape, 2, pixels, sizeof pixels - 4}, "'pixels'"},
        {{"pixels", "float32", endless, 2, pixels, 0}, "'pixels'"},
        {{"pixels", "float32", shape, 1, (char *)pixels + 1, ROWS * 4}, "align"},
        {{"pixels", "string", NULL, 0, "text", 4}, "zero byte"},
        {{"pixel", "float32", shape, 2, pixels, sizeof pixels}, "'pixel"},
    };
    for (size_t at = 0; at < sizeof wrong / sizeof *wrong; at++) {
        EXPECT(whaam_session_run(session, &wrong[at].tensor, 1, &outputs) != WHAAM_OK);
        expect(outputs == NULL && strstr(whaam_last_error(), wrong[at].words), wrong[at].words, __LINE__);
    }
    FAILS(whaam_session_run(session, NULL, 1, &outputs), OPTIONS, "NULL");
    FAILS(whaam_session_run(NULL, batch, 1, &outputs), OPTIONS, "session is NULL");

    pthread_t thread;
    void *from_thread;
    EXPECT(pthread_create(&thread, NULL, run_elsewhere, session) == 0);
    SUCCEEDS(whaam_session_run(session, batch, 1, &outputs));
    EXPECT(pthread_join(thread, &from_thread) == 0);
    whaam_session_free(session);

    const whaam_tensor *logits = whaam_tensors_find(outputs, "logits");
    EXPECT(logits && logits->rank == 2 && logits->shape[0] == ROWS && !strcmp(logits->dtype, "float32"));
    EXPECT(are_equal(logits, whaam_tensors_find(from_thread, "logits")));
    EXPECT(!whaam_tensors_find(outputs, "other") && !whaam_tensors_find(outputs, NULL));
    EXPECT(!whaam_tensors_find(NULL, "logits"));
    whaam_tensors_free(outputs);
    whaam_tensors_free(from_thread);
}

/* Strings cross in both directions. */
static void check_strings(void) {
    whaam_model *model;
    whaam_session *session;
    whaam_tensors *outputs;
    const char texts[] = "caf\xc3\xa9\0\0tea";
    const size_t count[] = {3};
    const whaam_tensor input = {"x", "string", count, 1, texts, sizeof texts};
    SUCCEEDS(whaam_model_load(path_in(scratch, "strings.onnx"), &model));
    SUCCEEDS(whaam_session_new(model, NULL, &session));
    SUCCEEDS(whaam_session_run(session, &input, 1, &outputs));
    EXPECT(outputs->count == 1 && are_equal(outputs->items, &input));
    whaam_tensors_free(outputs);
    whaam_session_free(session);
    whaam_model_free(model);
}

static void check_memory(void) {
    whaam_model *model;
    whaam_session *session;
    whaam_tensors *outputs;
    const whaam_tensor input = {"x", "float32", NULL, 0, pixels, sizeof *pixels};
    SUCCEEDS(whaam_model_load(path_in(scratch, "huge.onnx"), &model));
    SUCCEEDS(whaam_session_new(model, NULL, &session));
    FAILS(whaam_session_run(session, &input, 1, &outputs), MEMORY, "memory");
    whaam_session_free(session);
    whaam_model_free(model);
}

static void check_trainer_options(const whaam_model *model) {
    whaam_trainer *trainer;
    FAILS(whaam_trainer_new(model, NULL, &trainer), OPTIONS, "'loss'");
    FAILS(whaam_trainer_new(model, JSON({"loss": 3}), &trainer), OPTIONS, "loss cannot be 3");
    const char *misspelt = JSON({"loss": {"type": "MSE", "output": "logits", "delta": 1}});
    FAILS(whaam_trainer_new(model, misspelt, &trainer), OPTIONS, "delta");
    const char *unknown = JSON({"loss": "logits", "optimizer": {"type": "SGD", "betas": [0.9, 0.9]}});
    FAILS(whaam_trainer_new(model, unknown, &trainer), OPTIONS, "beta");

    SUCCEEDS(whaam_trainer_new(model, JSON({"loss": "logits", "memory_limit": 1}), &trainer));
    FAILS(whaam_trainer_step(trainer, batch, 1, NULL), MEMORY, "limit");
    whaam_trainer_free(trainer);

    /* The test compares this model with Python's. */
    const char *everything = JSON({
        "loss": {"type": "CrossEntropy", "output": "logits", "label_smoothing": 0.1},
        "optimizer": {"type": "Adam", "betas": [0.8, 0.9], "amsgrad": true, "groups": {"*bias": {"lr": 0.1}}},
        "schedule": {"type": "cosine", "steps": 9, "warmup": 2}, "clip_norm": 0.5});
    SUCCEEDS(whaam_trainer_new(model, everything, &trainer));
    for (int count = 0; count < 4; count++) step(trainer);
    SUCCEEDS(whaam_trainer_export(trainer, path_in(scratch, "trained.onnx")));
    whaam_trainer_free(trainer);
}

static void check_trainer_state(const whaam_model *model) {
    whaam_trainer *trainer;
    whaam_tensors *tensors;
    whaam_bytes *bytes;
    SUCCEEDS(whaam_trainer_new(model, PLAIN, &trainer));
    SUCCEEDS(whaam_trainer_weights(trainer, JSON({"buffers": true}), &tensors));
    double first = step(trainer);
    SUCCEEDS(whaam_trainer_set_weights(trainer, tensors->items, tensors->count));
    EXPECT(step(trainer) == first);
    size_t weight_count = tensors->count;
    whaam_tensors_free(tensors);
    SUCCEEDS(whaam_trainer_gradients(trainer, batch, 2, &tensors));
    EXPECT(tensors->count == weight_count);
    whaam_tensors_free(tensors);

    SUCCEEDS(whaam_trainer_state_to_bytes(trainer, WHAAM_STATE_CHECKPOINT, &bytes));
    SUCCEEDS(whaam_trainer_save_state(trainer, WHAAM_STATE_CHECKPOINT, path_in(scratch, "checkpoint")));
    double next = step(trainer);
    EXPECT(next < first);
    SUCCEEDS(whaam_trainer_restore_state_from_bytes(trainer, WHAAM_STATE_CHECKPOINT, bytes->data, bytes->size));
    EXPECT(step(trainer) == next);
    SUCCEEDS(whaam_trainer_restore_state(trainer, WHAAM_STATE_CHECKPOINT, path_in(scratch, "checkpoint")));

    /* None of these may change the trainer. */
    EXPECT(whaam_trainer_restore_state_from_bytes(trainer, WHAAM_STATE_CHECKPOINT, bytes->data, bytes->size / 2) != WHAAM_OK);
    FAILS(whaam_trainer_save_state(trainer, 7, "unused"), OPTIONS, "state is 7");
    FAILS(whaam_trainer_step(trainer, batch, 1, NULL), INPUT, "labels");
    FAILS(whaam_trainer_set_lr(trainer, NAN), OPTIONS, "learning rate");
    float ink = pixels[0];
    pixels[0] = NAN;
    FAILS(whaam_trainer_step(trainer, batch, 2, NULL), DIVERGED, "");
    pixels[0] = ink;
    EXPECT(step(trainer) == next);
    whaam_bytes_free(bytes);

    double lr;
    SUCCEEDS(whaam_trainer_set_lr(trainer, 0.25));
    SUCCEEDS(whaam_trainer_lr(trainer, &lr));
    EXPECT(lr == 0.25);
    whaam_trainer_free(trainer);
}

static void check_adapters(const whaam_model *model) {
    const char *options = JSON({"loss": "logits", "lora": {"rank": 2, "targets": "*"}, "threads": 1});
    whaam_trainer *trainers[2];
    whaam_tensors *outputs[2];
    whaam_bytes *bytes;
    whaam_model *merged;
    for (int at = 0; at < 2; at++) SUCCEEDS(whaam_trainer_new(model, options, &trainers[at]));
    SUCCEEDS(whaam_trainer_step(trainers[0], batch, 1, NULL));
    SUCCEEDS(whaam_trainer_state_to_bytes(trainers[0], WHAAM_STATE_ADAPTER, &bytes));
    SUCCEEDS(whaam_trainer_restore_state_from_bytes(trainers[1], WHAAM_STATE_ADAPTER, bytes->data, bytes->size));
    for (int at = 0; at < 2; at++) SUCCEEDS(whaam_trainer_run(trainers[at], batch, 1, &outputs[at]));
    EXPECT(are_equal(outputs[0]->items, outputs[1]->items));
    SUCCEEDS(whaam_trainer_to_model(trainers[1], &merged));

    whaam_model_free(merged);
    whaam_bytes_free(bytes);
    for (int at = 0; at < 2; at++) {
        whaam_tensors_free(outputs[at]);
        whaam_trainer_free(trainers[at]);
    }
}

struct listener {
    /* The events that are counted have this in them. */
    const char *kind;
    int count;
    int cancels_at;
    /* If there is one, the callback uses it. */
    whaam_trainer *trainer;
};

static int listen(const char *event, void *context) {
    struct listener *listener = context;
    if (listener->trainer) SUCCEEDS(whaam_trainer_set_lr(listener->trainer, 0.01));
    return strstr(event, listener->kind) && ++listener->count == listener->cancels_at;
}

static void check_fit(const whaam_model *model) {
    const char *options = JSON({"epochs": 2, "batch_size": 4});
    whaam_trainer *trainer;
    whaam_bytes *json;
    SUCCEEDS(whaam_trainer_new(model, PLAIN, &trainer));
    struct listener listener = {JSON("event":"step"), 0, 3, trainer};
    FAILS(whaam_trainer_fit(trainer, batch, 2, options, listen, &listener, NULL), INTERRUPTED, "cancel");
    EXPECT(listener.count == 3);
    SUCCEEDS(whaam_trainer_fit(trainer, batch, 2, options, NULL, NULL, &json));
    EXPECT(strstr(json->data, JSON("epoch":2)) != NULL);
    whaam_bytes_free(json);
    SUCCEEDS(whaam_trainer_evaluate(trainer, batch, 2, &json));
    EXPECT(strstr(json->data, "accuracy") != NULL);
    whaam_bytes_free(json);
    whaam_trainer_free(trainer);
}

static void check_jobs(const whaam_model *model) {
    char options[3 * PATH_SIZE];
    const char *form = JSON({"out": "%s/job.onnx", "validation": "%s/few.csv", "epochs": 2, "threads": 1, "resume": true});
    snprintf(options, sizeof options, form, scratch, scratch);
    const char *data = path_in(scratch, "few.csv");
    whaam_bytes *json;
    struct listener listener = {JSON("event":"step"), 0, 1, NULL};
    FAILS(whaam_train(model, data, options, listen, &listener, &json), INTERRUPTED, "checkpoint");
    SUCCEEDS(whaam_train(model, data, options, listen, &listener, &json));
    EXPECT(strstr(json->data, "history") && listener.count == 2);
    whaam_bytes_free(json);

    FAILS(whaam_evaluate(model, data, JSON({"label": "digit"}), NULL, NULL, &json), DATA, "digit");
    FAILS(whaam_evaluate(model, NULL, NULL, NULL, NULL, &json), OPTIONS, "data is NULL");
    SUCCEEDS(whaam_evaluate(model, data, JSON({"label": "label", "threads": 1}), NULL, NULL, &json));
    EXPECT(strstr(json->data, "accuracy") != NULL);
    whaam_bytes_free(json);
}

/* Prints a reply, which the test compares with Python's. */
static void check_generation(void) {
    whaam_model *model = loaded("tests/decoders/genai/llama-int4");
    whaam_generator *generator;
    whaam_bytes *json;
    whaam_status status = whaam_generator_new(model, JSON({"threads": 1}), &generator);
    whaam_model_free(model);
    if (status == WHAAM_ERROR_UNSUPPORTED) {
        puts(whaam_last_error());
        return;
    }
    SUCCEEDS(status);

    struct listener listener = {JSON("event":"text"), 0, 1, NULL};
    const char *chat = JSON({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8});
    FAILS(whaam_generator_generate(generator, NULL, chat, listen, &listener, NULL), INTERRUPTED, "cancel");
    FAILS(whaam_generator_generate(generator, NULL, NULL, NULL, NULL, &json), OPTIONS, "prompt");
    SUCCEEDS(whaam_generator_generate(generator, "Hello", JSON({"max_tokens": 8}), NULL, NULL, &json));
    puts(json->data);
    whaam_bytes_free(json);
    whaam_generator_free(generator);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3 && strchr(whaam_version(), '.') && !strcmp(whaam_last_warnings(), "[]"));
    repository = argv[1];
    scratch = argv[2];
    for (int at = 0; at < ROWS * PIXELS; at++) pixels[at] = (float)(at * at % 17);
    for (int row = 0; row < ROWS; row++) labels[row] = row;

    whaam_model *model = loaded("examples/digits/model.onnx");
    check_models(model);
    check_sessions(model);
    check_strings();
    check_memory();
    check_trainer_options(model);
    check_trainer_state(model);
    check_adapters(model);
    check_fit(model);
    check_jobs(model);
    check_generation();
    whaam_model_free(model);

    whaam_bytes_free(NULL);
    whaam_tensors_free(NULL);
    whaam_model_free(NULL);
    whaam_session_free(NULL);
    whaam_trainer_free(NULL);
    whaam_generator_free(NULL);
    return 0;
}
