#include "qnn/handles.h"

typedef struct npu_registration {
    const void *context;
    const char *allocation, *data;
    size_t size;
    uint32_t data_type;
    void *handle;  // NULL if QNN refused it
    size_t mapped; // the allocation's size, if this handle is only there to keep that mapped
} registration;

static void *register_memory(npu_handle_user user, const npu_memory *memory, size_t offset) {
    qnn_htp_memory shared = {QNN_HTP_SHARED_BUFFER, memory->size, memory->file, offset};
    qnn_memory descriptor = {
        .rank = user.tensor->rank,
        .dimensions = user.tensor->dimensions,
        .data_type = user.tensor->data_type,
        .memory_type = QNN_MEMORY_CUSTOM,
        .custom = &shared,
    };
    void *handle = NULL;
    qnn_error error = user.device->api->memory_register(user.context, &descriptor, 1, &handle);
    npu_status status = qnn_check(error, "map shared memory");
    if (status && !user.device->warned.of_handles) npu_note("%s, so it will copy those tensors on each run.", status->message);
    user.device->warned.of_handles |= status != NPU_OK;
    user.device->registered += !status;
    return status ? NULL : handle;
}

static bool is_at(const npu_device *device, size_t index, const void *context, const char *data) {
    return index < device->handles.count && device->handles.items[index].data == data &&
           device->handles.items[index].context == context;
}

void *handle_for(npu_handle_user user, const npu_memory *memory, const char *data, size_t *hint) {
    npu_device *device = user.device;
    if (!memory || memory->file < 0 || !device->shares_memory) return NULL;
    size_t offset = (size_t)(data - memory->data), index = *hint;
    uint32_t data_type = user.tensor->data_type;
    if (offset % HANDLE_ALIGNMENT) return NULL;
    if (!is_at(device, index, user.context, data)) {
        for (index = 0; index < device->handles.count && !is_at(device, index, user.context, data);) index++;
        if (index == device->handles.count) {
            if (NPU_RESERVE(device->handles, index + 1)) return NULL;
            void *handle = register_memory(user, memory, offset);
            device->handles.items[device->handles.count++] =
                (registration){user.context, memory->data, data, user.size, data_type, handle, 0};
        }
        *hint = index;
    }
    const registration *entry = &device->handles.items[index];
    return entry->size == user.size && entry->data_type == data_type ? entry->handle : NULL;
}

// QNN maps all of an allocation for any handle into it. This one is for its last bytes, where no cache starts.
void handles_map(npu_device *device, void *context, const npu_memory *memory) {
    if (memory->size < 2 * HANDLE_ALIGNMENT) return;
    qnn_tensor last = {.data_type = QNN_UINT8, .rank = 1, .dimensions = (uint32_t[]){HANDLE_ALIGNMENT}};
    size_t offset = (memory->size / HANDLE_ALIGNMENT - 1) * HANDLE_ALIGNMENT, index = 0;
    if (handle_for((npu_handle_user){device, context, &last, HANDLE_ALIGNMENT}, memory, memory->data + offset, &index))
        device->handles.items[index].mapped = memory->size;
}

uint64_t handles_mapped_size(const npu_device *device, const npu_memory *more, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total += more[i].size;
    for (const registration *each = device->handles.items; each < device->handles.items + device->handles.count; each++) {
        bool is_new = each->mapped;
        for (size_t i = 0; is_new && i < count; i++) is_new = more[i].data != each->allocation;
        for (const registration *earlier = device->handles.items; is_new && earlier < each; earlier++)
            is_new = !earlier->mapped || earlier->allocation != each->allocation;
        if (is_new) total += each->mapped;
    }
    return total;
}

static void forget(npu_device *device, const void *context, const char *allocation, bool keeps_mappings) {
    size_t kept = 0;
    for (size_t i = 0; i < device->handles.count; i++) {
        registration entry = device->handles.items[i];
        bool goes = (!context || entry.context == context) && (!allocation || entry.allocation == allocation);
        if (!goes || (keeps_mappings && entry.mapped)) device->handles.items[kept++] = entry;
        else if (entry.handle && !device->is_forked) device->api->memory_deregister(&entry.handle, 1);
    }
    device->handles.count = kept;
}

void handles_forget_tensors(npu_device *device, const void *context) { forget(device, context, NULL, true); }

void handles_forget(npu_device *device, const void *context, const char *allocation) {
    forget(device, context, allocation, false);
}
