#include "backend/support.h"

#include <stdlib.h>

#include "ggml/bounds.h"
#include "ggml/scalars.h"
#include "batch/signature.h"

typedef struct support_refusal {
    npu_digest key;
    char *reason;
} refusal;

void support_watch(npu_support *support, void (*on_refusal)(const void *node, const char *reason)) {
    support->tell_refusal = on_refusal;
    while (support->refusals.count) free(support->refusals.items[--support->refusals.count].reason);
}

// False if there is a watcher and the reason is unknown.
static bool tell_known(const npu_support *support, const ggml_tensor *node, npu_digest key) {
    for (size_t i = 0; i < support->refusals.count; i++)
        if (npu_same(support->refusals.items[i].key, key)) return support->tell_refusal(node, support->refusals.items[i].reason), true;
    return !support->tell_refusal;
}

// Takes over `reason`.
static void tell_new(npu_support *support, const ggml_tensor *node, npu_digest key, char *reason) {
    if (support->tell_refusal) support->tell_refusal(node, reason);
    if (!support->tell_refusal || NPU_RESERVE(support->refusals, support->refusals.count + 1)) free(reason);
    else support->refusals.items[support->refusals.count++] = (refusal){key, reason};
}

bool support_allows(npu_support *support, npu_provider *provider, const ggml_tensor *node) {
    if (!host_computes(node) || !host.nbytes(node)) return true;
    // ggml aborts if no backend takes an op whose result already lives in our buffer, as a KV cache
    // does. So we claim it, and if it really cannot run, the compute fails with the reason.
    if (root_of(node)->data && buffer_of(node)) return true;
    if (!bounds_allow_node(node)) return false;

    npu_snapshot *s = &support->snapshot;
    npu_answers *answers = provider_answers(provider);
    bundle_role role = provider->cache.bundle.role;
    bool supported, refused;
    ggml_tensor typical;
    if (snapshot_node(s, role ? node : scalars_typical(node, &typical), answers->name)) return true;
    npu_digest key = s->key, any_shape = role ? npu_hash(signature_topology(s, answers->name), "any", 3) : key;
    bool is_known = answers_find(answers, key, &supported);
    // A bundle meets lengths that it was never asked about. It refuses an op that it refused at every
    // length, and claims the rest: if their graph is missing, the compute says so.
    if (role == BUNDLE_READING && !is_known)
        return answers_include(answers, any_shape, true) || !answers_include(answers, any_shape, false);
    if (is_known && (supported || role == BUNDLE_READING || tell_known(support, node, key))) return supported;
    // Refusing for want of a compiler would move the model to the CPU in silence. Claiming the op
    // brings the failure to the first compute, which has a status to return.
    npu_buffer reason;
    if (support->compiler_failed ||
        (support->compiler_failed = provider_ask(provider, FRAME_SUPPORTS, snapshot_bytes(s), &reason, &refused)))
        return true;
    answers_add(answers, key, !refused);
    if (role) answers_add(answers, any_shape, !refused);
    if (refused) tell_new(support, node, key, reason.items);
    else free(reason.items);
    return !refused;
}
