// A compile request: some of the programs of a snapshot.
#pragma once

#include "compiler/worker.h"
#include "runtime/capacity.h"
#include "runtime/plan.h"

typedef enum { SEARCH_FOUND_NONE, SEARCH_FOUND_CUT, SEARCH_FOUND_SIGNATURE } search_result;

typedef struct npu_order {
    plan_name name;
    npu_want want;
    npu_bytes tensors;
    const npu_constant *constants; // they stay as they are until provider_forget is told of them
    size_t constant_count;
    npu_bytes seen; // what was learned of each tensor, if anything
    wire_scope scope;
    const void *signature;          // if the scope has one
    uint64_t cache_size, cells;     // of the KV cache that it reads
    npu_demand others;              // what the process holds on the device besides
    const npu_memory *cache_memory; // the shared allocations that the KV cache lies in; not for a task's thread
    size_t cache_memory_count;
    bool is_static;     // its batch cannot run in chunks, whatever signature it has
    bool may_be_stored; // nobody has looked for it in the cache

    // With `adopt`, the snapshot's signature is still to be found. The task asks for it, and calls this on its own
    // thread, to turn a request for static shapes into one for that signature.
    struct {
        search_result (*adopt)(struct npu_order *request, npu_bytes signature);
        npu_digest topology, key; // the latter is where to store it
    } search;
} npu_order;
