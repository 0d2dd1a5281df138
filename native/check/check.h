// GGML_NPU_CHECK: compares each program's first run with ggml's CPU, and keeps the verdict.
#pragma once

#include "batch/chunks.h"
#include "check/cpu.h"

// What a batch would run.
typedef struct {
    npu_provider *provider;
    const npu_plan *plan;
    const signature_match *match;
} npu_batch;

// Whether it would run a program in a way that has no verdict yet.
bool check_is_due(const npu_batch *batch);
// Warns or fails if it would run a program that was found wrong.
npu_status check_recall(const npu_batch *batch);
// Calls `run` to compute the snapshot on the device, and judges that. So wrong results are written.
npu_status check_run(const npu_batch *batch, const npu_snapshot *s, npu_cpu *cpu, npu_abort abort,
                     npu_status (*run)(void *state), void *state);
