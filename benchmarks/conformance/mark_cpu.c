// Preloaded into test-backend-ops. It marks each case in which ggml's CPU stood in for the device, since the program
// would otherwise compare the CPU with itself, and the plugin tells of each cause only once.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>

// CPU_SPLITS_AT is the place of that counter among the plugin's.
static uint64_t cpu_splits(void) {
    uint64_t counters[64] = {0};
    void *plugin = dlopen("libggml-npu.so", RTLD_LAZY | RTLD_NOLOAD);
    void (*get_stats)(uint64_t *) = plugin ? dlsym(plugin, "npu_get_stats") : NULL;
    if (!get_stats) abort();
    get_stats(counters);
    return counters[atoi(getenv("CPU_SPLITS_AT"))];
}

bool ggml_backend_compare_graph_backend(ggml_backend_t ours, ggml_backend_t theirs, struct ggml_cgraph *graph,
                                        ggml_backend_eval_callback callback, void *data,
                                        const struct ggml_tensor *const *nodes, size_t count) {
    __typeof__(ggml_backend_compare_graph_backend) *real = dlsym(RTLD_NEXT, __func__);
    uint64_t before = cpu_splits();
    bool result = real(ours, theirs, graph, callback, data, nodes, count);
    if (cpu_splits() > before) fputs("[the CPU stood in] ", stdout);
    return result;
}
