#include "compiler/room.h"

#include <inttypes.h>

#define MB(bytes) (((bytes) + (1 << 20) - 1) >> 20)

enum {
    CELL_STEP = 256,
    // Only a compiled graph knows what it spills. A prefill's attention spills most, until it goes block by block.
    LEAST_SPILL = 32 << 20,
    SPILL_A_CELL = 16 << 10,
    MOST_SPILLING_CELLS = 8192,
};

npu_capacity room_capacity(const npu_cache *cache, npu_mode mode) {
    const npu_device *device = cache->device;
    const npu_bundle *bundle = &cache->bundle;
    bool is_for_another = bundle->role == BUNDLE_WRITING && bundle->label.for_hardware;
    is_for_another |= mode == NPU_PLAN_ONLY && device->is_htp && !device->has_fastrpc;
    return capacity_of(device, device->has_fastrpc || is_for_another,
                       !is_for_another && bundle->role != BUNDLE_WRITING);
}

static uint64_t spill_for(uint64_t cells) {
    return LEAST_SPILL + SPILL_A_CELL * (cells < MOST_SPILLING_CELLS ? cells : MOST_SPILLING_CELLS);
}

room_model room_model_of(const npu_order *order, const npu_plan *plan) {
    room_model model = {
        .all = {.caches = order->cache_size, .spill = spill_for(order->cells)},
        .layers = plan->wire.layers,
        .cells = order->cells,
    };
    for (size_t i = 0; i < plan->shard_count; i++) {
        uint64_t size = plan->is_wanted[i] ? plan->about[i].size : 0;
        model.all = demand_sum(model.all, (npu_demand){.graphs = size, .largest_shard = size});
    }
    model.head_size = plan->wire.head_size < model.all.graphs ? plan->wire.head_size : 0;
    return model;
}

// llama.cpp offloads the head first, and counts it as a layer.
uint64_t room_layers(const npu_capacity *capacity, const room_model *model, npu_demand others) {
    for (uint64_t count = model->layers + 1; model->layers && count; count--) {
        npu_demand some = model->all;
        some.graphs = model->head_size + (some.graphs - model->head_size) * (count - 1) / model->layers;
        some.caches = some.caches * (count - 1) / model->layers;
        if (some.largest_shard > some.graphs) some.largest_shard = some.graphs;
        if (capacity_holds(capacity, demand_sum(some, others))) return count;
    }
    return 0;
}

uint64_t room_cells(const npu_capacity *capacity, const room_model *model, npu_demand others) {
    for (uint64_t cells = model->cells / CELL_STEP * CELL_STEP; cells; cells -= CELL_STEP) {
        npu_demand some = model->all;
        some.caches = some.caches / model->cells * cells;
        some.spill = spill_for(cells);
        if (capacity_holds(capacity, demand_sum(some, others))) return cells;
    }
    return 0;
}

const char *room_advice(const npu_capacity *capacity, const room_model *model, npu_demand others, char text[128]) {
    if (!model->layers) return "Offload less of it, with -ngl.";
    uint64_t cells = room_cells(capacity, model, others);
    char context[48] = "";
    if (cells) NPU_FORMAT(context, "-c %" PRIu64 " or ", cells);
    npu_format(text, 128, "It would fit with %s-ngl %" PRIu64 ".", context, room_layers(capacity, model, others));
    return text;
}

npu_status room_check_device(const npu_cache *cache, const npu_order *order, const npu_plan *plan) {
    npu_capacity capacity = room_capacity(cache, NPU_RUN);
    room_model model = room_model_of(order, plan);
    npu_demand all = demand_sum(model.all, order->others);
    if (!model.all.graphs || capacity_holds(&capacity, all)) return NPU_OK;

    char limit[128], besides[96] = "";
    if (all.graphs > capacity.memory)
        NPU_FORMAT(limit, "this machine's memory has room for %" PRIu64 " MB of graphs", capacity.memory >> 20);
    else
        NPU_FORMAT(limit, "the NPU has %" PRIu64 " protection domains of %" PRIu64 " MB, each of which maps the cache",
                   capacity.domain_count, capacity.domain_size >> 20);
    if (order->others.graphs)
        NPU_FORMAT(besides, ", beside the %" PRIu64 " MB that are loaded",
                   MB(order->others.graphs + order->others.caches));
    return npu_fail_as(NPU_NO_ROOM,
                       "this model needs %" PRIu64 " MB for its graphs and %" PRIu64 " MB for its cache%s, and %s.",
                       MB(model.all.graphs), MB(model.all.caches), besides, limit);
}

npu_status room_check(const npu_cache *cache, const npu_order *order, npu_plan *plan, const bool *is_missing) {
    const npu_settings *settings = cache->settings;
    const wire_shard *largest = NULL;
    uint64_t to_write = 0;
    for (size_t i = 0; i < plan->shard_count; i++) {
        if (!is_missing[i]) continue;
        to_write += plan->about[i].size;
        if (!largest || plan->about[i].job_memory > largest->job_memory) largest = &plan->about[i];
    }

    size_t available, total;
    os_memory_size(&available, &total);
    if (largest && largest->job_memory > available)
        return npu_fail_as(NPU_NO_MEMORY,
                           "compiling one shard takes about %" PRIu64 " MB of memory, and %zu MB are free. "
                           "Free some, or set GGML_NPU_CONTEXT_MB to %" PRIu64 " for smaller shards.",
                           MB(largest->job_memory), available >> 20,
                           MB(largest->size * (available >> 20) / MB(largest->job_memory) / 2 + 1));

    // A lone shard that cannot be stored runs from memory, with a warning.
    char path[NPU_PATH_MAX], text[128];
    if (plan->shard_count < 2 && !cache->bundle.role) return NPU_OK;
    if (cache_prepare(cache, order->name.key, CACHE_PLAN, path)) return NPU_OK;
    npu_capacity disk = {.memory = os_disk_room(settings->cache)};
    if (to_write <= disk.memory) return NPU_OK;
    room_model model = room_model_of(order, plan);
    return npu_fail("this model's graphs need %" PRIu64 " MB more in %s, and %" PRIu64 " MB are free there. Make room, "
                    "or choose another folder. %s",
                    MB(to_write), settings->cache, disk.memory >> 20, room_advice(&disk, &model, (npu_demand){0}, text));
}
