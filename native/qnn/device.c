#include "qnn/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "os/os.h"
#include "base/chips.h"
#include "qnn/emulator.h"
#include "qnn/skeletons.h"

enum { SIMULATED_SOC = 69, USUAL_VTCM_MB = 8 }; // SM8750

static const struct {
    const char *name, *library, *advice;
} KINDS[] = {
    [DEVICE_HTP] = {"QNN-HTP", "Htp", "Check GGML_NPU_SOC, or choose another device."},
    [DEVICE_CPU] = {"QNN-CPU", "Cpu", "Choose another device."},
    [DEVICE_GPU] = {"QNN-GPU", "Gpu", "It needs an Adreno GPU. Choose the device htp or cpu."},
    [DEVICE_EMULATOR] = {"NPU-Emulator", "Htp", "Choose another device."},
};

// The first error that QNN logged since the last check. Its callback carries no state of ours, and
// comes from threads of its own.
static char logged[300];
static atomic_flag logged_busy = ATOMIC_FLAG_INIT;

static void log_error(const char *format, int level, uint64_t time, va_list arguments) {
    (void)level, (void)time;
    if (atomic_flag_test_and_set(&logged_busy)) return;
    if (!logged[0]) {
        vsnprintf(logged, sizeof logged, format, arguments);
        logged[strcspn(logged, "\n")] = '\0';
    }
    atomic_flag_clear(&logged_busy);
}

npu_status qnn_check(qnn_error error, const char *action) {
    while (atomic_flag_test_and_set(&logged_busy)) continue;
    npu_status status = NPU_OK;
    npu_code code = QNN_CODE(error) == QNN_RESTARTED ? NPU_RESTARTED
                  : QNN_CODE(error) == QNN_NO_MEMORY ? NPU_NO_MEMORY : NPU_FAILED;
    if (error)
        status = npu_fail_as(code, "QNN could not %s (error %u%s%s)", action, QNN_CODE(error),
                          logged[0] ? ": " : "", logged + strspn(logged, " "));
    logged[0] = '\0';
    atomic_flag_clear(&logged_busy);
    if (QNN_CODE(error) == QNN_RESTART_FAILED) return npu_fail("%s: the NPU crashed and needs a reboot", status->message);
    return status;
}

static npu_status missing(const npu_settings *settings, npu_device_kind kind, const char *library) {
    if (settings->qnn_source)
        return npu_fail("%s does not exist. Point %s at QNN's libraries, or unset it.", library,
                        settings->qnn_source);
    if (kind == DEVICE_CPU && os_exists(settings->qnn_folder))
        return npu_fail("the installed onnxruntime-qnn has no CPU backend. Install the \"cpu\" "
                        "extra, or choose the device htp.");
    return npu_fail("%s does not exist. Install onnxruntime-qnn, or point GGML_NPU_QNN_DIR at "
                    "QNN's libraries.", library);
}

static npu_status load(npu_device *device) {
    void *library;
    qnn_get_providers get_providers;
    const qnn_provider **providers;
    uint32_t count = 0;
    NPU_TRY(os_library_open(device->library, &library));
    if (!os_library_function(library, "QnnInterface_getProviders", &get_providers) ||
        get_providers(&providers, &count) || !count || providers[0]->api_major != QNN_API_MAJOR)
        return npu_fail("%s does not offer QNN's interface %d", device->library, QNN_API_MAJOR);
    device->api = providers[0];
    return qnn_check(device->api->backend_build_id(&device->build), "name its build");
}

// Without FastRPC, QNN describes a chip that is not there.
static void detect(npu_device *device) {
    const qnn_platform *platform = NULL;
    if (!device->has_fastrpc || qnn_check(device->api->platform_get(device->log, &platform), "describe the NPU") ||
        !platform)
        return;
    const qnn_hardware *first = platform->version == 1 && platform->count ? platform->devices : NULL;
    if (first && first->version == 1 && first->chip && first->chip->type == QNN_HTP_ON_CHIP) {
        device->soc = first->chip->soc;
        device->vtcm_mb = (uint32_t)first->chip->vtcm_mb;
        device->architecture = first->chip->architecture;
    }
    device->api->platform_free(device->log, platform);
}

// Why the library that calls into this chip does not load. QNN logs that only as a warning.
static npu_status check_stub(const char *folder, uint32_t architecture) {
    char name[32], path[NPU_PATH_MAX];
    void *library;
    NPU_FORMAT(name, "HtpV%uStub", architecture);
    NPU_FORMAT(path, OS_QNN_LIBRARY_FORMAT, folder, name);
    return os_exists(path) ? os_library_open(path, &library) : NPU_OK;
}

