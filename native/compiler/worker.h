// The compiler: Python child processes, started when first needed. Any thread may ask them.
#pragma once

#include "runtime/runtime.h"

typedef struct {
    npu_digest digest;
    npu_bytes bytes;
} npu_constant;

typedef struct {
    npu_runtime *runtime; // of which only the settings and the atomic counters are used
    os_mutex lock;
    os_child idle[DEVICE_AUTO], idle_yielding[DEVICE_AUTO]; // a process cannot take its priority back
    size_t busy, most_busy; // the second is 0 until the NPU has run out of sessions
} npu_workers;

typedef struct {
    uint64_t kind; // a FRAME_
    npu_bytes body;
    const npu_constant *constants; // that the compiler may ask for
    size_t constant_count;
    const _Atomic bool *cancelled; // or NULL
    bool yields;                   // nobody waits for it, so the host's own work comes first
} npu_question;

// `answer` gets a result, or a refusal's text, which the caller frees.
npu_status worker_ask(npu_workers *workers, const npu_device *device, npu_question question, npu_buffer *answer,
                      bool *is_refusal);
// Ends those that are idle. In a forked child, it leaves them to the parent.
void workers_stop(npu_workers *workers);
