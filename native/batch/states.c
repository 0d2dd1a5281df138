#include "batch/states.h"

#include <stdlib.h>
#include <string.h>

#define VALUE(name) (batch.match->values[VAR_##name])

static size_t slot_size(batch_view batch, const wire_role *state) { return batch.tensors[state->tensor]->nb[1]; }
static size_t slot_count(batch_view batch) { return (size_t)(VALUE(STREAMS) + VALUE(MOVED)); }

static char *copy_of(const npu_states *states, batch_view batch, const wire_role *state) {
    return states->copies.items + states->starts.items[state - batch.match->signature->roles];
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
        total += slot_count(batch) * slot_size(batch, state);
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

npu_status states_span(const npu_states *states, batch_view batch, int32_t tensor, int64_t stream, npu_span *span) {
    const npu_signature *signature = batch.match->signature;
    const wire_role *state = signature->tensors[tensor].state;
    const int64_t alone[VAR_COUNT] = {[VAR_TOKENS] = 1, [VAR_STREAMS] = 1, [VAR_SLOTS] = 1};
    size_t size = slot_size(batch, state), offset = (size_t)signature_number(signature, tensor, SLOT_OFFSET, alone);
    NPU_TRY(buffer_span(batch.tensors[state->tensor], span));
    if (states->is_in_place) span->data += (size_t)VALUE(FIRST_SLOT) * size;
    else span->data = copy_of(states, batch, state) + (size_t)stream * size, span->memory = NULL;
    for (uint32_t axis = 0; axis < 4; axis++) {
        span->ne[axis] = signature_number(signature, tensor, SLOT_NE + axis, alone);
        span->nb[axis] = (int64_t)batch.tensors[tensor]->nb[axis];
    }
    if (offset > size || span_extent(span) > size - offset) return npu_fail("a compiled graph is damaged");
    span->data += offset;
    return NPU_OK;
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
    }
    return NPU_OK;
}

void states_free(npu_states *states) {
    free(states->copies.items);
    free(states->starts.items);
}
