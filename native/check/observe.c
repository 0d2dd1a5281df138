#include "check/observe.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "runtime/codes.h"
#include "runtime/watch.h"

enum { LEAST_ROW = 64, SAMPLED_CELLS = 16, LONGEST_HEAD = 1024 };

#define FOR_ROWS(t)                                                                                                    \
    for (int64_t i3 = 0; i3 < (t)->ne[3]; i3++)                                                                        \
        for (int64_t i2 = 0; i2 < (t)->ne[2]; i2++)                                                                    \
            for (int64_t i1 = 0; i1 < (t)->ne[1]; i1++)

static const char *row_at(const ggml_tensor *t, int64_t i1, int64_t i2, int64_t i3) {
    return (const char *)t->data + (size_t)i1 * t->nb[1] + (size_t)i2 * t->nb[2] + (size_t)i3 * t->nb[3];
}

static float element_at(const ggml_tensor *t, const char *row, int64_t i) {
    return real_read(row + (size_t)i * t->nb[0], t->type == GGML_TYPE_F16 ? 2 : 4);
}

static bool is_number(float x) { return x > WATCH_LOWEST && x < FLT_MAX; }

static void add_row(double squares, int64_t count, wire_seen *seen) {
    float size = count ? (float)sqrt(squares / (double)count) : 0;
    if (size && (!seen->quiet || size < seen->quiet)) seen->quiet = size;
}

void observe_values(const ggml_tensor *tensor, wire_seen *seen) {
    double squares = 0;
    float lowest = 0; // of the finite values that may stand for minus infinity
    int64_t count = 0, joined = 0;
    if (tensor->type != GGML_TYPE_F32 || !tensor->data) return;
    FOR_ROWS(tensor) {
        const char *row = row_at(tensor, i1, i2, i3);
        for (int64_t i = 0; i < tensor->ne[0]; i++) {
            float x = element_at(tensor, row, i);
            seen->has_infinities |= !(fabsf(x) < FLT_MAX);
            if (x > -FLT_MAX && x <= WATCH_LOWEST) lowest = fminf(lowest, x);
            if (!is_number(x)) continue;
            if (fabsf(x) > seen->peak) seen->peak = fabsf(x);
            squares += (double)x * x;
            count++;
        }
        joined += tensor->ne[0];
        if (joined < LEAST_ROW) continue; // a short row can be near zero by chance
        add_row(squares, count, seen);
        squares = 0;
        count = joined = 0;
    }
    if (!seen->quiet) add_row(squares, count, seen);
    if (!lowest) return;
    if (seen->peak > -WATCH_LOWEST / 100) { // beside numbers nearly as large, it is one too
        seen->peak = fmaxf(seen->peak, -lowest);
    } else {
        seen->has_infinities = true;
    }
}

// Scores

static bool is_visible(const ggml_tensor *mask, int64_t cell, int64_t token, int64_t head, int64_t sequence) {
    if (!mask) return true;
    return element_at(mask, row_at(mask, token, head % mask->ne[2], sequence % mask->ne[3]), cell) > -60000;
}

static float product_of(const ggml_tensor *queries, const char *query, const ggml_tensor *keys, const char *key) {
    float decoded[LONGEST_HEAD], sum = 0;
    if (keys->type == GGML_TYPE_F32) {
        memcpy(decoded, key, (size_t)keys->ne[0] * sizeof(float));
    } else {
        host.type_traits(keys->type)->to_float(key, decoded, keys->ne[0]);
    }
    for (int64_t i = 0; i < keys->ne[0]; i++) sum += element_at(queries, query, i) * decoded[i];
    return sum;
}

void observe_scores(const ggml_tensor *node, wire_seen *seen) {
    bool is_flash = !strcmp(host.op_name(node), "FLASH_ATTN_EXT");
    if (!is_flash && strcmp(host.op_name(node), "SOFT_MAX")) return;
    const ggml_tensor *rows = node->src[0], *keys = is_flash ? node->src[1] : NULL, *mask = node->src[is_flash ? 3 : 1];
    if (rows->type != GGML_TYPE_F32 || (keys && (keys->ne[0] > LONGEST_HEAD || node->src[5]))) return;
    if (keys && keys->type != GGML_TYPE_F32 && !host.type_traits(keys->type)->to_float) return;
    float scale = float_of_bits((uint32_t)node->op_params[0]);
    FOR_ROWS(rows) {
        const char *row = row_at(rows, i1, i2, i3);
        int left = SAMPLED_CELLS;
        for (int64_t cell = keys ? keys->ne[1] : rows->ne[0]; left && cell-- > 0;) {
            if (!is_visible(mask, cell, i1, i2, i3)) continue;
            float score;
            if (keys) {
                const char *key = row_at(keys, cell, i2 * keys->ne[2] / rows->ne[2], i3 * keys->ne[3] / rows->ne[3]);
                score = scale * product_of(rows, row, keys, key);
                left--;
            } else {
                score = scale * element_at(rows, row, cell);
            }
            if (is_number(score)) seen->inner = fmaxf(seen->inner, fabsf(score));
        }
    }
}
