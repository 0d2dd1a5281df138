#include "ggml/host.h"

#include <string.h>

ggml_host host;

host_encoder host_encoder_of(int type) {
    host_encoder fast = host.cpu_traits ? host.cpu_traits(type)->from_float : NULL;
    return fast ? fast : host.type_traits(type)->from_float;
}

const ggml_buffer_fields *host_buffer_fields(const ggml_buffer *buffer) {
    return (const ggml_buffer_fields *)((void *const *)buffer + host.buffer_slots);
}

// Op numbers differ between hosts, so views are known by name.
static bool is_view(int op) {
    static const char *const VIEWS[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    static enum { UNKNOWN, VIEW, WORK } kinds[256];
    if (op < 0 || (size_t)op >= NPU_COUNT(kinds)) return false;
    if (kinds[op] == UNKNOWN) {
        kinds[op] = WORK;
        for (size_t i = 0; i < NPU_COUNT(VIEWS); i++)
            if (!strcmp(host.op_family(op), VIEWS[i])) kinds[op] = VIEW;
    }
    return kinds[op] == VIEW;
}

bool host_computes(const ggml_tensor *tensor) { return !is_view(tensor->op); }

int host_use_count(const ggml_graph *graph, const ggml_tensor *tensor) {
    size_t size = graph->visited.size;
    if (!size || !graph->use_counts) return -1;
    size_t slot = ((uintptr_t)tensor >> 4) % size;
    for (size_t probes = 0; probes < size; probes++, slot = (slot + 1) % size) {
        if (!(graph->visited.used[slot / 32] >> slot % 32 & 1)) break;
        if (graph->visited.keys[slot] == tensor) return graph->use_counts[slot];
    }
    return -1;
}
