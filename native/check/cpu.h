// Runs nodes of a split on ggml's own CPU backend, where their tensors lie.
#pragma once

#include "ggml/snapshot.h"

typedef struct {
    ggml_backend *backend; // made when first needed
    int threads;           // 0 unless the host has said
    bool unlocks;          // the runtime while it computes
    uint64_t us;           // for which it has done that
    NPU_LIST(void *) addresses;
} npu_cpu;

// The snapshot is of the graph's working nodes from `first` up to `end`.
npu_status cpu_compute(npu_cpu *cpu, const ggml_graph *graph, const npu_snapshot *s, size_t first, size_t end,
                       npu_abort abort);
// One node, whose tensors have their `data` and no buffer.
npu_status cpu_compute_node(npu_cpu *cpu, ggml_tensor *node, npu_abort abort);
void cpu_free(npu_cpu *cpu);
