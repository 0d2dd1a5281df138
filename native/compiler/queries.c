// What the compiler is asked about a snapshot without compiling it, and the support cache that keeps its replies.
#include <stdlib.h>
#include <string.h>

#include "compiler/identity.h"

npu_answers *provider_answers(npu_provider *provider) {
    const char *ops = provider->cache.settings->cpu_ops;
    if (!provider->answers.loaded) provider->answers.name = npu_hash(provider_identity(provider), ops, strlen(ops));
    return &provider->answers;
}

static npu_status ask(npu_provider *provider, uint64_t kind, npu_bytes tensors, npu_buffer *answer, bool *is_refusal) {
    npu_runtime *runtime = provider->runtime;
    npu_buffer request = {0};
    NPU_TRY(identity_confirm(provider));
    NPU_TRY(section_add(&request, SECTION_TENSORS, tensors.data, tensors.size));
    uint64_t start = os_now_us();
    npu_question query = {.kind = kind, .body = {request.items, request.count}};
    npu_status status = worker_ask(&provider->tasks.workers, provider->cache.device, query, answer, is_refusal);
    free(request.items);
    runtime->counters.compile_us += os_now_us() - start;
    trace_span(&runtime->trace, kind == FRAME_SUPPORTS ? "check" : "find signature", start);
    return status;
}

// ggml asks about thousands of ops in a row, and each must not start a compiler that cannot run.
npu_status provider_ask(npu_provider *provider, uint64_t kind, npu_bytes tensors, npu_buffer *answer,
                        bool *is_refusal) {
    npu_digest key = {kind, 0};
    NPU_TRY(retry_pause(&provider->failures, key));
    uint64_t start = os_now_us();
    npu_status status = ask(provider, kind, tensors, answer, is_refusal);
    return retry_record(&provider->failures, key, os_now_us() - start, status);
}
