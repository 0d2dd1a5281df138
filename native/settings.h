// The GGML_NPU_* variables, checked and with their defaults filled in.
#pragma once

#include "base.h"

typedef enum { DEVICE_HTP, DEVICE_CPU, DEVICE_GPU, DEVICE_AUTO } npu_device_kind;

typedef struct {
    npu_device_kind device;
    uint32_t soc; // 0 if none was named
    bool packed;
    size_t max_nodes;
    size_t timeout_seconds;
    size_t cache_mb, resident_mb;
    const char *qnn_source; // the variable that named qnn_folder, or NULL
    char qnn_folder[NPU_PATH_MAX];
    char cache[NPU_PATH_MAX]; // empty if the user has no home
    char python[NPU_PATH_MAX];
    char stats[NPU_PATH_MAX];
    char trace[NPU_PATH_MAX];
    char cpu_ops[2048];
} npu_settings;

extern npu_settings settings;

// After this, npu_configure changes nothing.
void settings_freeze(void);
npu_status settings_parse_device(const char *text, npu_device_kind *kind);
// NULL if the id has no known name.
const char *settings_soc_name(uint32_t soc);