// The failure, followed by what to do about it.
static npu_status advise(const npu_settings *settings, const npu_device *device, npu_status status) {
    char failure[1024], soc[16];
    void *library;
    NPU_FORMAT(failure, "%s", status->message);
    if (!device->is_htp || !(os_can_have_npu() || device->has_fastrpc))
        return npu_fail("%s. %s", failure, KINDS[device->kind].advice);
    if (strstr(failure, "Unsupported SoC"))
        return npu_fail("%s. This build of QNN does not run on this chip. Point GGML_NPU_QNN_DIR at one that does: "
                        "Qualcomm's SDK has a build for each system.", failure);
    if (!device->has_fastrpc && (status = os_open_fastrpc(&library)))
        return npu_fail("%s. No NPU was found: %s", failure, status->message);
    if (strstr(failure, "No Snapdragon") || strstr(failure, "(SnapdragonModel) is unknown")) // on Linux, and on Windows
        return npu_fail("%s. QNN does not know this chip. If it is a recent Snapdragon, update onnxruntime-qnn.", failure);
    if ((status = check_stub(settings->qnn_folder, device->architecture)))
        return npu_fail("%s. QNN found %s, but its stub library does not load: %s. Update FastRPC.", failure,
                        chips_text(device->soc, soc), status->message);
    if (!skeletons_found(device->architecture))
        return npu_fail("%s. Its skeleton library (libQnnHtpV*Skel.so) was not found. Put it beside QNN's libraries, "
                        "or in %s.", failure, skeletons_variable());
    return npu_fail("%s. " OS_NPU_ADVICE ", or run \"ggml-npu doctor\".", failure);
}

// On a real NPU, QNN compiles for that chip whatever it is told.
static void choose_chip(const npu_settings *settings, npu_device *device) {
    detect(device);
    if (!device->soc) device->soc = settings->soc ? settings->soc : os_can_have_npu() && !device->is_emulated ? 0 : SIMULATED_SOC;
    const npu_soc *chip = chips_numbered(device->soc);
    if (!device->vtcm_mb) device->vtcm_mb = chip && chip->vtcm_mb < USUAL_VTCM_MB ? chip->vtcm_mb : USUAL_VTCM_MB;
    if (settings->vtcm_mb) device->vtcm_mb = (uint32_t)settings->vtcm_mb;
}

static npu_status create(const npu_settings *settings, npu_device_kind kind, npu_device *device) {
    const qnn_provider *api = device->api;
    NPU_TRY(qnn_check(api->log_create(log_error, QNN_LOG_ERRORS, &device->log), "start its log"));
    NPU_TRY(qnn_check(api->backend_create(device->log, NULL, &device->backend), "start"));
    if (kind != DEVICE_HTP) return NPU_OK;
    choose_chip(settings, device);
    qnn_htp_device_option soc = {.soc_before_2_47 = device->soc, .soc = device->soc};
    const qnn_config *options[] = {&(qnn_config){.custom = &soc}, NULL};
    qnn_error error = api->device_create(device->log, device->soc ? options : NULL, &device->handle);
    device->bypasses_skeleton = !error && device->has_fastrpc && skeletons_are_bypassed(device->architecture, logged);
    return qnn_check(error, "open the NPU");
}

static npu_status check_named_chip(const npu_settings *settings, const npu_device *device) {
    char named[16], real[16];
    if (!device->is_htp || !settings->soc || settings->soc == device->soc) return NPU_OK;
    return npu_fail("GGML_NPU_SOC names %s, but on this machine QNN compiles only for its own NPU, that of %s. Unset "
                    "it, or compile on an x86-64 machine.", chips_text(settings->soc, named), chips_text(device->soc, real));
}

static void describe(npu_device_kind kind, npu_device *device) {
    char what[80], soc[16];
    if (kind != DEVICE_HTP)
        NPU_FORMAT(what, "%s backend", kind == DEVICE_CPU ? "CPU" : "GPU");
    else
        NPU_FORMAT(what, "%s %s", os_can_have_npu() ? "NPU of" : "NPU simulator for", chips_text(device->soc, soc));
    NPU_FORMAT(device->description, "Qualcomm's %s, QNN %s", what, device->build);
}

