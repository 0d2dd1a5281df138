#include "backend/compute.h"

#include <stdlib.h>
#include <string.h>

#include "ggml/bounds.h"
#include "backend/bundle_request.h"
#include "check/check.h"
#include "placement/experts.h"
#include "runtime/resident.h"

// One call of compute_graph.
typedef struct {
    npu_runner *runner;
    npu_runtime *runtime;
    npu_provider *provider;
    const ggml_graph *graph;
    npu_route *route;
    size_t done;      // nodes whose results are committed
    npu_stand_in cpu;
    npu_reference sample; // of the part at hand, if ggml's CPU computed it to find its scales
    bool has_sampled;
} split;

typedef struct {
    split *split;
    const npu_part *part;
    const npu_plan *plan;
    bool is_complete;
} part_run;

static npu_status run_chunks(void *state) {
    part_run *run = state;
    const ggml_tensor *const *tensors = run->split->route->tensors.items + run->part->first;
    NPU_TRY(chunks_run(&run->split->runner->chunks, &run->part->match, run->plan, tensors, run->part->count));
    run->is_complete = true;
    return NPU_OK;
}

// With no snapshot, the part must be trusted, and an overflow is the caller's to deal with.
static npu_status run_part(split *it, const npu_part *part, const npu_plan *plan, bool has_snapshot) {
    it->runtime->floor.weights += part->floor.weights;
    it->runtime->floor.caches += part->floor.caches;
    uint64_t before = it->runtime->commits;
    part_run run = {it, part, plan, false};
    npu_batch batch = {it->provider, plan, &part->match, part->is_scaled};
    bool is_trusted = !has_snapshot || check_verdict(&batch) == VERDICT_TRUSTED;
    npu_status status = is_trusted ? run_chunks(&run) : check_run(&batch, &it->cpu, run_chunks, &run);
    if (npu_is(status, NPU_OVERFLOW) && has_snapshot) status = stand_in_for_overflow(&it->cpu);
    const char *changes = run.is_complete ? "That run has written those results."
                        : it->done ? "Earlier parts of that run have written their results."
                        : it->runtime->commits > before ? "That run has written the cache rows of its earlier chunks, and no result."
                        : "That run changed no tensor.";
    return status ? npu_fail_as(status->code, "%s. %s", status->message, changes) : NPU_OK;
}

static npu_status run_experts(split *it, const npu_part *part) {
    const ggml_tensor **tensors = it->route->tensors.items + part->first;
    npu_snapshot block = {.tensors = {tensors, part->count}, .nodes = {tensors + part->count, part->cpu_nodes}};
    return experts_compute(it->runtime, &it->runner->cpu, it->graph, &block, it->runner->chunks.abort);
}

// A route that is known

static bool is_ready(const split *it) {
    const npu_route *route = it->route;
    if (!it->graph->uid || route->uid != it->graph->uid || route->generation != it->runner->buffers->generation) return false;
    for (const npu_part *each = route->parts.items; each < route->parts.items + route->parts.count; each++) {
        if (each->cpu_nodes) continue;
        npu_plan *plan = resident_find(it->runtime, each->key);
        npu_want want = chunks_want(&each->match);
        if (!plan || !plan_is_loaded(it->runtime, plan, &want)) return false;
        if (each->match.signature && !batch_is_usual((batch_view){&each->match, route->tensors.items + each->first})) return false;
        if (check_verdict(&(npu_batch){it->provider, plan, &each->match, each->is_scaled}) != VERDICT_TRUSTED) return false;
        plan->name.runner = it->runner;
    }
    return true;
}

static npu_status run_route(split *it) {
    const npu_route *route = it->route;
    for (const npu_part *part = route->parts.items; part < route->parts.items + route->parts.count; part++) {
        NPU_TRY(part->cpu_nodes ? run_experts(it, part) : run_part(it, part, resident_find(it->runtime, part->key), false));
        it->done = part->end;
    }
    return NPU_OK;
}

// A new one

// With their multiple, 32 four-bit values take 17 bytes. Eight-bit ones take one each.
static npu_floor floor_of(const npu_snapshot *s, const npu_plan *plan) {
    npu_floor floor = s->floor;
    for (const wire_width *each = plan->widths; each < plan->widths + plan->width_count; each++) {
        if (each->width > WIDTH_EIGHT_BITS || each->tensor >= s->tensors.count) continue;
        const ggml_tensor *tensor = s->tensors.items[each->tensor];
        const ggml_type_traits *type = host.type_traits(tensor->type);
        uint64_t count = (uint64_t)(tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3]);
        uint64_t *sum = s->records.items[each->tensor].flags & TENSOR_CONSTANT ? &floor.weights : &floor.caches;
        uint64_t size = each->width == WIDTH_FOUR_BITS ? count / 32 * 17 : count;
        *sum += size - count / (uint64_t)type->block_length * type->block_size;
    }
    return floor;
}

