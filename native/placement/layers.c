#include "placement/layers.h"

#include <stdlib.h>

enum {
    MOST_MATRICES_A_LAYER = 16,
    INSIDE_A_LAYER = 3, // so many values pass there at least
};

typedef struct {
    const ggml_tensor *matrix; // that the node reads, if any
    int passing;               // values that earlier nodes make, and that this one or a later one reads
} place;

// A view in place of a result stands for the tensor that owns its memory.
static size_t root_at(const npu_snapshot *s, int32_t index) { return (size_t)s->records.items[index].root; }

static const ggml_tensor *matrix_of(const npu_snapshot *s, const wire_tensor *node) {
    if (node->sources[0] == WIRE_NONE || !s->tensors.count) return NULL;
    size_t root = root_at(s, node->sources[0]);
    const wire_tensor *weight = &s->records.items[root];
    return weight->flags & TENSOR_CONSTANT && weight->ne[1] > 1 ? s->tensors.items[root] : NULL;
}

// The caller frees `places`, which has one for each node.
static npu_status list_places(const npu_snapshot *s, place **places, size_t *count) {
    size_t *counted_to = calloc(s->records.count + 1, sizeof *counted_to); // of a node's result
    *places = calloc(s->records.count + 1, sizeof **places);
    *count = 0;
    for (size_t i = 0; counted_to && *places && i < s->records.count; i++) {
        const wire_tensor *node = &s->records.items[i];
        if (!node->op[0]) continue;
        for (int source = 0; source < WIRE_SOURCES; source++) {
            if (node->sources[source] == WIRE_NONE) continue;
            size_t *next = &counted_to[root_at(s, node->sources[source])];
            for (; *next && *next <= *count; ++*next) (*places)[*next].passing++;
        }
        (*places)[*count].matrix = matrix_of(s, node);
        counted_to[i] = ++*count;
    }
    bool has_memory = counted_to && *places;
    free(counted_to);
    if (has_memory) return NPU_OK;
    free(*places);
    return npu_out_of_memory(s->records.count * sizeof(place));
}

// Where the fewest values pass, between the previous matrix and this node's. It is 0 for the first matrix.
static size_t narrowest_before(const place *places, size_t node) {
    size_t best = node;
    for (size_t at = node; at; at--) {
        if (places[at].passing < places[best].passing) best = at;
        if (places[at - 1].matrix) return best;
    }
    return 0;
}

static double size_of(const place *at) { return at->matrix ? (double)host.nbytes(at->matrix) : 0; }

npu_status layers_find_end(const npu_snapshot *s, double share, const void **matrix) {
    place *places;
    size_t count;
    NPU_TRY(list_places(s, &places, &count));
    double room = 0;
    for (size_t i = 0; i < count; i++) room += share * size_of(&places[i]);
    size_t end = 0;
    for (; end < count && room >= 0; end++) room -= size_of(&places[end]);

    *matrix = NULL;
    int fewest = 0;
    for (size_t tried = 0; end-- && tried < MOST_MATRICES_A_LAYER;) {
        if (!places[end].matrix) continue;
        tried++;
        size_t cut = narrowest_before(places, end);
        int passing = cut ? places[cut].passing : INSIDE_A_LAYER; // keeping nothing is better than a cut there
        if (*matrix && passing >= fewest) continue;
        *matrix = places[end].matrix->data;
        fewest = passing;
    }
    free(places);
    return NPU_OK;
}

size_t layers_first_reader(const npu_snapshot *s, const void *matrix) {
    size_t count = 0;
    for (const wire_tensor *node = s->records.items; node < s->records.items + s->records.count; node++) {
        if (!node->op[0]) continue;
        const ggml_tensor *read = matrix_of(s, node);
        if (read && read->data == matrix) return count;
        count++;
    }
    return SIZE_MAX;
}

npu_status layers_cut_before(const npu_snapshot *s, size_t node, size_t *cut) {
    place *places;
    size_t count;
    NPU_TRY(list_places(s, &places, &count));
    *cut = narrowest_before(places, node);
    free(places);
    return NPU_OK;
}
