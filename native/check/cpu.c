#include "check/cpu.h"

#include <stdlib.h>
#include <string.h>

#define FIND(cpu, name, pointer)                                                                    \
    do {                                                                                            \
        ggml_registry *registry = (cpu)->backend->device->registry;                                 \
        memcpy(&pointer, &(void *){registry->function ? registry->function(registry, name) : NULL}, \
               sizeof pointer);                                                                     \
    } while (0)

static npu_status prepare(npu_cpu *cpu, npu_abort abort) {
    if (!cpu->backend && host.backend_of_type) cpu->backend = host.backend_of_type(GGML_DEVICE_CPU, NULL);
    if (!cpu->backend) return npu_fail("this program's ggml has no CPU backend.");
    void (*set_threads)(ggml_backend *, int), (*set_abort)(ggml_backend *, bool (*)(void *), void *);
    FIND(cpu, "ggml_backend_set_n_threads", set_threads);
    FIND(cpu, "ggml_backend_set_abort_callback", set_abort);
    if (set_threads) set_threads(cpu->backend, cpu->threads ? cpu->threads : (int)os_core_count());
    if (set_abort) set_abort(cpu->backend, abort.asks, abort.state);
    return NPU_OK;
}

static npu_status status_of(int result) {
    if (result == GGML_ABORTED) return npu_fail_as(NPU_ABORTED, "the host aborted the run");
    return result ? npu_fail("ggml's CPU failed with status %d.", result) : NPU_OK;
}

static int compute(npu_cpu *cpu, ggml_graph *graph) {
    if (!cpu->unlocks) return cpu->backend->compute(cpu->backend, graph);
    uint64_t start = os_now_us();
    runtime_leave(runtime_peek());
    int result = cpu->backend->compute(cpu->backend, graph);
    runtime_enter();
    cpu->us += os_now_us() - start;
    return result;
}

npu_status cpu_compute(npu_cpu *cpu, const ggml_graph *graph, const npu_snapshot *s, size_t first, size_t end,
                       npu_abort abort) {
    NPU_TRY(prepare(cpu, abort));
    size_t count = s->tensors.count;
    ggml_tensor *const *tensors = (ggml_tensor *const *)s->tensors.items;
    NPU_TRY(NPU_RESERVE(cpu->addresses, 2 * count));
    void **given = cpu->addresses.items, **real = given + count;
    for (size_t i = 0; i < count; i++) {
        npu_span span;
        NPU_TRY(buffer_span(tensors[i], &span));
        given[i] = tensors[i]->data, real[i] = span.data;
    }
    // The CPU goes by `data`, which for shared memory is not where the bytes are.
    for (size_t i = 0; i < count; i++)
        if (real[i] != given[i]) tensors[i]->data = real[i];
    ggml_graph part = *graph;
    part.nodes = (ggml_tensor **)s->nodes.items + first, part.n_nodes = (int)(end - first), part.uid = 0;
    int result = compute(cpu, &part);
    for (size_t i = 0; i < count; i++)
        if (real[i] != given[i]) tensors[i]->data = given[i];
    return status_of(result);
}

npu_status cpu_compute_node(npu_cpu *cpu, ggml_tensor *node, npu_abort abort) {
    NPU_TRY(prepare(cpu, abort));
    ggml_device *device = cpu->backend->device;
    if (!device->supports_op(device, node)) return npu_fail("ggml's CPU lacks this form of %s.", host.op_name(node));
    return status_of(compute(cpu, &(ggml_graph){.size = 1, .n_nodes = 1, .nodes = &node}));
}

void cpu_free(npu_cpu *cpu) {
    if (cpu->backend) cpu->backend->free(cpu->backend);
    free(cpu->addresses.items);
}