static void tell_widths(const npu_runtime *runtime, const npu_snapshot *s, const npu_plan *plan) {
    for (const wire_width *each = plan->widths; runtime->on_width && each < plan->widths + plan->width_count; each++)
        if (each->tensor < s->tensors.count) runtime->on_width(s->tensors.items[each->tensor], (int)each->width);
}

static npu_status add_part(npu_route *route, const npu_snapshot *s, const npu_lookup *lookup, size_t end) {
    size_t first = route->tensors.count, count = s->tensors.count;
    NPU_TRY(NPU_RESERVE(route->parts, route->parts.count + 1));
    NPU_TRY(NPU_RESERVE(route->tensors, first + count));
    route->parts.items[route->parts.count++] = (npu_part){lookup->plan->name.key, first, count, end, lookup->match,
                                                          floor_of(s, lookup->plan), 0, false};
    memcpy(route->tensors.items + first, s->tensors.items, count * sizeof *route->tensors.items);
    route->tensors.count += count;
    return NPU_OK;
}

static void add_cost(wire_cost *cost, npu_plan *plan) {
    plan_mark(plan, &(npu_want){.kind = WANT_FEW_OUTPUTS});
    for (size_t i = 0; !plan->is_costed && i < plan->shard_count; i++) {
        const wire_shard *shard = &plan->about[i];
        if (!plan->is_wanted[i]) continue;
        cost->shards++, cost->size += shard->size, cost->job_ms += shard->job_ms;
        if (shard->job_memory > cost->job_memory) cost->job_memory = shard->job_memory;
    }
    plan->is_costed = true;
}

// Drafts have a plan of their own, and take turns with single tokens while only one of the two is ready.
static npu_digest kind_of_plan(const npu_snapshot *s, const signature_match *match) {
    return match->signature ? npu_hash(s->weights_digest, &match->scope.many_outputs, sizeof(uint32_t)) : s->weights_digest;
}

static npu_status run_while_compiling(split *it, const signature_match *match) {
    npu_runner *runner = it->runner;
    if (!runner->is_on_cpu) {
        npu_note("ggml's CPU computes while the graphs for %s compile in the background.", it->runtime->chosen->name);
        runner->is_on_cpu = true, runner->awaited = kind_of_plan(&runner->snapshot, match);
    }
    return stand_in_compute(&it->cpu);
}

static npu_status run_without_plan(split *it, npu_status why) {
    bool is_final = why->code == NPU_INVALID || why->code == NPU_ABORTED || why->code == NPU_RESTARTED;
    if (is_final || it->runtime->mode != NPU_RUN || it->provider->cache.bundle.misfit[0]) return why;
    NPU_TRY(stand_in_allow(&it->cpu, why, npu_hash((npu_digest){0}, why->message, strlen(why->message))));
    return stand_in_compute(&it->cpu);
}

// The snapshot is of a block of experts.
static npu_status add_and_run_experts(split *it, size_t end) {
    npu_route *route = it->route;
    const npu_snapshot *s = &it->runner->snapshot;
    npu_part part = {.first = route->tensors.count, .count = s->tensors.count, .end = end, .cpu_nodes = end - it->done};
    NPU_TRY(NPU_RESERVE(route->parts, route->parts.count + 1));
    NPU_TRY(NPU_RESERVE(route->tensors, part.first + part.count + part.cpu_nodes));
    const ggml_tensor **tensors = route->tensors.items + part.first;
    memcpy(tensors, s->tensors.items, part.count * sizeof *tensors);
    memcpy(tensors + part.count, s->nodes.items + it->done, part.cpu_nodes * sizeof *tensors);
    route->tensors.count += part.count + part.cpu_nodes;
    route->parts.items[route->parts.count++] = part;
    return run_experts(it, &part);
}

