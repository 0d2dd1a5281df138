#include "ggml/usage.h"

#include "ggml/buffer.h"

enum { RECENT_NODES = 256 }; // an allocator reuses memory within a layer

// ggml's own graphs list their leaves, and slices of them have no size. The RPC server lists only nodes.
static bool came_over_rpc(const ggml_graph *graph) { return graph->size && !graph->n_leafs; }

static bool is_undecided(const ggml_tensor *root) { return buffer_of(root) && buffer_usage(root) == GGML_USAGE_ANY; }

static bool owns_memory(const ggml_tensor *node) { return !node->view_src && host_computes(node) && host.nbytes(node); }

// Only ggml's graph allocator gives two results one address, and then neither outlives its last reader.
static bool reuses_memory(const ggml_graph *graph, int index) {
    const ggml_tensor *node = graph->nodes[index];
    for (int i = index > RECENT_NODES ? index - RECENT_NODES : 0; i < index; i++) {
        const ggml_tensor *earlier = graph->nodes[i];
        if (earlier != node && earlier->data == node->data && owns_memory(earlier)) return true;
    }
    return false;
}

// Returns whether every result lies in a buffer for computing.
static bool mark_compute_buffers(const ggml_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (owns_memory(node) && is_undecided(node) && reuses_memory(graph, i))
            host.buffer_set_usage(node->buffer, GGML_USAGE_COMPUTE);
    }
    for (int i = 0; i < graph->n_nodes; i++)
        if (owns_memory(graph->nodes[i]) && is_undecided(graph->nodes[i])) return false;
    return true;
}

// llama.cpp clears a buffer that holds a cache or a state, and never one that holds weights. A wrong guess costs
// only time, since a weight that is written stops being a constant.
static void mark_weights(const ggml_tensor *node) {
    for (int i = 0; i < GGML_SOURCES; i++) {
        const ggml_tensor *root = node->src[i] ? root_of(node->src[i]) : NULL;
        if (root && !root->op && is_undecided(root) && !buffer_was_cleared(root)) buffer_holds_weights(root);
    }
}

void usage_infer(const ggml_graph *graph) {
    if (!came_over_rpc(graph) || !mark_compute_buffers(graph)) return;
    for (int i = 0; i < graph->n_nodes; i++) mark_weights(graph->nodes[i]);
}
