#include "cache/cache.h"

#include <stdatomic.h>

#include "os/os.h"

npu_status cache_prepare(const npu_cache *cache, npu_digest key, const char *kind, char path[NPU_PATH_MAX]) {
    const char *folder = cache->settings->cache;
    return cache_file_path(folder, key, kind, path) ? os_make_folders(folder) : npu_fail("no usable path");
}

bool cache_has(const npu_cache *cache, npu_digest key, const char *kind) {
    char path[NPU_PATH_MAX];
    return cache_file_path(cache->settings->cache, key, kind, path) && os_touch(path);
}

void cache_reject(npu_cache *cache, npu_status why) {
    if (cache->bundle.role == BUNDLE_READING) NPU_FORMAT(cache->rejection, "%s", why->message);
    else npu_note("%s. Compiling it again.", why->message);
}

bool cache_open(npu_cache *cache, npu_digest key, const char *kind, cache_file *file) {
    char path[NPU_PATH_MAX];
    *file = (cache_file){0};
    if (!cache_file_path(cache->settings->cache, key, kind, path)) return false;
    npu_status status = cache_file_open(path, &key, file);
    if (status && file->exists) cache_reject(cache, status);
    return !status;
}

npu_status cache_cannot_write(npu_cache *cache, npu_status why) {
    const char *folder = cache->settings->cache;
    if (why && (cache->bundle.role || cache->settings->bundling))
        return npu_fail("cannot write to %s: %s. Make room, or choose another folder.", folder, why->message);
    if (why && !atomic_exchange(&cache->warned, true))
        npu_note("warning: cannot write to the cache %s (%s), so graphs will be compiled again next "
                 "time. Make room there, or set GGML_NPU_CACHE to another folder.", folder, why->message);
    return NPU_OK;
}

npu_status cache_store(const npu_cache *cache, npu_digest key, const char *kind, npu_bytes content) {
    char path[NPU_PATH_MAX];
    if (!cache->bundle.role && content.size > cache->settings->cache_mb << 20)
        return npu_fail("a graph is larger than GGML_NPU_CACHE_MB");
    NPU_TRY(cache_prepare(cache, key, kind, path));
    return cache_file_write(cache->device, path, key, content);
}

bool cache_claim(const npu_cache *cache, npu_digest key, int *lock) {
    char path[NPU_PATH_MAX];
    *lock = -1;
    return cache->bundle.role || cache_prepare(cache, (npu_digest){0}, CACHE_LOCK, path) || os_lock_slot(path, key.low, lock);
}
