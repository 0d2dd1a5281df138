#include "check/check.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "check/difference.h"

// docs/troubleshooting.md has the measurements behind these.
static const double FP16_LIMIT = 0.002, FP32_LIMIT = 0.0001, COARSE_LIMIT = 0.25;
static const double FP16_LEAST = 6.2e-5, FP32_LEAST = 1e-12;

static bool is_real_npu(const npu_device *device) { return device->is_htp && (os_can_have_npu() || device->has_fastrpc); }

static npu_check mode_of(const npu_batch *batch) {
    const npu_runtime *runtime = batch->provider->runtime;
    if (runtime->mode != NPU_RUN) return CHECK_OFF;
    if (runtime->settings.check != CHECK_DEFAULT) return runtime->settings.check;
    return is_real_npu(runtime->chosen) ? CHECK_WARN : CHECK_OFF;
}

// Verdicts. They lie among the cache's answers: yes for each way in which a program was right, and no
// for the programs of a batch that was wrong.

// Padding shows faults that a full chunk hides, and a chunk with no output shows only its cache rows.
enum { WAY_PADDED = 1, WAY_OUTPUTS = 2, WAYS = 4, MOST_PROGRAMS = 8 };

typedef struct {
    struct use {
        const npu_program *program;
        npu_digest key;
        unsigned new_ways; // a bit for each that has no verdict
    } uses[MOST_PROGRAMS];
    size_t count;
    npu_digest suspects;  // of the programs with new ways. Of a lone one, its own key.
    bool is_due, is_wrong;
    npu_digest verdict; // the key that is wrong
} survey;

static npu_digest way_key(npu_digest program, unsigned way) { return npu_hash(program, &way, sizeof way); }

static void add_use(const npu_batch *batch, survey *it, const npu_program *program, unsigned way) {
    struct use *use = it->uses;
    while (use < it->uses + it->count && use->program != program) use++;
    if (use == it->uses + MOST_PROGRAMS) return;
    if (use == it->uses + it->count) {
        // A simulator's verdict says nothing of a chip.
        npu_digest key = way_key(batch->plan->name.key, is_real_npu(batch->provider->runtime->chosen));
        it->uses[it->count++] = (struct use){program, npu_hash(key, &program->bucket, sizeof program->bucket), 0};
    }
    if (!answers_include(provider_answers(batch->provider), way_key(use->key, way), true)) use->new_ways |= 1u << way;
}

static void add_uses(const npu_batch *batch, survey *it) {
    const signature_match *match = batch->match;
    if (!match->signature) {
        if (batch->plan->program_count) add_use(batch, it, batch->plan->programs, WAY_OUTPUTS);
        return;
    }
    wire_bucket wanted = chunks_want(match).bucket;
    const npu_program *program;
    for (int64_t left = wanted.tokens; left > 0 && (program = plan_choose(batch->plan, &wanted, left));
         left -= program->bucket.tokens) {
        bool has_outputs = match->values[VAR_OUTPUTS] && (wanted.many_outputs || left <= program->bucket.tokens);
        add_use(batch, it, program, (left < program->bucket.tokens ? WAY_PADDED : 0) | (has_outputs ? WAY_OUTPUTS : 0));
    }
}

static survey survey_of(const npu_batch *batch) {
    survey it = {0};
    if (mode_of(batch) == CHECK_OFF) return it;
    npu_answers *answers = provider_answers(batch->provider);
    add_uses(batch, &it);
    for (const struct use *use = it.uses; use < it.uses + it.count; use++) {
        if (answers_include(answers, use->key, false))
            return (survey){.uses = {*use}, .count = 1, .is_wrong = true, .verdict = use->key};
        if (!use->new_ways) continue;
        it.suspects = it.is_due ? npu_hash(it.suspects, &use->key, sizeof use->key) : use->key;
        it.is_due = true;
    }
    if (it.is_due && answers_include(answers, it.suspects, false))
        it.is_due = false, it.is_wrong = true, it.verdict = it.suspects;
    return it;
}

// Unless it `lasts`, the next process checks again.
static void acquit(const npu_batch *batch, const survey *it, bool lasts) {
    void (*add)(npu_answers *, npu_digest, bool) = lasts ? answers_add : answers_remember;
    for (const struct use *use = it->uses; use < it->uses + it->count; use++)
        for (unsigned way = 0; way < WAYS; way++) {
            if (!(use->new_ways >> way & 1)) continue;
            add(provider_answers(batch->provider), way_key(use->key, way), true);
            add(provider_answers(batch->provider), way_key(use->key, way & WAY_PADDED), true);
        }
}

// Telling

