// What the check has found of each program. It lies among the cache's answers.
//
// A program is trusted in each way in which it has passed. One that fails becomes a suspect, here and in later
// processes: every run of it is checked, until several in a row have passed. So one bad prompt bans nothing.
#pragma once

#include "batch/chunks.h"

// What a batch would run.
typedef struct {
    npu_provider *provider;
    const npu_plan *plan;
    const signature_match *match;
    bool is_scaled; // by what was learned of the model
} npu_batch;

typedef enum {
    VERDICT_TRUSTED,
    VERDICT_DUE,
    VERDICT_BANNED, // it has failed so often that this process does not try it again
} npu_verdict;

enum { MOST_PROGRAMS = 8 };

typedef struct {
    npu_answers *answers;
    npu_verdict verdict;
    struct program_use {
        const npu_program *program;
        npu_digest key;
        unsigned new_ways; // a bit for each in which it has not passed
        npu_verdict verdict;
    } uses[MOST_PROGRAMS];
    size_t count;
} npu_verdicts;

// A simulator's verdicts say nothing of a chip.
npu_verdicts verdicts_of(const npu_batch *batch, bool is_real_npu);
// These are for the programs that were due. Unless a pass `lasts`, the next process checks again.
void verdicts_pass(const npu_verdicts *it, bool lasts);
void verdicts_fail(const npu_verdicts *it);
// For a run that showed neither. True if there have been too many of those to believe in chance.
bool verdicts_doubt(const npu_verdicts *it);
