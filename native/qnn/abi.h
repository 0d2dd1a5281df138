// The part of QNN's C interface that running a compiled graph needs, for 64-bit machines.
// What we never use is padding. The tests check these layouts against the real libraries.
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t qnn_error; // the code is in the low 16 bits
#define QNN_CODE(error) ((unsigned)((error) & 0xFFFF))

enum {
    QNN_API_MAJOR = 2,
    QNN_UNDEFINED = 0x7FFFFFFF,
    QNN_LOG_ERRORS = 1,
    QNN_TENSOR_VERSION = 2,
    QNN_UINT8 = 0x108,
    QNN_ROLE_INPUT = 0,
    QNN_ROLE_OUTPUT = 1,
    QNN_IN_CLIENT_BUFFER = 0,
    QNN_IN_MEM_HANDLE = 1,
    QNN_MEMORY_CUSTOM = 2,
    QNN_HTP_SHARED_BUFFER = 1,
    QNN_HTP_SPILL_GROUP = 2,
    QNN_HTP_ON_CHIP = 0,
    QNN_HTP_PERFORMANCE = 0,
    QNN_HTP_POWER_CLOCKS = 1,
    QNN_HTP_POWER_CONTROL_LATENCY = 2,
    QNN_HTP_POWER_POLLING = 3,
    QNN_NO_MEMORY = 1002,
    QNN_RESTARTED = 1007,
    QNN_RESTART_FAILED = 1011,
    QNN_CANNOT_MAP = 8002,
    QNN_PROFILE_BASIC = 1,
};

typedef struct {
    uint64_t version;
    uint32_t id;
    const char *name;
    uint32_t role, data_format, data_type;
    struct {
        uint32_t definition, encoding;
        uint64_t rest[4];
    } quantization;
    uint32_t rank;
    const uint32_t *dimensions;
    uint32_t memory_type;
    void *memory; // a client buffer or a mem handle
    uint32_t memory_size;
    uint64_t rest[3];
} qnn_tensor;
_Static_assert(sizeof(qnn_tensor) == 144, "QNN's tensor");

typedef struct {
    uint32_t type;
    uint64_t size; // of the whole allocation
    int32_t file;
    uint64_t offset;
} qnn_htp_memory;

typedef struct {
    uint32_t rank;
    const uint32_t *dimensions;
    const char *shape_config;
    uint32_t data_type, memory_type;
    const qnn_htp_memory *custom;
    uint64_t rest;
} qnn_memory;

// A device, context or graph option. Option 0 points at a backend's own structure.
typedef struct {
    uint32_t option;
    const void *custom;
    uint64_t rest[6];
} qnn_config;

// Option 0 names the SoC. Its field moved from offset 4 to offset 8, so both are written.
typedef struct {
    uint32_t option, soc_before_2_47, soc;
    uint32_t rest[13];
} qnn_htp_device_option;

typedef struct {
    uint32_t type, unit;
    uint64_t value;
    const char *name;
} qnn_profile_event;

typedef struct {
    uint32_t option;
    void *first; // of the contexts that share a spill-fill buffer, or NULL to become it
    uint64_t spill_size;
    uint64_t rest[6];
} qnn_htp_context_option;

// What QNN knows of the machine.

typedef struct {
    uint32_t type;
    uint64_t vtcm_mb;
    uint32_t soc, flags, architecture;
} qnn_htp_chip;

typedef struct {
    uint32_t version, padding, id, type, core_count;
    const void *cores;
    const qnn_htp_chip *chip;
} qnn_hardware;

typedef struct {
    uint32_t version, padding, count;
    const qnn_hardware *devices;
} qnn_platform;

typedef struct {
    uint32_t is_set, least, target, most;
} qnn_htp_clock;

typedef struct {
    uint32_t option;
    union {
        struct {
            uint32_t voter, sets_scaling, scales, mode;
            uint32_t sets_sleep_latency, sleep_latency_us, sets_sleep, stays_awake;
            qnn_htp_clock bus, core;
        } clocks;
        uint32_t control_latency_us;
        uint32_t polling_us;
    };
} qnn_htp_power;
_Static_assert(sizeof(qnn_htp_power) == 68, "QNN's power option");

typedef struct {
    uint32_t type;
    qnn_error (*create_voter)(uint32_t device, uint32_t core, uint32_t *voter);
    qnn_error (*destroy_voter)(uint32_t voter);
    qnn_error (*vote)(uint32_t voter, const qnn_htp_power **options);
} qnn_htp_infrastructure;

typedef void (*qnn_log_callback)(const char *format, int level, uint64_t time, va_list arguments);

typedef struct {
    uint32_t backend_id;
    const char *name;
    uint32_t api_major, versions[5];

    void *slot_0;
    qnn_error (*backend_create)(void *log, const qnn_config **options, void **backend);
    void *slots_2[2];
    qnn_error (*backend_build_id)(const char **id);
    void *slots_5[3];
    qnn_error (*backend_free)(void *backend);
    void *slots_9[4];
    qnn_error (*context_from_binary)(void *backend, void *device, const qnn_config **options,
                                     const void *binary, uint64_t size, void **context,
                                     void *profile);
    qnn_error (*context_free)(void *context, void *profile);
    void *slots_15[5];
    qnn_error (*graph_retrieve)(void *context, const char *name, void **graph);
    qnn_error (*graph_execute)(void *graph, const qnn_tensor *inputs, uint32_t input_count,
                               qnn_tensor *outputs, uint32_t output_count, void *profile,
                               void *signal);
    void *slots_22[3];
    qnn_error (*log_create)(qnn_log_callback callback, int level, void **log);
    void *slot_26;
    qnn_error (*log_free)(void *log);
    qnn_error (*profile_create)(void *backend, uint32_t level, void **profile);
    void *slot_29;
    qnn_error (*profile_events)(void *profile, const uint64_t **ids, uint32_t *count);
    qnn_error (*profile_inner_events)(uint64_t id, const uint64_t **ids, uint32_t *count);
    qnn_error (*profile_event)(uint64_t id, qnn_profile_event *event);
    void *slot_33;
    qnn_error (*profile_free)(void *profile);
    qnn_error (*memory_register)(void *context, const qnn_memory *descriptors, uint32_t count,
                                 void **handles);
    qnn_error (*memory_deregister)(void *const *handles, uint32_t count);
    qnn_error (*platform_get)(void *log, const qnn_platform **platform);
    qnn_error (*platform_free)(void *log, const qnn_platform *platform);
    qnn_error (*device_infrastructure)(const qnn_htp_infrastructure **infrastructure);
    qnn_error (*device_create)(void *log, const qnn_config **options, void **device);
    void *slots_41[2];
    qnn_error (*device_free)(void *device);
} qnn_provider;
_Static_assert(offsetof(qnn_provider, device_create) == 40 + 40 * 8, "QNN's function table");

typedef qnn_error (*qnn_get_providers)(const qnn_provider ***providers, uint32_t *count);
