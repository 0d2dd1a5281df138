// ggml's attention mask, and the one that a chunk's graph takes in its place.
#pragma once

#include "runtime/span.h"

// One kind of cache, as a stretch of one stream's tokens meets it.
typedef struct {
    npu_span mask;        // ggml's, from the first of those tokens on
    const int32_t *cells; // that they are written to
} mask_view;

npu_span mask_from(npu_span mask, int64_t stream, int64_t token);
bool mask_hides(const npu_span *mask, int64_t token, int64_t cell);
// Writes `room` rows: a window of old cells with the tokens' own hidden, then `room` tokens.
void mask_write(const mask_view *view, int64_t count, int64_t window, int64_t room, char *to);
// The same for other values of each token and cell, with zeros in place of the hidden.
void mask_write_values(const mask_view *view, int64_t count, int64_t window, int64_t room, char *to);
