/* whaam trains and runs ONNX models. docs/c.md is the guide to this interface.
 *
 * Errors. A function that can fail returns a status, and whaam_last_error() says why. None unwinds
 * or ends the process, and a handle stays usable after a failure. A result's pointer is then NULL.
 *
 * Ownership. Whatever a function gives through a pointer to a pointer belongs to the caller, who
 * passes it once to the matching whaam_*_free(). Those ignore NULL. All arguments are only borrowed
 * during the call, so a model may be freed as soon as a session or a trainer has been made from it.
 *
 * Threads. Any number of threads may use a handle at once, but none may free it meanwhile. Calls
 * that change a trainer take turns. A generator has one cache, so replies that are made at once are
 * slow: make a generator for each thread.
 *
 * Text is UTF-8 and ends with a zero byte. Options are a JSON object with the keywords of the Python
 * package, or NULL for the defaults. An unknown keyword is an error.
 */

#ifndef WHAAM_H
#define WHAAM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add statuses. */
typedef int32_t whaam_status;
enum {
    WHAAM_OK = 0,
    WHAAM_ERROR_OPTIONS = 1,     /* An option cannot be used, or an argument is NULL. */
    WHAAM_ERROR_MODEL = 2,       /* The model is broken. */
    WHAAM_ERROR_UNSUPPORTED = 3, /* The model, or this build, lacks something that is needed. */
    WHAAM_ERROR_INPUT = 4,       /* A tensor does not fit the model, or its own shape. */
    WHAAM_ERROR_DATA = 5,        /* A data set is malformed, or does not fit the model. */
    WHAAM_ERROR_IO = 6,          /* A file cannot be read or written. */
    WHAAM_ERROR_MEMORY = 7,      /* The memory that is needed is not available. */
    WHAAM_ERROR_DIVERGED = 8,    /* The loss or the weights are no longer finite. */
    WHAAM_ERROR_INTERRUPTED = 9, /* A callback has cancelled the call. */
    WHAAM_ERROR_INTERNAL = 10    /* A bug in whaam. */
};

typedef struct whaam_model whaam_model;
typedef struct whaam_session whaam_session;
typedef struct whaam_trainer whaam_trainer;
typedef struct whaam_generator whaam_generator;

/* A named, row-major tensor. */
typedef struct whaam_tensor {
    const char *name;
    /* As NumPy names it: "float32", "int64", "bool", "float16". Also "bfloat16" and "string". */
    const char *dtype;
    /* The length of each axis. It may be NULL if the rank is 0. */
    const size_t *shape;
    size_t rank;
    /* The elements, aligned for their type. Strings follow one another, each with its zero byte. */
    const void *data;
    size_t byte_count;
} whaam_tensor;

/* Tensors that whaam has made, sorted by name. Their items can be given to another call. */
typedef struct whaam_tensors {
    const whaam_tensor *items;
    size_t count;
} whaam_tensors;

/* A file's contents, or JSON. A zero byte follows, which size does not count. */
typedef struct whaam_bytes {
    const char *data;
    size_t size;
} whaam_bytes;

/* Is told what a long call does, on the thread that made the call. It must not unwind. Any result
 * but 0 cancels the call. The event is a JSON object that is valid until the callback returns:
 *
 *   {"event": "step", "step": 7, "total_steps": 90, "epoch": 1, "loss": 0.41}
 *   {"event": "epoch", "epoch": 1, "loss": 0.52}, and any metrics on validation data
 *   {"event": "note", "text": "..."}, and likewise "warning", and "text" for a piece of a reply
 *
 * Later releases may add events and keys. Wherever a callback is taken, it may be NULL. */
typedef int (*whaam_callback)(const char *event, void *context);

/* What can be stored of a trainer, besides the model. */
typedef int32_t whaam_state;
enum {
    WHAAM_STATE_CHECKPOINT = 0, /* All that is needed to go on to the same bits. */
    WHAAM_STATE_ADAPTER = 1     /* The LoRA adapters alone. */
};

/* ---- Messages and results ---- */

/* The release, such as "0.1.0". */
const char *whaam_version(void);

/* Why this thread's last call that returns a status has failed, or "" if it has not. The text
 * belongs to whaam, and is valid until the thread's next such call. */
const char *whaam_last_error(void);

/* The warnings of that same call, as a JSON list of texts, which is valid for as long. */
const char *whaam_last_warnings(void);

/* The item with this name, or NULL. It lives as long as the tensors do. */
const whaam_tensor *whaam_tensors_find(const whaam_tensors *tensors, const char *name);

void whaam_tensors_free(whaam_tensors *tensors);
void whaam_bytes_free(whaam_bytes *bytes);

/* ---- Models ---- */

/* Reads an ONNX file, or a folder as Optimum or ONNX Runtime GenAI writes it. */
whaam_status whaam_model_load(const char *path, whaam_model **model);
whaam_status whaam_model_from_bytes(const void *data, size_t size, whaam_model **model);

/* Gives a JSON object with its "inputs", "outputs", "parameters" and "classes". */
whaam_status whaam_model_describe(const whaam_model *model, whaam_bytes **json);

/* Gives the model with an output "grad/x" for each x in "wrt": {"of": "score", "wrt": ["x"]}.
 * "of" is a tensor to sum, or a loss as a trainer takes it. "cotangent" names an input to weight it. */
whaam_status whaam_model_grad(const whaam_model *model, const char *options, whaam_model **result);

