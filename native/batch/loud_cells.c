#include "batch/loud_cells.h"

#include <stdlib.h>

enum { LONGEST_BLOCK = 256 };

// Without its sign, a larger number has larger bits, and NaN has the largest.
typedef struct {
    uint16_t half;
    uint32_t single;
} bound;

static const bound FINITE = {0x7BFF, 0x477FE000}; // 65,504
static const bound ROOMY = {0x7800, 0x47000000};  // 32,768, which no rounding takes beyond that

#define ANY_ABOVE(type, magnitude, limit)                       \
    do {                                                        \
        type bits, any = 0;                                     \
        for (int64_t i = 0; i < count; i++) {                   \
            memcpy(&bits, data + i * step, sizeof bits);        \
            any |= (type)(bits & (magnitude)) > (limit);        \
        }                                                       \
        return any;                                             \
    } while (0)

static inline bool exceeds(const char *data, int64_t step, int64_t count, int64_t size, bound limit) {
    if (size == sizeof limit.half) ANY_ABOVE(uint16_t, INT16_MAX, limit.half);
    ANY_ABOVE(uint32_t, INT32_MAX, limit.single);
}

// Cells

static int64_t units_of(const npu_span *window) { return window->ne[AXIS_CHANNELS] / window->block_length; }

static char *row_of(const npu_span *window, int64_t cell, int64_t head) {
    return window->data + cell * window->nb[AXIS_CELLS] + head * window->nb[AXIS_HEADS];
}

static bool is_loud(const kv_layout *layout, const npu_span *window, int64_t cell) {
    float block[LONGEST_BLOCK];
    int64_t step = window->nb[AXIS_CHANNELS], units = units_of(window);
    for (int64_t head = 0; head < window->ne[AXIS_HEADS]; head++) {
        const char *row = row_of(window, cell, head);
        if (layout->is_plain && exceeds(row, step, units, window->block_size, FINITE)) return true;
        for (int64_t i = 0; !layout->is_plain && i < units; i++) {
            window->decode(row + i * step, block, window->block_length);
            if (exceeds((const char *)block, sizeof *block, window->block_length, sizeof *block, FINITE)) return true;
        }
    }
    return false;
}

npu_status loud_find(loud_cells *loud, kv_layout *layout, const npu_span *window, const mask_view *view) {
    if (!layout->is_plain && (!window->decode || window->block_length > LONGEST_BLOCK))
        return npu_fail("the KV cache has a type that cannot be read");
    cell_range found = {0};
    for (int64_t cell = layout->suspects.first; cell < layout->suspects.end; cell++) {
        if (!is_loud(layout, window, cell)) continue;
        NPU_TRY(NPU_RESERVE(loud->cells, loud->cells.count + 1));
        loud->cells.items[loud->cells.count++] = (loud_cell){window, view, cell, false};
        cell_range_add(&found, cell);
    }
    layout->suspects = found;
    return NPU_OK;
}

// A run attends the new contents of its own cells, and never the old.
static bool is_replaced(const loud_cell *each, int64_t count) {
    for (int64_t t = 0; t < count; t++)
        if (each->view->cells[t] == each->cell) return true;
    return false;
}

// How many tokens after the first agree with it on seeing this cell, and the first itself.
static int64_t agreeing(const loud_cell *each, int64_t count) {
    bool is_hidden = mask_hides(&each->view->mask, 0, each->cell);
    int64_t t = 1;
    while (t < count && mask_hides(&each->view->mask, t, each->cell) == is_hidden) t++;
    return t;
}

int64_t loud_seen_alike(const loud_cells *loud, int64_t count) {
    for (size_t i = 0; i < loud->cells.count; i++)
        if (!is_replaced(&loud->cells.items[i], count)) count = agreeing(&loud->cells.items[i], count);
    return count;
}

// Exchanges the silenced cells with the stash.
static void exchange(loud_cells *loud) {
    char *kept = loud->stash.items;
    for (size_t i = 0; i < loud->cells.count; i++) {
        const loud_cell *each = &loud->cells.items[i];
        const npu_span *window = each->window;
        for (int64_t head = 0; each->is_silenced && head < window->ne[AXIS_HEADS]; head++) {
            char *unit = row_of(window, each->cell, head);
            for (int64_t left = units_of(window); left--; unit += window->nb[AXIS_CHANNELS]) {
                for (int64_t at = 0; at < window->block_size; at++, kept++) {
                    char byte = unit[at];
                    unit[at] = *kept;
                    *kept = byte;
                }
            }
        }
    }
}

npu_status loud_silence(loud_cells *loud, int64_t count) {
    size_t size = 0;
    for (size_t i = 0; i < loud->cells.count; i++) {
        loud_cell *each = &loud->cells.items[i];
        bool is_unseen = mask_hides(&each->view->mask, 0, each->cell) && agreeing(each, count) == count;
        each->is_silenced = is_unseen || is_replaced(each, count);
        if (each->is_silenced)
            size += (size_t)(each->window->ne[AXIS_HEADS] * units_of(each->window) * each->window->block_size);
    }
    if (!size) return NPU_OK;
    NPU_TRY(NPU_RESERVE(loud->stash, size));
    memset(loud->stash.items, 0, size); // zero bytes are zeros in every type of cache
    exchange(loud);
    return NPU_OK;
}

void loud_restore(loud_cells *loud) { exchange(loud); }

void loud_free(loud_cells *loud) {
    free(loud->cells.items);
    free(loud->stash.items);
}

// New rows

bool loud_rows_suspected(const npu_port *rows) {
    int64_t size = rows->wire.element_size, count = (int64_t)rows->size / size;
    if (size == 1) return false; // codes
    // Constant steps let the compiler use vectors.
    return size == 2 ? exceeds(rows->data, 2, count, 2, ROOMY) : exceeds(rows->data, 4, count, 4, ROOMY);
}

int64_t loud_first_row(const npu_port *rows, int64_t count) {
    const wire_port *port = &rows->wire;
    for (int64_t t = 0; t < count; t++) {
        for (int64_t head = 0; head < port->ne[AXIS_HEADS]; head++) {
            const char *row = rows->data + t * port->nb[AXIS_CELLS] + head * port->nb[AXIS_HEADS];
            if (exceeds(row, port->nb[AXIS_CHANNELS], port->ne[AXIS_CHANNELS], port->element_size, FINITE)) return t;
        }
    }
    return count;
}
