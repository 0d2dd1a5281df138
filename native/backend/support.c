#include "backend/support.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "backend/counts.h"
#include "backend/patience.h"
#include "batch/signature.h"
#include "ggml/bounds.h"
#include "ggml/scalars.h"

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
        if (npu_same(support->refusals.items[i].key, key))
            return support->tell_refusal(node, support->refusals.items[i].reason), true;
    return !support->tell_refusal;
}

// Takes over `reason`.
static void tell_new(npu_support *support, const ggml_tensor *node, npu_digest key, char *reason) {
    if (support->tell_refusal) support->tell_refusal(node, reason);
    if (!support->tell_refusal || NPU_RESERVE(support->refusals, support->refusals.count + 1))
        free(reason);
    else
        support->refusals.items[support->refusals.count++] = (refusal){key, reason};
}

// Whether GGML_NPU_CPU_OPS has this op's name as a whole word, with or without "GGML_OP_".
static bool is_left_to_cpu(const npu_settings *settings, const char *op) {
    char list[sizeof settings->cpu_ops];
    for (size_t i = 0; i < sizeof list; i++) list[i] = (char)toupper((unsigned char)settings->cpu_ops[i]);
    for (const char *word = list; *word; word += strspn(word, ", \t")) {
        if (!strncmp(word, "GGML_OP_", strlen("GGML_OP_"))) word += strlen("GGML_OP_");
        size_t length = strcspn(word, ", \t");
        if (length == strlen(op) && !strncmp(word, op, length)) return true;
        word += length;
    }
    return false;
}

// The answer for the node in the snapshot, which is stored under `key`. False if the compiler cannot be asked.
static bool find_answer(npu_support *support, npu_provider *provider, const ggml_tensor *node, npu_digest key,
                        bool *is_supported) {
    npu_answers *answers = provider_answers(provider);
    bool is_known = answers_find(answers, key, is_supported);
    if (is_known && (*is_supported || tell_known(support, node, key))) return true;
    npu_buffer reason;
    bool is_refused;
    if (provider_ask(provider, FRAME_SUPPORTS, snapshot_bytes(&support->snapshot), &reason, &is_refused))
        return is_known;
    *is_supported = !is_refused;
    answers_add(answers, key, *is_supported);
    if (is_refused)
        tell_new(support, node, key, reason.items);
    else
        free(reason.items);
    return true;
}

static bool find_answer_of_largest(npu_support *support, npu_provider *provider, const ggml_tensor *node,
                                   bool *is_supported) {
    const npu_snapshot *s = &support->snapshot;
    const lengths_sample *larger = lengths_find(&support->samples, s);
    if (larger) {
        npu_digest form = lengths_form(s);
        npu_digest key = npu_same(form, larger->form) ? larger->key : npu_hash(larger->key, &form, sizeof form);
        // What is worth offloading of a weight may differ between decode and prefill, which are both reserved.
        npu_answers *answers = provider_answers(provider);
        bool may_differ = lengths_reads_weight(node) || !answers_include(answers, larger->key, true);
        bool may_ask = (may_differ && !patience_is_answering(provider)) || answers_find(answers, key, is_supported);
        if (may_ask && find_answer(support, provider, node, key, is_supported)) return true;
        return answers_find(answers, larger->key, is_supported);
    }
    if (!find_answer(support, provider, node, s->key, is_supported)) return false;
    lengths_add(&support->samples, s);
    return true;
}

// Not every graph is reserved first: T5's encoder is not. So an op that was claimed stays claimed at any length.
static bool find_answer_for_cache(npu_support *support, npu_provider *provider, const ggml_tensor *node,
                                  bool *is_supported) {
    const npu_snapshot *s = &support->snapshot;
    if (!lengths_may_vary(node)) return find_answer(support, provider, node, s->key, is_supported);
    npu_answers *answers = provider_answers(provider);
    npu_digest place = lengths_place(node, s);
    *is_supported = answers_include(answers, place, true);
    if (*is_supported) {
        if (lengths_find(&support->samples, s)) return true;
        answers_remember(answers, s->key, true);
        lengths_add(&support->samples, s);
        return true;
    }
    if (!find_answer_of_largest(support, provider, node, is_supported)) return false;
    if (*is_supported) answers_add(answers, place, true);
    return true;
}

// A bundle meets lengths that it was never asked about. It refuses an op that it refused at every length, and claims
// the rest: if their graph is missing, the compute says so.
static bool find_answer_for_bundle(npu_support *support, npu_provider *provider, const ggml_tensor *node,
                                   bool *is_supported) {
    const npu_snapshot *s = &support->snapshot;
    npu_answers *answers = provider_answers(provider);
    npu_digest any_shape = npu_hash(signature_topology(s, answers->name), "any", 3);
    if (provider->cache.bundle.role == BUNDLE_READING) {
        if (!answers_find(answers, s->key, is_supported))
            *is_supported = answers_include(answers, any_shape, true) || !answers_include(answers, any_shape, false);
        return true;
    }
    if (!find_answer(support, provider, node, s->key, is_supported)) return false;
    answers_add(answers, any_shape, *is_supported);
    return true;
}

// The graphs of an older bundle hold such nodes, and it would lack those that are left without them.
static bool leaves_counts_to_cpu(const npu_provider *provider) {
    const npu_bundle *bundle = &provider->cache.bundle;
    return provider->runtime->chosen->is_htp && (bundle->role != BUNDLE_READING || bundle->label.format >= 4);
}

bool support_allows(npu_support *support, npu_provider *provider, const ggml_tensor *node) {
    if (!host_computes(node) || !host.nbytes(node)) return true;
    // ggml aborts if no backend takes an op whose result already lives in our buffer, as a KV cache
    // does. So we claim it, and if it really cannot run, the compute says why.
    if (root_of(node)->data && buffer_of(node)) return true;
    if (!bounds_allow_node(node)) return false;
    if (leaves_counts_to_cpu(provider) && counts_are_used_by(node)) {
        if (support->tell_refusal) support->tell_refusal(node, "it counts in floats, and fp16 would not be exact");
        return false;
    }

    bool is_bundled = provider->cache.bundle.role, is_supported;
    ggml_tensor typical;
    const ggml_tensor *asked = is_bundled ? node : scalars_typical(node, &typical);
    if (!snapshot_node(&support->snapshot, asked, provider_answers(provider)->name) &&
        (is_bundled ? find_answer_for_bundle : find_answer_for_cache)(support, provider, node, &is_supported))
        return is_supported;
    // Refusing for want of a compiler would move the model to the CPU in silence. Claiming the op brings the failure
    // to the first compute, which tells of it.
    return !is_left_to_cpu(provider->cache.settings, host.op_name(node));
}