// Runs as many nodes as one plan can hold, and says where it stopped.
static npu_status run_next(split *it, size_t *end) {
    npu_runner *runner = it->runner;
    npu_snapshot *s = &runner->snapshot;
    bool is_experts = experts_set_apart(it->provider, &s->nodes, it->done, end);
    bool are_few = is_experts && experts_are_few(s->nodes.items[it->done]) && it->runtime->mode != NPU_PLAN_ONLY;
    npu_lookup lookup;
    for (;;) {
        NPU_TRY(snapshot_range(s, it->done, *end, provider_identity(it->provider)));
        if (are_few) return add_and_run_experts(it, *end);
        reference_free(&it->sample);
        NPU_TRY(stand_in_to_learn(&it->cpu, &it->sample));
        lookup = (npu_lookup){.runner = runner, .abort = runner->chunks.abort};
        npu_status status = lookup_plan(it->provider, runner->signatures, s, &lookup);
        it->cpu.signature = lookup.match.signature;
        it->cpu.first = it->done;
        it->cpu.end = *end;
        if (npu_is(status, NPU_PENDING)) return run_while_compiling(it, &lookup.match);
        if (npu_is(status, NPU_MISSING) && is_experts) return add_and_run_experts(it, *end); // it met no long prompt
        if (npu_is(status, NPU_MISSING)) return bundle_request_report(it->provider, s, &lookup);
        if (status) return run_without_plan(it, status);
        if (!lookup.cut) break;
        if (lookup.cut >= *end - it->done) return npu_fail("a compiled graph is damaged. Clear the cache.");
        *end = it->done + lookup.cut;
    }
    if (lookup.plan->refusal[0]) return run_without_plan(it, npu_fail("%s", lookup.plan->refusal));
    tell_widths(it->runtime, s, lookup.plan);
    if (it->runtime->mode == NPU_PLAN_ONLY) return add_cost(&it->runtime->cost, lookup.plan), NPU_OK;
    if (it->provider->cache.bundle.role == BUNDLE_WRITING) NPU_TRY(bundle_request_record_form(it->provider, s));
    bool is_awaited = npu_same(runner->awaited, s->weights_digest) || npu_same(runner->awaited, kind_of_plan(s, &lookup.match));
    if (runner->is_on_cpu && is_awaited && s->weights) {
        npu_note("the graphs are ready, and %s takes over.", it->runtime->chosen->name);
        runner->is_on_cpu = false;
    }
    lookup_ahead(it->provider, s, &lookup);
    NPU_TRY(add_part(it->route, s, &lookup, *end));
    npu_part *part = &it->route->parts.items[it->route->parts.count - 1];
    part->is_scaled = stand_in_has_seen(&it->cpu, WIRE_WATCH_LIMIT / 2);
    NPU_TRY(run_part(it, part, lookup.plan, true));
    it->has_sampled |= it->sample.count > 0;
    return reference_commit(&it->sample); // later parts learn from these results
}

// After a restart of the NPU or an overflow, this goes on with the part that failed.
static npu_status run_rest(void *state) {
    split *it = state;
    npu_route *route = it->route;
    bool is_whole = !it->done && it->runtime->mode != NPU_PLAN_ONLY;
    if (is_whole && is_ready(it)) {
        npu_status status = run_route(it);
        if (!npu_is(status, NPU_OVERFLOW)) return status;
        is_whole = false;
    }

    route->uid = route->parts.count = route->tensors.count = 0;
    NPU_TRY(bounds_check_split(it->graph));
    NPU_TRY(snapshot_survey(&it->runner->snapshot, it->graph));
    NPU_TRY(scalars_choose(&it->runner->snapshot, it->provider, &route->scalars));
    route->generation = it->runner->buffers->generation;
    size_t most = it->runtime->settings.max_nodes;
    for (size_t count = it->runner->snapshot.nodes.count, end; it->done < count; it->done = end) {
        end = count - it->done > most ? it->done + most : count;
        NPU_TRY(run_next(it, &end));
    }
    route->uid = is_whole && !it->cpu.has_stood_in ? it->graph->uid : 0;
    return NPU_OK;
}

// Where nothing is executed, ggml's CPU may still read the results, and it aborts on an expert that does not exist.
static void clear_indices(const ggml_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (node->type == GGML_TYPE_I32 && node->op && node->data && !node->view_src) memset(node->data, 0, host.nbytes(node));
    }
}

npu_status compute_graph(npu_runner *runner, const ggml_graph *graph) {
    npu_provider *provider = runner->buffers->provider;
    npu_runtime *runtime = provider->runtime;
    if (runtime->mode == NPU_SKIP) return clear_indices(graph), NPU_OK;
    npu_status status = device_check_process(runtime->chosen);
    if (status) return npu_fail("%s.", status->message);
    uint64_t start = trace_now(&runtime->trace);
    split it = {runner, runtime, provider, graph, .route = &runner->routes[graph->uid % NPU_COUNT(runner->routes)]};
    it.cpu = (npu_stand_in){provider, &runner->cpu, runner->chunks.abort, graph, .snapshot = &runner->snapshot};
    status = execute_with_recovery(runtime->chosen, run_rest, &it);
    reference_free(&it.sample);
    if (runtime->mode != NPU_RUN && !it.has_sampled) clear_indices(graph);
    runner->cpu_us = runner->cpu.us;
    trace_span(&runtime->trace, "split", start);
    return status;
}

void compute_free(npu_runner *runner) {
    for (size_t i = 0; i < NPU_COUNT(runner->routes); i++) {
        free(runner->routes[i].parts.items);
        free(runner->routes[i].tensors.items);
        free(runner->routes[i].scalars.items);
    }
    snapshot_free(&runner->snapshot);
    spans_free(&runner->chunks.spans);
    cpu_free(&runner->cpu);
}
