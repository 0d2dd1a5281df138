// What ggml's CPU makes of a snapshot. It works on copies, so the device then gets the same inputs.
// Weights count as F32, since the CPU would otherwise round activations to suit them, and to fp16's range.
#pragma once

#include "check/cpu.h"

// Rows that the snapshot writes, and that someone outside it may read.
typedef struct {
    const ggml_tensor *node; // which gives their type and name
    int32_t root;            // in the snapshot
    int64_t length;          // of a row, in elements
    NPU_LIST(int64_t) offsets; // of each row in the root
    char *expected;
} reference_result;

typedef NPU_LIST(reference_result) npu_reference;

// It changes no tensor. The caller frees the reference even after a failure. Unless `seen` is NULL, it
// gets how large each of the snapshot's tensors was.
npu_status reference_compute(npu_cpu *cpu, const npu_snapshot *s, npu_abort abort, npu_reference *reference, wire_seen *seen);
// Writes its results into the tensors.
npu_status reference_commit(const npu_reference *reference);
size_t reference_row_size(const reference_result *result);
void reference_free(npu_reference *reference);
