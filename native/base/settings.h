// The GGML_NPU_* variables, checked and with their defaults filled in.
#pragma once

#include "base/base.h"

typedef enum { DEVICE_HTP, DEVICE_CPU, DEVICE_GPU, DEVICE_EMULATOR, DEVICE_AUTO } npu_device_kind;
typedef enum { POWER_BURST, POWER_BALANCED, POWER_SAVER } npu_power;
typedef enum { BUNDLING_NOT, BUNDLING_FOR_HARDWARE, BUNDLING_FOR_SIMULATOR, BUNDLING_FOR_CACHE } npu_bundling;
typedef enum { COMPILE_AUTO, COMPILE_WAIT, COMPILE_BACKGROUND } npu_compile;
typedef enum { WEIGHTS_PACKED, WEIGHTS_F16, WEIGHTS_INT8, WEIGHTS_INT4 } npu_weights;
typedef enum { CHECK_OFF, CHECK_WARN, CHECK_FAIL, CHECK_DEFAULT } npu_check;

typedef struct {
    npu_device_kind device;
    uint32_t soc; // 0 if none was named
    size_t vtcm_mb; // 0 if it was not named
    npu_power power;
    npu_bundling bundling;
    npu_compile compile;
    npu_check check;
    npu_weights weights;
    bool shares_memory;
    bool keeps_scales_positive;
    size_t jobs, job_mb; // 0 if they were not named
    size_t max_nodes;
    size_t timeout_seconds;
    size_t cache_mb, resident_mb, context_mb;
    const char *qnn_source; // the variable that named qnn_folder, or NULL
    char qnn_folder[NPU_PATH_MAX];
    char cache[NPU_PATH_MAX]; // empty if the user has no home
    char python[NPU_PATH_MAX];
    char ranges[NPU_PATH_MAX];
    char stats[NPU_PATH_MAX];
    char trace[NPU_PATH_MAX];
    char cpu_ops[2048];
} npu_settings;

npu_status settings_read(npu_settings *settings);
const char *settings_weights(const npu_settings *settings);
static inline bool settings_use_integers(const npu_settings *settings) { return settings->weights >= WEIGHTS_INT8; }
const char *settings_device_word(npu_device_kind kind);
npu_status settings_parse_device(const char *text, npu_device_kind *kind);
