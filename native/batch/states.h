// Recurrent states. ggml's graph clears one slot and moves others about, which this does for it.
// A lone token advances its slot where it lies. Any other batch works on copies until its last chunk
// has succeeded, since a state cannot be advanced twice.
#pragma once

#include "batch/batch.h"

typedef struct {
    bool is_in_place;
    NPU_LIST(char) copies;
    NPU_LIST(size_t) starts; // in those, for each role
} npu_states;

npu_status states_begin(npu_states *states, batch_view batch);
// Of a view of a state, as a graph for one stream has it.
npu_status states_span(const npu_states *states, batch_view batch, int32_t tensor, int64_t stream, int64_t tokens,
                       npu_span *span);
// The same for what a ROLE_SAVES writes, as one row.
npu_status states_saved_span(const npu_states *states, batch_view batch, int32_t tensor, int64_t stream, int64_t tokens,
                             npu_span *span);
// How many of a batch's last tokens have their states saved one by one. One token needs no such thing.
static inline int64_t states_saved(const signature_match *match) {
    return match->values[VAR_SAVED] > 1 ? match->values[VAR_SAVED] : 0;
}
npu_status states_end(const npu_states *states, batch_view batch, uint64_t *copied);
void states_free(npu_states *states);
