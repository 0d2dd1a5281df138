// The NPU multiplies a prefill by all experts at once. A decode needs only a few, and ggml's CPU may read those sooner
// from the model's file. ggml's scheduler would copy the whole stack for that, so the split is cut here instead.
#pragma once

#include "check/cpu.h"

// Lowers `end` so that the nodes from `first` on are either one such block of experts, or hold none.
// True in the first case.
bool experts_set_apart(npu_provider *provider, const tensor_list *nodes, size_t first, size_t *end);
// Whether the block that starts with this node has too few tokens to meet every expert.
bool experts_are_few(const ggml_tensor *first);
// Computes a block on ggml's CPU. `block` has only its nodes, and its tensors.
npu_status experts_compute(npu_runtime *runtime, npu_cpu *cpu, const ggml_graph *graph, const npu_snapshot *block,
                           npu_abort abort);

// Gives the answer for a node that `is_supported`. As llama.cpp loads a model, the biases of experts go where the
// experts before them went, or each would be a split that holds one addition. `are_refused` remembers where.
bool experts_take_biases(npu_provider *provider, const ggml_tensor *node, bool is_supported, bool *are_refused);
