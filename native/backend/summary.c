#include "backend/summary.h"

#include <inttypes.h>
#include <string.h>

#include "ggml/host.h"
#include "runtime/runtime.h"

// Each name has ", " before it. They are copied, since ggml may be unloaded before the line is written.
static char refused[256];

void summary_add_refusal(const ggml_tensor *node) {
    char item[64];
    NPU_FORMAT(item, ", %s", host.op_name(node));
    size_t length = strlen(item);
    for (const char *found = refused; (found = strstr(found, item)); found += length)
        if (found[length] == ',' || !found[length]) return;
    if (strlen(refused) + length < sizeof refused) strcat(refused, item);
}

OS_AT_EXIT(write_summary) {
    const npu_runtime *runtime = runtime_peek();
    uint64_t splits = runtime->counters.splits, on_cpu = runtime->counters.cpu_splits;
    // With no split, `exec` has advice of its own.
    if (runtime->process != os_process_id() || !os_variable("GGML_NPU_SUMMARY") || !splits) return;
    char share[128], ops[sizeof refused + 64] = "";
    if (on_cpu)
        NPU_FORMAT(share, "%" PRIu64 " of %" PRIu64 " graphs, and ggml's CPU stood in for %" PRIu64, splits - on_cpu,
                   splits, on_cpu);
    else
        NPU_FORMAT(share, "every graph that it was given (%" PRIu64 ")", splits);
    if (refused[0]) NPU_FORMAT(ops, " It left some ops to the CPU: %s.", refused + strlen(", "));
    npu_note("%s computed %s.%s", runtime->chosen->name, share, ops);
}
