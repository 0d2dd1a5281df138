#include "runtime/resident.h"

#include <stdlib.h>

enum { MOST_PLANS = 1024, RECENT_COMMITS = 256 };

#define PLANS (runtime->resident.plans)
#define SHARDS (runtime->resident.shards)

npu_plan *resident_find(npu_runtime *runtime, npu_digest key) {
    for (size_t i = 0; i < PLANS.count; i++) {
        if (!npu_same(PLANS.items[i]->name.key, key)) continue;
        PLANS.items[i]->used = ++runtime->resident.clock;
        return PLANS.items[i];
    }
    return NULL;
}

size_t resident_size(const npu_runtime *runtime) {
    size_t total = 0;
    for (size_t i = 0; i < SHARDS.count; i++) total += SHARDS.items[i]->context.handle ? SHARDS.items[i]->size : 0;
    return total;
}

// Shards

static npu_status hold_shard(npu_runtime *runtime, npu_digest key, npu_shard **held) {
    size_t i = 0;
    while (i < SHARDS.count && !npu_same(SHARDS.items[i]->key, key)) i++;
    if (i == SHARDS.count) {
        NPU_TRY(NPU_RESERVE(SHARDS, i + 1));
        if (!(SHARDS.items[i] = calloc(1, sizeof(npu_shard)))) return npu_out_of_memory(sizeof(npu_shard));
        SHARDS.items[SHARDS.count++]->key = key;
    }
    (*held = SHARDS.items[i])->users++;
    return NPU_OK;
}

static void free_plan(npu_runtime *runtime, npu_plan *plan) {
    for (size_t i = 0; i < plan->shard_count && plan->shards[i]; i++) plan->shards[i]->users--;
    for (size_t i = SHARDS.count; i-- > 0;) {
        if (SHARDS.items[i]->users) continue;
        shard_unload(runtime->chosen, SHARDS.items[i]);
        free(SHARDS.items[i]);
        SHARDS.items[i] = SHARDS.items[--SHARDS.count];
    }
    plan_free(plan);
}

// Leaving

static void drop_at(npu_runtime *runtime, size_t index) {
    npu_plan *plan = PLANS.items[index];
    PLANS.items[index] = PLANS.items[--PLANS.count];
    free_plan(runtime, plan);
}

void resident_drop(npu_runtime *runtime, const void *owner) {
    for (size_t i = PLANS.count; i-- > 0;)
        if (!owner || PLANS.items[i]->name.owner == owner) drop_at(runtime, i);
}

void resident_drop_weights(npu_runtime *runtime, npu_digest weights) {
    for (size_t i = PLANS.count; i-- > 0;)
        if (npu_same(PLANS.items[i]->name.weights, weights)) drop_at(runtime, i);
}

// Whether it is the latest shape of a part of a model.
static bool is_latest(const npu_runtime *runtime, const npu_plan *plan) {
    if (!plan->name.owner) return false;
    for (size_t i = 0; i < PLANS.count; i++)
        if (npu_same(PLANS.items[i]->name.weights, plan->name.weights) && PLANS.items[i]->used > plan->used) return false;
    return true;
}

static bool is_running(const npu_runtime *runtime, const npu_plan *plan, const npu_plan *current) {
    return plan->name.runner == current->name.runner && is_latest(runtime, plan);
}

static npu_demand loaded_of(const npu_plan *plan) {
    npu_demand demand = {0};
    for (size_t i = 0; i < plan->shard_count; i++) {
        const npu_shard *shard = plan->shards[i];
        if (!shard->context.handle) continue;
        demand = demand_sum(demand, (npu_demand){shard->size, shard->size, .spill = shard->context.spill_size});
    }
    return demand;
}

npu_demand resident_demand(const npu_runtime *runtime, npu_digest except) {
    npu_demand demand = {0};
    for (size_t i = 0; i < PLANS.count; i++) {
        const npu_plan *plan = PLANS.items[i];
        if (!npu_same(plan->name.weights, except) && is_latest(runtime, plan)) demand = demand_sum(demand, loaded_of(plan));
    }
    return demand;
}

npu_demand resident_other_splits(const npu_runtime *runtime, plan_name name, uint64_t *layers) {
    npu_demand demand = {0};
    *layers = 0;
    for (size_t i = 0; i < PLANS.count; i++) {
        const npu_plan *plan = PLANS.items[i];
        if (plan->name.runner != name.runner || npu_same(plan->name.weights, name.weights)) continue;
        if (!is_latest(runtime, plan) || !loaded_of(plan).graphs) continue;
        demand = demand_sum(demand, loaded_of(plan));
        *layers += plan->wire.layers;
    }
    return demand;
}

