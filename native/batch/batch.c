#include "batch/batch.h"

#include <string.h>

#define VALUE(name) (batch.match->values[VAR_##name])

static bool is_list(batch_view batch, int32_t tensor, int64_t length, npu_span *span) {
    return !buffer_span(batch.tensors[tensor], span) && span->ne[0] == length && span->block_length == 1 &&
           (span->block_size == 4 || span->block_size == 8);
}

static bool is_unified(batch_view batch, int32_t group) { return batch.tensors[batch.match->signature->masks[group]->tensor]->ne[3] == 1; }

int64_t batch_cache_stream(batch_view batch, int32_t group, int64_t stream) {
    return VALUE(FIRST_STREAM) + (is_unified(batch, group) ? 0 : stream);
}

npu_status batch_rows(batch_view batch, int32_t tensor, int64_t stream, int64_t token, npu_span *rows) {
    NPU_TRY(buffer_span(batch.tensors[tensor], rows));
    *rows = rows->ne[3] == 1 ? mask_from(*rows, 0, stream * VALUE(TOKENS) + token) : mask_from(*rows, stream, token);
    return NPU_OK;
}

npu_status batch_pairs(batch_view batch, const wire_role *role, int64_t token, npu_span *rows) {
    int64_t width = role->group == WIRE_NONE ? VALUE(TOKENS) : batch.match->values[VAR_CELLS + role->group];
    if (!is_list(batch, role->tensor, width * VALUE(TOKENS), rows) || rows->nb[0] != sizeof(int32_t) || VALUE(STREAMS) != 1)
        return npu_fail("a compiled graph is damaged");
    rows->ne[0] = width, rows->ne[1] = VALUE(TOKENS), rows->nb[1] = width * rows->nb[0];
    *rows = mask_from(*rows, 0, token);
    return NPU_OK;
}

// Cells

// `token` counts through all streams. A transposed cache has a number for each of its rows.
static int64_t cell_in(batch_view batch, const wire_role *role, const npu_span *list, int64_t token, int64_t row) {
    if (!role->channels) return VALUE(FIRST_CELL) + token;
    int64_t stream = batch_cache_stream(batch, role->group, token / VALUE(TOKENS));
    uint64_t start = (uint64_t)(stream * role->channels + row) * (uint64_t)batch.match->signature->groups[role->group].cells;
    return (int64_t)((uint64_t)batch_index(list, token * role->channels + row) - start);
}

npu_status batch_cells(batch_view batch, int32_t group, int64_t stream, int64_t first, int64_t count, int32_t *cells) {
    const wire_role *role = batch.match->signature->cells[group];
    npu_span list;
    if (role->channels) NPU_TRY(buffer_span(batch.tensors[role->tensor], &list));
    for (int64_t t = 0; t < count; t++) cells[t] = (int32_t)cell_in(batch, role, &list, stream * VALUE(TOKENS) + first + t, 0);
    return NPU_OK;
}

static bool is_cell_list(batch_view batch, const wire_role *role, npu_span *list) {
    return !role->channels || is_list(batch, role->tensor, VALUE(STREAMS) * VALUE(TOKENS) * role->channels, list);
}

// A token's value goes to the same cell as its key.
static bool names_the_same_cells(batch_view batch, const wire_role *role) {
    const wire_role *first = batch.match->signature->cells[role->group];
    npu_span keys, list;
    if (!is_cell_list(batch, first, &keys) || !is_cell_list(batch, role, &list)) return false;
    for (int64_t token = 0; token < VALUE(STREAMS) * VALUE(TOKENS); token++) {
        int64_t cell = cell_in(batch, first, &keys, token, 0);
        if (cell < 0 || cell >= batch.match->values[VAR_CELLS + role->group]) return false;
        for (int64_t row = 0; row < role->channels; row++)
            if (cell_in(batch, role, &list, token, row) != cell) return false;
    }
    return true;
}

