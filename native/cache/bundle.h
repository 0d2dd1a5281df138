// A bundle is a cache folder that `ggml-npu compile` filled, marked by a label that says what for.
// A run only reads it, and compiles nothing.
#pragma once

#include "qnn/device.h"

typedef enum { BUNDLE_NONE, BUNDLE_READING, BUNDLE_WRITING } bundle_role;

typedef struct {
    bundle_role role;
    char misfit[1024]; // why none of it suits this process, or empty
    bool has_passed_trial; // see backend/trial.h
    wire_label label;
    char path[NPU_PATH_MAX]; // of the label
} npu_bundle;

// Finds out whether the cache folder is a bundle. If it is, it imposes its compile settings.
void bundle_open_to_read(npu_bundle *bundle, npu_settings *settings, const npu_device *device);
npu_status bundle_open_to_write(npu_bundle *bundle, const npu_settings *settings, const npu_device *device,
                                npu_digest identity);
npu_status bundle_add_form(npu_bundle *bundle, const npu_device *device, const char *form);
