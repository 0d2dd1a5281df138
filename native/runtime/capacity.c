#include "runtime/capacity.h"

#include "base/chips.h"
#include "os/os.h"

enum { PLAINEST_CHIP = 60 }; // an unknown one is taken to have the limits of X Elite

npu_capacity capacity_of(const npu_device *device, bool is_npu, bool runs_here) {
    size_t available, total;
    os_memory_size(&available, &total);
    // What is free changes from run to run. So would the layers that fit, and they would be compiled again.
    npu_capacity capacity = {.memory = runs_here ? total / 4 * 3 : UINT64_MAX};
    if (!is_npu) return capacity;
    const npu_soc *chip = chips_numbered(device->soc);
    if (!chip) chip = chips_numbered(PLAINEST_CHIP);
    capacity.domain_size = (uint64_t)chip->domain_mb << 20;
    capacity.domain_count = chip->domains;
    capacity.maps_far = chip->maps_far;
    return capacity;
}

uint64_t capacity_for_graphs(const npu_capacity *capacity, npu_demand demand, uint64_t domains) {
    if (capacity->maps_far) return demand.caches < capacity->domain_size ? UINT64_MAX : 0;
    if (demand.caches + demand.spill + demand.largest_shard > capacity->domain_size) return 0;
    uint64_t each = capacity->domain_size - demand.caches - demand.spill;
    // The next domain opens when a shard does not fit, so nearly a shard's worth can stay unused.
    return each + (domains - 1) * (each - demand.largest_shard);
}

uint64_t capacity_domains_for(const npu_capacity *capacity, npu_demand demand) {
    uint64_t domains = 1;
    while (domains <= capacity->domain_count && demand.graphs > capacity_for_graphs(capacity, demand, domains))
        domains++;
    return domains;
}

bool capacity_holds(const npu_capacity *capacity, npu_demand demand) {
    if (demand.graphs > capacity->memory) return false;
    return !capacity->domain_count || capacity_domains_for(capacity, demand) <= capacity->domain_count;
}

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

npu_demand demand_sum(npu_demand a, npu_demand b) {
    return (npu_demand){
        .graphs = a.graphs + b.graphs,
        .largest_shard = larger(a.largest_shard, b.largest_shard),
        .caches = a.caches + b.caches,
        .spill = larger(a.spill, b.spill),
    };
}
