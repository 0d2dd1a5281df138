#include "compute.h"

#include <string.h>

#include "../cache.h"
#include "../store.h"

// Support

// Set when the compiler could not answer, so that ggml's thousands of questions do not each start one.
static bool compiler_failed;

bool compute_supports(const npu_device *device, const ggml_tensor *node) {
    if (!host_computes(node)) return true;
    // ggml aborts if no backend takes an op whose result already lives in our buffer, as a KV cache
    // does. So we claim it, and if it really cannot run, the compute fails with the reason.
    if (root_of(node)->data && buffer_of(node)) return true;

    npu_digest identity = npu_hash(device->identity, settings.cpu_ops, strlen(settings.cpu_ops));
    bool supported;
    if (snapshot_node(node, identity)) return true;
    if (answers_find(identity, snapshot.key, &supported)) return supported;
    // Refusing for want of a compiler would move the model to the CPU in silence. Claiming the op
    // brings the failure to the first compute, which has a status to return.
    npu_request request = snapshot_request();
    if (compiler_failed || (compiler_failed = worker_supports(device, &request, &supported))) return true;
    answers_add(identity, snapshot.key, supported);
    return supported;
}

// Plans. While ggml reuses a graph and no weight changes, a token needs no snapshot.

typedef struct {
    npu_digest key;
    size_t first, count; // in the plan's tensors
} step;

typedef struct {
    uint64_t uid, generation;
    NPU_LIST(step) steps;
    tensor_list tensors;
} plan;

static plan plans[256];
static NPU_LIST(npu_span) spans;

static npu_status span_of(const ggml_tensor *const *tensors, size_t count, int32_t index) {
    return index >= 0 && (size_t)index < count ? buffer_span(tensors[index], &spans.items[index]) : NPU_OK;
}

static npu_status run(npu_executable *executable, const ggml_tensor *const *tensors, size_t count) {
    NPU_TRY(NPU_RESERVE(spans, count));
    for (size_t i = 0; i < executable->ports.count; i++) {
        const wire_port *port = &executable->ports.ports[i].wire;
        NPU_TRY(span_of(tensors, count, port->span));
        NPU_TRY(span_of(tensors, count, port->other));
    }
    npu_status status = executable_run(executable, spans.items, count);
    return status ? npu_fail("%s. That graph changed no tensor.", status) : NPU_OK;
}

static bool is_ready(const plan *plan, const ggml_graph *graph) {
    if (!graph->uid || plan->uid != graph->uid || plan->generation != buffer_generation) return false;
    for (size_t i = 0; i < plan->steps.count; i++)
        if (!store_find(plan->steps.items[i].key)) return false;
    return true;
}

static npu_status replay(const plan *plan) {
    for (size_t i = 0; i < plan->steps.count; i++) {
        const step *each = &plan->steps.items[i];
        NPU_TRY(run(store_find(each->key), plan->tensors.items + each->first, each->count));
    }
    return NPU_OK;
}

static npu_status add_step(plan *plan) {
    size_t first = plan->tensors.count, count = snapshot.tensors.count;
    NPU_TRY(NPU_RESERVE(plan->steps, plan->steps.count + 1));
    NPU_TRY(NPU_RESERVE(plan->tensors, first + count));
    plan->steps.items[plan->steps.count++] = (step){snapshot.key, first, count};
    memcpy(plan->tensors.items + first, snapshot.tensors.items, count * sizeof *plan->tensors.items);
    plan->tensors.count += count;
    return NPU_OK;
}

// Runs as many nodes from `first` as one QNN graph can hold, and says where it stopped.
static npu_status run_from(const npu_device *device, plan *plan, size_t first, size_t *end) {
    npu_executable *executable;
    for (;;) {
        NPU_TRY(snapshot_range(first, *end, device->identity));
        npu_request request = snapshot_request();
        NPU_TRY(store_fetch(device, snapshot.key, &request, snapshot.weights, &executable));
        if (!executable->cut) break;
        if (executable->cut >= *end - first) return npu_fail("a compiled graph is damaged. Clear the cache.");
        *end = first + executable->cut;
    }
    NPU_TRY(add_step(plan));
    return run(executable, snapshot.tensors.items, snapshot.tensors.count);
}

npu_status compute_graph(const npu_device *device, const ggml_graph *graph) {
    plan *plan = &plans[graph->uid % NPU_COUNT(plans)];
    if (is_ready(plan, graph)) return replay(plan);

    plan->uid = plan->steps.count = plan->tensors.count = 0;
    NPU_TRY(snapshot_survey(graph));
    for (size_t first = 0, count = snapshot.nodes.count, end; first < count; first = end) {
        end = count - first > settings.max_nodes ? first + settings.max_nodes : count;
        NPU_TRY(run_from(device, plan, first, &end));
    }
    compiler_failed = false;
    plan->uid = graph->uid;
    plan->generation = buffer_generation;
    return NPU_OK;
}