static bool has_rows(batch_view batch, const wire_role *role, int64_t count, int64_t width, npu_span *rows) {
    return !buffer_span(batch.tensors[role->tensor], rows) && rows->block_length == 1 && rows->nb[0] == rows->block_size &&
           (rows->block_size == 2 || rows->block_size == 4) && rows->ne[0] == width &&
           rows->ne[1] * rows->ne[3] == count * VALUE(STREAMS) && (rows->ne[3] == 1 || rows->ne[3] == VALUE(STREAMS));
}

static bool has_group_rows(batch_view batch, const wire_role *role, int64_t count, npu_span *rows) {
    return has_rows(batch, role, count, batch.match->values[VAR_CELLS + role->group], rows);
}

// Each token sees itself. No earlier one shares its cell, nor sees it if the two may fall in different chunks.
static bool is_causal(batch_view batch, const wire_role *role) {
    const wire_role *cells = batch.match->signature->cells[role->group];
    npu_span mask, list;
    if (!has_group_rows(batch, role, VALUE(TOKENS), &mask) || !is_cell_list(batch, cells, &list)) return false;
    int64_t count = mask.ne[1];
    bool is_one_chunk = count == VALUE(TOKENS) && count <= WIRE_SMALL_CHUNK && !VALUE(SAVES);
    for (int64_t stream = 0; stream < mask.ne[3]; stream++) {
        npu_span seen = mask_from(mask, stream, 0);
        for (int64_t t = 0; t < count; t++) {
            int64_t cell = cell_in(batch, cells, &list, stream * count + t, 0);
            if (mask_hides(&seen, t, cell)) return false;
            for (int64_t earlier = 0; earlier < t; earlier++)
                if (is_one_chunk ? cell_in(batch, cells, &list, stream * count + earlier, 0) == cell : !mask_hides(&seen, earlier, cell))
                    return false;
        }
    }
    return true;
}

// An encoder may pad its keys, and its graphs leave those out.
static bool hides_padded_keys(batch_view batch, const wire_role *role) {
    npu_span mask;
    if (!has_rows(batch, role, VALUE(TOKENS), batch.tensors[role->tensor]->ne[0], &mask)) return false;
    for (int64_t t = 0; t < VALUE(TOKENS); t++)
        for (int64_t cell = VALUE(TOKENS); cell < mask.ne[0]; cell++)
            if (!mask_hides(&mask, t, cell)) return false;
    return true;
}

// Outputs

static int64_t item_of(batch_view batch, const wire_role *role, int64_t length, int64_t place, int64_t limit) {
    npu_span list;
    int64_t item = place >= 0 && place < length && is_list(batch, role->tensor, length, &list) ? batch_index(&list, place) : -1;
    return item >= 0 && item < limit ? item : -1;
}

int64_t batch_output(batch_view batch, int64_t output) {
    const npu_signature *signature = batch.match->signature;
    int64_t tokens = VALUE(STREAMS) * VALUE(TOKENS), picks = VALUE(STREAMS) * VALUE(PICKS);
    int64_t item = item_of(batch, signature->outputs, VALUE(OUTPUTS), output, signature->picks ? picks : tokens);
    return signature->picks ? item_of(batch, signature->picks, picks, item, tokens) : item;
}

// Outputs come in the order of their tokens, so each chunk has a stretch of them.
static bool outputs_ascend(batch_view batch) {
    for (int64_t i = 0, least = 0; i < VALUE(OUTPUTS); least = batch_output(batch, i++) + 1)
        if (batch_output(batch, i) < least) return false;
    return true;
}

