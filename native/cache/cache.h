// The cache folder: plans, shards and signatures. The compiler's threads use it too.
// Outside a bundle, whatever goes wrong here costs a warning and a compilation, never a failure.
#pragma once

#include "cache/bundle.h"
#include "cache/cache_file.h"

typedef struct {
    const npu_settings *settings;
    npu_device *device;
    npu_bundle bundle;
    char rejection[1024]; // in a bundle, where nothing can be compiled again: why a file was last of no use
    _Atomic bool warned;
} npu_cache;

// A `kind` is one of wire.h's CACHE_ suffixes. This also marks it as just used.
bool cache_has(const npu_cache *cache, npu_digest key, const char *kind);
bool cache_open(npu_cache *cache, npu_digest key, const char *kind, cache_file *file);
// Says that a file is of no use, and why.
void cache_reject(npu_cache *cache, npu_status why);
// Warns once that the cache is of no use. For `ggml-npu compile` that is a failure.
npu_status cache_cannot_write(npu_cache *cache, npu_status why);
// Its failure is for cache_cannot_write.
npu_status cache_store(const npu_cache *cache, npu_digest key, const char *kind, npu_bytes content);
// False while someone else compiles this key. Otherwise `lock` is for os_unlock_slot.
bool cache_claim(const npu_cache *cache, npu_digest key, int *lock);
// Makes the folder.
npu_status cache_prepare(const npu_cache *cache, npu_digest key, const char *kind, char path[NPU_PATH_MAX]);