static void name_graphs(const npu_batch *batch, const survey *it, char *text, size_t size) {
    if (!batch->match->signature) return (void)npu_format(text, size, "a graph of static shapes");
    char sizes[128] = "";
    for (const struct use *use = it->uses; use < it->uses + it->count; use++) {
        if (it->count > 1 && !use->new_ways) continue;
        size_t used = strlen(sizes);
        npu_format(sizes + used, sizeof sizes - used, "%s%u", used ? " or " : "", use->program->bucket.tokens);
    }
    const wire_bucket *bucket = &it->uses[0].program->bucket;
    char streams[32] = "", window[32] = "";
    if (bucket->lanes) NPU_FORMAT(streams, " in each of %u sequences", bucket->lanes);
    if (bucket->windows[0]) NPU_FORMAT(window, " and a window of %u", bucket->windows[bucket->windows[1] > bucket->windows[0]]);
    npu_format(text, size, "the graph for %s token%s%s%s%s", sizes, strcmp(sizes, "1") ? "s" : "", streams,
               bucket->many_outputs ? ", many outputs" : "", window);
}

static npu_status tell(const npu_batch *batch, const survey *it, const char *finding) {
    static const char *const DEVICES[] = {[DEVICE_HTP] = "htp", [DEVICE_CPU] = "cpu", [DEVICE_GPU] = "gpu"};
    npu_answers *answers = provider_answers(batch->provider);
    npu_digest told = npu_hash(it->verdict, "told", 4);
    bool fails = mode_of(batch) == CHECK_FAIL;
    if (!fails && answers_include(answers, told, true)) return NPU_OK;

    const npu_device *device = batch->provider->runtime->chosen;
    char graphs[256], context[32] = "";
    name_graphs(batch, it, graphs, sizeof graphs);
    const npu_signature *signature = batch->match->signature;
    if (signature && signature->group_count) {
        int64_t cells = 0;
        for (uint32_t i = 0; i < signature->group_count; i++)
            if (signature->groups[i].cells > cells) cells = signature->groups[i].cells;
        NPU_FORMAT(context, " -c %lld", (long long)cells);
    }
    npu_status status = npu_fail("%s gives wrong results on %s: %s. To find the cause, run "
                                 "\"ggml-npu verify MODEL.gguf%s --device %s\"",
                                 graphs, device->name, finding, context, DEVICES[device->kind]);
    if (fails) return status;
    npu_note("warning: %s.", status->message);
    answers_remember(answers, told, true);
    return NPU_OK;
}

bool check_is_due(const npu_batch *batch) { return survey_of(batch).is_due; }

npu_status check_recall(const npu_batch *batch) {
    survey it = survey_of(batch);
    return it.is_wrong ? tell(batch, &it, "an earlier run differed from ggml's CPU") : NPU_OK;
}

// Judging

// Whether the least rounding can move a result by a whole step: another expert, or a quantised cache's next code.
static bool is_coarse(const npu_snapshot *s) {
    static const char *const CHOICES[] = {"ARGSORT", "TOP_K", "ARGMAX"};
    for (const wire_tensor *record = s->records.items; record < s->records.items + s->records.count; record++) {
        if (record->op[0] && host.type_traits((int)record->type)->is_quantized) return true;
        for (size_t i = 0; i < NPU_COUNT(CHOICES); i++)
            if (!strcmp(record->op, CHOICES[i])) return true;
    }
    return false;
}

static npu_status judge(const npu_batch *batch, survey *it, const npu_snapshot *s, const npu_reference *reference) {
    bool is_fp16 = batch->provider->runtime->chosen->is_htp;
    double limit = is_coarse(s) || batch->plan->width_count ? COARSE_LIMIT : is_fp16 ? FP16_LIMIT : FP32_LIMIT;
    npu_difference difference;
    NPU_TRY(difference_from(reference, is_fp16 ? FP16_LEAST : FP32_LEAST, &difference));
    if (difference.error <= limit) return acquit(batch, it, !difference.is_blind), NPU_OK;

    char finding[256], error[64] = "values that are not finite, unlike";
    if (isfinite(difference.error)) NPU_FORMAT(error, "an error of %.2g, with a limit of %g, against", difference.error, limit);
    NPU_FORMAT(finding, "\"%.64s\" has %s ggml's CPU", difference.node->name, error);
    answers_add(provider_answers(batch->provider), it->verdict = it->suspects, false);
    return tell(batch, it, finding);
}

npu_status check_run(const npu_batch *batch, const npu_snapshot *s, npu_cpu *cpu, npu_abort abort,
                     npu_status (*run)(void *state), void *state) {
    npu_trace *trace = &batch->provider->runtime->trace;
    survey it = survey_of(batch);
    npu_reference reference = {0};
    char obstacle[256] = "";
    uint64_t start = trace_now(trace);
    npu_status status = reference_compute(cpu, s, abort, &reference);
    trace_span(trace, "reference", start);
    if (status) NPU_FORMAT(obstacle, "%s", status->message);
    if (!npu_is(status, NPU_ABORTED)) status = run(state);
    if (!status && obstacle[0]) {
        npu_note("warning: a new graph is not checked, because %s", obstacle);
        acquit(batch, &it, false);
    } else if (!status) {
        status = judge(batch, &it, s, &reference);
    }
    reference_free(&reference);
    return status;
}
