// The cache folder: compiled graphs, and the compiler's answers on single ops.
// Whatever goes wrong here costs a warning and a compilation, never a failure.
#pragma once

#include "qnn.h"

typedef struct {
    npu_bytes file, content;
} cache_entry;

// `kind` is "graph" or "step".
bool cache_open(npu_digest key, const char *kind, cache_entry *entry);
void cache_close(cache_entry *entry);
void cache_store(const npu_device *device, npu_digest key, const char *kind, npu_bytes content);

bool answers_find(npu_digest identity, npu_digest key, bool *answer);
void answers_add(npu_digest identity, npu_digest key, bool answer);
