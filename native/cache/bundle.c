#include "cache/bundle.h"

#include <inttypes.h>
#include <string.h>

#include "build_id.h"
#include "cache/cache_file.h"
#include "os/os.h"
#include "base/chips.h"

enum { OLDEST_FORMAT = 2 };

#define END(text) ((text)[sizeof(text) - 1] = '\0')

static npu_status read_label(npu_bundle *bundle) {
    wire_label *label = &bundle->label;
    cache_file entry;
    NPU_TRY(cache_file_open(bundle->path, NULL, &entry));
    bool is_whole = entry.content.size == sizeof *label;
    memcpy(label, entry.content.data, entry.content.size < sizeof *label ? entry.content.size : sizeof *label);
    cache_file_close(&entry);
    END(label->device), END(label->build), END(label->version), END(label->compiler), END(label->forms), END(label->cpu_ops);
    if (label->format < OLDEST_FORMAT || label->format > WIRE_VERSION)
        return npu_fail("it has format %" PRIu64 ", and this ggml-npu reads %d to %d", label->format,
                        OLDEST_FORMAT, WIRE_VERSION);
    return is_whole && label->max_nodes ? NPU_OK : npu_fail("%s is damaged", bundle->path);
}

static npu_status write_label(const npu_bundle *bundle, const npu_device *device, npu_status status) {
    if (!status) status = cache_file_write(device, bundle->path, (npu_digest){0}, (npu_bytes){&bundle->label, sizeof bundle->label});
    return status ? npu_fail("cannot write %s: %s. Choose another folder.", bundle->path, status->message) : NPU_OK;
}

static bool has_label(npu_bundle *bundle, const npu_settings *settings) {
    return settings->cache[0] && NPU_FORMAT(bundle->path, "%s/" WIRE_LABEL_FILE, settings->cache) && os_exists(bundle->path);
}

// QNN itself would run some of these, with wrong results.
static npu_status check_target(npu_bundle *bundle, const npu_device *device) {
    const wire_label *label = &bundle->label;
    char ours[16], theirs[16];
    NPU_TRY(read_label(bundle));
    if (strcmp(label->device, device->name))
        return npu_fail("it was compiled for %s, and the device is %s", label->device, device->name);
    if (label->soc != device->soc)
        return npu_fail("it was compiled for %s, and this is %s", chips_text(label->soc, theirs),
                        chips_text(device->soc, ours));
    if (strncmp(label->build, device->build, sizeof label->build - 1))
        return npu_fail("it was compiled with QNN %s, and this is QNN %s", label->build, device->build);
    if (label->vtcm_mb > device->vtcm_mb)
        return npu_fail("it needs %u MB of VTCM, and this NPU has %u (see --vtcm-mb)", label->vtcm_mb, device->vtcm_mb);
    return NPU_OK;
}

npu_status bundle_open_to_write(npu_bundle *bundle, const npu_settings *settings, const npu_device *device,
                                npu_digest identity) {
    wire_label *label = &bundle->label;
    bool for_hardware = device->is_htp && settings->bundling == BUNDLING_FOR_HARDWARE;
    bundle->role = BUNDLE_WRITING;
    if (has_label(bundle, settings)) {
        npu_status status = check_target(bundle, device);
        // Any later build runs a bundle. But its signatures describe the graphs of one compiler alone.
        if (!status && strcmp(label->compiler, NPU_COMPILER_ID))
            return npu_fail("cannot add to the bundle in %s: it was compiled by ggml-npu %s (%.8s), and this is %s "
                            "(%.8s). Choose an empty folder.", settings->cache, label->version, label->compiler,
                            NPU_VERSION, NPU_COMPILER_ID);
        if (!status && (!npu_same(label->identity, identity) || label->max_nodes != settings->max_nodes ||
                        label->for_hardware != for_hardware || strcmp(label->cpu_ops, settings->cpu_ops)))
            status = npu_fail("it was compiled with other settings");
        if (!status) return NPU_OK;
        return npu_fail("cannot add to the bundle in %s: %s. Repeat its options, or choose an empty folder.",
                        settings->cache, status->message);
    }
    label->identity = identity, label->format = WIRE_VERSION;
    label->soc = device->soc, label->vtcm_mb = device->vtcm_mb;
    label->for_hardware = for_hardware, label->max_nodes = (uint32_t)settings->max_nodes;
    NPU_FORMAT(label->device, "%s", device->name);
    NPU_FORMAT(label->build, "%s", device->build);
    NPU_FORMAT(label->version, "%s", NPU_VERSION);
    NPU_FORMAT(label->compiler, "%s", NPU_COMPILER_ID);
    NPU_FORMAT(label->cpu_ops, "%s", settings->cpu_ops);
    return write_label(bundle, device, os_make_folders(settings->cache));
}

// A misfit fails the first compute. Failing here would let llama.cpp carry on with its CPU.
void bundle_open_to_read(npu_bundle *bundle, npu_settings *settings, const npu_device *device) {
    const wire_label *label = &bundle->label;
    if (!has_label(bundle, settings)) return;
    bundle->role = BUNDLE_READING;
    npu_status status = check_target(bundle, device);
    if (!status && label->for_hardware && !os_can_have_npu() && !device->is_emulated)
        status = npu_fail("its graphs share their weights, which the simulator cannot load (see --simulator)");
    if (status) {
        NPU_FORMAT(bundle->misfit, "%s", status->message);
        return;
    }
    settings->max_nodes = label->max_nodes;
    memcpy(settings->cpu_ops, label->cpu_ops, sizeof label->cpu_ops);
}

npu_status bundle_add_form(npu_bundle *bundle, const npu_device *device, const char *form) {
    wire_label *label = &bundle->label;
    size_t used = strlen(label->forms);
    if (strstr(label->forms, form)) return NPU_OK;
    npu_format(label->forms + used, sizeof label->forms - used, "%s%s", used ? "; " : "", form);
    return write_label(bundle, device, NPU_OK);
}
