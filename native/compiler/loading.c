#include "compiler/loading.h"

#include <stdlib.h>

#include "cache/format_2.h"
#include "compiler/room.h"
#include "qnn/handles.h"
#include "runtime/resident.h"

// The bytes of a plan or a shard, wherever they are.
typedef struct {
    npu_bytes sections, binary;
    bool is_fresh;     // this process compiled it, so compiling it again would not help
    npu_buffer memory; // holds the sections, unless the file does
    cache_file file;
} source;

static void close_source(source *from) {
    if (from->file.content.data) cache_file_close(&from->file);
    free(from->memory.items);
}

static npu_status missing(void) { return npu_fail_as(NPU_MISSING, "a compiled graph is missing"); }

static npu_status rejected(npu_provider *provider, npu_status why) {
    cache_reject(&provider->cache, npu_fail("a cached graph is of no use: %s", why->message));
    return missing();
}

static npu_status open_file(npu_provider *provider, npu_digest key, const char *kind, source *from) {
    cache_file file;
    if (!cache_open(&provider->cache, key, kind, &file)) return missing();
    from->file = file;
    from->sections = file.content;
    return NPU_OK;
}

static npu_status open_format_2(npu_provider *provider, npu_digest key, source *from) {
    NPU_TRY(open_file(provider, key, FORMAT_2_KIND, from));
    npu_status status = format_2_read(from->file.content, &from->memory, &from->binary);
    from->sections = (npu_bytes){from->memory.items, from->memory.count};
    return status ? rejected(provider, status) : NPU_OK;
}

// Close it even after a failure.
static npu_status open_source(npu_provider *provider, npu_digest key, const char *kind, source *from) {
    *from = (source){0};
    if (format_2_applies(&provider->cache)) return open_format_2(provider, key, from);
    npu_fresh fresh = {0};
    from->is_fresh = tasks_have_fresh(&provider->tasks, key, &fresh);
    from->memory = fresh.bytes;
    from->sections = (npu_bytes){from->memory.items, from->memory.count};
    if (!from->memory.items) NPU_TRY(open_file(provider, key, kind, from));
    from->binary = section_find(from->sections, SECTION_BINARY);
    return NPU_OK;
}

// Plans

bool loading_has_plan(const npu_provider *provider, npu_digest key) {
    return cache_has(&provider->cache, key, format_2_applies(&provider->cache) ? FORMAT_2_KIND : CACHE_PLAN);
}

static npu_status read_plan(npu_provider *provider, npu_digest key, npu_plan **plan) {
    source from;
    npu_status status = open_source(provider, key, CACHE_PLAN, &from);
    if (!status) {
        status = plan_read(provider->cache.device, provider->identity, from.sections, plan);
        if (status) status = rejected(provider, status);
    }
    close_source(&from);
    if (!status && format_2_applies(&provider->cache)) format_2_finish_plan(*plan, key);
    return status;
}

static npu_status find_plan(npu_provider *provider, plan_name name, npu_plan **found) {
    npu_plan *resident = resident_find(provider->runtime, name.key);
    *found = resident;
    if (resident && !tasks_have_fresh(&provider->tasks, name.key, NULL)) return NPU_OK;
    npu_plan *plan = NULL;
    NPU_TRY(read_plan(provider, name.key, &plan));
    if (resident && npu_same(resident->digest, plan->digest)) {
        plan_free(plan);
        return NPU_OK;
    }
    plan->name = name;
    npu_status status = resident_add(provider->runtime, plan);
    *found = status ? NULL : plan;
    return status;
}

// Shards

static npu_status load_failure(npu_provider *provider, const source *from, npu_status why) {
    if (why->code == NPU_RESTARTED || provider->cache.device->is_forked)
        return npu_fail_as(why->code, "%s.", why->message);
    if (why->code == NPU_NO_MEMORY) return npu_fail_as(NPU_NO_ROOM, "the device is full: %s.", why->message);
    if (!from->is_fresh) return rejected(provider, why);
    return npu_fail("a graph compiled, but %s. Offload fewer layers, or use a smaller batch.", why->message);
}

static npu_status load_shard(npu_provider *provider, const npu_order *request, npu_plan *plan, size_t index) {
    npu_runtime *runtime = provider->runtime;
    source from;
    npu_status status = open_source(provider, plan->about[index].content, CACHE_SHARD, &from);
    if (!status) {
        status = resident_load(runtime, plan, index, from.sections, from.binary);
        if (status) status = load_failure(provider, &from, status);
    }
    for (size_t i = 0; !status && runtime->mode == NPU_RUN && i < request->cache_memory_count; i++)
        handles_map(provider->cache.device, plan->shards[index]->context.handle, &request->cache_memory[i]);
    if (!status && !from.is_fresh) runtime->counters.loads += plan->shards[index]->graph_count;
    close_source(&from);
    return status;
}

static bool needs_loading(const npu_provider *provider, const npu_plan *plan, size_t index) {
    return plan->is_wanted[index] && !shard_is_loaded(provider->runtime, plan->shards[index]);
}

static bool is_compiled(npu_provider *provider, npu_digest key) {
    return cache_has(&provider->cache, key, CACHE_SHARD) || tasks_have_fresh(&provider->tasks, key, NULL);
}

// Loads none unless all are there, since the compiler may need the memory.
static npu_status load_wanted_shards(npu_provider *provider, const npu_order *request, npu_plan *plan,
                                     npu_digest *useless) {
    NPU_TRY(room_check_device(&provider->cache, request, plan));
    for (size_t i = 0; i < plan->shard_count; i++)
        if (needs_loading(provider, plan, i) && !is_compiled(provider, plan->about[i].content)) return missing();
    for (size_t i = 0; i < plan->shard_count; i++) {
        npu_status status = needs_loading(provider, plan, i) ? load_shard(provider, request, plan, i) : NPU_OK;
        if (!status) continue;
        *useless = plan->about[i].content;
        return status;
    }
    return NPU_OK;
}

npu_status loading_load(npu_provider *provider, const npu_order *request, npu_plan **found, npu_digest *useless) {
    NPU_TRY(find_plan(provider, request->name, found));
    npu_plan *plan = *found;
    plan->name.runner = request->name.runner;
    // Loading one can close another, which spilled into the buffer of one that had to go.
    for (size_t round = 0; !plan_is_loaded(provider->runtime, plan, &request->want); round++) {
        if (round > plan->shard_count)
            return npu_fail_as(NPU_NO_ROOM, "this model's graphs do not fit the NPU together.");
        NPU_TRY(load_wanted_shards(provider, request, plan, useless));
    }
    return NPU_OK;
}
