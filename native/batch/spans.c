#include "batch/spans.h"

#include <stdlib.h>
#include <string.h>

#define SIGNATURE (c->batch.match->signature)
#define VALUE(name) (c->batch.match->values[VAR_##name])

static int64_t first_token(const chunk *c) { return c->stream * VALUE(TOKENS) + c->first; }

static npu_span *span_of(const chunk *c, int32_t tensor, int64_t lane) {
    return &c->spans->list.items[(size_t)tensor + (size_t)lane * spans_of_a_lane(SIGNATURE)];
}

static npu_span list_span(int32_t *items, int64_t count) {
    return (npu_span){.data = (char *)items, .ne = {count, 1, 1, 1}, .nb = {sizeof *items}, .block_length = 1,
                      .block_size = sizeof *items};
}

// Caches

static npu_status view_group(const chunk *c, int32_t group, int64_t lane) {
    mask_view *view = &c->spans->views[group][lane];
    view->cells = c->spans->cells[group] + lane;
    NPU_TRY(batch_cells(c->batch, group, c->stream + lane, c->first, c->count, c->spans->cells[group] + lane));
    return batch_rows(c->batch, SIGNATURE->masks[group]->tensor, c->stream + lane, c->first, &view->mask);
}

static npu_status prepare_cache(const chunk *c, const wire_role *cache, int64_t lane) {
    const ggml_tensor *view = c->batch.tensors[cache->tensor];
    const ggml_type_traits *type = host.type_traits(view->type);
    kv_layout wanted = {
        .unit_size = (int64_t)type->block_size,
        .lengths = {cache->channels / type->block_length, SIGNATURE->groups[cache->group].cells, cache->heads},
        .window = signature_window(c->batch.match, cache->group),
        .order = {cache->order[0], cache->order[1], cache->order[2]},
        .transposed = cache->transposed,
        .is_plain = view->type == GGML_TYPE_F16 || view->type == GGML_TYPE_F32,
    };
    npu_span *window = span_of(c, cache->tensor, lane);
    size_t stream = (size_t)batch_cache_stream(c->batch, cache->group, c->stream + lane);
    NPU_TRY(kv_layout_set_steps(&wanted, c->ports, cache->tensor));
    NPU_TRY(buffer_cache_span(view, (size_t)cache->start + stream * kv_layout_size(&wanted), &wanted, window));
    return loud_find(&c->spans->loud, buffer_cache_layout(view, window), window, &c->spans->views[cache->group][lane]);
}

npu_status spans_prepare_caches(const chunk *c) {
    c->spans->loud.cells.count = 0;
    for (int64_t lane = 0; lane < c->streams; lane++) {
        for (int32_t group = 0; (size_t)group < SIGNATURE->group_count; group++)
            if (SIGNATURE->cells[group]) NPU_TRY(view_group(c, group, lane));
        FOR_ROLES(cache, SIGNATURE, ROLE_CACHE) NPU_TRY(prepare_cache(c, cache, lane));
    }
    // An idle lane reads the first one's window, and writes no row.
    for (int64_t lane = c->streams; lane < c->lanes; lane++)
        FOR_ROLES(cache, SIGNATURE, ROLE_CACHE) *span_of(c, cache->tensor, lane) = *span_of(c, cache->tensor, 0);
    return NPU_OK;
}

// Outputs

static npu_status prepare_outputs(chunk *c) {
    chunk_spans *spans = c->spans;
    for (c->output_count = 0; c->first_output + c->output_count < VALUE(OUTPUTS); c->output_count++) {
        int64_t token = batch_output(c->batch, c->first_output + c->output_count) - first_token(c);
        if (token >= c->streams * c->count) break;
        spans->outputs[c->output_count] = (int32_t)token;
    }
    *span_of(c, SIGNATURE->outputs->tensor, 0) = list_span(spans->outputs, c->output_count);
    if (!SIGNATURE->picks) return NPU_OK;

    // A chunk picks just its outputs, unless each lane must have one.
    int64_t count = c->lanes > 1 ? c->streams : c->output_count;
    for (int32_t i = 0; i < count; i++) spans->places[i] = i, spans->picks[i] = c->lanes > 1 ? i : spans->outputs[i];
    *span_of(c, SIGNATURE->picks->tensor, 0) = list_span(spans->picks, count);
    if (c->lanes == 1) *span_of(c, SIGNATURE->outputs->tensor, 0) = list_span(spans->places, count);
    FOR_ROLES(picked, SIGNATURE, ROLE_PICKED) {
        npu_span numbers;
        NPU_TRY(buffer_span(c->batch.tensors[picked->start], &numbers));
        for (int64_t i = 0; i < count; i++)
            spans->picked[i] = (int32_t)span_integer(&numbers, (first_token(c) + spans->picks[i]) * numbers.nb[1]);
        *span_of(c, picked->tensor, 0) = list_span(spans->picked, count);
    }
    return NPU_OK;
}

// Masks

static bool has_rows_of_cells(const chunk *c, const wire_role *role) {
    return (role->kind == ROLE_MASK || role->kind == ROLE_BY_CELL || role->kind == ROLE_PICKED_MASK || role->kind == ROLE_PAIRS) &&
           SIGNATURE->tensors[role->tensor].is_made;
}

