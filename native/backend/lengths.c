#include "backend/lengths.h"

#include <string.h>

#include "batch/signature.h"

enum { FARTHEST_ORIGIN = 64, MOST_SAMPLES = 4096 };

static const ggml_tensor *weight_of(const ggml_tensor *node) {
    for (int i = 0; i < GGML_SOURCES; i++)
        if (node->src[i] && buffer_usage(root_of(node->src[i])) == GGML_USAGE_WEIGHTS) return root_of(node->src[i]);
    return NULL;
}

bool lengths_reads_weight(const ggml_tensor *node) { return weight_of(node) != NULL; }

bool lengths_may_vary(const ggml_tensor *node) {
    for (int steps = 0; node && steps < FARTHEST_ORIGIN; steps++) {
        for (int i = 0; i < GGML_SOURCES; i++) {
            const ggml_tensor *root = node->src[i] ? root_of(node->src[i]) : NULL;
            if (root && (root->flags & GGML_FLAG_INPUT || buffer_usage(root) == GGML_USAGE_WEIGHTS)) return true;
        }
        node = node->src[0];
    }
    return false;
}

npu_digest lengths_form(const npu_snapshot *s) {
    char form[NPU_COUNT(((lengths_sample *)NULL)->ne)][4] = {0};
    for (size_t i = 0; i < s->records.count; i++)
        for (int axis = 0; axis < 4; axis++) {
            int64_t length = s->records.items[i].ne[axis];
            form[i][axis] = (char)(length < 2 ? length : 2);
        }
    return npu_hash((npu_digest){0}, form, s->records.count * sizeof form[0]);
}

// The ops that lead from the last weight to a node fix its widths, which are all that matter of its shape.
npu_digest lengths_place(const ggml_tensor *node, const npu_snapshot *s) {
    npu_digest place = signature_topology(s, lengths_form(s));
    for (int steps = 0; node && steps < FARTHEST_ORIGIN; steps++) {
        place = npu_hash(place, &node->op, sizeof node->op);
        const ggml_tensor *weight = weight_of(node);
        if (weight) return npu_hash(place, weight->ne, sizeof weight->ne);
        node = node->src[0];
    }
    return place;
}

static bool covers(const lengths_sample *sample, const npu_snapshot *s) {
    for (size_t i = 0; i < s->records.count; i++)
        for (int axis = 0; axis < 4; axis++)
            if (s->records.items[i].ne[axis] > sample->ne[i][axis]) return false;
    return true;
}

const lengths_sample *lengths_find(const npu_samples *samples, const npu_snapshot *s) {
    npu_digest topology = signature_topology(s, (npu_digest){0});
    for (size_t i = 0; i < samples->count; i++)
        if (npu_same(samples->items[i].topology, topology) && covers(&samples->items[i], s)) return &samples->items[i];
    return NULL;
}

void lengths_add(npu_samples *samples, const npu_snapshot *s) {
    if (samples->count == MOST_SAMPLES || NPU_RESERVE(*samples, samples->count + 1)) return;
    lengths_sample *added = &samples->items[samples->count++];
    *added = (lengths_sample){signature_topology(s, (npu_digest){0}), s->key, lengths_form(s), {{0}}};
    for (size_t i = 0; i < s->records.count; i++) memcpy(added->ne[i], s->records.items[i].ne, sizeof added->ne[i]);
}
