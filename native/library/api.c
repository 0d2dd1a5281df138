// What Python asks of the runtime itself.
#include <stdlib.h>

#include "compiler/provider.h"
#include "qnn/skeletons.h"

#define LOCKED(statement)                   \
    npu_runtime *runtime = runtime_enter(); \
    statement;                              \
    runtime_leave(runtime)

npu_status npu_configure(void) { RETURN_LOCKED(runtime_configure(runtime)); }
const char *npu_cache_folder(void) { return runtime_peek()->settings.cache; }
const char *npu_why_static(void) { return runtime_peek()->why_static; }
const char *npu_qnn_folder(void) { return runtime_peek()->settings.qnn_folder; }

void npu_get_stats(wire_stats *stats) { LOCKED(*stats = runtime_stats(runtime)); }
void npu_get_estimate(wire_estimate *estimate) { LOCKED(*estimate = runtime->estimated); }
void npu_watch_widths(void (*on_width)(const void *tensor, int width)) { LOCKED(runtime->on_width = on_width); }
void npu_get_floor(npu_floor *floor) { LOCKED(*floor = runtime->floor); }
void npu_get_cost(wire_cost *cost) { LOCKED(*cost = runtime->cost); }
void npu_get_last_bucket(wire_bucket *bucket) { LOCKED(*bucket = runtime->last_bucket); }
void npu_set_mode(npu_mode mode) { LOCKED(runtime->mode = mode); }
void npu_set_learning(bool learns) { LOCKED(runtime->learns = learns); }
void npu_set_progress(npu_progress callback) { LOCKED(runtime->progress = callback); }
void npu_set_quiet(bool is_quiet) { LOCKED(runtime->is_quiet = is_quiet); }
void npu_set_error_handler(void (*handler)(const char *message)) { LOCKED(runtime->on_error = handler); }

// Devices

static npu_status start(npu_runtime *runtime, const char *kind, const char **name, const char **description) {
    npu_device *device;
    NPU_TRY(runtime_start(runtime, kind, false, &device));
    *name = device->name, *description = device->description;
    return NPU_OK;
}

npu_status npu_start(const char *kind, const char **name, const char **description) {
    RETURN_LOCKED(start(runtime, kind, name, description));
}

bool npu_has_driver(void) {
    LOCKED(skeletons_announce(runtime->settings.qnn_folder)); // FastRPC may read its variables as it loads
    return rpcmem_open(&(npu_rpcmem){0});
}

static npu_status describe_chip(npu_runtime *runtime, npu_chip *chip) {
    npu_device *device;
    npu_status status = runtime_start(runtime, "htp", false, &device);
    device = &runtime->devices[DEVICE_HTP]; // what was found before a failure helps to explain it
    *chip = (npu_chip){device->soc, device->vtcm_mb, device->architecture, device->has_fastrpc,
                       skeletons_found(device->architecture) && !device->bypasses_skeleton};
    return status;
}

npu_status npu_describe_chip(npu_chip *chip) { RETURN_LOCKED(describe_chip(runtime, chip)); }

static npu_status describe_device(npu_runtime *runtime, const char *kind, uint32_t *soc, uint32_t *vtcm_mb) {
    npu_device *device;
    NPU_TRY(runtime_start(runtime, kind, false, &device));
    *soc = device->soc, *vtcm_mb = device->vtcm_mb;
    return NPU_OK;
}

npu_status npu_describe_device(const char *kind, uint32_t *soc, uint32_t *vtcm_mb) {
    RETURN_LOCKED(describe_device(runtime, kind, soc, vtcm_mb));
}

// The cache and the compiler

npu_status npu_check_entry(const char *path) {
    cache_file file;
    NPU_TRY(cache_file_open(path, NULL, &file));
    cache_file_close(&file);
    return NPU_OK;
}

static npu_status open_bundle(npu_runtime *runtime, const char **forms) {
    npu_provider *provider;
    NPU_TRY(provider_open(runtime, false, &provider));
    const npu_bundle *bundle = &provider->cache.bundle;
    *forms = bundle->label.forms;
    return bundle->misfit[0] ? npu_fail("%s", bundle->misfit) : NPU_OK;
}

npu_status npu_open_bundle(const char **forms) { RETURN_LOCKED(open_bundle(runtime, forms)); }

npu_status npu_ask_compiler(const char *kind, int question, const void *data, size_t size, const _Atomic bool *cancelled,
                            void (*take)(int, const void *, size_t)) {
    npu_device *device;
    npu_provider *provider = NULL;
    npu_status status;
    LOCKED(if (!(status = runtime_start(runtime, kind, false, &device))) status = provider_of(runtime, &provider));
    NPU_TRY(status);
    npu_buffer answer;
    bool is_refusal;
    npu_question asked = {.kind = (uint64_t)question, .body = {data, size}, .cancelled = cancelled};
    NPU_TRY(worker_ask(&provider->tasks.workers, device, asked, &answer, &is_refusal));
    take(is_refusal ? FRAME_REFUSAL : FRAME_RESULT, answer.items, answer.count);
    free(answer.items);
    return NPU_OK;
}
