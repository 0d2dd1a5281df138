// The spans that one chunk's program is bound to, in place of the batch's tensors.
#pragma once

#include "batch/loud_cells.h"
#include "batch/states.h"

enum { MOST_CHUNK_TOKENS = 512 };

// It keeps its memory, so that a warm token allocates nothing.
typedef struct {
    NPU_LIST(npu_span) list; // one for each tensor, one for the count of tokens, and all again for each lane
    NPU_LIST(char) masks, held;
    int32_t cells[WIRE_GROUPS][MOST_CHUNK_TOKENS], count;
    int32_t outputs[MOST_CHUNK_TOKENS], picks[MOST_CHUNK_TOKENS], places[MOST_CHUNK_TOKENS], picked[MOST_CHUNK_TOKENS];
    mask_view views[WIRE_GROUPS][WIRE_LANES];
    loud_cells loud;
    npu_states states;
} chunk_spans;

// The stretch of a batch that one run of a program computes: some tokens of a stream, or one of several.
typedef struct {
    batch_view batch;
    chunk_spans *spans;
    const npu_ports *ports;
    int64_t stream, streams, first, count; // `first` counts from the stream's first token
    int64_t first_output, output_count;
    int64_t room, lanes; // the graph's tokens and streams
    int64_t saves;       // how many states it gives out for each node that saves them
    bool is_all;         // of the batch
} chunk;

static inline size_t spans_of_a_lane(const npu_signature *signature) { return signature->wire->tensor_count + (size_t)1; }

// Lays out the windows of its caches, and finds their loud cells.
npu_status spans_prepare_caches(const chunk *c);
// The rest, which may follow again for fewer tokens.
npu_status spans_prepare(chunk *c);
// Results can share memory with inputs that later chunks need, so they are held until this.
npu_status spans_deliver(const chunk *c, uint64_t *copied);
void spans_free(chunk_spans *spans);
