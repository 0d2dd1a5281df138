#include "compiler/report.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define CLOCK "%" PRIu64 ":%02" PRIu64
#define CLOCK_OF(seconds) (seconds) / 60, (seconds) % 60

void report_progress(const task_report *report, bool tells_time, char text[REPORT_TEXT_MAX]) {
    char shards[64] = "", left[48] = "";
    if (report->total > 1)
        NPU_FORMAT(shards, ": %zu of %zu shards done in " CLOCK, report->done, report->total,
                   CLOCK_OF(report->seconds));
    if (tells_time || report->done) NPU_FORMAT(left, ", about " CLOCK " left", CLOCK_OF(report->seconds_left));
    npu_format(text, REPORT_TEXT_MAX, "compiling %s%s%s", report->title, shards, left);
}

// Whether every shell takes it for text, once it is in double quotes.
static bool is_quotable(const char *path) {
    for (const unsigned char *at = (const unsigned char *)path; *at; at++)
        if (*at < 0x80 && !isalnum(*at) && !strchr(" /\\:._-+=,@()", *at)) return false;
    return path[0] != '\0';
}

void report_unfinished(size_t shards, uint64_t seconds, const char *model) {
    char left[96] = "compiling had only just begun";
    if (shards)
        NPU_FORMAT(left, "%zu %s left to compile, about " CLOCK, shards, shards == 1 ? "shard is" : "shards are",
                   CLOCK_OF(seconds));
    if (!is_quotable(model)) model = "MODEL";
    const char *quote = strpbrk(model, " \\(),@") ? "\"" : "";
    npu_note("%s. Finished shards are kept. To finish, run with the same settings: ggml-npu compile %s%s%s", left,
             quote, model, quote);
}
