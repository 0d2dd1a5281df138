// Keeps the attended cells of a KV cache in the order that QNN reads fastest, in the cache's own
// memory. Anything else that touches those bytes puts them back in ggml's order first.
// In integer arithmetic those cells are also 8-bit codes, in the front part of the bytes that they had.
#pragma once

#include "runtime/readwrite.h"

enum { AXIS_CHANNELS, AXIS_CELLS, AXIS_HEADS, AXES };
enum { KV_MOST_HEADS = 128 }; // of a cache in codes

typedef struct {
    int64_t first, end;
} cell_range;

static inline void cell_range_add(cell_range *range, int64_t cell) {
    if (range->first == range->end || cell < range->first) range->first = cell;
    if (cell >= range->end) range->end = cell + 1;
}

// One stream of one cache tensor.
typedef struct {
    char *data;
    int64_t unit_size;     // of an element, or of a quantised type's block
    int64_t lengths[AXES]; // channels are counted in those units
    int64_t window;        // the first cells, which lie densely in `order`; the others follow
    int32_t order[AXES];   // from the innermost
    int32_t transposed;    // ggml stores this one with cells innermost
    int64_t is_plain;      // its units are F16 or F32
    float steps[KV_MOST_HEADS]; // of each head's codes, whose zero is 128; or all 0 for ggml's own units
    cell_range suspects;   // no other cell of the window is loud: see loud_cells.h
} kv_layout;

// Those that are present in one buffer.
typedef struct {
    kv_layout *items;
    size_t count, capacity;
    NPU_LIST(char) scratch; // large enough for any of them, so that undoing needs no allocation
    uint64_t *copied;       // a counter of bytes
} kv_layouts;

// Makes it a layout in codes, if the program writes this span in those.
npu_status kv_layout_set_steps(kv_layout *a, const npu_ports *ports, int32_t span);
size_t kv_layout_size(const kv_layout *a);
// Makes the span, which has the cache's type, describe the window.
void kv_layout_span(const kv_layout *a, npu_span *span);
npu_status kv_layouts_apply(kv_layouts *present, const kv_layout *wanted);
kv_layout *kv_layouts_find(const kv_layouts *present, const char *data);
// Puts whatever overlaps these bytes back in ggml's order. It cannot fail.
void kv_layouts_undo(kv_layouts *present, const char *data, size_t size);
