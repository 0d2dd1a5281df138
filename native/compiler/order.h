// What a caller wants of the provider: some of the programs of a snapshot.
#pragma once

#include "compiler/worker.h"
#include "runtime/capacity.h"
#include "runtime/plan.h"

typedef struct {
    plan_name name;
    npu_want want;
    npu_bytes tensors;
    const npu_constant *constants; // they stay as they are until provider_forget is told of them
    size_t constant_count;
    npu_bytes seen; // what was learned of each tensor, if anything
    wire_scope scope;
    const void *signature; // if the scope has one
    uint64_t cache_size, cells;      // of the KV cache that it reads
    npu_demand others;               // what the process holds on the device besides
    const npu_memory *cache_memory;  // the shared allocations that the KV cache lies in; not for a task's thread
    size_t cache_memory_count;
} npu_order;
