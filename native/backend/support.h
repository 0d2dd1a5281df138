// Answers whether an op can run, and tells whoever watches what is refused.
#pragma once

#include "backend/lengths.h"

typedef struct {
    npu_snapshot snapshot;
    npu_samples samples;
    void (*tell_refusal)(const void *node, const char *reason);
    NPU_LIST(struct support_refusal) refusals; // while there is a watcher, since the disk keeps only yes or no
} npu_support;

bool support_allows(npu_support *support, npu_provider *provider, const ggml_tensor *node);
void support_watch(npu_support *support, void (*on_refusal)(const void *node, const char *reason));
