// The memory that ggml is told is free. llama.cpp's --fit counts a weight as its file has it, but the device holds
// the compiled one, so the figure depends on the model that is being fitted.
#pragma once

#include "compiler/provider.h"
#include "ggml/host.h"

// The bytes of the matrices that were last offered to the device.
typedef struct {
    uint64_t stored, compiled;
    bool was_told; // so the next matrix is of another load
} npu_offered;

// For each node that the device claims. As it loads a weight, llama.cpp tries it in a node of its own.
void free_memory_count(npu_offered *offered, const npu_provider *provider, const ggml_tensor *node);
void free_memory_tell(npu_offered *offered, const npu_provider *provider, size_t *free, size_t *total);
