#include "placement/fit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "compiler/room.h"
#include "placement/layers.h"
#include "qnn/handles.h"
#include "runtime/resident.h"

enum { MOST_MARKS = 512, MOST_CACHE_BUFFERS = 16, SHARE_STEPS = 1024 };

// The first matrix that did not fit. It marks the same place in a prefill's graph and in a decode's.
typedef struct {
    const void *matrix;
    uint64_t cells; // of its context, since a smaller one may leave room
} mark;

// It is one allocation, which the provider frees when any weights go.
typedef struct npu_fit {
    mark marks[MOST_MARKS];
    size_t mark_count;
    char message[NPU_MESSAGE_MAX]; // of the first plan that did not fit
    room_model planned;
} npu_fit;

static npu_status fit_of(npu_provider *provider, npu_fit **fit) {
    if (!provider->fit) provider->fit = calloc(1, sizeof(npu_fit));
    *fit = provider->fit;
    return *fit ? NPU_OK : npu_out_of_memory(sizeof(npu_fit));
}

// What else the device holds

static size_t list_cache_memory(const npu_snapshot *s, npu_memory memory[MOST_CACHE_BUFFERS]) {
    size_t count = 0;
    for (size_t i = 0; i < s->tensors.count && count < MOST_CACHE_BUFFERS; i++) {
        const ggml_tensor *tensor = s->tensors.items[i];
        bool is_state = s->records.items[i].flags & TENSOR_PERSISTENT && s->records.items[i].flags & TENSOR_KEPT;
        if (!is_state || s->records.items[i].op[0] || !buffer_of(tensor)) continue;
        const npu_memory *found = buffer_memory(tensor);
        size_t place = 0;
        while (place < count && memory[place].data != found->data) place++;
        if (place == count && found->file >= 0) memory[count++] = *found;
    }
    return count;
}

static npu_demand others_than(npu_provider *provider, const npu_order *order) {
    npu_demand others = resident_demand(provider->runtime, order->name.weights);
    uint64_t mapped = handles_mapped_size(provider->cache.device, order->cache_memory, order->cache_memory_count);
    others.caches = mapped > order->cache_size ? mapped - order->cache_size : 0;
    return others;
}

// Cutting

// The first node that reads a matrix that did not fit, or SIZE_MAX.
static size_t first_marked(const npu_fit *fit, const npu_snapshot *s, uint64_t cells) {
    size_t first = SIZE_MAX;
    for (const mark *each = fit->marks; each < fit->marks + fit->mark_count; each++) {
        size_t node = each->cells == cells ? layers_first_reader(s, each->matrix) : SIZE_MAX;
        if (node < first) first = node;
    }
    return first;
}

static npu_status cut_before(const npu_fit *fit, const npu_snapshot *s, size_t node, size_t *cut) {
    NPU_TRY(layers_cut_before(s, node, cut));
    return *cut ? NPU_OK : npu_fail_as(NPU_NO_ROOM, "%s", fit->message);
}

static double share_that_fits(const npu_capacity *capacity, const room_model *model, npu_demand others) {
    for (uint64_t steps = SHARE_STEPS - 1; steps; steps--) {
        npu_demand some = model->all;
        some.graphs = some.graphs * steps / SHARE_STEPS;
        some.caches = some.caches * steps / SHARE_STEPS;
        if (capacity_holds(capacity, demand_sum(some, others))) return (double)steps / SHARE_STEPS;
    }
    return 0;
}

static uint64_t loaded_size(const npu_runtime *runtime, const npu_plan *plan) {
    uint64_t size = 0;
    for (size_t i = 0; i < plan->shard_count; i++)
        if (plan->is_wanted[i] && shard_is_loaded(runtime, plan->shards[i])) size += plan->about[i].size;
    return size;
}

// What the plan must fit into. If the device was expected to hold it, it has room for the shards that it took.
static npu_capacity room_for(npu_provider *provider, const npu_plan *plan, const room_model *model, npu_demand others) {
    npu_capacity capacity = room_capacity(&provider->cache, NPU_RUN);
    if (!capacity_holds(&capacity, demand_sum(model->all, others))) return capacity;
    return (npu_capacity){.memory = others.graphs + loaded_size(provider->runtime, plan)};
}

// The earlier splits of a model have layers that did fit. Its output matrix is still to come, so that gets one's room.
static void add_other_splits(const npu_runtime *runtime, plan_name name, room_model *model, npu_demand *others) {
    uint64_t layers;
    npu_demand splits = resident_other_splits(runtime, name, &layers);
    if (!layers) return;
    others->graphs -= splits.graphs;
    model->all = demand_sum(model->all, splits);
    model->layers += layers;
    model->cells = 0;
    if (model->head_size) return;
    model->head_size = model->all.graphs / model->layers;
    model->all.graphs += model->head_size;
}

