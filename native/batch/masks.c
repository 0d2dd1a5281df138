#include "batch/masks.h"

static const uint16_t HIDDEN_F16 = 0xFC00; // minus infinity
static const uint32_t HIDDEN_F32 = 0xFF800000;

// HTP's softmax goes wrong on infinities, and clamping them in the graph would cost it a third of a
// prefill. In these bits, more negative is a larger integer.
static const uint16_t MASKED_F16 = WIRE_MASKED_F16;
static const uint32_t MASKED_F32 = WIRE_MASKED_F32;

// Copies `count` elements of a mask's row, clamped, and masks the rest up to `width`.
#define COPY_MASK(type, masked, to, from, count, width)                    \
    do {                                                                   \
        type *out = (type *)(to), bits;                                    \
        for (int64_t i = 0; i < (count); i++) {                            \
            memcpy(&bits, (from) + i * (int64_t)sizeof bits, sizeof bits); \
            out[i] = bits < (masked) ? bits : (masked);                    \
        }                                                                  \
        for (int64_t i = (count); i < (width); i++) out[i] = (masked);     \
    } while (0)

static void copy_mask(char *restrict to, const char *restrict from, int64_t size, int64_t count, int64_t width) {
    if (size == sizeof MASKED_F16) COPY_MASK(uint16_t, MASKED_F16, to, from, count, width);
    else COPY_MASK(uint32_t, MASKED_F32, to, from, count, width);
}

npu_span mask_from(npu_span mask, int64_t stream, int64_t token) {
    mask.data += stream * mask.nb[3] + token * mask.nb[1];
    return mask;
}

bool mask_hides(const npu_span *mask, int64_t token, int64_t cell) {
    if (cell >= mask->ne[0]) return true;
    const char *element = mask->data + token * mask->nb[1] + cell * mask->nb[0];
    if (mask->block_size == sizeof HIDDEN_F16) return !memcmp(element, &HIDDEN_F16, sizeof HIDDEN_F16);
    return !memcmp(element, &HIDDEN_F32, sizeof HIDDEN_F32);
}

void mask_write(const mask_view *view, int64_t count, int64_t window, int64_t room, char *to) {
    int64_t size = view->mask.block_size, width = window + room;
    for (int64_t t = 0; t < count; t++, to += width * size) {
        copy_mask(to, view->mask.data + t * view->mask.nb[1], size, view->mask.ne[0], width);
        for (int64_t new = 0; new < count; new++) {
            memcpy(to + (window + new) * size, to + view->cells[new] * size, (size_t)size);
            copy_mask(to + view->cells[new] * size, NULL, size, 0, 1);
        }
    }
    // A token of padding sees itself. Seeing nothing, it would take a share of every cell.
    for (int64_t t = count; t < room; t++, to += width * size) {
        copy_mask(to, NULL, size, 0, width);
        memset(to + (window + t) * size, 0, (size_t)size);
    }
}

void mask_write_values(const mask_view *view, int64_t count, int64_t window, int64_t room, char *to) {
    int64_t size = view->mask.block_size, width = window + room;
    memset(to, 0, (size_t)(room * width * size));
    for (int64_t t = 0; t < count; t++, to += width * size) {
        memcpy(to, view->mask.data + t * view->mask.nb[1], (size_t)(view->mask.ne[0] * size));
        for (int64_t new = 0; new < count; new++) memcpy(to + (window + new) * size, to + view->cells[new] * size, (size_t)size);
    }
}
