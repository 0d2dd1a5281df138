#include "runtime/runtime.h"

#include <inttypes.h>
#include <string.h>

#include "qnn/shutdown.h"

static npu_runtime instance;

npu_runtime *runtime_peek(void) { return &instance; }

npu_runtime *runtime_enter(void) {
    os_lock(&instance.lock);
    instance.holders++;
    return &instance;
}

// A host may exit in the middle of a run, from another thread or a signal's handler. QNN is then left alone.
static void free_npu(void) {
    bool is_locked = os_try_lock(&instance.lock);
    if (OS_MUST_FREE_HTP || (is_locked && !instance.holders)) shutdown_device(&instance.devices[DEVICE_HTP]);
    if (is_locked) os_unlock(&instance.lock);
}

// Exit functions run in reverse, and QNN adds its own as it starts and as it first runs a graph. Ours must
// come after each of those.
static void free_npu_at_exit(const npu_runtime *runtime) {
    static bool after_start, after_run;
    if (!runtime->devices[DEVICE_HTP].started) return;
    bool has_run = runtime->counters.dispatches > 0;
    if (!after_start || has_run != after_run) os_before_exit(free_npu);
    after_start = true;
    after_run = has_run;
}

void runtime_leave(npu_runtime *runtime) {
    free_npu_at_exit(runtime);
    runtime->holders--;
    os_unlock(&runtime->lock);
}

// A child has none of its parent's other threads: neither QNN's, nor one that held the lock. HTP
// starts its threads at once, and the CPU backend with its first graph.
static void after_fork(void) {
    for (npu_device *each = instance.devices; each < instance.devices + DEVICE_AUTO; each++)
        each->is_forked = each->started && (each->is_htp || each->has_loaded || instance.holders), each->is_listing = false;
    os_mutex_init(&instance.lock);
    instance.holders = 0;
    instance.trace.path = NULL;
}

__attribute__((constructor)) static void begin(void) {
    os_mutex_init(&instance.lock);
    os_after_fork(after_fork);
}

npu_status runtime_configure(npu_runtime *runtime) {
    for (npu_device *each = runtime->devices; each < runtime->devices + DEVICE_AUTO; each++)
        if (each->started) return NPU_OK;
    return settings_read(&runtime->settings);
}

npu_status runtime_start(npu_runtime *runtime, const char *word, bool says, npu_device **device) {
    npu_device_kind kind;
    char why[NPU_MESSAGE_MAX];
    NPU_TRY(runtime_configure(runtime));
    NPU_TRY(settings_parse_device(word, &kind));
    if (kind == DEVICE_AUTO) kind = runtime->settings.device;
    NPU_TRY(device_start(&runtime->settings, runtime->devices, kind, device, why));
    if (says && why[0]) npu_note("using %s (%s): %s", (*device)->name, (*device)->description, why);
    if (says) device_warn(&runtime->settings, *device);
    return NPU_OK;
}

void runtime_report(const npu_runtime *runtime, npu_status status) {
    static _Thread_local char last[NPU_MESSAGE_MAX];
    if (runtime->on_error) runtime->on_error(status->message);
    else if (strcmp(last, status->message)) npu_note("%s", strcpy(last, status->message));
}

wire_stats runtime_stats(const npu_runtime *runtime) {
    wire_stats stats = runtime->counters;
    stats.compiles = runtime->compiles;
    stats.compiler_starts = runtime->compiler_starts;
    stats.registrations = runtime->devices[DEVICE_HTP].registered;
    return stats;
}

static void write_stats(const npu_runtime *runtime) {
    char text[1024];
    wire_stats stats = runtime_stats(runtime);
#define FORMAT(name) ", \"" #name "\": %" PRIu64
#define VALUE(name) , stats.name
    NPU_FORMAT(text, "{\"device\": \"%s\"" WIRE_COUNTERS(FORMAT) "}\n", runtime->chosen->name WIRE_COUNTERS(VALUE));
    npu_status status = os_append_file(runtime->settings.stats, (npu_bytes){text, strlen(text)}, true);
    if (status) npu_note("cannot write GGML_NPU_STATS to %s: %s.", runtime->settings.stats, status->message);
}

OS_AT_EXIT(end) {
    if (instance.settings.stats[0] && instance.process == os_process_id()) write_stats(&instance);
    trace_close(&instance.trace);
}
