#include "backend/counts.h"

#include <math.h>
#include <string.h>

#include "runtime/codes.h"

enum { LONGEST_CHAIN = 6 }; // of arithmetic on a count. It keeps one from spreading along a residual stream.

static const char *const COPIES[] = {"CONT", "CPY", "DUP", NULL};
static const char *const ON_ONE[] = {"SCALE", "CLAMP", "REPEAT", "GET_ROWS", "NEG", "ABS",      "FLOOR",
                                     "CEIL",  "ROUND", "TRUNC",  "CUMSUM",   "SUM", "SUM_ROWS", NULL};
static const char *const ON_TWO[] = {"ADD", "SUB", "MUL", "DIV", "CONCAT", NULL};
static const char *const SUMS[] = {"SUM", "SUM_ROWS", "CUMSUM", NULL};
static const char *const SORTS[] = {"ARGSORT", "TOP_K", "ARGMAX", NULL};

static bool is_one_of(const char *op, const char *const *names) {
    while (*names && strcmp(op, *names)) names++;
    return *names;
}

static const ggml_tensor *behind_views(const ggml_tensor *tensor) {
    while (!host_computes(tensor) && tensor->src[0]) tensor = tensor->src[0];
    return tensor;
}

static bool is_large_range(const ggml_tensor *node) {
    float start = float_of_bits((uint32_t)node->op_params[0]), stop = float_of_bits((uint32_t)node->op_params[1]);
    return fmaxf(fabsf(start), fabsf(stop)) > WIRE_WHOLE_LIMIT;
}

// A running total of probabilities is compared with a random number, and that gives an index.
static bool sums_to_a_count(const char *op, const ggml_tensor *terms) {
    const char *source = host.op_name(behind_views(terms));
    if (!strcmp(op, "CUMSUM") && (!strcmp(source, "SOFT_MAX") || !strcmp(source, "FILL"))) return true;
    int64_t length = strcmp(op, "SUM") ? terms->ne[0] : terms->ne[0] * terms->ne[1] * terms->ne[2] * terms->ne[3];
    return !strcmp(source, "STEP") && length > WIRE_WHOLE_LIMIT;
}

static bool is_count(const ggml_tensor *tensor, int depth) {
    const ggml_tensor *node = behind_views(tensor);
    if (node->type != GGML_TYPE_F32 || !host_computes(node) || depth > LONGEST_CHAIN) return false;
    const char *op = host.op_name(node);
    if (is_one_of(op, ON_TWO)) return is_count(node->src[0], depth + 1) || is_count(node->src[1], depth + 1);
    if (is_one_of(op, COPIES)) return node->src[0]->type == GGML_TYPE_I32 || is_count(node->src[0], depth + 1);
    if (is_one_of(op, SUMS) && sums_to_a_count(op, node->src[0])) return true;
    if (is_one_of(op, ON_ONE)) return is_count(node->src[0], depth + 1);
    return !strcmp(op, "ARANGE") && is_large_range(node);
}

bool counts_are_used_by(const ggml_tensor *node) {
    if (node->type != GGML_TYPE_I32) return is_count(node, 0);
    const char *op = host.op_name(node);
    if (is_one_of(op, SORTS)) return is_count(node->src[0], 0);
    if (!is_one_of(op, COPIES) || node->src[0]->type != GGML_TYPE_F32) return false;
    return is_count(node->src[0], 0) || !host_computes(behind_views(node->src[0]));
}