static bool drop_oldest(npu_runtime *runtime, const npu_plan *current, bool even_if_running) {
    size_t oldest = SIZE_MAX;
    for (size_t i = 0; i < PLANS.count; i++) {
        const npu_plan *plan = PLANS.items[i];
        if (plan != current && (oldest == SIZE_MAX || plan->used < PLANS.items[oldest]->used) &&
            (even_if_running || !is_running(runtime, plan, current)))
            oldest = i;
    }
    if (oldest != SIZE_MAX) drop_at(runtime, oldest);
    return oldest != SIZE_MAX;
}

// A growing context leaves its smaller graphs behind, each with a copy of the weights, so they go.
// But sequences of different lengths take turns: if one comes back soon, the others stay.
static void retire_family(npu_runtime *runtime, plan_name name) {
    npu_retired *retired = runtime->resident.retired;
    size_t room = NPU_COUNT(runtime->resident.retired);
    if (npu_same(name.family, (npu_digest){0})) return;
    for (size_t i = 0; i < room; i++)
        if (npu_same(retired[i].key, name.key) && runtime->commits - retired[i].commit < RECENT_COMMITS) return;
    for (size_t i = PLANS.count; i-- > 0;) {
        if (!npu_same(PLANS.items[i]->name.family, name.family)) continue;
        retired[runtime->resident.retirements++ % room] = (npu_retired){PLANS.items[i]->name.key, runtime->commits};
        drop_at(runtime, i);
    }
}

// Coming

static void tell_of_static_shapes(npu_runtime *runtime, const npu_plan *plan) {
    if (!plan->why_static[0]) return;
    NPU_FORMAT(runtime->why_static, "%s", plan->why_static);
    for (size_t i = 0; i < PLANS.count && !runtime->resident.warned_of_shapes && !runtime->is_quiet; i++) {
        if (runtime->mode != NPU_RUN || !npu_same(PLANS.items[i]->name.weights, plan->name.weights)) continue;
        npu_note("this model's graph is compiled again for each new length of prompt or context: %s.", plan->why_static);
        runtime->resident.warned_of_shapes = true;
    }
}

npu_status resident_add(npu_runtime *runtime, npu_plan *plan) {
    npu_status status = NPU_RESERVE(PLANS, PLANS.count + 1);
    for (size_t i = 0; !status && i < plan->shard_count; i++)
        status = hold_shard(runtime, plan->about[i].content, &plan->shards[i]);
    if (status) return free_plan(runtime, plan), status;
    for (size_t i = PLANS.count; i-- > 0;)
        if (npu_same(PLANS.items[i]->name.key, plan->name.key)) drop_at(runtime, i);
    retire_family(runtime, plan->name);
    tell_of_static_shapes(runtime, plan);
    if (PLANS.count == MOST_PLANS) drop_oldest(runtime, plan, true);
    plan->used = ++runtime->resident.clock;
    PLANS.items[PLANS.count++] = plan;
    return NPU_OK;
}

npu_status resident_load(npu_runtime *runtime, npu_plan *plan, size_t index, npu_bytes sections, npu_bytes binary) {
    size_t budget = runtime->mode == NPU_RUN ? runtime->settings.resident_mb << 20 : SIZE_MAX;
    while (resident_size(runtime) + binary.size > budget && drop_oldest(runtime, plan, false)) continue;
    if (resident_size(runtime) + binary.size > budget && !runtime->resident.warned) {
        npu_note("the running model's graphs take more than the %zu MB of GGML_NPU_RESIDENT_MB. They stay loaded, "
                 "or every token would load them again.", runtime->settings.resident_mb);
        runtime->resident.warned = true;
    }
    // The NPU's own memory can run out first, and QNN does not say how much a graph needs of it. If
    // twice its size is not enough, memory is not what it lacks.
    npu_status status;
    for (size_t before = resident_size(runtime);
         (status = shard_load(runtime, runtime->chosen, sections, binary, plan->shards[index]));) {
        size_t now = resident_size(runtime);
        if (status->code == NPU_RESTARTED || before - now >= 2 * binary.size) break;
        while (resident_size(runtime) == now && drop_oldest(runtime, plan, false)) continue;
        if (resident_size(runtime) == now) break;
    }
    return status;
}