// HTP's library still decides which ops are taken, so its build names the emulator's too.
static npu_status start_emulator(const npu_settings *settings, npu_device *device) {
    char soc[16];
    int output[2];
    os_mute(output);
    npu_status status = load(device);
    os_unmute(output);
    if (status) return npu_fail("%s cannot start: %s. Reinstall QNN, or check GGML_NPU_QNN_DIR.", device->name, status->message);
    device->is_htp = true;
    device->is_emulated = true;
    device->api = emulator_provider(settings->python);
    device->api->log_create(log_error, QNN_LOG_ERRORS, &device->log);
    choose_chip(settings, device);
    NPU_FORMAT(device->description, "The arithmetic of the NPU of %s, computed on the host", chips_text(device->soc, soc));
    device->started = true;
    return NPU_OK;
}

static npu_status start(const npu_settings *settings, npu_device_kind kind, npu_device *device) {
    if (device->started) return NPU_OK;
    *device = (npu_device){.name = KINDS[kind].name, .is_htp = kind == DEVICE_HTP, .kind = kind,
                           .power = settings->power};
    NPU_FORMAT(device->library, OS_QNN_LIBRARY_FORMAT, settings->qnn_folder, KINDS[kind].library);
    if (!os_exists(device->library)) return missing(settings, kind, device->library);
    if (kind == DEVICE_EMULATOR) return start_emulator(settings, device);

    int output[2];
    os_mute(output); // some QNN releases print as they start
    if (device->is_htp) skeletons_announce(settings->qnn_folder);
    device->has_fastrpc = device->shares_memory = device->is_htp && rpcmem_open(&device->rpcmem);
    npu_status status = load(device);
    if (status) status = npu_fail("%s. Reinstall QNN, or check GGML_NPU_QNN_DIR.", status->message);
    else if ((status = create(settings, kind, device))) status = advise(settings, device, status);
    else if (settings->bundling) status = check_named_chip(settings, device); // it would get the wrong label
    if (status && device->backend) device->api->backend_free(device->backend);
    if (status && device->log) device->api->log_free(device->log);
    os_unmute(output);
    if (status) return npu_fail("%s cannot start: %s", device->name, status->message);

    describe(kind, device);
    device->shares_memory &= settings->shares_memory;
    device->started = true;
    return NPU_OK;
}

npu_status device_start(const npu_settings *settings, npu_device devices[DEVICE_AUTO], npu_device_kind kind,
                        npu_device **started, char why[NPU_MESSAGE_MAX]) {
#define START(kind) start(settings, kind, *started = &devices[kind])
    why[0] = '\0';
    if (kind != DEVICE_AUTO) return START(kind);
    if (os_can_have_npu() || rpcmem_open(&(npu_rpcmem){0})) {
        npu_status status = START(DEVICE_HTP);
        const char *reason = status ? status->message : "this machine has an NPU.";
        npu_format(why, NPU_MESSAGE_MAX, "%s", reason);
        return status && START(DEVICE_CPU) ? npu_fail("%s", why) : NPU_OK;
    }
    strcpy(why, "no NPU was found.");
    if (!START(DEVICE_CPU)) return NPU_OK;
    strcpy(why, "no NPU was found, and QNN's much faster CPU backend (the \"cpu\" extra) is missing.");
    return START(DEVICE_HTP);
}

void device_warn(const npu_settings *settings, const npu_device *device) {
    const npu_soc *chip = device->is_htp ? chips_numbered(device->soc) : NULL;
    npu_status ignored = check_named_chip(settings, device);
    if (ignored) npu_note("%s", ignored->message);
    if (device->bypasses_skeleton) skeletons_warn_of_bypass(device->architecture);
    if (settings_use_integers(settings)) return;
    if (chip && !chip->has_fp16)
        npu_note("%s has no fp16, so models stay on ggml's CPU unless they are compiled with GGML_NPU_WEIGHTS=int8.", chip->name);
    else if (chip && !chip->packs_weights && settings->weights == WEIGHTS_PACKED)
        npu_note("%s takes no packed weights, so they are expanded to f16.", chip->name);
}

bool device_is_real_npu(const npu_device *device) {
    return device->kind == DEVICE_HTP && (os_can_have_npu() || device->has_fastrpc);
}

npu_status device_check_process(const npu_device *device) {
    if (device->is_shut_down) return npu_fail("this process is exiting, and %s has been closed", device->name);
    if (!device->is_forked) return NPU_OK;
    return npu_fail("this process was forked from one that had started %s, and QNN does not survive a fork. Fork "
                    "before the plugin is loaded, or start a new process", device->name);
}
