// Our buffer type. Every write passes through here, so it knows which weights have changed.
#pragma once

#include "compiler/provider.h"
#include "ggml/host.h"
#include "runtime/kv_layout.h"

typedef struct {
    union {
        ggml_short_buffer_type short_table;
        ggml_long_buffer_type long_table;
    } type; // first, so that ggml's pointer to it is one to this
    npu_provider *provider;
    uint64_t generation; // changes whenever a digest that was handed out stops being true
    size_t users;
} npu_buffers;

void buffers_start(npu_buffers *buffers, npu_provider *provider, ggml_device *owner);
// A buffer that is the host's own memory, such as llama.cpp's mapping of a model's file.
ggml_buffer *buffers_adopt(npu_buffers *buffers, void *data, size_t size);
// Compiled graphs leave memory when no buffer or backend is left that could use them.
void buffers_retain(npu_buffers *buffers);
void buffers_release(npu_buffers *buffers);

// What identifies the tensor's buffer, or NULL if the tensor is not in one of ours.
const void *buffer_of(const ggml_tensor *tensor);
int buffer_usage(const ggml_tensor *root);
// For a tensor in one of ours: whether its buffer was ever cleared, and marking one that was filled with no usage.
bool buffer_was_cleared(const ggml_tensor *root);
void buffer_holds_weights(const ggml_tensor *root);

// The allocation in which the bytes of a tensor in one of our buffers lie.
const npu_memory *buffer_memory(const ggml_tensor *root);

// Whether a tensor that the graph at hand does not write can be baked into it.
bool buffer_is_constant(const ggml_tensor *root);
npu_status buffer_digest(const ggml_tensor *root, npu_digest *digest);
npu_status buffer_graph_writes(const ggml_tensor *root);
// The tensor in ggml's own layout. Its bytes need not be at `tensor->data`.
npu_status buffer_span(const ggml_tensor *tensor, npu_span *span);
// One stream of a cache, `start` bytes into its root, as a span of channels, cells and heads in the wanted
// layout, whose `data` this fills in.
npu_status buffer_cache_span(const ggml_tensor *view, size_t start, kv_layout *wanted, npu_span *span);
// The layout of such a span, until anything else touches its bytes.
kv_layout *buffer_cache_layout(const ggml_tensor *view, const npu_span *span);
