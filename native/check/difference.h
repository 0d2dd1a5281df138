// How far a device's results are from a reference.
#pragma once

#include "check/reference.h"

typedef struct {
    double error;            // of the worst result; infinite if a value is wrongly not finite
    const ggml_tensor *node; // which wrote that
    bool is_blind;           // a result of the reference is itself not finite, so it shows nothing
} npu_difference;

// Compares what the tensors hold now. Values count as at least `least` in size.
npu_status difference_from(const npu_reference *reference, double least, npu_difference *difference);
