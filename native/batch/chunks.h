// Runs a signature's graph of any size on programs that were compiled for a few: a stream at a time,
// in chunks of tokens, the last one padded. Streams that have one token each run side by side, in lanes.
#pragma once

#include "batch/spans.h"

// One for each backend.
typedef struct {
    npu_runtime *runtime;
    npu_abort abort;
    chunk_spans spans;
    bool has_told; // of loud cells
} npu_chunks;

// The programs that it will run. A match with no signature wants the one for its static shapes.
npu_want chunks_want(const signature_match *match);
npu_status chunks_run(npu_chunks *chunks, const signature_match *match, const npu_plan *plan,
                      const ggml_tensor *const *tensors, size_t count);
