// The registry, device and backend that ggml sees. Failures become ggml's statuses here.
#include <stdlib.h>
#include <string.h>

#include "backend/compute.h"
#include "backend/forward.h"
#include "backend/summary.h"
#include "backend/support.h"
#include "ggml/attach.h"
#include "ggml/usage.h"
#include "placement/experts.h"
#include "placement/free_memory.h"

// From 23 GiB, Ollama's default context is 32,768 tokens, whose KV cache an NPU cannot hold beside the weights.
#define MOST_REPORTED ((size_t)22 << 30)

// What ggml's one device holds.
static struct {
    npu_buffers buffers;
    npu_support support;
    npu_offered offered;
    bool refuses_experts;
    npu_signature *signatures;
    void (*tell_split)(const void *nodes, int count);
} plugin;

static ggml_registry registry;

static npu_device *npu(void) { return plugin.buffers.provider->cache.device; }

void npu_watch(void (*on_refusal)(const void *node, const char *reason), void (*on_split)(const void *nodes, int count)) {
    npu_runtime *runtime = runtime_enter();
    support_watch(&plugin.support, on_refusal);
    plugin.tell_split = on_split;
    runtime_leave(runtime);
}

// The backend

static uint8_t guid[16] = {'g', 'g', 'm', 'l', '-', 'n', 'p', 'u', 0x7c, 0x1e, 0x53, 0xa9, 0x04, 0xd6, 0x8b, 0x32};

static const char *backend_name(ggml_backend *backend) { return (void)backend, npu()->name; }

static void backend_free(ggml_backend *backend) {
    npu_runtime *runtime = runtime_enter();
    buffers_release(&plugin.buffers);
    runtime_leave(runtime);
    compute_free(backend->context);
    free(backend->context);
    free(backend);
}

static uint64_t time_elsewhere(const wire_stats *counters, const npu_runner *runner) {
    return counters->execute_us + counters->compile_us + counters->load_us + runner->cpu_us;
}

static int backend_compute(ggml_backend *backend, ggml_graph *graph) {
    npu_runtime *runtime = runtime_enter();
    wire_stats *counters = &runtime->counters;
    if (plugin.tell_split) plugin.tell_split(graph->nodes, graph->n_nodes);
    uint64_t start = os_now_us() - time_elsewhere(counters, backend->context);
    usage_infer(graph);
    npu_status status = compute_graph(backend->context, graph);
    int64_t own = (int64_t)(os_now_us() - time_elsewhere(counters, backend->context) - start);
    counters->splits++;
    counters->host_us += own > 0 ? (uint64_t)own : 0; // others may have run while this waited
    runtime_leave(runtime);
    if (!status || status->code == NPU_ABORTED) return status ? GGML_ABORTED : GGML_SUCCESS;
    runtime_report(runtime, status);
    return GGML_FAILED;
}

static void backend_set_abort(ggml_backend *backend, bool (*asks)(void *), void *state) {
    ((npu_runner *)backend->context)->chunks.abort = (npu_abort){asks, state};
}

static void backend_set_threads(ggml_backend *backend, int count) { ((npu_runner *)backend->context)->cpu.threads = count; }

// The device

static const char *device_name(ggml_device *d) { return (void)d, npu()->name; }
static const char *device_description(ggml_device *d) { return (void)d, npu()->description; }
// As a GPU, it gets llama.cpp's weights and KV cache, and a model becomes one split.
static int device_type(ggml_device *d) { return (void)d, GGML_DEVICE_GPU; }
static ggml_buffer_type *device_buffer_type(ggml_device *d) { return (void)d, (ggml_buffer_type *)&plugin.buffers; }

static void device_memory(ggml_device *d, size_t *free, size_t *total) {
    (void)d;
    npu_runtime *runtime = runtime_enter();
    free_memory_tell(&plugin.offered, runtime->provider, free, total);
    runtime_leave(runtime);
    if (*total > MOST_REPORTED) *total = MOST_REPORTED;
    if (*free > *total) *free = *total;
}

