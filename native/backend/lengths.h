// ggml asks about each op again for each length of prompt and context. But a model's host first reserves its largest
// graph, and a batch runs in chunks of fixed sizes anyway. So a smaller form of a node shares that node's answer.
#pragma once

#include "ggml/snapshot.h"

// A node that the support cache or the compiler has answered for, at its own lengths.
typedef struct {
    npu_digest topology, key;
    npu_digest form; // see lengths_form
    int64_t ne[2 * (GGML_SOURCES + 1)][4];
} lengths_sample;

typedef NPU_LIST(lengths_sample) npu_samples;

// Whether it is computed from a weight or an input. An op that is tested alone has neither, and gets its own answer.
bool lengths_may_vary(const ggml_tensor *node);
bool lengths_reads_weight(const ggml_tensor *node);
// Tells a node of a model from all others that its answer may not hold for, at any length. The snapshot is the node's.
npu_digest lengths_place(const ggml_tensor *node, const npu_snapshot *s);
// A digest of which axes are empty, single or longer, since a lowering may treat those differently.
npu_digest lengths_form(const npu_snapshot *s);
// The first sample that is the same op as the snapshot's one node, and nowhere shorter. Or NULL.
const lengths_sample *lengths_find(const npu_samples *samples, const npu_snapshot *s);
void lengths_add(npu_samples *samples, const npu_snapshot *s);
