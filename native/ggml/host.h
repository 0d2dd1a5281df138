// The ggml that loaded us. The plugin links against none, so that one build serves them all.
#pragma once

#include "base/base.h"
#include "ggml/abi.h"

typedef void (*host_encoder)(const float *from, void *to, int64_t count);

typedef struct {
    int api_version;
    size_t buffer_slots; // in a buffer's table, which grew with no new API version
    bool has_long_buffer_type;
    const char *(*version)(void);
    const char *(*op_name)(const ggml_tensor *); // "SILU" and "SWIGLU", not "UNARY" and "GLU"
    const char *(*op_family)(int op);
    const ggml_type_traits *(*type_traits)(int type);
    const ggml_cpu_traits *(*cpu_traits)(int type); // if ggml's CPU backend is there
    size_t (*nbytes)(const ggml_tensor *);
    size_t (*tensor_overhead)(void);
    size_t (*registry_count)(void);
    ggml_registry *(*registry_get)(size_t index);
    union {
        ggml_buffer *(*short_table)(ggml_buffer_type *, ggml_buffer_table, void *context, size_t size);
        ggml_buffer *(*long_table)(ggml_buffer_type *, ggml_long_buffer_table, void *context, size_t size);
    } buffer_init;
    ggml_buffer *(*cpu_buffer_from_ptr)(void *data, size_t size);
    ggml_buffer_type *(*buffer_type_of)(ggml_buffer *);
    void (*buffer_set_usage)(ggml_buffer *, int usage);
    void (*buffer_free)(ggml_buffer *);
    bool (*buffer_is_host)(ggml_buffer *);
    ggml_backend *(*backend_of_type)(int type, const char *params);
} ggml_host;

// A process has one ggml, and this does not change once it is attached.
extern ggml_host host;

const ggml_buffer_fields *host_buffer_fields(const ggml_buffer *buffer);
// The CPU backend's, which is faster than the reference and rounds ties differently.
host_encoder host_encoder_of(int type);
// False for leaves and views.
bool host_computes(const ggml_tensor *tensor);
// How many nodes of the whole graph read this one, or -1 if the graph does not know.
int host_use_count(const ggml_graph *graph, const ggml_tensor *tensor);

static inline const ggml_tensor *root_of(const ggml_tensor *tensor) {
    while (tensor->view_src) tensor = tensor->view_src;
    return tensor;
}
