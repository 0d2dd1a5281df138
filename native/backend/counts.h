// llama.cpp counts and indexes in floats, and fp16 holds whole numbers only up to 2,048.
#pragma once

#include "ggml/host.h"

// Whether the node makes such a float, or chooses by one. A host that asks shows only what comes before a node, so
// passes/counts.py watches the floats that turn out later to be indices.
bool counts_are_used_by(const ggml_tensor *node);
