#include "batch/chunks.h"

#include <string.h>

#define SIGNATURE (c->batch.match->signature)
#define VALUE(name) (c->batch.match->values[VAR_##name])

// Loud cells and rows, which part a chunk's tokens into those that see them and those that do not

// At least `least` of the chunk's tokens, and as many more as those see.
static int64_t self_contained(const chunk *c, int64_t least) {
    for (int64_t t = 0; t < least; t++) {
        for (size_t group = 0; group < SIGNATURE->group_count; group++) {
            const mask_view *view = c->spans->views[group];
            for (int64_t later = least; SIGNATURE->cells[group] && later < c->count; later++)
                if (!mask_hides(&view->mask, t, view->cells[later])) least = later + 1;
        }
    }
    return least;
}

// The port of a cache's new rows, if they may be loud.
static const npu_port *suspected_rows(const npu_ports *ports, size_t span) {
    for (const npu_port *port = ports->ports + ports->input_count; port < ports->ports + ports->count; port++)
        if ((size_t)port->wire.span == span) return loud_rows_suspected(port) ? port : NULL;
    return NULL;
}

// How many of the tokens that have just run can run together. The first loud row of the first layer
// that has one is its token's own doing. Later layers' may be that row's.
static int64_t undisturbed(const chunk *c, int64_t lane) {
    int64_t count = 0;
    FOR_ROLES(cache, SIGNATURE, ROLE_CACHE) {
        size_t span = (size_t)cache->tensor + (size_t)lane * spans_of_a_lane(SIGNATURE);
        const npu_port *rows = suspected_rows(c->ports, span);
        if (!rows) continue;
        const mask_view *view = &c->spans->views[cache->group][lane];
        kv_layout *layout = buffer_cache_layout(c->batch.tensors[cache->tensor], &c->spans->list.items[span]);
        for (int64_t t = 0; layout && t < c->count; t++) cell_range_add(&layout->suspects, view->cells[t]);
        int64_t first = loud_first_row(rows, c->count);
        if (count || first == c->count) continue;
        // Those before it are spared by running without it. Those that see it are not to be spared.
        for (count = first; !first && count < c->count && !mask_hides(&view->mask, count, view->cells[0]);) count++;
    }
    return count ? self_contained(c, count) : c->count;
}

static void tell_of_loud_cells(npu_chunks *work) {
    if (!work->has_told)
        npu_note("the KV cache holds values beyond fp16's range, so tokens are slower until those cells are overwritten.");
    work->has_told = true;
}

static npu_status check_unheard(const npu_chunks *work, const loud_cells *loud) {
    for (size_t i = 0; work->runtime->chosen->is_htp && work->runtime->mode == NPU_RUN && i < loud->cells.count; i++)
        if (!loud->cells.items[i].is_silenced) return npu_fail_as(NPU_OVERFLOW, "a token attends a cell beyond fp16");
    return NPU_OK;
}

// Running

npu_want chunks_want(const signature_match *match) {
    if (!match->signature) return (npu_want){WANT_BATCH, {0}};
    const wire_scope *scope = &match->scope;
    bool has_lanes = match->values[VAR_TOKENS] == 1 && match->values[VAR_STREAMS] > 1;
    return (npu_want){WANT_BATCH, {.tokens = (uint32_t)match->values[VAR_TOKENS], .many_outputs = scope->many_outputs,
                                   .least = (uint32_t)states_saved(match),
                                   .windows = {scope->windows[0], scope->windows[1]},
                                   .lanes = has_lanes ? match->signature->wire->lanes : 0}};
}

static npu_status run_static(npu_chunks *work, const npu_plan *plan, const ggml_tensor *const *tensors, size_t count) {
    npu_program *program = plan->programs;
    if (!plan->program_count) return NPU_OK;
    NPU_TRY(NPU_RESERVE(work->spans.list, count));
    npu_span *spans = work->spans.list.items;
    for (size_t i = 0; i < 2 * program->ports.count; i++) {
        const wire_port *port = &program->ports.ports[i / 2].wire;
        int32_t index = i % 2 ? port->other : port->span;
        if (index >= 0 && (size_t)index < count) NPU_TRY(buffer_span(tensors[index], &spans[index]));
    }
    NPU_TRY(program_execute(work->runtime, plan, program, spans, count, work->abort));
    program_commit(work->runtime, program, spans);
    return NPU_OK;
}

