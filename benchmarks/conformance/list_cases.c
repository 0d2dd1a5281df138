// Preloaded into test-backend-ops, which has no way to list its cases. With every op refused it
// names them all and runs none, and before each name this prints a guess at the work involved.
#include <stdio.h>
#include <string.h>

#include "ggml-backend.h"

static double work(const struct ggml_tensor *t) {
    double elements = (double)ggml_nelements(t);
    if (t->op == GGML_OP_NONE && ggml_is_quantized(t->type)) // the test has to quantise it
        return elements * (strncmp(ggml_type_name(t->type), "iq", 2) ? 4 : 40);
    double terms = 0; // of the sum behind each element
    if (t->op == GGML_OP_MUL_MAT || t->op == GGML_OP_MUL_MAT_ID) terms = (double)t->src[0]->ne[0];
    if (t->op == GGML_OP_OUT_PROD) terms = (double)t->src[0]->ne[1];
    if (t->op == GGML_OP_FLASH_ATTN_EXT) terms = 4.0 * (double)t->src[1]->ne[1];
    if (t->op == GGML_OP_CONV_2D || t->op == GGML_OP_CONV_3D || t->op == GGML_OP_CONV_TRANSPOSE_2D)
        terms = (double)ggml_nelements(t->src[0]) / (double)t->ne[2];
    return elements * (1 + terms / 64);
}

bool ggml_backend_supports_op(ggml_backend_t backend, const struct ggml_tensor *tensor) {
    (void)backend;
    printf("work=%.0f ", work(tensor));
    return false;
}
