// One QNN context with its graphs. Plans share it.
#pragma once

#include "runtime/execute.h"

typedef struct npu_shard {
    npu_digest key;
    size_t users; // plans
    size_t size;  // of its context binary
    npu_context context;
    size_t graph_count; // 0 until it is first loaded
    wire_graph *wires;
    wire_end *ends;
    qnn_graph *graphs;
    qnn_tensor *tensors; // one for each end
    wire_bucket last;    // of the program that ran last
} npu_shard;

// Where nothing is executed, it is loaded without its context.
bool shard_is_loaded(const npu_runtime *runtime, const npu_shard *shard);
// Neither the sections nor the binary are needed afterwards.
npu_status shard_load(npu_runtime *runtime, npu_device *device, npu_bytes sections, npu_bytes binary, npu_shard *shard);
void shard_unload(npu_device *device, npu_shard *shard);
