// How far a task is, in words.
#pragma once

#include "base/base.h"

typedef struct {
    char title[128]; // empty until there is something to compile
    size_t done, total;
    uint64_t seconds, seconds_left;
    bool is_behind_others; // who share the cache, and are compiling what it needs
} task_report;

enum { REPORT_TEXT_MAX = 320 };

// "compiling TITLE: 2 of 5 shards done in 0:40, about 1:00 left". Short times are left out unless it `tells_time`.
void report_progress(const task_report *report, bool tells_time, char text[REPORT_TEXT_MAX]);
// The line for a process that ends with this much undone. `model` is its file, or empty.
void report_unfinished(size_t shards, uint64_t seconds, const char *model);
