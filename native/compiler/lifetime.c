// Makes the process's plan cache, opens it for a device, and ends it.
#include <stdlib.h>

#include "compiler/identity.h"

// The tasks' threads are the parent's, so their memory is left alone.
static void after_fork(void) {
    npu_tasks *tasks = &runtime_peek()->provider->tasks;
    workers_stop(&tasks->workers);
    *tasks = (npu_tasks){.cache = tasks->cache, .workers.runtime = tasks->workers.runtime};
    os_mutex_init(&tasks->workers.lock);
}

OS_AT_EXIT(end) {
    npu_provider *provider = runtime_peek()->provider;
    if (!provider) return;
    provider_forget(provider, (npu_bytes){NULL, SIZE_MAX});
    workers_stop(&provider->tasks.workers);
    tasks_tell_unfinished(&provider->tasks);
}

npu_status provider_of(npu_runtime *runtime, npu_provider **found) {
    *found = runtime->provider;
    if (*found) return NPU_OK;
    npu_provider *provider = calloc(1, sizeof *provider);
    if (!provider) return npu_out_of_memory(sizeof *provider);
    provider->runtime = runtime;
    provider->cache.settings = &runtime->settings;
    provider->answers.cache = &provider->cache;
    provider->tasks.cache = &provider->cache;
    provider->tasks.workers.runtime = runtime;
    os_mutex_init(&provider->tasks.workers.lock);
    runtime->provider = provider;
    os_after_fork(after_fork);
    *found = provider;
    return NPU_OK;
}

static npu_status open_bundle_to_write(npu_provider *provider) {
    npu_cache *cache = &provider->cache;
    cache->bundle.role = BUNDLE_WRITING;
    provider->runtime->mode = NPU_COMPILE_ONLY;
    NPU_TRY(identity_confirm(provider));
    return bundle_open_to_write(&cache->bundle, cache->settings, cache->device, provider->identity);
}

static void open_any_bundle_to_read(npu_provider *provider) {
    npu_bundle *bundle = &provider->cache.bundle;
    bundle_open_to_read(bundle, &provider->runtime->settings, provider->cache.device);
    if (!bundle->role) return;
    provider->identity = bundle->label.identity;
    provider->certainty = IDENTITY_KNOWN;
}

npu_status provider_open(npu_runtime *runtime, bool says, npu_provider **opened) {
    npu_device *device;
    NPU_TRY(runtime_start(runtime, NULL, says, &device));
    NPU_TRY(provider_of(runtime, opened));
    if (runtime->chosen) return NPU_OK;
    npu_provider *provider = *opened;
    provider->cache.device = device;
    if (runtime->settings.bundling == BUNDLING_FOR_CACHE) {
        runtime->mode = NPU_COMPILE_ONLY;
    } else if (runtime->settings.bundling) {
        NPU_TRY(open_bundle_to_write(provider));
    } else {
        open_any_bundle_to_read(provider);
    }
    runtime->chosen = device;
    return NPU_OK;
}