// A lane after the first has spans for its caches and their cells alone, or else for saved states.
static bool has_its_spans(const chunk *c) {
    for (size_t i = 0; i < 2 * c->ports->count; i++) {
        int32_t index = i % 2 ? c->ports->ports[i / 2].wire.other : c->ports->ports[i / 2].wire.span;
        size_t lane = (size_t)index / spans_of_a_lane(SIGNATURE), tensor = (size_t)index % spans_of_a_lane(SIGNATURE);
        bool is_found = index == WIRE_NONE || !lane;
        for (const wire_role *role = SIGNATURE->roles; !is_found && role < SIGNATURE->roles + SIGNATURE->role_count; role++)
            is_found = (size_t)role->tensor == tensor &&
                       (role->kind == ROLE_SAVES ? lane <= (size_t)c->saves
                                                 : lane < (size_t)c->lanes && (role->kind == ROLE_CACHE || role->kind == ROLE_CELLS));
        if (!is_found) return false;
    }
    return true;
}

// Lowers the chunk's count if loud cells or rows keep its tokens from running together.
static npu_status run_chunk(npu_chunks *work, chunk *c, const npu_plan *plan, npu_program *program) {
    loud_cells *loud = &c->spans->loud;
    NPU_TRY(spans_prepare_caches(c));
    if (loud->cells.count) tell_of_loud_cells(work);
    int64_t count = self_contained(c, loud_seen_alike(loud, c->count));
    do {
        c->count = count;
        c->is_all = c->streams * count == VALUE(STREAMS) * VALUE(TOKENS);
        NPU_TRY(spans_prepare(c));
        NPU_TRY(loud_silence(loud, count));
        size_t span_count = (size_t)(c->lanes + c->saves) * spans_of_a_lane(SIGNATURE);
        work->runtime->overflowed = NULL;
        npu_status status = check_unheard(work, loud);
        if (!status) status = program_execute(work->runtime, plan, program, c->spans->list.items, span_count, work->abort);
        loud_restore(loud);
        NPU_TRY(status);
        for (int64_t lane = 0; work->runtime->mode == NPU_RUN && lane < c->streams; lane++) count = undisturbed(c, lane);
    } while (count < c->count);
    program_commit(work->runtime, program, c->spans->list.items); // only after success: a failed run changes nothing
    return NPU_OK;
}

static npu_status run_streams(npu_chunks *work, chunk *c, const npu_plan *plan, const wire_bucket *wanted) {
    int64_t tokens = VALUE(TOKENS);
    for (c->first = 0; c->first < tokens;) {
        npu_program *program = plan_choose(plan, wanted, tokens - c->first);
        if (program) c->ports = &program->ports, c->room = program->bucket.tokens;
        c->saves = program && program->bucket.least == WIRE_SAVING ? c->room : VALUE(SAVES) > 0;
        if (c->saves > VALUE(SAVES)) return npu_fail("a compiled graph is damaged");
        if (!program || (SIGNATURE->longest ? c->room < tokens : c->room > (c->lanes > 1 ? 1 : MOST_CHUNK_TOKENS)) || !has_its_spans(c))
            return npu_fail("a compiled graph is damaged");
        for (int64_t end = c->first + plan_takes(program, wanted, tokens - c->first); c->first < end; c->first += c->count) {
            c->count = end - c->first;
            NPU_TRY(run_chunk(work, c, plan, program));
            c->first_output += c->output_count;
        }
    }
    return NPU_OK;
}

npu_status chunks_run(npu_chunks *chunks, const signature_match *match, const npu_plan *plan,
                      const ggml_tensor *const *tensors, size_t count) {
    if (!match->signature) return run_static(chunks, plan, tensors, count);
    if (!plan->program_count) return NPU_OK;
    wire_bucket wanted = chunks_want(match).bucket;
    chunk c = {{match, tensors}, &chunks->spans, .lanes = wanted.lanes ? wanted.lanes : 1};
    NPU_TRY(NPU_RESERVE(c.spans->list, (size_t)(c.lanes + match->values[VAR_SAVES]) * spans_of_a_lane(match->signature)));
    NPU_TRY(states_begin(&c.spans->states, c.batch));
    for (int64_t left = match->values[VAR_STREAMS]; left; left -= c.streams, c.stream += c.streams) {
        c.streams = left < c.lanes ? left : c.lanes;
        NPU_TRY(run_streams(chunks, &c, plan, &wanted));
    }
    uint64_t *copied = &chunks->runtime->counters.bytes_copied;
    NPU_TRY(states_end(&c.spans->states, c.batch, copied));
    return c.is_all ? NPU_OK : spans_deliver(&c, copied);
}
