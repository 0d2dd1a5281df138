// All that the plugin and the library keep in a process. One lock guards it, and is given up while
// a caller waits for the compiler.
#pragma once

#include "os/os.h"
#include "qnn/device.h"
#include "runtime/trace.h"

typedef struct {
    npu_digest key;
    uint64_t commit;
} npu_retired;

typedef struct {
    os_mutex lock;
    size_t holders;
    npu_settings settings; // fixed once a device has started
    npu_device devices[DEVICE_AUTO];
    npu_device *chosen; // the one that serves ggml, or NULL
    npu_mode mode;

    // What Python can ask for.
    wire_stats counters;
    _Atomic uint64_t compiles, compiler_starts; // these two grow on the compiler's threads
    wire_estimate estimated;
    npu_floor floor;
    wire_cost cost;
    wire_bucket last_bucket;
    char why_static[160]; // of the last plan that had a reason
    uint64_t commits;
    npu_trace trace;
    long process; // which writes GGML_NPU_STATS

    // What Python can set.
    npu_progress progress;
    void (*on_error)(const char *message);
    void (*on_width)(const void *tensor, int width);
    _Atomic bool is_quiet;
    bool learns; // see npu_set_learning

    struct { // see resident.h
        NPU_LIST(struct npu_plan *) plans;
        NPU_LIST(struct npu_shard *) shards;
        npu_retired retired[16];
        uint64_t clock, retirements;
        bool warned, warned_of_shapes;
    } resident;
    const struct npu_ports *overflowed; // of the run that has just failed with NPU_OVERFLOW, or NULL
    struct npu_lessons *lessons;        // see check/learned.h
    struct npu_provider *provider; // see compiler/provider.h
} npu_runtime;

// Locks the process's runtime. Only what ggml or Python call directly should need this.
npu_runtime *runtime_enter(void);
void runtime_leave(npu_runtime *runtime);
// Does a call that names `runtime` under the lock, and returns its status.
#define RETURN_LOCKED(call)                 \
    npu_runtime *runtime = runtime_enter(); \
    npu_status status_ = (call);            \
    runtime_leave(runtime);                 \
    return status_

// Without the lock, for the end of the process and for a forked child.
npu_runtime *runtime_peek(void);

npu_status runtime_configure(npu_runtime *runtime);
// Starts "htp", "cpu", "gpu", or with NULL the device that the settings choose. It `says` why.
npu_status runtime_start(npu_runtime *runtime, const char *word, bool says, npu_device **device);
wire_stats runtime_stats(const npu_runtime *runtime);
// Tells the user of a failure, unless it is the one that was told last.
void runtime_report(const npu_runtime *runtime, npu_status status);