static npu_status give_way(npu_provider *provider, const npu_snapshot *s, const npu_order *order, npu_status why,
                           size_t *cut) {
    npu_plan *plan = resident_find(provider->runtime, order->name.key);
    if (!plan) return why;
    plan_mark(plan, &order->want);
    room_model model = room_model_of(order, plan);
    npu_demand others = order->others;
    npu_capacity capacity = room_for(provider, plan, &model, others);
    // A bundle has no graphs for a part of the model.
    double share = provider->cache.bundle.role ? 0 : share_that_fits(&capacity, &model, others);

    char message[NPU_MESSAGE_MAX], advice[128];
    add_other_splits(provider->runtime, order->name, &model, &others);
    NPU_FORMAT(message, "%s %s", why->message, room_advice(&capacity, &model, others, advice));
    if (provider->cache.bundle.role == BUNDLE_WRITING) return npu_fail_as(NPU_NO_ROOM, "%s", message);

    npu_fit *fit;
    NPU_TRY(fit_of(provider, &fit));
    const void *matrix;
    NPU_TRY(layers_find_end(s, share, &matrix));
    if (!matrix || fit->mark_count == MOST_MARKS) return npu_fail_as(NPU_NO_ROOM, "%s", message);
    resident_drop_weights(provider->runtime, order->name.weights);
    if (!fit->mark_count) NPU_FORMAT(fit->message, "%s", message);
    fit->marks[fit->mark_count++] = (mark){matrix, order->cells};
    return cut_before(fit, s, layers_first_reader(s, matrix), cut);
}

// Explaining

static npu_status add_planned(npu_provider *provider, const npu_order *order, npu_plan *plan) {
    npu_fit *fit;
    NPU_TRY(fit_of(provider, &fit));
    plan_mark(plan, &(npu_want){.kind = WANT_FEW_OUTPUTS});
    room_model more = room_model_of(order, plan);
    fit->planned.all = demand_sum(fit->planned.all, more.all);
    fit->planned.head_size += more.head_size;
    fit->planned.layers += more.layers;
    if (more.cells > fit->planned.cells) fit->planned.cells = more.cells;
    return NPU_OK;
}

void npu_get_fit(wire_fit *report) {
    npu_runtime *runtime = runtime_enter();
    const npu_provider *provider = runtime->provider;
    room_model model = provider->fit ? provider->fit->planned : (room_model){0};
    npu_capacity capacity = room_capacity(&provider->cache, NPU_PLAN_ONLY);
    size_t available, total;
    os_memory_size(&available, &total);
    *report = (wire_fit){
        .graphs = model.all.graphs,
        .spill = capacity.domain_count ? model.all.spill : 0,
        .fits = capacity_holds(&capacity, model.all),
        .domains_needed = capacity_domains_for(&capacity, model.all),
        .domain_size = capacity.domain_size,
        .domain_count = capacity.domain_count,
        .maps_far = capacity.maps_far,
        .most_layers = room_layers(&capacity, &model, (npu_demand){0}),
        .most_cells = room_cells(&capacity, &model, (npu_demand){0}),
        .machine_memory = total,
    };
    runtime_leave(runtime);
}

npu_status fit_plan(npu_provider *provider, const npu_snapshot *s, npu_order *order, provider_patience patience,
                    npu_abort abort, npu_plan **plan, size_t *cut) {
    size_t marked = provider->fit ? first_marked(provider->fit, s, order->cells) : SIZE_MAX;
    if (marked != SIZE_MAX) return cut_before(provider->fit, s, marked, cut);

    npu_memory caches[MOST_CACHE_BUFFERS];
    order->cache_memory = caches;
    order->cache_memory_count = provider->cache.device->shares_memory ? list_cache_memory(s, caches) : 0;
    order->others = others_than(provider, order);
    npu_status status = provider_plan(provider, order, patience, abort, plan);
    order->cache_memory_count = 0;
    order->cache_memory = NULL;
    if (npu_is(status, NPU_NO_ROOM)) return give_way(provider, s, order, status, cut);
    NPU_TRY(status);
    *cut = (*plan)->wire.cut;
    bool is_explained = provider->runtime->mode == NPU_PLAN_ONLY && !*cut && !(*plan)->is_costed;
    return is_explained ? add_planned(provider, order, *plan) : NPU_OK;
}