static bool repeats_rows_of_outputs(batch_view batch, const wire_role *role) {
    const npu_signature *signature = batch.match->signature;
    int64_t tokens = VALUE(TOKENS), picks = VALUE(PICKS);
    npu_span picked, row;
    if (!has_group_rows(batch, role, picks, &picked) || picked.ne[1] != picks) return false;
    for (int64_t i = 0; i < VALUE(OUTPUTS); i++) {
        int64_t pick = item_of(batch, signature->outputs, VALUE(OUTPUTS), i, VALUE(STREAMS) * picks), token = batch_output(batch, i);
        if (token < 0 || pick / picks != token / tokens ||
            batch_rows(batch, signature->masks[role->group]->tensor, token / tokens, token % tokens, &row) ||
            row.block_size != picked.block_size ||
            memcmp(row.data, mask_from(picked, pick / picks, pick % picks).data, (size_t)(row.ne[0] * row.block_size)))
            return false;
    }
    return true;
}

// States

static int64_t source_in(batch_view batch, const wire_role *role, int64_t place, bool *is_listed) {
    int64_t first = role->start < 0 ? VALUE(STREAMS) : role->start, length = batch.tensors[role->tensor]->ne[0];
    *is_listed = place >= first && place - first < length;
    return item_of(batch, role, length, place - first, VALUE(SLOTS));
}

int64_t batch_source(batch_view batch, int64_t place) {
    int64_t found = -1;
    FOR_ROLES(role, batch.match->signature, ROLE_SOURCES) {
        bool is_listed;
        int64_t slot = source_in(batch, role, place, &is_listed);
        if (is_listed && (slot < 0 || (found >= 0 && slot != found))) return -1;
        if (is_listed) found = slot;
    }
    return found;
}

static bool has_usual_slots(batch_view batch) {
    int64_t count = VALUE(STREAMS) + VALUE(MOVED);
    for (int64_t place = 0; place < count; place++)
        if (batch_source(batch, place) < 0) return false;
    int64_t planes = VALUE(SAVES), slots = planes ? VALUE(SLOTS) / planes : VALUE(SLOTS);
    if (planes > WIRE_SMALL_CHUNK || VALUE(SAVED) != (planes < VALUE(TOKENS) ? planes : VALUE(TOKENS))) return false;
    return VALUE(FIRST_SLOT) + count <= slots && VALUE(CLEARED) <= 1 && VALUE(CLEARED_SLOT) < VALUE(SLOTS);
}

// All of it

static bool is_usual(batch_view batch, const wire_role *role) {
    const npu_signature *signature = batch.match->signature;
    npu_span span;
    switch (role->kind) {
    case ROLE_CACHE: return buffer_of(batch.tensors[role->tensor]);
    case ROLE_MASK:
        if (signature->longest) return !VALUE(CELLS) || hides_padded_keys(batch, role);
        return !signature->tensors[role->tensor].is_made || is_causal(batch, role);
    case ROLE_BY_CELL: return has_group_rows(batch, role, VALUE(TOKENS), &span);
    case ROLE_PAIRS: return !batch_pairs(batch, role, 0, &span);
    case ROLE_OUTPUTS: return outputs_ascend(batch);
    case ROLE_PICKED: {
        const ggml_tensor *numbers = batch.tensors[role->start];
        return numbers->type == GGML_TYPE_I32 && numbers->ne[1] == VALUE(STREAMS) * VALUE(TOKENS);
    }
    case ROLE_STATE: return batch.tensors[role->tensor]->ne[1] == VALUE(SLOTS);
    default: return true;
    }
}

bool batch_is_usual(batch_view batch) {
    const npu_signature *signature = batch.match->signature;
    FOR_ROLES(role, signature, ROLE_CELLS)
        if (!names_the_same_cells(batch, role)) return false;
    for (size_t i = 0; i < signature->role_count; i++)
        if (!is_usual(batch, &signature->roles[i])) return false;
    FOR_ROLES(role, signature, ROLE_PICKED_MASK)
        if (!repeats_rows_of_outputs(batch, role)) return false;
    FOR_ROLES(role, signature, ROLE_STATE) return has_usual_slots(batch);
    return true;
}
