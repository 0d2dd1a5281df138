#include "qnn/context.h"

#include "qnn/handles.h"
#include "qnn/power.h"

static npu_status load(const npu_device *device, const qnn_config **options, npu_bytes binary, void *profile,
                       void **handle) {
    qnn_error error = device->api->context_from_binary(device->backend, device->handle, options, binary.data,
                                                       binary.size, handle, profile);
    if (error) *handle = NULL;
    npu_status status = qnn_check(error, "load it");
    // A further protection domain that does not open is reported as this, or as a want of memory.
    return QNN_CODE(error) == QNN_CANNOT_MAP ? npu_fail_as(NPU_NO_MEMORY, "%s", status->message) : status;
}

static npu_status load_behind(const npu_device *device, npu_context *leader, npu_bytes binary, void *profile,
                              npu_context *context) {
    qnn_htp_context_option shared = {QNN_HTP_SPILL_GROUP, leader->handle, leader->spill_size, {0}};
    const qnn_config *options[] = {&(qnn_config){.custom = &shared}, NULL};
    NPU_TRY(load(device, options, binary, profile, &context->handle));
    context->leader = leader;
    return NPU_OK;
}

// Graphs run one at a time, so contexts can spill into one buffer. Their leader brings it. That buffer lies in one
// protection domain, so a context for which that has no room starts a group of its own.
static npu_status load_in_group(const npu_device *device, npu_bytes binary, void *profile, npu_context *context) {
    npu_context *leader = device->contexts;
    while (leader && (leader->leader != leader || leader->spill_size < context->spill_size)) leader = leader->next;
    npu_status status = load_behind(device, leader ? leader : context, binary, profile, context);
    if (!leader || !status || status->code == NPU_RESTARTED) return status;
    return load_behind(device, context, binary, profile, context);
}

npu_status context_open(npu_device *device, npu_bytes binary, uint64_t spill_size, void *profile,
                        npu_context *context) {
    *context = (npu_context){.next = device->contexts, .spill_size = spill_size};
    NPU_TRY(device_check_process(device));
    device->has_loaded = true;
    power_retain(device);
    bool shares = spill_size && device->has_fastrpc && !device->refuses_groups;
    npu_status status = shares ? load_in_group(device, binary, profile, context) : NPU_OK;
    if (!shares || (status && status->code != NPU_RESTARTED)) {
        bool lacks_room = npu_is(status, NPU_NO_MEMORY);
        status = load(device, NULL, binary, profile, &context->handle);
        device->refuses_groups |= shares && !status && !lacks_room;
    }
    if (!status) device->contexts = context;
    if (!device->contexts) power_release(device);
    return status;
}

void context_close(npu_device *device, npu_context *context) {
    if (!context->handle) return;
    for (npu_context **link = &device->contexts; *link;) {
        if (*link == context) *link = context->next;
        else if ((*link)->leader == context) context_close(device, *link);
        else link = &(*link)->next;
    }
    handles_forget(device, context->handle, NULL);
    if (!device->is_forked) device->api->context_free(context->handle, NULL);
    context->handle = NULL;
    if (!device->contexts) power_release(device);
}

void context_close_all(npu_device *device) {
    while (device->contexts) context_close(device, device->contexts);
}
