#include "check/difference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Each row's squared error counts against its own size, or a model's few huge rows would hide the rest. Short
// rows are joined. The worst stretch of rows counts, since one chunk may be wrong alone.
enum { LEAST_ROW = 64, STRETCH = 16, BLOCK = 32 };
static const double FP16_LEAST = 6.2e-5, FP32_LEAST = 1e-12; // values count as at least this large

typedef struct {
    double error, size;
    int64_t count;
} row_sums;

// One result, while its rows are added.
typedef struct {
    npu_measure measure;
    int bits;
    size_t rows_of_a_token; // if a token's rows are joined, or else 0
    size_t added;
    bool has_number;
    NPU_LIST(row_sums) rows;
} tally;

static npu_status begin(tally *it, size_t rows, int bits) {
    size_t tokens = (size_t)it->measure.tokens;
    it->rows_of_a_token = it->measure.forgives && tokens && rows % tokens == 0 ? rows / tokens : 0;
    it->bits = bits;
    it->added = it->rows.count = 0;
    it->has_number = !rows;
    return NPU_RESERVE(it->rows, rows);
}

// The distance between neighbouring values in a block. It is widest in a type with a table of values.
static double step_of(const float *block, int64_t length, int bits) {
    double peak = 0;
    for (int64_t i = 0; bits && i < length && i < BLOCK; i++) peak = fmax(peak, fabsf(block[i]));
    return ldexp(3.1 * peak, -bits);
}

static void add_row(tally *it, const float *actual, const float *expected, int64_t length) {
    bool is_new = !it->rows.count || it->rows.items[it->rows.count - 1].count >= LEAST_ROW;
    if (it->rows_of_a_token) is_new = it->added % it->rows_of_a_token == 0;
    if (is_new) it->rows.items[it->rows.count++] = (row_sums){0};
    row_sums *sums = &it->rows.items[it->rows.count - 1];
    double step = 0;
    for (int64_t i = 0; i < length; i++) {
        if (i % BLOCK == 0) step = step_of(expected + i, length - i, it->bits);
        it->has_number |= !isnan(expected[i]);
        if (!isfinite(expected[i])) continue;
        double error = isfinite(actual[i]) ? fabs((double)actual[i] - expected[i]) : INFINITY;
        // Rounding moves few values to a neighbour. A fault that moves them all must still show.
        if (error <= step) error /= 2;
        sums->error += error * error;
        sums->size += (double)expected[i] * expected[i];
        sums->count++;
    }
    it->added++;
}

static int by_size(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    if (x == y) return 0;
    return x < y ? -1 : 1;
}

static double mean_of(double *errors, size_t count, bool forgives) {
    qsort(errors, count, sizeof *errors, by_size);
    if (forgives && errors[count - 1] > DIFFERENCE_GROSS) return errors[count - 1];
    if (forgives && count > 1) count -= (count + 7) / 8;
    double total = 0;
    for (size_t i = 0; i < count; i++) total += errors[i];
    return total / (double)count;
}

static double error_of(const tally *it) {
    const row_sums *rows = it->rows.items;
    size_t count = it->rows.count, used = 0, length = count < STRETCH ? count : STRETCH;
    double logarithms = 0, worst = 0, least = it->measure.is_fp16 ? FP16_LEAST : FP32_LEAST;
    for (size_t i = 0; i < count; i++) {
        if (rows[i].size <= 0) continue;
        logarithms += log(rows[i].size);
        used++;
    }
    double floor = used ? 1e-3 * exp(logarithms / (double)used) : 0; // a row near zero matters little
    for (size_t first = 0; first < count; first += STRETCH) {
        const row_sums *row = rows + (first + length > count ? count - length : first);
        double errors[STRETCH];
        for (size_t i = 0; i < length; i++)
            errors[i] = row[i].count ? row[i].error / (row[i].size + floor + (double)row[i].count * least * least) : 0;
        worst = fmax(worst, mean_of(errors, length, it->measure.forgives));
    }
    return worst;
}

npu_status npu_measure_error(const float *actual, const float *expected, int64_t rows, int64_t length, int64_t tokens,
                             int bits, bool is_fp16, bool forgives, double *error) {
    tally it = {.measure = {tokens, is_fp16, forgives}};
    NPU_TRY(begin(&it, (size_t)rows, bits));
    for (int64_t row = 0; row < rows; row++) add_row(&it, actual + row * length, expected + row * length, length);
    *error = error_of(&it);
    free(it.rows.items);
    return NPU_OK;
}

// A reference's results

static void decode(const reference_result *result, const char *row, float *values) {
    if (result->node->type == GGML_TYPE_F32) {
        memcpy(values, row, (size_t)result->length * sizeof *values);
    } else {
        host.type_traits(result->node->type)->to_float(row, values, result->length);
    }
}

static npu_status add_result(tally *it, const reference_result *result, npu_difference *difference) {
    const ggml_type_traits *type = host.type_traits(result->node->type);
    if (result->node->type != GGML_TYPE_F32 && !type->to_float) return NPU_OK; // integers are choices
    npu_span root;
    NPU_TRY(buffer_span(root_of(result->node), &root));
    NPU_TRY(begin(it, result->offsets.count,
                  type->is_quantized ? (int)(8 * type->block_size - 16) / (int)type->block_length : 0));
    size_t length = (size_t)result->length, size = reference_row_size(result);
    float *expected = malloc(2 * length * sizeof *expected + 1);
    if (!expected) return npu_out_of_memory(2 * length * sizeof *expected);
    for (size_t row = 0; row < result->offsets.count; row++) {
        decode(result, result->expected + row * size, expected);
        decode(result, root.data + result->offsets.items[row], expected + length);
        add_row(it, expected + length, expected, result->length);
    }
    free(expected);

    double error = error_of(it);
    bool is_lone = it->measure.forgives && it->rows.count == 1 && error <= DIFFERENCE_GROSS;
    difference->is_blind |= !it->has_number;
    if (is_lone && error > difference->lone_error) {
        difference->lone_error = error;
        difference->lone_node = result->node;
    } else if (!is_lone && error > difference->error) {
        difference->error = error;
        difference->node = result->node;
    }
    return NPU_OK;
}

npu_status difference_from(const npu_reference *reference, npu_measure measure, npu_difference *difference) {
    tally it = {.measure = measure};
    npu_status status = NPU_OK;
    *difference = (npu_difference){0};
    for (size_t i = 0; !status && i < reference->count; i++) status = add_result(&it, &reference->items[i], difference);
    free(it.rows.items);
    return status;
}