static void device_properties(ggml_device *d, ggml_device_properties *properties) {
    *properties = (ggml_device_properties){.name = npu()->name, .description = npu()->description, .type = device_type(d),
                                           .buffer_from_host_ptr = true, .mmap = true};
    device_memory(d, &properties->memory_free, &properties->memory_total);
}

static ggml_buffer *device_adopt(ggml_device *d, void *data, size_t size, size_t largest_tensor) {
    return (void)d, (void)largest_tensor, buffers_adopt(&plugin.buffers, data, size);
}

static ggml_backend *device_start_backend(ggml_device *d, const char *params) {
    (void)params;
    ggml_backend *backend = malloc(sizeof *backend);
    npu_runner *runner = calloc(1, sizeof *runner);
    if (!backend || !runner) return free(backend), free(runner), NULL;
    *backend = (ggml_backend){
        .guid = &guid, .name = backend_name, .free = backend_free, .compute = backend_compute, .device = d, .context = runner};
    runner->buffers = &plugin.buffers, runner->signatures = &plugin.signatures;
    runner->chunks.runtime = runtime_enter();
    buffers_retain(&plugin.buffers);
    runtime_leave(runner->chunks.runtime);
    return backend;
}

static bool device_supports_op(ggml_device *d, const ggml_tensor *node) {
    (void)d;
    npu_runtime *runtime = runtime_enter();
    bool supported = support_allows(&plugin.support, runtime->provider, node);
    supported = experts_take_biases(runtime->provider, node, supported, &plugin.refuses_experts);
    if (!supported) summary_add_refusal(node);
    if (supported) free_memory_count(&plugin.offered, runtime->provider, node);
    runtime_leave(runtime);
    return supported;
}

static bool device_supports_buffer_type(ggml_device *d, ggml_buffer_type *type) { return type == device_buffer_type(d); }

static ggml_device device = {
    .name = device_name,
    .description = device_description,
    .memory = device_memory,
    .type = device_type,
    .properties = device_properties,
    .start = device_start_backend,
    .buffer_type = device_buffer_type,
    .buffer_from_host_ptr = device_adopt,
    .supports_op = device_supports_op,
    .supports_buffer_type = device_supports_buffer_type,
    .registry = &registry,
};

// The registry

static const char *registry_name(ggml_registry *r) { return (void)r, "QNN"; }
static size_t registry_device_count(ggml_registry *r) { return (void)r, 1; }
static ggml_device *registry_device(ggml_registry *r, size_t index) { return (void)r, index ? NULL : &device; }

static void *registry_function(ggml_registry *r, const char *name) {
    (void)r;
    void (*function)(void) = !strcmp(name, "ggml_backend_set_abort_callback") ? (void (*)(void))backend_set_abort
                           : !strcmp(name, "ggml_backend_set_n_threads")      ? (void (*)(void))backend_set_threads : NULL;
    void *address;
    return memcpy(&address, &function, sizeof address), address;
}

static ggml_registry registry = {
    .name = registry_name,
    .device_count = registry_device_count,
    .device = registry_device,
    .function = registry_function,
};

static npu_status attach(npu_runtime *runtime, const void *caller) {
    npu_provider *provider;
    NPU_TRY(attach_to_host(caller));
    if (registry.api_version) return NPU_OK;
    NPU_TRY(provider_open(runtime, true, &provider));
    buffers_start(&plugin.buffers, provider, &device);
    registry.api_version = host.api_version;
    runtime->process = os_process_id();
    trace_open(&runtime->trace, runtime->settings.trace);
    return NPU_OK;
}

ggml_registry *npu_attach(const void *caller) {
    npu_runtime *runtime = runtime_enter();
    npu_status status = attach(runtime, caller);
    runtime_leave(runtime);
    if (status) runtime_report(runtime, status);
    return status ? NULL : &registry;
}

NPU_API ggml_registry *ggml_backend_init(void);

ggml_registry *ggml_backend_init(void) {
    npu_attach_function installed;
    npu_status status = forward_find(&installed);
    if (!status) return (installed ? installed : npu_attach)(__builtin_return_address(0));
    runtime_report(runtime_peek(), status);
    return NULL;
}
