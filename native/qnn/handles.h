// QNN's mem handles. A place in shared memory is registered once for a context, whichever of the
// context's graphs uses it.
#pragma once

#include "qnn/device.h"

enum { HANDLE_ALIGNMENT = 128 }; // one HVX vector

typedef struct {
    npu_device *device;
    void *context;
    const qnn_tensor *tensor;
    size_t size; // of the tensor, in bytes
} npu_handle_user;

// The handle of the tensor at `data`, or NULL if those bytes need a client buffer.
// `hint` remembers where it was found, for the next call.
void *handle_for(npu_handle_user user, const npu_memory *memory, const char *data, size_t *hint);

// Maps the whole allocation in the context's protection domain, before other contexts' weights can fill that.
void handles_map(npu_device *device, void *context, const npu_memory *memory);
// The bytes of the allocations that any context has so mapped, together with these.
uint64_t handles_mapped_size(const npu_device *device, const npu_memory *more, size_t count);

// Gives up the handles of the context's tensors. What it has mapped stays so.
void handles_forget_tensors(npu_device *device, const void *context);
// Gives up the handles of this context into this allocation. NULL stands for any.
void handles_forget(npu_device *device, const void *context, const char *allocation);
