// GGML_NPU_CHECK: compares each program's first run with ggml's CPU.
#pragma once

#include "check/stand_in.h"
#include "check/verdicts.h"

npu_verdict check_verdict(const npu_batch *batch);
// For a batch that is not trusted. It calls `run` to compute it on the device, unless it is banned. If those
// results are wrong, ggml's CPU stands in.
npu_status check_run(const npu_batch *batch, npu_stand_in *cpu, npu_status (*run)(void *state), void *state);
