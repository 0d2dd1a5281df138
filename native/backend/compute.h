// Runs the splits that ggml hands to one backend.
#pragma once

#include "batch/chunks.h"
#include "check/cpu.h"
#include "ggml/scalars.h"

// One plan's share of a split.
typedef struct {
    npu_digest key;
    size_t first, count; // in the route's tensors
    size_t end;          // of its nodes in the split
    signature_match match;
    npu_floor floor;
    size_t cpu_nodes; // if it has no plan: see placement/experts.h. In the route they follow its tensors.
    bool is_scaled;
} npu_part;

// While ggml reuses a graph and no weight changes, a token follows this and needs no snapshot.
typedef struct {
    uint64_t uid, generation;
    NPU_LIST(npu_part) parts;
    tensor_list tensors;
    scalar_list scalars;
} npu_route;

typedef struct {
    npu_buffers *buffers;
    npu_signature **signatures; // which all runners share
    npu_snapshot snapshot;
    npu_chunks chunks;
    npu_cpu cpu;
    npu_route routes[256];
    npu_digest awaited; // the weights of what ggml's CPU began to stand in for
    bool is_on_cpu;
    uint64_t cpu_us;
} npu_runner;

npu_status compute_graph(npu_runner *runner, const ggml_graph *graph);
void compute_free(npu_runner *runner);
