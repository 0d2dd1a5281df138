// What a batch's masks and lists say, which its shapes cannot show.
#pragma once

#include "batch/masks.h"
#include "batch/signature.h"

typedef struct {
    const signature_match *match;
    const ggml_tensor *const *tensors;
} batch_view;

// Whether they mean what the signature's graphs take them to mean. The rest here relies on that.
bool batch_is_usual(batch_view batch);

static inline int64_t batch_index(const npu_span *list, int64_t i) { return span_integer(list, i * list->nb[0]); }
// A mask, or what else has a row for each token, from one token of a stream on.
npu_status batch_rows(batch_view batch, int32_t tensor, int64_t stream, int64_t token, npu_span *rows);
// The same for a ROLE_PAIRS, which has all its rows in one.
npu_status batch_pairs(batch_view batch, const wire_role *role, int64_t token, npu_span *rows);
// Which of its caches' streams holds one of the batch's. A unified cache has only one.
int64_t batch_cache_stream(batch_view batch, int32_t group, int64_t stream);
// The cells of their stream that some tokens are written to.
npu_status batch_cells(batch_view batch, int32_t group, int64_t stream, int64_t first, int64_t count, int32_t *cells);
// The token, counted through all streams, that an output comes from. Or -1.
int64_t batch_output(batch_view batch, int64_t output);
// The slot that a recurrent state's is taken from: the batch's come first, and then the moved ones. Or -1.
int64_t batch_source(batch_view batch, int64_t place);
