#include "check/difference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Each row's squared error counts against its own size, or a model's few huge rows would hide the
// rest. Short rows are joined. The worst stretch of rows counts, since one chunk may be wrong alone.
enum { LEAST_ROW = 64, STRETCH = 16 };

typedef struct {
    double error, size;
    int64_t count;
} row_sums;

typedef struct {
    NPU_LIST(float) values;
    NPU_LIST(row_sums) rows;
} scratch;

// False for integers, which are the choices that rounding may change.
static bool decode(const reference_result *result, const char *row, float *values) {
    const ggml_type_traits *type = host.type_traits(result->node->type);
    if (!strcmp(type->name, "f32")) memcpy(values, row, (size_t)result->length * sizeof *values);
    else if (type->to_float) type->to_float(row, values, result->length);
    else return false;
    return true;
}

static npu_status sum_rows(const reference_result *result, scratch *work, bool *is_blind) {
    npu_span root;
    NPU_TRY(buffer_span(root_of(result->node), &root));
    NPU_TRY(NPU_RESERVE(work->values, 2 * (size_t)result->length));
    NPU_TRY(NPU_RESERVE(work->rows, result->offsets.count));
    float *expected = work->values.items, *actual = expected + result->length;
    size_t size = reference_row_size(result);
    bool has_number = !result->offsets.count;
    row_sums *sums = NULL;
    work->rows.count = 0;
    for (size_t row = 0; row < result->offsets.count; row++) {
        if (!decode(result, result->expected + row * size, expected)) return NPU_OK;
        decode(result, root.data + result->offsets.items[row], actual);
        if (!sums || sums->count >= LEAST_ROW) *(sums = &work->rows.items[work->rows.count++]) = (row_sums){0};
        for (int64_t i = 0; i < result->length; i++) {
            has_number |= !isnan(expected[i]);
            if (!isfinite(expected[i])) continue;
            double error = isfinite(actual[i]) ? (double)actual[i] - expected[i] : INFINITY;
            sums->error += error * error, sums->size += (double)expected[i] * expected[i], sums->count++;
        }
    }
    *is_blind |= !has_number;
    return NPU_OK;
}

static double worst_stretch(const row_sums *rows, size_t count, double least) {
    double logarithms = 0, worst = 0, total = 0;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (rows[i].size > 0) logarithms += log(rows[i].size), used++;
    double floor = used ? 1e-3 * exp(logarithms / (double)used) : 0; // a row near zero matters little
    for (size_t first = 0; first < count; first += STRETCH, total = 0) {
        size_t length = count < STRETCH ? count : STRETCH, start = first + length > count ? count - length : first;
        for (const row_sums *row = rows + start; row < rows + start + length; row++)
            if (row->count) total += row->error / (row->size + floor + (double)row->count * least * least);
        worst = fmax(worst, total / (double)length);
    }
    return worst;
}

npu_status difference_from(const npu_reference *reference, double least, npu_difference *difference) {
    scratch work = {0};
    npu_status status = NPU_OK;
    *difference = (npu_difference){0};
    for (size_t i = 0; i < reference->count; i++) {
        if ((status = sum_rows(&reference->items[i], &work, &difference->is_blind))) break;
        double error = worst_stretch(work.rows.items, work.rows.count, least);
        if (error > difference->error) difference->error = error, difference->node = reference->items[i].node;
    }
    free(work.values.items);
    free(work.rows.items);
    return status;
}
