// ggml's RPC does not tell a server what its buffers are for. Without that, weights would be inputs of the
// graph, every intermediate value would be written back, and each batch length would be compiled anew.
#pragma once

#include "ggml/abi.h"

// Marks the buffers of a graph that came over RPC as the client had them. Any other graph is left alone.
void usage_infer(const ggml_graph *graph);