static npu_span rows_span(const chunk *c, const wire_role *role, char *data) {
    int64_t size = (int64_t)c->batch.tensors[role->tensor]->nb[0], width = c->room;
    if (!SIGNATURE->longest) width += signature_window(c->batch.match, role->group);
    return (npu_span){.data = data, .ne = {width, c->streams * c->room, 1, 1}, .nb = {size, width * size},
                      .block_length = 1, .block_size = size, .transient = true};
}

static npu_status write_pairs(const chunk *c, const wire_role *role, npu_span *rows) {
    mask_view view = {0};
    NPU_TRY(batch_pairs(c->batch, role, c->first, &view.mask));
    if (SIGNATURE->longest) {
        memset(rows->data, 0, (size_t)(c->room * rows->nb[1]));
        for (int64_t t = 0; t < c->count; t++)
            memcpy(rows->data + t * rows->nb[1], view.mask.data + t * view.mask.nb[1], (size_t)view.mask.nb[1]);
    } else {
        view.cells = c->spans->views[role->group][0].cells;
        mask_write_values(&view, c->count, rows->ne[0] - c->room, c->room, rows->data);
    }
    rows->ne[0] *= rows->ne[1];
    rows->ne[1] = 1;
    return NPU_OK;
}

// It shows the real cells to every token. Its port hides the rest.
static npu_span open_mask(const chunk *c, const wire_role *role) {
    static const float ZERO;
    return (npu_span){.data = (char *)&ZERO, .ne = {c->batch.match->values[VAR_CELLS + role->group], c->room, 1, 1},
                      .block_length = 1, .block_size = sizeof ZERO, .transient = true};
}

static npu_status write_rows(const chunk *c, const wire_role *role, npu_span *rows) {
    if (role->kind == ROLE_PAIRS) return write_pairs(c, role, rows);
    if (role->kind == ROLE_PICKED_MASK) {
        const npu_span *all = span_of(c, SIGNATURE->masks[role->group]->tensor, 0);
        rows->ne[1] = span_of(c, SIGNATURE->picks->tensor, 0)->ne[0];
        for (int64_t i = 0; i < rows->ne[1]; i++)
            memcpy(rows->data + i * rows->nb[1], all->data + c->spans->picks[i] * all->nb[1], (size_t)rows->nb[1]);
        return NPU_OK;
    }
    for (int64_t lane = 0; lane < c->streams; lane++) {
        mask_view view = c->spans->views[role->group][lane];
        NPU_TRY(batch_rows(c->batch, role->tensor, c->stream + lane, c->first, &view.mask));
        (role->kind == ROLE_MASK ? mask_write : mask_write_values)(&view, c->count, rows->ne[0] - c->room, c->room,
                                                                   rows->data + lane * rows->nb[1]);
    }
    return NPU_OK;
}

static npu_status prepare_masks(const chunk *c) {
    const wire_role *first = SIGNATURE->roles, *end = first + SIGNATURE->role_count;
    size_t size = 0;
    for (const wire_role *role = first; role < end; role++)
        if (has_rows_of_cells(c, role)) size += (size_t)(rows_span(c, role, NULL).nb[1] * c->streams * c->room) / 4 * 4 + 4;
    NPU_TRY(NPU_RESERVE(c->spans->masks, size + 1));
    char *place = c->spans->masks.items;
    for (int is_picked = 0; is_picked < 2; is_picked++) {
        for (const wire_role *role = first; role < end; role++) {
            if (!has_rows_of_cells(c, role) || (role->kind == ROLE_PICKED_MASK) != is_picked) continue;
            npu_span *rows = span_of(c, role->tensor, 0);
            *rows = rows_span(c, role, place);
            place += rows->nb[1] * rows->ne[1] / 4 * 4 + 4;
            NPU_TRY(write_rows(c, role, rows));
        }
    }
    FOR_ROLES(role, SIGNATURE, ROLE_UNMASKED) *span_of(c, role->tensor, 0) = open_mask(c, role);
    FOR_ROLES(role, SIGNATURE, ROLE_CELLS)
        for (int64_t lane = 0; lane < c->lanes; lane++)
            *span_of(c, role->tensor, lane) = list_span(c->spans->cells[role->group] + lane, lane < c->streams ? c->count : 0);
    return NPU_OK;
}

// Other tensors

static bool stretch_of(const chunk *c, uint32_t variables, int64_t *first, int64_t *count) {
    if (SIGNATURE->longest) return *first = 0, *count = c->count, variables == 1 << VAR_CELLS; // padded keys
    switch (variables) {
    case 1 << VAR_TOKENS | 1 << VAR_STREAMS: return *first = first_token(c), *count = c->streams * c->count, true;
    case 1 << VAR_TOKENS: return *first = c->first, *count = c->count, true;
    case 1 << VAR_STREAMS: return *first = c->stream, *count = c->streams, true;
    case 1 << VAR_OUTPUTS: return *first = c->first_output, *count = c->output_count, true;
    default: return false;
    }
}

