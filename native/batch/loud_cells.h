// A masked cell gets a weight of 0, and 0 times infinity is not a number. So a cell of a KV cache is
// "loud" if it holds anything beyond fp16's finite range, and is zero during runs that do not see it.
#pragma once

#include "runtime/kv_layout.h"
#include "batch/masks.h"
#include "runtime/readwrite.h"

typedef struct {
    const npu_span *window; // of one cache: channels, cells and heads
    const mask_view *view;
    int64_t cell;
    bool is_silenced;
} loud_cell;

typedef struct {
    NPU_LIST(loud_cell) cells;
    NPU_LIST(char) stash;
} loud_cells;

// Adds those of a window, and narrows its layout's suspects to them.
npu_status loud_find(loud_cells *loud, kv_layout *layout, const npu_span *window, const mask_view *view);
// How many of the first `count` tokens see the same loud cells.
int64_t loud_seen_alike(const loud_cells *loud, int64_t count);
// Zeroes the cells whose old contents none of those tokens sees. Restore them before anything else.
npu_status loud_silence(loud_cells *loud, int64_t count);
void loud_restore(loud_cells *loud);
void loud_free(loud_cells *loud);

// Of a run's new rows for a cache, before they are committed: whether storing them may make a cell loud,
bool loud_rows_suspected(const npu_port *rows);
// and the first of `count` tokens whose row is loud, or `count`.
int64_t loud_first_row(const npu_port *rows, int64_t count);
