#include "placement/free_memory.h"

#include <string.h>

#include "base/chips.h"
#include "compiler/room.h"
#include "ggml/buffer.h"
#include "qnn/handles.h"
#include "runtime/resident.h"

#define FIT_MARGIN ((uint64_t)1 << 30)    // which --fit leaves free
#define LEAST_CACHE ((uint64_t)768 << 20) // for the 4,096 cells that --fit keeps before it gives up layers
#define USUAL_SHARD ((uint64_t)256 << 20)
#define USUAL_SPILL ((uint64_t)160 << 20)

// By ggml's type. One that is not listed is not packed.
static const struct {
    float packed, int4;
} BITS[] = {
#include "base/weight_bits.h"
};

static double compiled_bits(const npu_provider *provider, size_t type) {
    const npu_device *device = provider->cache.device;
    const npu_soc *chip = chips_numbered(device->soc);
    bool packs = type < NPU_COUNT(BITS) && BITS[type].packed > 0;
    if (!device->is_htp) return 32;
    switch (provider->cache.settings->weights) {
    case WEIGHTS_INT4:
        return packs ? BITS[type].int4 : 8;
    case WEIGHTS_INT8:
        return 8;
    case WEIGHTS_PACKED:
        return packs && (!chip || chip->packs_weights) ? BITS[type].packed : 16;
    default:
        return 16;
    }
}

void free_memory_count(npu_offered *offered, const npu_provider *provider, const ggml_tensor *node) {
    const ggml_tensor *matrix = node->src[0];
    if (!matrix || !matrix->buffer || matrix->data || matrix->view_src || matrix->op != GGML_OP_NONE) return;
    if (buffer_usage(matrix) == GGML_USAGE_WEIGHTS || strncmp(host.op_name(node), "MUL_MAT", strlen("MUL_MAT"))) return;
    if (offered->was_told) *offered = (npu_offered){0};
    double count = (double)(matrix->ne[0] * matrix->ne[1] * matrix->ne[2] * matrix->ne[3]);
    offered->stored += host.nbytes(matrix);
    offered->compiled += (uint64_t)(count * compiled_bits(provider, (size_t)matrix->type) / 8);
}

// What --fit may give out, if `room` must hold the compiled weights and so many copies of the cache.
static uint64_t in_stored_bytes(const npu_offered *offered, uint64_t room, uint64_t copies, uint64_t least_cache) {
    uint64_t need = offered->compiled + copies * least_cache;
    if (need <= room) return offered->stored + (room - offered->compiled) / copies;
    return (uint64_t)((double)offered->stored * (double)room / (double)need);
}

// A further domain may fail to open, so a longer context alone does not get one.
static uint64_t free_on_npu(npu_offered offered, const npu_provider *provider, const npu_capacity *capacity) {
    npu_demand others = resident_demand(provider->runtime, (npu_digest){0});
    others.caches = handles_mapped_size(provider->cache.device, NULL, 0);
    if (capacity->maps_far)
        return offered.stored + (capacity->domain_size > others.caches ? capacity->domain_size - others.caches : 0);

    npu_demand fixed = demand_sum(others, (npu_demand){.largest_shard = USUAL_SHARD, .spill = USUAL_SPILL});
    uint64_t domains =
        capacity_domains_for(capacity, demand_sum(fixed, (npu_demand){offered.compiled, .caches = LEAST_CACHE}));
    if (domains > capacity->domain_count) domains = capacity->domain_count;
    uint64_t room = capacity_for_graphs(capacity, fixed, domains);
    return in_stored_bytes(&offered, room > others.graphs ? room - others.graphs : 0, domains, LEAST_CACHE);
}

void free_memory_tell(npu_offered *offered, const npu_provider *provider, size_t *free, size_t *total) {
    npu_capacity capacity = room_capacity(&provider->cache, NPU_RUN);
    size_t available, job = (size_t)WIRE_JOB_MB << 20;
    os_memory_size(&available, total);
    available = available > 2 * job ? available - job : available / 2;
    uint64_t margin = available < FIT_MARGIN ? available : FIT_MARGIN;
    uint64_t room = available - margin < capacity.memory ? available - margin : capacity.memory;

    // The compiled weights take the place of the file's pages.
    uint64_t usable = in_stored_bytes(offered, room, 1, 0);
    uint64_t on_npu = capacity.domain_count ? free_on_npu(*offered, provider, &capacity) : UINT64_MAX;
    *free = (size_t)(margin + (usable < on_npu ? usable : on_npu));
    offered->was_told = true;
}
