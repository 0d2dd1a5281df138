// The line on what ran where, with which a program ends if `ggml-npu exec` started it.
#pragma once

#include "ggml/abi.h"

// Under the runtime's lock.
void summary_add_refusal(const ggml_tensor *node);
