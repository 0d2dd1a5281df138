// The interface of libggml-npu.so that Python sees. ggml sees only ggml_backend_init.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/wire.h"

#ifdef _WIN32
#define NPU_API __declspec(dllexport)
#else
#define NPU_API __attribute__((visibility("default")))
#endif
#define NPU_MESSAGE_MAX 2048

typedef enum {
    NPU_FAILED = 1,
    NPU_MISSING,   // a stored file is absent or of no use
    NPU_NO_MEMORY, // in the host or on the NPU
    NPU_NO_ROOM,   // a plan's graphs do not fit the device, though those of fewer layers may
    NPU_RESTARTED, // the NPU did, which ends every context
    NPU_ABORTED,   // the host asked to stop
    NPU_PENDING,   // a graph is compiling in the background
    NPU_INVALID,   // the user's settings are at fault, so ggml's CPU does not stand in
    NPU_OVERFLOW,  // values left the range that the device computes in
} npu_code;

// The message comes first, so Python reads a status as a string.
typedef struct {
    char message[NPU_MESSAGE_MAX];
    npu_code code;
} npu_error;

// NPU_OK, or an error that stays valid until this thread's next failure.
typedef const npu_error *npu_status;
#define NPU_OK NULL

typedef struct {
    const void *data;
    size_t size;
} npu_bytes;

// The bytes that the graphs so far could not have avoided reading.
typedef struct {
    uint64_t weights, caches;
} npu_floor;

typedef int npu_mode; // NPU_RUN or another of wire.h

// Called several times a second while a graph compiles, then once with no stage.
// Returning true cancels the compilation.
typedef bool (*npu_progress)(const char *stage, double seconds);

// Reads the GGML_NPU_* variables. They are read for the last time when a device starts.
NPU_API npu_status npu_configure(void);
NPU_API const char *npu_cache_folder(void);

// Starts "htp", "cpu", "gpu", or with NULL the device that the settings choose.
NPU_API npu_status npu_start(const char *kind, const char **name, const char **description);

// Whether this machine has the driver of an NPU. It starts no device, so the settings can still change.
NPU_API bool npu_has_driver(void);

NPU_API void npu_get_stats(wire_stats *stats);
NPU_API void npu_get_estimate(wire_estimate *estimate);
NPU_API void npu_get_cost(wire_cost *cost);
// Why a model's graph is compiled for its static shapes, or nothing.
NPU_API const char *npu_why_static(void);
NPU_API void npu_get_last_bucket(wire_bucket *bucket);
NPU_API void npu_watch_widths(void (*on_width)(const void *tensor, int width)); // of each plan that is looked up
NPU_API void npu_get_floor(npu_floor *floor);
NPU_API void npu_set_mode(npu_mode mode);
// While it only compiles, ggml's CPU computes each model's first batch, to find the scales that it needs.
NPU_API void npu_set_learning(bool learns);
NPU_API void npu_set_progress(npu_progress callback);
// Drops the compiler's remarks, for a caller that compiles hundreds of small graphs.
NPU_API void npu_set_quiet(bool is_quiet);

// Says that a person is waiting for answers, so that GGML_NPU_COMPILE=auto need not wait for the compiler.
NPU_API void npu_set_chat(bool is_chat);

// With a handler, failures inside ggml's calls go to it and not to stderr.
NPU_API void npu_set_error_handler(void (*handler)(const char *message));

// For explaining. These get ggml's tensors: each node that is refused, and the nodes of each split.
NPU_API void npu_watch(void (*on_refusal)(const void *node, const char *reason),
                       void (*on_split)(const void *nodes, int count));

// Bundles and checks.

// What the first run's check makes of one result. check/difference.h explains the arguments.
NPU_API npu_status npu_measure_error(const float *actual, const float *expected, int64_t rows, int64_t length,
                                     int64_t tokens, int bits, bool is_fp16, bool forgives, double *error);

typedef struct {
    uint64_t soc, vtcm_mb, architecture, has_fastrpc, has_skeleton;
} npu_chip;

// Starts QNN-HTP, and fills in what it found even if that fails.
NPU_API npu_status npu_describe_chip(npu_chip *chip);
NPU_API npu_status npu_check_entry(const char *path);
// Fails if the cache folder is a bundle that does not suit the device. `forms` says what it holds.
NPU_API npu_status npu_open_bundle(const char **forms);
// Compiles a request that a miss saved, into the open bundle. It finds its constants among `weights`.
NPU_API npu_status npu_add_request(const char *path, const npu_bytes *weights, size_t count);

// The Python library. Call npu_configure first. A `kind` is "htp", "cpu" or "gpu".

NPU_API npu_status npu_describe_device(const char *kind, uint32_t *soc, uint32_t *vtcm_mb);
// Puts a question of wire.h to the compiler, and hands its answer to `take`. Another thread may cancel.
NPU_API npu_status npu_ask_compiler(const char *kind, int question, const void *data, size_t size,
                                    const _Atomic bool *cancelled, void (*take)(int, const void *, size_t));
NPU_API const char *npu_qnn_folder(void);

// Memory that the device shares if it can. Otherwise `file` is -1.
NPU_API npu_status npu_alloc(const char *kind, size_t size, void **data, int *file);
NPU_API void npu_free(void *data, size_t size, int file);

typedef struct npu_model npu_model; // a loaded context binary
typedef struct npu_graph npu_graph; // one of its graphs, which lasts until the model closes

// Where one of a graph's tensors lies, from the innermost axis. Strides are in bytes.
typedef struct {
    void *data;
    int64_t lengths[4], strides[4];
    int64_t in_place; // QNN may write this output directly, so a failed run may change it
} npu_binding;

NPU_API npu_status npu_model_open(const char *kind, const void *binary, size_t size, npu_model **model);
// `tensors` are QNN's own structures, inputs first. What they point at must outlive the model.
// `dense` says how QNN lays out each of them.
NPU_API npu_status npu_model_graph(npu_model *model, const char *name, const void *tensors,
                                   const npu_binding *dense, size_t count, npu_graph **graph);
NPU_API npu_status npu_graph_run(npu_graph *graph, const npu_binding *bindings);
NPU_API void npu_model_close(npu_model *model);
