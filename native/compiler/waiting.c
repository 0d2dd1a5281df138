#include "compiler/waiting.h"

#include <string.h>

enum { REPORT_EVERY_US = 100000, NOTE_AFTER_SECONDS = 2, LONG_PLANNING_SECONDS = 10, LONG_SECONDS = 30 };

typedef struct {
    char text[REPORT_TEXT_MAX]; // empty while there is nothing to say
    size_t done;
    bool has_title, is_behind_others, is_noted, has_noted, has_advised;
} stage;

// The text changes only when a shard is done, so a log gets a line for each.
static void describe(const task_report *report, stage *now) {
    if (!report->title[0]) {
        if (report->seconds >= LONG_PLANNING_SECONDS) strcpy(now->text, "planning what to compile");
        return;
    }
    if (now->has_title && report->done == now->done && report->is_behind_others == now->is_behind_others) return;
    if (report->done == report->total) return;
    if (report->is_behind_others) strcpy(now->text, "waiting for another process that compiles this graph");
    else report_progress(report, report->seconds_left >= LONG_SECONDS, now->text);
    now->done = report->done, now->is_behind_others = report->is_behind_others;
    now->has_title = true, now->is_noted = false;
}

static npu_status show(const npu_runtime *runtime, const task_report *report, stage *now, uint64_t seconds) {
    describe(report, now);
    if (!now->text[0]) return NPU_OK;
    if (runtime->progress && runtime->progress(now->text, (double)seconds)) return npu_fail_as(NPU_ABORTED, "compiling was cancelled.");
    if (!runtime->progress && seconds >= NOTE_AFTER_SECONDS && !now->is_noted) {
        npu_note("%s.%s", now->text, now->has_noted && report->total > 1 ? "" : " The result will be cached.");
        now->is_noted = now->has_noted = true;
    }
    if (runtime->mode == NPU_RUN && !runtime->is_quiet && seconds >= NOTE_AFTER_SECONDS && !now->has_advised &&
        report->seconds_left >= LONG_SECONDS) {
        npu_note("with GGML_NPU_COMPILE=background, ggml's CPU would answer meanwhile.");
        now->has_advised = true;
    }
    return NPU_OK;
}

npu_status waiting_for(npu_runtime *runtime, npu_tasks *tasks, npu_digest key, npu_abort abort) {
    uint64_t start = os_now_us(), shown = start;
    task_report report;
    stage now = {0};
    npu_status status;
    runtime_leave(runtime);
    while (npu_is(status = task_poll(tasks, key, true, &report), NPU_PENDING)) {
        // An abort leaves the task running, since the next batch will want it.
        if (abort.asks && abort.asks(abort.state) && (status = npu_fail_as(NPU_ABORTED, "the host aborted the run"))) break;
        if (os_now_us() - shown < REPORT_EVERY_US) continue;
        uint64_t seconds = ((shown = os_now_us()) - start) / 1000000;
        status = show(runtime, &report, &now, seconds);
        if (!status && report.is_behind_others && report.seconds > report.total * runtime->settings.timeout_seconds)
            status = npu_fail("another process has been compiling this graph for longer than GGML_NPU_TIMEOUT.");
        if (!status) continue;
        task_cancel(tasks, key);
        break;
    }
    npu_error error = status ? *status : (npu_error){0};
    if (runtime->progress && now.text[0]) runtime->progress(NULL, 0);
    runtime_enter();
    runtime->counters.compile_us += os_now_us() - start;
    trace_span(&runtime->trace, "compile", start);
    return error.code ? npu_fail_as(error.code, "%s", error.message) : NPU_OK;
}
