#include "runtime/kv_layout.h"

#include <stddef.h>
#include <string.h>

#include "runtime/codes.h"

enum { ZERO_CODE = 128 };

static const int32_t GGML_ORDERS[2][AXES] = {
    {AXIS_CHANNELS, AXIS_HEADS, AXIS_CELLS},
    {AXIS_CELLS, AXIS_CHANNELS, AXIS_HEADS},
};

static bool is_coded(const kv_layout *a) { return a->steps[0] > 0; }

npu_status kv_layout_set_steps(kv_layout *a, const npu_ports *ports, int32_t span) {
    int64_t heads = a->lengths[AXIS_HEADS], found = 0;
    for (const npu_port *port = ports->ports + ports->input_count; port < ports->ports + ports->count; port++) {
        if (port->wire.span != span) continue;
        if (!port_has_one_head(&port->wire)) break;
        if (!a->is_plain || heads > KV_MOST_HEADS || port->wire.args[CODES_HEAD] != found) return npu_fail("a compiled graph is damaged");
        a->steps[found++] = float_of_bits((uint32_t)port->wire.args[CODES_STEP]);
        if (found == heads) return NPU_OK;
    }
    return found ? npu_fail("a compiled graph is damaged") : NPU_OK;
}

static size_t size_of_cells(const kv_layout *a, int64_t cells) {
    return (size_t)(a->unit_size * a->lengths[AXIS_CHANNELS] * a->lengths[AXIS_HEADS] * cells);
}

size_t kv_layout_size(const kv_layout *a) { return size_of_cells(a, a->lengths[AXIS_CELLS]); }

// Unless ggml stores it transposed, the cells after the window stay where they are.
static int64_t moving_cells(const kv_layout *a) { return a->transposed ? a->lengths[AXIS_CELLS] : a->window; }

static void find_strides(const kv_layout *a, const int32_t *order, int64_t cells, bool in_codes, int64_t *strides) {
    int64_t stride = in_codes ? 1 : a->unit_size;
    for (int i = 0; i < AXES; i++) {
        strides[order[i]] = stride;
        stride *= order[i] == AXIS_CELLS ? cells : a->lengths[order[i]];
    }
}

void kv_layout_span(const kv_layout *a, npu_span *span) {
    span->data = a->data;
    find_strides(a, a->order, a->window, is_coded(a), span->nb);
    if (is_coded(a)) span->block_size = 1;
    span->ne[AXIS_CHANNELS] = a->lengths[AXIS_CHANNELS] * span->block_length;
    span->ne[AXIS_CELLS] = a->window;
    span->ne[AXIS_HEADS] = a->lengths[AXIS_HEADS];
    span->ne[3] = 1;
}

static void recode_row(const kv_layout *a, char *to, int64_t to_step, const char *from, int64_t from_step, float step, bool undo) {
    for (int64_t left = a->lengths[AXIS_CHANNELS]; left--; to += to_step, from += from_step) {
        if (undo) real_write(to, a->unit_size, (float)(*(const uint8_t *)from - ZERO_CODE) * step);
        else *(uint8_t *)to = (uint8_t)code_of(real_read(from, a->unit_size), 1 / step, ZERO_CODE, UINT8_MAX);
    }
}

// Moves `cells` cells from `first` on, between ggml's order and a dense stretch in `order`.
static void move_cells(const kv_layout *a, const char *scratch, int64_t first, int64_t cells, const int32_t *order, bool undo) {
    int64_t ggml[AXES], dense[AXES];
    bool in_codes = is_coded(a) && !first; // only the window is
    find_strides(a, GGML_ORDERS[a->transposed], moving_cells(a), false, ggml);
    find_strides(a, order, cells, in_codes, dense);
    int64_t in_ggml = first * ggml[AXIS_CELLS], in_dense = (int64_t)size_of_cells(a, first);
    const int64_t *to = undo ? ggml : dense, *from = undo ? dense : ggml;
    for (int64_t head = 0; head < a->lengths[AXIS_HEADS]; head++) {
        for (int64_t cell = 0; cell < cells; cell++) {
            char *target = a->data + (undo ? in_ggml : in_dense) + head * to[AXIS_HEADS] + cell * to[AXIS_CELLS];
            const char *source = scratch + (undo ? in_dense : in_ggml) + head * from[AXIS_HEADS] +
                                 cell * from[AXIS_CELLS];
            if (in_codes) recode_row(a, target, to[AXIS_CHANNELS], source, from[AXIS_CHANNELS], a->steps[head], undo);
            else copy_strided(target, to[AXIS_CHANNELS], source, from[AXIS_CHANNELS], a->lengths[AXIS_CHANNELS], a->unit_size);
        }
    }
}

static bool is_as_in_ggml(const kv_layout *a) {
    return !is_coded(a) && !a->transposed && !memcmp(a->order, GGML_ORDERS[0], sizeof a->order);
}

static void rearrange(kv_layouts *present, const kv_layout *a, bool undo) {
    if (is_as_in_ggml(a)) return;
    size_t size = size_of_cells(a, moving_cells(a));
    const char *scratch = memcpy(present->scratch.items, a->data, size);
    move_cells(a, scratch, 0, a->window, a->order, undo);
    move_cells(a, scratch, a->window, moving_cells(a) - a->window, GGML_ORDERS[a->transposed], undo);
    *present->copied += size;
}

void kv_layouts_undo(kv_layouts *present, const char *data, size_t size) {
    for (size_t i = present->count; size && i-- > 0;) {
        const kv_layout *a = &present->items[i];
        if (a->data >= data + size || data >= a->data + size_of_cells(a, moving_cells(a))) continue;
        rearrange(present, a, true);
        present->items[i] = present->items[--present->count];
    }
}

kv_layout *kv_layouts_find(const kv_layouts *present, const char *data) {
    for (size_t i = 0; i < present->count; i++)
        if (present->items[i].data == data) return &present->items[i];
    return NULL;
}

npu_status kv_layouts_apply(kv_layouts *present, const kv_layout *wanted) {
    const kv_layout *found = kv_layouts_find(present, wanted->data);
    if (found && !memcmp(found, wanted, offsetof(kv_layout, suspects))) return NPU_OK;
    kv_layouts_undo(present, wanted->data, kv_layout_size(wanted));
    if (!is_as_in_ggml(wanted)) NPU_TRY(NPU_RESERVE(present->scratch, size_of_cells(wanted, moving_cells(wanted))));
    NPU_TRY(NPU_RESERVE(*present, present->count + 1));
    rearrange(present, wanted, false);
    present->items[present->count] = *wanted;
    present->items[present->count++].suspects = (cell_range){0, is_coded(wanted) ? 0 : wanted->window}; // no code is loud
    return NPU_OK;
}
