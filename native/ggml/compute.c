#include "compute.h"

#include <string.h>

#include "../cache.h"
#include "../store.h"
#include "../trace.h"
#include "chunks.h"
#include "watch.h"

// Support

// Set when the compiler could not answer, so that ggml's thousands of questions do not each start one.
static bool compiler_failed;

bool compute_supports(const npu_device *device, const ggml_tensor *node) {
    if (!host_computes(node) || !host.nbytes(node)) return true;
    // ggml aborts if no backend takes an op whose result already lives in our buffer, as a KV cache
    // does. So we claim it, and if it really cannot run, the compute fails with the reason.
    if (root_of(node)->data && buffer_of(node)) return true;

    npu_digest identity = npu_hash(device->identity, settings.cpu_ops, strlen(settings.cpu_ops));
    bool supported;
    if (snapshot_node(node, identity)) return true;
    bool is_known = answers_find(identity, snapshot.key, &supported);
    if (is_known && (supported || watch_known_refusal(node, snapshot.key))) return supported;
    // Refusing for want of a compiler would move the model to the CPU in silence. Claiming the op
    // brings the failure to the first compute, which has a status to return.
    npu_request request = snapshot_request();
    char *refusal;
    if (compiler_failed || (compiler_failed = worker_supports(device, &request, &refusal))) return true;
    supported = !refusal;
    if (!is_known) answers_add(identity, snapshot.key, supported);
    if (refusal) watch_new_refusal(node, snapshot.key, refusal);
    return supported;
}

// Plans. While ggml reuses a graph and no weight changes, a token needs no snapshot.

// One executable's share of a split.
typedef struct {
    npu_digest key;
    size_t first, count; // in the plan's tensors
    step_match match;    // its step is NULL if it was compiled for these very shapes
    npu_floor floor;
} part;

typedef struct {
    uint64_t uid, generation;
    NPU_LIST(part) parts;
    tensor_list tensors;
} plan;

static plan plans[256];
static npu_floor total_floor;

void npu_get_floor(npu_floor *floor) {
    os_lock();
    *floor = total_floor;
    os_unlock();
}

static npu_status run_exact(npu_program *program, const ggml_tensor *const *tensors, size_t count) {
    static NPU_LIST(npu_span) spans;
    NPU_TRY(NPU_RESERVE(spans, count));
    for (size_t i = 0; i < 2 * program->ports.count; i++) {
        const wire_port *port = &program->ports.ports[i / 2].wire;
        int32_t index = i % 2 ? port->other : port->span;
        if (index >= 0 && (size_t)index < count) NPU_TRY(buffer_span(tensors[index], &spans.items[index]));
    }
    return program_run(program, spans.items, count);
}

static npu_status run(const plan *plan, const part *part) {
    npu_executable *executable = store_find(part->key);
    const ggml_tensor *const *tensors = plan->tensors.items + part->first;
    npu_status status = NPU_OK;
    total_floor.weights += part->floor.weights;
    total_floor.caches += part->floor.caches;
    if (part->match.step) status = chunks_run(&part->match, executable, tensors);
    else if (executable->count) status = run_exact(executable->programs, tensors, part->count);
    return status ? npu_fail("%s. That run changed no tensor.", status) : NPU_OK;
}

static bool is_ready(const plan *plan, const ggml_graph *graph) {
    if (!graph->uid || plan->uid != graph->uid || plan->generation != buffer_generation) return false;
    for (const part *each = plan->parts.items; each < plan->parts.items + plan->parts.count; each++) {
        if (!store_find(each->key)) return false;
        if (each->match.step && !chunks_allow(&each->match, plan->tensors.items + each->first)) return false;
    }
    return true;
}

static npu_status add_part(plan *plan, npu_digest key, step_match match) {
    size_t first = plan->tensors.count, count = snapshot.tensors.count;
    NPU_TRY(NPU_RESERVE(plan->parts, plan->parts.count + 1));
    NPU_TRY(NPU_RESERVE(plan->tensors, first + count));
    plan->parts.items[plan->parts.count++] = (part){key, first, count, match, snapshot.floor};
    memcpy(plan->tensors.items + first, snapshot.tensors.items, count * sizeof *plan->tensors.items);
    plan->tensors.count += count;
    return NPU_OK;
}

// Gets the graphs for the snapshot's step, if it is one.
static npu_status fetch_step(const npu_device *device, bool may_compile, store_name *name, step_match *match,
                             npu_executable **executable) {
    NPU_TRY(step_find(device, may_compile, match));
    if (match->step && !chunks_allow(match, snapshot.tensors.items)) match->step = NULL;
    if (!match->step) return NPU_OK;
    npu_request request = snapshot_request();
    request.scope = match->scope;
    request.scope.for_hardware = device->is_htp && (OS_CAN_HAVE_NPU || executable_mode != NPU_RUN);
    request.step = match->step->wire;
    name->family = npu_hash(match->step->digest, &snapshot.weights_digest, sizeof(npu_digest));
    name->family = npu_hash(name->family, &request.scope.many_outputs, sizeof request.scope.many_outputs);
    name->key = npu_hash(name->family, &request.scope, sizeof request.scope);
    *executable = store_load(device, *name);
    return *executable ? NPU_OK : store_compile(device, *name, &request, executable);
}

static npu_status fetch(const npu_device *device, store_name *name, step_match *match,
                        npu_executable **executable) {
    *name = (store_name){.key = snapshot.key, .owner = snapshot.weights};
    *executable = NULL;
    NPU_TRY(fetch_step(device, false, name, match, executable));
    if (*executable || (*executable = store_load(device, *name))) return NPU_OK;
    NPU_TRY(fetch_step(device, true, name, match, executable));
    npu_request request = snapshot_request();
    return *executable ? NPU_OK : store_compile(device, *name, &request, executable);
}

// Runs as many nodes from `first` as one executable can hold, and says where it stopped.
static npu_status run_from(const npu_device *device, plan *plan, size_t first, size_t *end) {
    store_name name;
    step_match match;
    for (npu_executable *executable;;) {
        NPU_TRY(snapshot_range(first, *end, device->identity));
        NPU_TRY(fetch(device, &name, &match, &executable));
        if (!executable->cut) break;
        if (executable->cut >= *end - first) return npu_fail("a compiled graph is damaged. Clear the cache.");
        *end = first + executable->cut;
    }
    NPU_TRY(add_part(plan, name.key, match));
    return run(plan, &plan->parts.items[plan->parts.count - 1]);
}

static npu_status run_graph(const npu_device *device, const ggml_graph *graph) {
    plan *plan = &plans[graph->uid % NPU_COUNT(plans)];
    if (is_ready(plan, graph)) {
        for (size_t i = 0; i < plan->parts.count; i++) NPU_TRY(run(plan, &plan->parts.items[i]));
        return NPU_OK;
    }

    plan->uid = plan->parts.count = plan->tensors.count = 0;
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

npu_status compute_graph(const npu_device *device, const ggml_graph *graph) {
    watch_split(graph);
    if (executable_mode == NPU_SKIP) return NPU_OK;
    uint64_t start = trace_now();
    npu_status status = run_graph(device, graph);
    trace_span("split", start);
    return status;
}
