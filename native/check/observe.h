// Measures how large values get while ggml's CPU computes them.
#pragma once

#include "ggml/host.h"

// Adds the tensor's elements to `seen`, if it is F32. No narrower type holds what fp16 cannot, but for BF16.
void observe_values(const ggml_tensor *tensor, wire_seen *seen);
// Adds a sample of the scores that an attention's tokens see, before the node is computed.
void observe_scores(const ggml_tensor *node, wire_seen *seen);
