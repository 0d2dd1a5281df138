#include "check/stand_in.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "check/learned.h"
#include "check/reference.h"
#include "runtime/watch.h"

static void count(npu_stand_in *it) {
    if (!it->has_stood_in) it->provider->runtime->counters.cpu_splits++;
    it->has_stood_in = true;
}

// A message may end with a full stop or not.
static int length_of(const char *sentence) {
    size_t length = strlen(sentence);
    return (int)(length && sentence[length - 1] == '.' ? length - 1 : length);
}

static void tell_once(npu_stand_in *it, const char *cause, const char *remedy, npu_digest topic) {
    npu_answers *answers = provider_answers(it->provider);
    npu_digest told = npu_hash(topic, remedy, strlen(remedy));
    if (!answers_include(answers, told, true)) npu_note("warning: %.*s. %s", length_of(cause), cause, remedy);
    answers_remember(answers, told, true);
}

npu_status stand_in_allow(npu_stand_in *it, npu_status why, npu_digest topic) {
    if (it->provider->runtime->settings.check == CHECK_FAIL) return why;
    char cause[NPU_MESSAGE_MAX];
    NPU_FORMAT(cause, "%s", why->message);
    tell_once(it, cause, "ggml's CPU stands in, so the results are right but slower.", topic);
    count(it);
    return NPU_OK;
}

// Computing

static npu_digest name_of(const npu_stand_in *it) { return learned_name(it->snapshot, it->signature); }

// It changes no tensor unless it `commits`.
static npu_status compute_exactly(npu_stand_in *it, wire_seen *seen, bool commits) {
    npu_reference reference = {0};
    it->backend->unlocks = true;
    npu_status status = reference_compute(it->backend, it->snapshot, it->abort, &reference, seen);
    it->backend->unlocks = false;
    if (!status && commits) status = reference_commit(&reference);
    reference_free(&reference);
    return status;
}

// ggml's CPU rounds activations to fp16 for weights of that type, so its own way would overflow too.
static bool exceeds_fp16(const npu_stand_in *it) {
    npu_bytes learned = learned_find(it->provider, name_of(it), it->snapshot);
    for (const wire_seen *seen; (seen = BYTES_TAKE(&learned, 1, wire_seen));)
        if (seen->peak > 65504) return true;
    return false;
}

npu_status stand_in_compute(npu_stand_in *it) {
    count(it);
    if (exceeds_fp16(it)) return compute_exactly(it, NULL, true);
    it->backend->unlocks = true;
    npu_status status = cpu_compute(it->backend, it->graph, it->snapshot, it->first, it->end, it->abort);
    it->backend->unlocks = false;
    return status;
}

// Learning

typedef struct {
    wire_seen *seen;
    size_t count;
} evidence;

static void add_inner_peak(void *state, int32_t tensor, float peak) {
    evidence *all = state;
    if ((size_t)tensor < all->count) all->seen[tensor].inner = fmaxf(all->seen[tensor].inner, peak);
}

// `overflowed` has what the device saw inside ops, of which the CPU takes only a sample.
static npu_status learn(npu_stand_in *it, const npu_ports *overflowed, bool commits, bool *is_news) {
    evidence all = {calloc(it->snapshot->records.count, sizeof(wire_seen)), it->snapshot->records.count};
    if (!all.seen) return npu_out_of_memory(all.count * sizeof(wire_seen));
    if (overflowed) watch_inner_peaks(overflowed, add_inner_peak, &all);
    npu_status status = compute_exactly(it, all.seen, commits);
    *is_news = !status && learned_add(it->provider, name_of(it), it->snapshot, all.seen);
    free(all.seen);
    return status;
}

npu_status stand_in_for_overflow(npu_stand_in *it) {
    npu_runtime *runtime = it->provider->runtime;
    bool is_news, may_stand_in = runtime->settings.check != CHECK_FAIL;
    NPU_TRY(learn(it, runtime->overflowed, may_stand_in, &is_news));
    char cause[128];
    NPU_FORMAT(cause, "some of this model's values left the range that %s computes in", runtime->chosen->name);
    if (!may_stand_in) return npu_fail("%s%s", cause, is_news ? ". It has scales for them from now on" : "");

    const char *remedy = "ggml's CPU computes each step in which that happens, so the results are right but slower.";
    if (is_news) remedy = "ggml's CPU computed that step. The model is compiled again with scales for them, once.";
    tell_once(it, cause, remedy, (npu_digest){0});
    count(it);
    return NPU_OK;
}

npu_status stand_in_to_learn(npu_stand_in *it, bool *has_computed) {
    const npu_runtime *runtime = it->provider->runtime;
    bool is_ahead = runtime->mode == NPU_COMPILE_ONLY && (runtime->learns || it->provider->cache.bundle.role);
    // Once a dispatch has been left out, the inputs that other splits make are meaningless.
    bool has_inputs = it->snapshot->constants.count || !runtime->has_skipped;
    *has_computed = is_ahead && has_inputs && runtime->chosen->is_htp &&
                    !learned_find(it->provider, name_of(it), it->snapshot).size;
    bool is_news;
    return *has_computed ? learn(it, NULL, true, &is_news) : NPU_OK;
}