/* Gives the model with a new last layer: {"classes": 3}, or their names. Also "tensor", "pool", "mask". */
whaam_status whaam_model_with_head(const whaam_model *model, const char *options, whaam_model **result);

whaam_status whaam_model_save(const whaam_model *model, const char *path);
whaam_status whaam_model_to_bytes(const whaam_model *model, whaam_bytes **bytes);
void whaam_model_free(whaam_model *model);

/* ---- Running ---- */

/* Compiles a model: {"threads": 2}. Also "outputs", "device", "precision", "memory_limit", "passes". */
whaam_status whaam_session_new(const whaam_model *model, const char *options, whaam_session **session);
whaam_status whaam_session_run(const whaam_session *session, const whaam_tensor *inputs, size_t count, whaam_tensors **outputs);
void whaam_session_free(whaam_session *session);

/* ---- Training, step by step ---- */

/* Compiles a training step. Only "loss" is needed, and a session's options count too:
 *
 *   {"loss": {"type": "CrossEntropy", "output": "logits"},
 *    "optimizer": {"type": "AdamW", "lr": 0.003},
 *    "schedule": {"type": "cosine", "steps": 1000, "warmup": 50},
 *    "lora": {"rank": 8}, "freeze": ["encoder.*"], "seed": 1}
 */
whaam_status whaam_trainer_new(const whaam_model *model, const char *options, whaam_trainer **trainer);

/* Learns from a batch: the model's inputs and "labels". loss may be NULL. A failure changes nothing. */
whaam_status whaam_trainer_step(whaam_trainer *trainer, const whaam_tensor *batch, size_t count, double *loss);

/* Learns from all examples in data: {"epochs": 5, "batch_size": 32, "shuffle": true}. history gets a
 * JSON list with each epoch, and may be NULL. The callback may use the trainer. If it cancels, the
 * steps so far stay, and the status is WHAAM_ERROR_INTERRUPTED. */
whaam_status whaam_trainer_fit(whaam_trainer *trainer, const whaam_tensor *data, size_t count, const char *options, whaam_callback callback, void *context, whaam_bytes **history);

/* Gives a JSON object with the "loss" on a batch and, for a classifier, its "accuracy". */
whaam_status whaam_trainer_evaluate(const whaam_trainer *trainer, const whaam_tensor *batch, size_t count, whaam_bytes **json);

/* Gives the model's outputs, with the current weights. */
whaam_status whaam_trainer_run(const whaam_trainer *trainer, const whaam_tensor *inputs, size_t count, whaam_tensors **outputs);

/* Gives the gradient of each weight that trains, and changes nothing. */
whaam_status whaam_trainer_gradients(const whaam_trainer *trainer, const whaam_tensor *batch, size_t count, whaam_tensors **gradients);

/* Gives the weights that train. {"buffers": true} adds running statistics. */
whaam_status whaam_trainer_weights(const whaam_trainer *trainer, const char *options, whaam_tensors **weights);
whaam_status whaam_trainer_set_weights(whaam_trainer *trainer, const whaam_tensor *weights, size_t count);

whaam_status whaam_trainer_lr(const whaam_trainer *trainer, double *lr);
whaam_status whaam_trainer_set_lr(whaam_trainer *trainer, double lr);

/* Writes, or gives, the plain model with the current weights. */
whaam_status whaam_trainer_export(const whaam_trainer *trainer, const char *path);
whaam_status whaam_trainer_to_model(const whaam_trainer *trainer, whaam_model **model);

/* Store and restore a checkpoint or the adapters. Python and the command read the same files. */
whaam_status whaam_trainer_save_state(const whaam_trainer *trainer, whaam_state state, const char *path);
whaam_status whaam_trainer_restore_state(whaam_trainer *trainer, whaam_state state, const char *path);
whaam_status whaam_trainer_state_to_bytes(const whaam_trainer *trainer, whaam_state state, whaam_bytes **bytes);
whaam_status whaam_trainer_restore_state_from_bytes(whaam_trainer *trainer, whaam_state state, const void *data, size_t size);

void whaam_trainer_free(whaam_trainer *trainer);

/* ---- Whole jobs ---- */

/* Does what `whaam train` does, with the data set at a path: {"out": "tuned.onnx", "epochs": 3}.
 * json gets what `--json` prints, and may be NULL. A run that is cancelled leaves a checkpoint. */
whaam_status whaam_train(const whaam_model *model, const char *data, const char *options, whaam_callback callback, void *context, whaam_bytes **json);

/* Does what `whaam eval` does, and ignores the options that only `train` has. The callback gets its
 * notes and warnings, and cannot cancel it. */
whaam_status whaam_evaluate(const whaam_model *model, const char *data, const char *options, whaam_callback callback, void *context, whaam_bytes **json);

/* ---- Generation ---- */

/* Compiles a language model: a session's options, "tokenizer" and "adapter". It needs a library
 * that was built with the feature "text", and is otherwise unsupported. */
whaam_status whaam_generator_new(const whaam_model *model, const char *options, whaam_generator **generator);

/* Answers a prompt: {"max_tokens": 64, "temperature": 0.7}. If prompt is NULL, the options have
 * "messages" or "tokens". The callback gets each piece of text. json gets an object with the new
 * "text" and "tokens", and may be NULL. */
whaam_status whaam_generator_generate(const whaam_generator *generator, const char *prompt, const char *options, whaam_callback callback, void *context, whaam_bytes **json);

void whaam_generator_free(whaam_generator *generator);

#ifdef __cplusplus
}
#endif

#endif
