#include "check/verdicts.h"

#include <string.h>

// Padding shows faults that a full chunk hides, and a chunk with no output shows only its cache rows.
enum { WAY_PADDED = 1, WAY_OUTPUTS = 2, WAYS = 4 };
enum { PASSES_TO_CLEAR = 4, FAILURES_TO_BAN = 3, DOUBTS_TO_FAIL = 3 };

typedef struct program_use use;
typedef void (*recorder)(npu_answers *answers, npu_digest key, bool answer);

// Counters. An answer is only yes or no, so a count of n is a yes for each number below n.

static npu_digest numbered(npu_digest key, unsigned number) { return npu_hash(key, &number, sizeof number); }

static npu_digest named(npu_digest key, const char *name) { return npu_hash(key, name, strlen(name)); }

static unsigned count_of(npu_answers *answers, npu_digest counter) {
    unsigned count = 0;
    while (answers_include(answers, numbered(counter, count), true)) count++;
    return count;
}

static unsigned increment(npu_answers *answers, npu_digest counter, recorder record) {
    unsigned count = count_of(answers, counter);
    record(answers, numbered(counter, count), true);
    return count + 1;
}

static npu_digest passes_since_failure(npu_answers *answers, npu_digest program) {
    return numbered(named(program, "passes"), count_of(answers, named(program, "failures")));
}

static bool is_suspect(npu_answers *answers, npu_digest program) {
    return count_of(answers, named(program, "failures")) &&
           count_of(answers, passes_since_failure(answers, program)) < PASSES_TO_CLEAR;
}

// Asking

static void add_use(npu_verdicts *it, npu_digest plan, const npu_program *program, unsigned way) {
    use *each = it->uses;
    while (each < it->uses + it->count && each->program != program) each++;
    if (each == it->uses + MOST_PROGRAMS) return;
    if (each == it->uses + it->count)
        it->uses[it->count++] =
            (use){.program = program, .key = npu_hash(plan, &program->bucket, sizeof program->bucket)};
    if (!answers_include(it->answers, numbered(each->key, way), true)) each->new_ways |= 1u << way;
}

static void add_uses(const npu_batch *batch, npu_digest plan, npu_verdicts *it) {
    const signature_match *match = batch->match;
    if (!match->signature) {
        if (batch->plan->program_count) add_use(it, plan, batch->plan->programs, WAY_OUTPUTS);
        return;
    }
    wire_bucket wanted = chunks_want(match).bucket;
    const npu_program *program;
    for (int64_t left = wanted.tokens; left > 0 && (program = plan_choose(batch->plan, &wanted, left));
         left -= plan_takes(program, &wanted, left)) {
        bool has_outputs = match->values[VAR_OUTPUTS] && (wanted.many_outputs || left <= program->bucket.tokens);
        add_use(it, plan, program, (left < program->bucket.tokens ? WAY_PADDED : 0) | (has_outputs ? WAY_OUTPUTS : 0));
    }
}

npu_verdicts verdicts_of(const npu_batch *batch, bool is_real_npu) {
    npu_verdicts it = {.answers = provider_answers(batch->provider)};
    add_uses(batch, named(batch->plan->name.key, is_real_npu ? "chip" : "host"), &it);
    for (use *each = it.uses; each < it.uses + it.count; each++) {
        if (each->new_ways || is_suspect(it.answers, each->key)) each->verdict = VERDICT_DUE;
        if (count_of(it.answers, named(each->key, "failures here")) >= FAILURES_TO_BAN) each->verdict = VERDICT_BANNED;
        if (each->verdict > it.verdict) it.verdict = each->verdict;
    }
    return it;
}

// Recording

void verdicts_pass(const npu_verdicts *it, bool lasts) {
    recorder record = lasts ? answers_add : answers_remember;
    for (const use *each = it->uses; each < it->uses + it->count; each++) {
        if (is_suspect(it->answers, each->key))
            increment(it->answers, passes_since_failure(it->answers, each->key), record);
        if (is_suspect(it->answers, each->key)) continue;
        for (unsigned way = 0; way < WAYS; way++) {
            if (!(each->new_ways >> way & 1)) continue;
            record(it->answers, numbered(each->key, way), true);
            record(it->answers, numbered(each->key, way & WAY_PADDED), true);
        }
    }
}

void verdicts_fail(const npu_verdicts *it) {
    for (const use *each = it->uses; each < it->uses + it->count; each++) {
        if (each->verdict != VERDICT_DUE) continue;
        increment(it->answers, named(each->key, "failures"), answers_add);
        increment(it->answers, named(each->key, "failures here"), answers_remember);
    }
}

bool verdicts_doubt(const npu_verdicts *it) {
    bool is_too_often = false;
    for (const use *each = it->uses; each < it->uses + it->count; each++) {
        if (each->verdict != VERDICT_DUE) continue;
        is_too_often |= increment(it->answers, named(each->key, "doubts"), answers_remember) >= DOUBTS_TO_FAIL;
    }
    return is_too_often;
}
