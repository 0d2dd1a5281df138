// Gives a compile request its plan: from memory, else from the cache or a bundle, else from the compiler.
#include "compiler/identity.h"
#include "compiler/loading.h"
#include "compiler/waiting.h"
#include "runtime/resident.h"

static bool includes(const npu_keys *keys, npu_digest key) {
    for (size_t i = 0; i < keys->count; i++)
        if (npu_same(keys->items[i], key)) return true;
    return false;
}

static void remember(npu_keys *keys, npu_digest key) {
    if (!includes(keys, key) && !NPU_RESERVE(*keys, keys->count + 1)) keys->items[keys->count++] = key;
}

bool provider_knows(npu_provider *provider, npu_digest key) {
    return resident_find(provider->runtime, key) || includes(&provider->begun, key) || loading_has_plan(provider, key);
}

static npu_status give_up(npu_provider *provider, npu_digest key, npu_status why) {
    if (why) npu_note("%s ggml's CPU goes on computing that graph.", why->message);
    remember(&provider->hopeless, key);
    return npu_fail_as(NPU_PENDING, "it cannot be compiled");
}

static npu_status start_task(npu_provider *provider, const npu_order *request, npu_digest useless) {
    NPU_TRY(identity_confirm(provider));
    return task_start(&provider->tasks, provider->identity, request, useless, false);
}

npu_status provider_plan(npu_provider *provider, const npu_order *request, provider_patience patience, npu_abort abort,
                         npu_plan **plan) {
    npu_runtime *runtime = provider->runtime;
    npu_digest key = request->name.key;
    if (provider->cache.bundle.role == BUNDLE_READING) patience = PROVIDE_STORED;
    bool in_background = patience == PROVIDE_BACKGROUND;
    *plan = resident_find(runtime, key);
    if (*plan && plan_is_loaded(runtime, *plan, &request->want)) {
        (*plan)->name.runner = request->name.runner;
        return NPU_OK;
    }
    if (in_background && includes(&provider->hopeless, key)) return give_up(provider, key, NULL);

    for (size_t tasks = 0;; tasks++) {
        task_report report;
        npu_status status = task_poll(&provider->tasks, key, false, &report);
        if (npu_is(status, NPU_PENDING) && patience == PROVIDE_WAITING)
            status = waiting_for(runtime, &provider->tasks, key, abort);
        if (status && in_background && status->code != NPU_PENDING) return give_up(provider, key, status);
        NPU_TRY(status);

        npu_digest useless = {0};
        uint64_t start = os_now_us();
        status = loading_load(provider, request, plan, &useless);
        runtime->counters.load_us += os_now_us() - start;
        if (!npu_is(status, NPU_MISSING) || patience == PROVIDE_STORED) return status;
        // Each task but the first two replaces a damaged shard.
        if (tasks > 2 + (*plan ? (*plan)->shard_count : 0))
            return npu_fail(
                "compiled graphs keep vanishing from %s. Raise GGML_NPU_CACHE_MB, or choose another folder.",
                runtime->settings.cache);
        status = start_task(provider, request, useless);
        if (status) return in_background ? give_up(provider, key, status) : status;
        if (in_background) remember(&provider->begun, key);
    }
}

void provider_prepare(npu_provider *provider, const npu_order *request) {
    npu_digest key = request->name.key;
    task_report report;
    if (provider->cache.bundle.role || includes(&provider->begun, key) || resident_find(provider->runtime, key)) return;
    remember(&provider->begun, key);
    if (provider->certainty != IDENTITY_KNOWN) return;
    if (npu_is(task_poll(&provider->tasks, key, false, &report), NPU_PENDING)) return;
    task_start(&provider->tasks, provider->identity, request, (npu_digest){0}, true); // a failure will be met again
}

void provider_forget(npu_provider *provider, npu_bytes bytes) {
    tasks_cancel_readers(&provider->tasks, bytes);
    provider->begun.count = 0;
}
