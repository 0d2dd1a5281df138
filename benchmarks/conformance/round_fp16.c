// Preloaded into test-backend-ops, to tell whether a case fails only because its data does not fit
// fp16. Both backends get inputs rounded to fp16, and both results are rounded before upstream
// compares them. Rounding makes ties, so two orderings that pick equal values count as the same,
// and so do the two F8 numbers that lie equally far from a rounded sum.
//
// One bit of difference in a score can change a choice, and with it all that follows. So a graph
// that makes a choice is checked op by op, and each op starts from the CPU's rounded results.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"

#define FP16_MAX 65504.0f
#define NEAR 2e-5 // as in ops.py

typedef struct ggml_tensor tensor;

// Both backends keep their tensors in this process's memory.
static void *element(const tensor *t, int64_t index) {
    char *at = t->data;
    for (int axis = 0; axis < GGML_MAX_DIMS; index /= t->ne[axis++]) at += index % t->ne[axis] * t->nb[axis];
    return at;
}

static float rounded(float x) { return ggml_fp16_to_fp32(ggml_fp32_to_fp16(x)); }

static void round_tensor(const tensor *t) {
    for (int64_t i = 0; t->type == GGML_TYPE_F32 && i < ggml_nelements(t); i++) {
        float *x = element(t, i);
        *x = rounded(*x);
    }
    for (int64_t i = 0; t->type == GGML_TYPE_BF16 && i < ggml_nelements(t); i++) {
        ggml_bf16_t *x = element(t, i);
        *x = ggml_fp32_to_bf16(rounded(ggml_bf16_to_fp32(*x)));
    }
}

// Two numbers close to fp16's limit can lie on either side of it. Such a pair is left as it is.
static void round_results(const tensor *ours, const tensor *theirs) {
    if (ours->type != GGML_TYPE_F32) {
        round_tensor(ours);
        round_tensor(theirs);
        return;
    }
    for (int64_t i = 0; i < ggml_nelements(ours); i++) {
        float *a = element(ours, i), *b = element(theirs, i);
        if (!isinf(rounded(*a)) == !isinf(rounded(*b))) *a = rounded(*a), *b = rounded(*b);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

// The values that one row of indices picks. False if an index is out of range or comes twice.
static bool picked(const tensor *t, int64_t row, int64_t count, float *values) {
    int64_t length = t->src[0]->ne[0];
    bool *seen = calloc((size_t)length, sizeof *seen), valid = seen;
    for (int64_t i = 0; valid && i < count; i++) {
        int32_t index = *(int32_t *)element(t, row * count + i);
        if (!(valid = index >= 0 && index < length && !seen[index])) break;
        seen[index] = true;
        float value = *(float *)element(t->src[0], row * length + index);
        values[i] = isinf(value) ? copysignf(FP16_MAX, value) : value;
    }
    free(seen);
    if (valid && t->op == GGML_OP_TOP_K) qsort(values, (size_t)count, sizeof *values, ascending);
    return valid;
}

static void break_ties_alike(tensor *ours, const tensor *theirs) {
    int64_t count = ours->op == GGML_OP_ARGMAX ? 1 : ours->ne[0];
    float *values = calloc(2 * (size_t)count, sizeof *values);
    for (int64_t row = 0; values && row < ggml_nelements(ours) / count; row++) {
        bool same = picked(ours, row, count, values) && picked(theirs, row, count, values + count);
        for (int64_t i = 0; same && i < count; i++) same = values[i] == values[count + i];
        if (same) memcpy(element(ours, row * count), element(theirs, row * count), (size_t)count * 4);
    }
    free(values);
}

static bool chooses(const tensor *t) {
    return t->op == GGML_OP_ARGSORT || t->op == GGML_OP_TOP_K || t->op == GGML_OP_ARGMAX;
}

static double number(const tensor *t, int64_t index) {
    const void *at = element(t, index);
    if (t->type == GGML_TYPE_I32) return *(const int32_t *)at;
    if (t->type == GGML_TYPE_F32) return *(const float *)at;
    float decoded;
    ggml_get_type_traits(t->type)->to_float(at, &decoded, 1);
    return decoded;
}

// ggml's CPU stores an F8 result at once, so it cannot be rounded to fp16 afterwards. The sums are
// taken beforehand, since the op may overwrite an operand.
static float *rounded_f8_sums(struct ggml_cgraph *graph) {
    int first = 0;
    while (first + 1 < ggml_graph_n_nodes(graph) && ggml_graph_node(graph, first)->op == GGML_OP_NONE) first++;
    const tensor *t = ggml_graph_node(graph, first);
    if (t->op != GGML_OP_ADD || strcmp(ggml_type_name(t->type), "f8_e4m3") || !ggml_are_same_shape(t, t->src[1]))
        return NULL;
    float *sums = calloc((size_t)ggml_nelements(t), sizeof *sums);
    for (int64_t i = 0; sums && i < ggml_nelements(t); i++)
        sums[i] = rounded((float)(number(t->src[0], i) + number(t->src[1], i)));
    return sums;
}

static void store_ties_alike(tensor *ours, const tensor *theirs, const float *sums) {
    for (int64_t i = 0; i < ggml_nelements(ours); i++)
        if (2 * sums[i] == number(ours, i) + number(theirs, i)) memcpy(element(ours, i), element(theirs, i), 1);
}

// Upstream's measures of error for these graphs suit only their last op.
static bool check_and_adopt(tensor *ours, const tensor *theirs) {
    double error = 0, power = 0;
    for (int64_t i = 0; i < ggml_nelements(ours); i++) {
        double a = number(ours, i), b = number(theirs, i);
        if (a != b) error += (a - b) * (a - b);
        if (isfinite(b)) power += b * b;
        memcpy(element(ours, i), element(theirs, i), ggml_element_size(ours));
    }
    if (error == 0 || (ours->type != GGML_TYPE_I32 && error < NEAR * power)) return true;
    printf("[%s] differs op by op: %g ", ggml_op_desc(ours), error / power);
    return false;
}

static ggml_backend_eval_callback upstream_compare;
static bool op_by_op, agrees;
static float *f8_sums;

static bool compare(int index, tensor *ours, tensor *theirs, void *data) {
    round_results(ours, theirs);
    if (chooses(ours)) break_ties_alike(ours, theirs);
    if (f8_sums && ours->op == GGML_OP_ADD) store_ties_alike(ours, theirs, f8_sums);
    if (op_by_op && ours->op != GGML_OP_NONE) return agrees = check_and_adopt(ours, theirs);
    return op_by_op || upstream_compare(index, ours, theirs, data);
}

bool ggml_backend_compare_graph_backend(ggml_backend_t ours, ggml_backend_t theirs, struct ggml_cgraph *graph,
                                        ggml_backend_eval_callback callback, void *data,
                                        const tensor *const *nodes, size_t count) {
    op_by_op = false;
    agrees = true;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        op_by_op |= count && chooses(ggml_graph_node(graph, i));
        for (int j = 0; j < GGML_MAX_SRC; j++) {
            const tensor *source = ggml_graph_node(graph, i)->src[j];
            if (source && source->op == GGML_OP_NONE) round_tensor(source);
        }
    }
    __typeof__(ggml_backend_compare_graph_backend) *real = dlsym(RTLD_NEXT, __func__);
    upstream_compare = callback;
    free(f8_sums);
    f8_sums = rounded_f8_sums(graph);
    return real(ours, theirs, graph, compare, data, nodes, op_by_op ? 0 : count) && agrees;
}
