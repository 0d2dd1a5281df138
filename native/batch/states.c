#include "batch/states.h"

#include <stdlib.h>
#include <string.h>

#define VALUE(name) (batch.match->values[VAR_##name])

static size_t slot_size(batch_view batch, const wire_role *state) { return batch.tensors[state->tensor]->nb[1]; }
static size_t slot_count(batch_view batch) { return (size_t)(VALUE(STREAMS) + VALUE(MOVED)); }

static char *copy_of(const npu_states *states, batch_view batch, const wire_role *state) {
    return states->copies.items + states->starts.items[state - batch.match->signature->roles];
}

// After the copies of the batch's slots come each stream's saved states, from the oldest.
static char *state_after(const npu_states *states, batch_view batch, const wire_role *state, int64_t stream, int64_t tokens) {
    int64_t saved = states_saved(batch.match), place = tokens - (VALUE(TOKENS) - saved) - 1;
    size_t slot = saved && place >= 0 ? slot_count(batch) + (size_t)(stream * saved + place) : (size_t)stream;
    return copy_of(states, batch, state) + slot * slot_size(batch, state);
}

npu_status states_begin(npu_states *states, batch_view batch) {
    const npu_signature *signature = batch.match->signature;
    states->is_in_place = !VALUE(SLOTS) || (slot_count(batch) == 1 && VALUE(TOKENS) == 1 && !VALUE(CLEARED) &&
                                            batch_source(batch, 0) == VALUE(FIRST_SLOT));
    if (states->is_in_place) return NPU_OK;
    size_t total = 0;
    NPU_TRY(NPU_RESERVE(states->starts, signature->role_count));
    FOR_ROLES(state, signature, ROLE_STATE) {
        states->starts.items[state - signature->roles] = total;
        total += (slot_count(batch) + (size_t)(VALUE(STREAMS) * states_saved(batch.match))) * slot_size(batch, state);
    }
    NPU_TRY(NPU_RESERVE(states->copies, total + 1));
    FOR_ROLES(state, signature, ROLE_STATE) {
        npu_span slots;
        NPU_TRY(buffer_span(batch.tensors[state->tensor], &slots));
        size_t size = slot_size(batch, state);
        for (size_t place = 0; size && place < slot_count(batch); place++) {
            int64_t source = batch_source(batch, (int64_t)place);
            char *copy = copy_of(states, batch, state) + place * size;
            if (VALUE(CLEARED) && source == VALUE(CLEARED_SLOT)) memset(copy, 0, size);
            else memcpy(copy, slots.data + (size_t)source * size, size);
        }
    }
    return NPU_OK;
}

npu_status states_span(const npu_states *states, batch_view batch, int32_t tensor, int64_t stream, int64_t tokens,
                       npu_span *span) {
    const npu_signature *signature = batch.match->signature;
    const wire_role *state = signature->tensors[tensor].state;
    const int64_t alone[VAR_COUNT] = {[VAR_TOKENS] = 1, [VAR_STREAMS] = 1, [VAR_SLOTS] = 1, [VAR_SAVES] = 1, [VAR_SAVED] = 1};
    size_t size = slot_size(batch, state), offset = (size_t)signature_number(signature, tensor, SLOT_OFFSET, alone);
    NPU_TRY(buffer_span(batch.tensors[state->tensor], span));
    if (states->is_in_place) span->data += (size_t)VALUE(FIRST_SLOT) * size;
    else span->data = state_after(states, batch, state, stream, tokens), span->memory = NULL;
    for (uint32_t axis = 0; axis < 4; axis++) {
        span->ne[axis] = signature_number(signature, tensor, SLOT_NE + axis, alone);
        span->nb[axis] = (int64_t)batch.tensors[tensor]->nb[axis];
    }
    if (offset > size || span_extent(span) > size - offset) return npu_fail("a compiled graph is damaged");
    span->data += offset;
    return NPU_OK;
}

npu_status states_saved_span(const npu_states *states, batch_view batch, int32_t tensor, int64_t stream, int64_t tokens,
                             npu_span *span) {
    if (!batch.match->signature->tensors[tensor].state) return npu_fail("a compiled graph is damaged");
    NPU_TRY(states_span(states, batch, tensor, stream, tokens, span));
    span->ne[0] = (int64_t)span_extent(span) / span->block_size;
    span->ne[1] = span->ne[2] = span->ne[3] = 1;
    return NPU_OK;
}

static void store_saved(const npu_states *states, batch_view batch, const wire_role *state, char *slots, uint64_t *copied) {
    size_t size = slot_size(batch, state);
    for (int64_t plane = 0; plane < states_saved(batch.match); plane++) {
        for (int64_t stream = 0; stream < VALUE(STREAMS); stream++) {
            size_t slot = (size_t)(plane * (VALUE(SLOTS) / VALUE(SAVES)) + VALUE(FIRST_SLOT) + stream);
            memcpy(slots + slot * size, state_after(states, batch, state, stream, VALUE(TOKENS) - plane), size);
            *copied += size;
        }
    }
}

npu_status states_end(const npu_states *states, batch_view batch, uint64_t *copied) {
    FOR_ROLES(state, batch.match->signature, ROLE_STATE) {
        size_t size = slot_size(batch, state);
        npu_span slots;
        if (states->is_in_place || !size) continue;
        NPU_TRY(buffer_span(batch.tensors[state->tensor], &slots));
        if (VALUE(CLEARED)) memset(slots.data + (size_t)VALUE(CLEARED_SLOT) * size, 0, size);
        memcpy(slots.data + (size_t)VALUE(FIRST_SLOT) * size, copy_of(states, batch, state), slot_count(batch) * size);
        *copied += 2 * slot_count(batch) * size;
        store_saved(states, batch, state, slots.data, copied);
    }
    return NPU_OK;
}

void states_free(npu_states *states) {
    free(states->copies.items);
    free(states->starts.items);
}
