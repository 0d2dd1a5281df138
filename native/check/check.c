#include "check/check.h"

#include <math.h>
#include <string.h>

#include "check/difference.h"

// docs/accuracy.md says what each is for.
static const double FP16_LIMIT = 0.002, FP32_LIMIT = 0.0001, COARSE_LIMIT = 0.02, INT8_LIMIT = 0.05, INT4_LIMIT = 0.1;

// A simulator has run plain graphs in the tests, but never with this model's scales.
static bool is_on(const npu_batch *batch) {
    const npu_runtime *runtime = batch->provider->runtime;
    if (runtime->mode != NPU_RUN || runtime->settings.check == CHECK_OFF) return false;
    if (runtime->settings.check != CHECK_DEFAULT || device_is_real_npu(runtime->chosen)) return true;
    return batch->is_scaled && runtime->chosen->is_htp && !batch->plan->width_count;
}

npu_verdict check_verdict(const npu_batch *batch) {
    const npu_runtime *runtime = batch->provider->runtime;
    return is_on(batch) ? verdicts_of(batch, device_is_real_npu(runtime->chosen)).verdict : VERDICT_TRUSTED;
}

// Telling

static void name_graphs(const npu_batch *batch, const npu_verdicts *it, char *text, size_t size) {
    if (!batch->match->signature) {
        npu_format(text, size, "a graph of static shapes");
        return;
    }
    char sizes[128] = "", streams[32] = "", cells[48] = "";
    for (const struct program_use *use = it->uses; use < it->uses + it->count; use++) {
        size_t used = strlen(sizes);
        if (use->verdict == it->verdict)
            npu_format(sizes + used, sizeof sizes - used, "%s%u", used ? " or " : "", use->program->bucket.tokens);
    }
    const wire_bucket *bucket = &it->uses[0].program->bucket;
    uint32_t largest = bucket->windows[1] > bucket->windows[0] ? bucket->windows[1] : bucket->windows[0];
    if (bucket->lanes) NPU_FORMAT(streams, " in each of %u sequences", bucket->lanes);
    if (largest) NPU_FORMAT(cells, " and %u cells", largest);
    npu_format(text, size, "the graph for %s token%s%s%s%s", sizes, strcmp(sizes, "1") ? "s" : "", streams,
               bucket->many_outputs ? ", many outputs" : "", cells);
}

static npu_status accuse(const npu_batch *batch, const npu_verdicts *it, const char *finding) {
    const npu_device *device = batch->provider->runtime->chosen;
    const npu_signature *signature = batch->match->signature;
    char graphs[256], context[32] = "";
    name_graphs(batch, it, graphs, sizeof graphs);
    int64_t cells = 0;
    for (size_t i = 0; signature && i < signature->group_count; i++)
        if (signature->groups[i].cells > cells) cells = signature->groups[i].cells;
    if (cells) NPU_FORMAT(context, " -c %lld", (long long)cells);
    return npu_fail(
        "%s gives wrong results on %s: %s. To find the cause, run \"ggml-npu verify MODEL.gguf%s --device %s\"", graphs,
        device->name, finding, context, settings_device_word(device->kind));
}

// Judging

// Whether the least rounding can move a result by a whole step: another expert, or a quantised cache's next value.
static bool is_coarse(const npu_snapshot *s) {
    static const char *const CHOICES[] = {"ARGSORT", "TOP_K", "ARGMAX"};
    for (const wire_tensor *record = s->records.items; record < s->records.items + s->records.count; record++) {
        if (record->op[0] && host.type_traits((int)record->type)->is_quantized) return true;
        for (size_t i = 0; i < NPU_COUNT(CHOICES); i++)
            if (!strcmp(record->op, CHOICES[i])) return true;
    }
    return false;
}

static double limit_of(const npu_batch *batch, npu_measure measure) {
    if (batch->plan->width_count)
        return batch->provider->runtime->settings.weights == WEIGHTS_INT4 ? INT4_LIMIT : INT8_LIMIT;
    if (measure.forgives) return COARSE_LIMIT;
    return measure.is_fp16 ? FP16_LIMIT : FP32_LIMIT;
}

static npu_status judge(const npu_batch *batch, const npu_verdicts *it, npu_stand_in *cpu,
                        const npu_reference *reference) {
    const signature_match *match = batch->match;
    npu_measure measure = {
        .tokens = match->signature ? match->values[VAR_TOKENS] * match->values[VAR_STREAMS] : 0,
        .is_fp16 = batch->provider->runtime->chosen->is_htp,
        .forgives = is_coarse(cpu->snapshot) || batch->plan->width_count,
    };
    double limit = limit_of(batch, measure);
    npu_difference found;
    NPU_TRY(difference_from(reference, measure, &found));
    if (found.error <= limit && found.lone_error <= limit) {
        verdicts_pass(it, !found.is_blind);
        return NPU_OK;
    }
    if (found.error <= limit) {
        if (!verdicts_doubt(it)) return NPU_OK;
        found.error = found.lone_error;
        found.node = found.lone_node;
    }

    char finding[256], error[64] = "values that are not finite, unlike";
    if (isfinite(found.error)) NPU_FORMAT(error, "an error of %.2g, with a limit of %g, against", found.error, limit);
    NPU_FORMAT(finding, "\"%.64s\" has %s ggml's CPU", found.node->name, error);
    verdicts_fail(it);
    NPU_TRY(stand_in_allow(cpu, accuse(batch, it, finding), it->uses[0].key));
    return reference_commit(reference);
}

npu_status check_run(const npu_batch *batch, npu_stand_in *cpu, npu_status (*run)(void *state), void *state) {
    npu_runtime *runtime = batch->provider->runtime;
    npu_verdicts it = verdicts_of(batch, device_is_real_npu(runtime->chosen));
    if (it.verdict == VERDICT_BANNED) {
        NPU_TRY(stand_in_allow(cpu, accuse(batch, &it, "earlier runs differed from ggml's CPU"), it.uses[0].key));
        return stand_in_compute(cpu);
    }

    npu_reference reference = {0};
    char obstacle[256] = "";
    uint64_t start = trace_now(&runtime->trace);
    npu_status status = reference_compute(cpu->backend, cpu->snapshot, cpu->abort, &reference, NULL);
    trace_span(&runtime->trace, "reference", start);
    bool may_pass = npu_is(status, NPU_NO_MEMORY);
    if (status) NPU_FORMAT(obstacle, "%s", status->message);
    if (!npu_is(status, NPU_ABORTED)) status = run(state);
    if (!status && obstacle[0]) {
        npu_note("warning: a new graph is not checked, because %s", obstacle);
        if (!may_pass || verdicts_doubt(&it)) verdicts_pass(&it, false);
    } else if (!status) {
        status = judge(batch, &it, cpu, &reference);
    }
    reference_free(&reference);
    return status;
}
