// The interface of libggml-npu.so that Python sees. ggml sees only ggml_backend_init.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NPU_API __attribute__((visibility("default")))

// NPU_OK, or a sentence that stays valid until this thread's next failure.
typedef const char *npu_status;
#define NPU_OK NULL

typedef struct {
    uint64_t splits;          // graphs that ggml handed over
    uint64_t dispatches;      // QNN executions
    uint64_t compiles;        // QNN graphs finalised
    uint64_t loads;           // compiled graphs read from the disk cache
    uint64_t compiler_starts; // Python processes
    uint64_t registrations;   // mem handles made
    uint64_t bytes_copied;    // staged before a run or committed after it
    uint64_t host_us;         // in ggml's compute call, outside QNN, compiling and loading
    uint64_t execute_us;
    uint64_t compile_us;
    uint64_t load_us;
} npu_stats;

// Called several times a second while a graph compiles, then once with no stage.
// Returning true cancels the compilation.
typedef bool (*npu_progress)(const char *stage, double seconds);

// Reads the GGML_NPU_* variables. They are read for the last time when a device starts.
NPU_API npu_status npu_configure(void);
NPU_API const char *npu_cache_folder(void);

// Starts "htp", "cpu", "gpu", or with NULL the device that the settings choose.
NPU_API npu_status npu_start(const char *kind, const char **name, const char **description);

NPU_API void npu_get_stats(npu_stats *stats);
NPU_API void npu_set_progress(npu_progress callback);

// With a handler, failures inside ggml's calls go to it and not to stderr.
NPU_API void npu_set_error_handler(void (*handler)(const char *message));