// Narrows a tensor to the chunk's tokens or outputs. `data` replaces its address unless NULL.
static npu_status prepare_plain(const chunk *c, int32_t index, char *data) {
    const signature_tensor *tensor = &SIGNATURE->tensors[index];
    npu_span *span = span_of(c, index, 0);
    NPU_TRY(buffer_span(c->batch.tensors[index], span));
    if (data) span->data = data;
    for (const wire_term *term = SIGNATURE->terms + tensor->first_term; term < SIGNATURE->terms + tensor->term_end; term++) {
        uint32_t axis = term->slot - SLOT_NE;
        int64_t first, count;
        if (axis >= 4 || !stretch_of(c, term->variables, &first, &count)) continue;
        if (term->factor < 0 || term->factor > INT32_MAX || term->factor * (first + count) > span->ne[axis])
            return npu_fail("a compiled graph is damaged");
        span->ne[axis] = term->factor * count;
        if (count) span->data += term->factor * first * span->nb[axis];
        span->transient = !c->is_all;
    }
    return NPU_OK;
}

// If a token has several positions, ggml lists each kind for all tokens in turn. Each becomes a row.
static npu_status prepare_positions(const chunk *c, int32_t index) {
    npu_span *span = span_of(c, index, 0);
    int64_t total = VALUE(STREAMS) * VALUE(TOKENS);
    NPU_TRY(buffer_span(c->batch.tensors[index], span));
    span->data += first_token(c) * span->nb[0];
    span->ne[1] = span->ne[0] / total, span->nb[1] = total * span->nb[0], span->ne[0] = c->streams * c->count;
    return NPU_OK;
}

static npu_status prepare_port(const chunk *c, int32_t index, bool is_positions) {
    if ((uint32_t)index >= SIGNATURE->wire->tensor_count || SIGNATURE->tensors[index].is_made) return NPU_OK;
    if (SIGNATURE->tensors[index].state) return states_span(&c->spans->states, c->batch, index, c->stream, c->first, span_of(c, index, 0));
    return is_positions ? prepare_positions(c, index) : prepare_plain(c, index, NULL);
}

// A program that saves one state has that of its last real token. A token of padding saves nothing.
static npu_status prepare_saves(const chunk *c) {
    FOR_ROLES(role, SIGNATURE, ROLE_SAVES) {
        for (int64_t lane = 1; lane <= c->saves; lane++) {
            npu_span *span = span_of(c, role->tensor, lane);
            int64_t tokens = c->saves > 1 && lane < c->count ? lane : c->count;
            NPU_TRY(states_saved_span(&c->spans->states, c->batch, role->tensor, c->stream, c->first + tokens, span));
            if (lane > c->count) span->ne[1] = 0;
        }
    }
    return NPU_OK;
}

// Results

static bool is_result(const chunk *c, const wire_port *port) {
    return port->kind == PORT_VIEW && (uint32_t)port->span < SIGNATURE->wire->tensor_count && !SIGNATURE->tensors[port->span].state;
}

#define FOR_RESULTS(index)                                                  \
    for (size_t at_ = c->ports->input_count; at_ < c->ports->count; at_++) \
        if (index = c->ports->ports[at_].wire.span, is_result(c, &c->ports->ports[at_].wire))

static npu_status hold_results(const chunk *c) {
    int32_t index;
    size_t size = 0;
    FOR_RESULTS(index) size += host.nbytes(c->batch.tensors[index]);
    NPU_TRY(NPU_RESERVE(c->spans->held, size + 1));
    char *place = c->spans->held.items;
    FOR_RESULTS(index) {
        NPU_TRY(prepare_plain(c, index, place));
        place += host.nbytes(c->batch.tensors[index]);
    }
    return NPU_OK;
}

npu_status spans_deliver(const chunk *c, uint64_t *copied) {
    int32_t index;
    const char *place = c->spans->held.items;
    FOR_RESULTS(index) {
        size_t size = host.nbytes(c->batch.tensors[index]);
        npu_span result;
        NPU_TRY(buffer_span(c->batch.tensors[index], &result));
        if (size) memcpy(result.data, place, size);
        *copied += size;
        place += size;
    }
    return NPU_OK;
}

npu_status spans_prepare(chunk *c) {
    c->spans->count = (int32_t)c->count;
    *span_of(c, (int32_t)SIGNATURE->wire->tensor_count, 0) = list_span(&c->spans->count, 1);
    if (SIGNATURE->outputs) NPU_TRY(prepare_outputs(c));
    NPU_TRY(prepare_masks(c));
    NPU_TRY(prepare_saves(c));
    for (const npu_port *port = c->ports->ports; port < c->ports->ports + c->ports->count; port++) {
        NPU_TRY(prepare_port(c, port->wire.span, port->wire.kind == PORT_ROTARY));
        NPU_TRY(prepare_port(c, port->wire.other, false));
    }
    return c->is_all ? NPU_OK : hold_results(c);
}

void spans_free(chunk_spans *spans) {
    free(spans->list.items);
    free(spans->masks.items);
    free(spans->held.items);
    loud_free(&spans->loud);
    states_free(&spans->states);
}
