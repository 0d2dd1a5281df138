// Qualcomm's backend libraries, opened as devices. A device lives as long as the process.
#pragma once

#include "qnn/abi.h"
#include "qnn/rpcmem.h"
#include "base/settings.h"

typedef struct {
    const char *name; // such as "QNN-HTP"
    char description[160];
    char library[NPU_PATH_MAX];
    const char *build;
    uint32_t soc, vtcm_mb;
    uint32_t architecture; // such as 79, or 0 if no NPU was detected
    bool is_htp;         // graphs are lowered for HTP, and have its arithmetic
    bool is_emulated;    // NumPy computes them, and QNN only validates their ops
    bool has_fastrpc;    // the library that reaches an NPU is there
    bool shares_memory;  // it can map rpcmem allocations
    const qnn_provider *api;
    void *log, *backend, *handle;
    npu_device_kind kind;
    bool started, has_loaded;
    bool is_shut_down;      // the process is exiting
    bool bypasses_skeleton; // see skeletons.h
    bool is_forked; // this process is a copy of the one in which QNN's threads run

    // For the other files of this folder.
    npu_rpcmem rpcmem;
    NPU_LIST(npu_memory) shared;
    _Atomic bool is_listing; // guards `shared`, since the library allocates while a graph runs
    NPU_LIST(struct npu_registration) handles;
    uint64_t registered;
    struct npu_context *contexts;
    bool refuses_groups;
    npu_power power;
    const qnn_htp_infrastructure *vote; // NULL while there is none
    uint32_t voter;
    struct {
        bool of_memory, of_handles, of_power;
    } warned;
} npu_device;

// Starts this kind among `devices`, if it has not started. For DEVICE_AUTO, `why` gets a reason.
npu_status device_start(const npu_settings *settings, npu_device devices[DEVICE_AUTO], npu_device_kind kind,
                        npu_device **started, char why[NPU_MESSAGE_MAX]);
// Says what its chip cannot do, and whether GGML_NPU_SOC goes unheeded.
void device_warn(const npu_settings *settings, const npu_device *device);
// Not the simulator, the emulator or another of QNN's backends.
bool device_is_real_npu(const npu_device *device);
npu_status device_check_process(const npu_device *device);

// Turns the result of a QNN call into a status that has QNN's own words.
npu_status qnn_check(qnn_error error, const char *action);
