// How much a device can hold. QNN puts each of its contexts into one of the NPU's protection domains, each of
// which has an address space of its own.
#pragma once

#include "qnn/device.h"

// In bytes.
typedef struct {
    uint64_t graphs; // compiled weights and op data
    uint64_t largest_shard;
    uint64_t caches; // each domain maps them all, since one graph can attend for every layer
    uint64_t spill;  // each domain has a spill-fill buffer of its own
} npu_demand;

typedef struct {
    uint64_t domain_size, domain_count; // both are 0 unless it is an NPU
    bool maps_far;                      // graphs and spill-fill buffers then lie outside the domain
    uint64_t memory;                    // the part of the machine's that graphs may take
} npu_capacity;

npu_capacity capacity_of(const npu_device *device, bool is_npu, bool runs_here);
// The fewest domains that hold it. There may not be so many.
uint64_t capacity_domains_for(const npu_capacity *capacity, npu_demand demand);
bool capacity_holds(const npu_capacity *capacity, npu_demand demand);
// What is left for graphs in so many domains, once the rest of the demand is met.
uint64_t capacity_for_graphs(const npu_capacity *capacity, npu_demand demand, uint64_t domains);

npu_demand demand_sum(npu_demand a, npu_demand b);
