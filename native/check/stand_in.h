// ggml's CPU computes a part of a split in the device's place. Whatever the cause, it is counted and told.
#pragma once

#include "batch/signature.h"
#include "check/reference.h"

// One for each split.
typedef struct {
    npu_provider *provider;
    npu_cpu *backend;
    npu_abort abort;
    const ggml_graph *graph;
    // The part: the snapshot of the graph's working nodes from `first` up to `end`.
    const npu_snapshot *snapshot;
    const npu_signature *signature; // or NULL
    size_t first, end;
    bool has_stood_in; // for any part
} npu_stand_in;

// Counts the split, and tells `why` once for each `topic`. With GGML_NPU_CHECK=fail it fails with `why` instead.
npu_status stand_in_allow(npu_stand_in *it, npu_status why, npu_digest topic);
// Whether a value beyond this has been learned of the part.
bool stand_in_has_seen(const npu_stand_in *it, float magnitude);
// These two give up the runtime's lock meanwhile, so no plan that was found before them is still valid.
npu_status stand_in_compute(npu_stand_in *it);
// After a run has failed with NPU_OVERFLOW. It learns the scales that the model needs.
npu_status stand_in_for_overflow(npu_stand_in *it);
// Before a model is compiled ahead of use, unless something has been learned of it. It changes no tensor, and
// leaves the part's results in `reference`.
npu_status stand_in_to_learn(npu_stand_in *it, npu_reference *reference);
