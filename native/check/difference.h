// How far a device's results are from a reference.
#pragma once

#include "check/reference.h"

typedef struct {
    int64_t tokens; // of the batch, or 0 if that is unknown
    bool is_fp16;
    bool forgives; // a few tokens, since the least rounding can give one another expert
} npu_measure;

// An error is a row's squared error over its squared size. No token is forgiven one beyond this.
#define DIFFERENCE_GROSS 0.5

typedef struct {
    double error;            // of the worst result; infinite if a value is wrongly not finite
    const ggml_tensor *node; // which wrote that
    double lone_error;       // of the worst that has just one token, which may or may not deserve forgiving
    const ggml_tensor *lone_node;
    bool is_blind; // a result of the reference is itself not finite, so it shows nothing
} npu_difference;

// Compares what the tensors hold now. In a result of a quantised type, whose values have `bits`, a value may
// be the reference's neighbour.
npu_status difference_from(const npu_reference *reference, npu_measure measure, npu_difference *difference);
