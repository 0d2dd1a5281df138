#include "compiler/saved.h"

#include <stdlib.h>
#include <string.h>

npu_status saved_write(const npu_device *device, const char *path, npu_digest key, wire_saved header, npu_bytes tensors,
                       const npu_constant *constants, size_t constant_count) {
    header.tensor_count = (uint32_t)(tensors.size / sizeof(wire_tensor));
    header.constant_count = (uint32_t)constant_count;
    size_t digests_at = sizeof header + tensors.size, size = digests_at + constant_count * sizeof(npu_digest);
    char *content = malloc(size);
    if (!content) return npu_out_of_memory(size);
    memcpy(content, &header, sizeof header);
    memcpy(content + sizeof header, tensors.data, tensors.size);
    for (size_t i = 0; i < constant_count; i++)
        memcpy(content + digests_at + i * sizeof(npu_digest), &constants[i].digest, sizeof(npu_digest));
    npu_status status = cache_file_write(device, path, key, (npu_bytes){content, size});
    free(content);
    return status;
}

npu_status saved_read(npu_bytes content, wire_saved *header, npu_bytes *tensors, npu_bytes *digests) {
    const wire_saved *stored = BYTES_TAKE(&content, 1, wire_saved);
    const wire_tensor *records = stored ? BYTES_TAKE(&content, stored->tensor_count, wire_tensor) : NULL;
    if (!records || !stored->tensor_count || content.size != stored->constant_count * sizeof(npu_digest))
        return npu_fail("it is no request");
    *header = *stored;
    header->form[sizeof header->form - 1] = '\0';
    *tensors = (npu_bytes){records, stored->tensor_count * sizeof *records};
    *digests = content;
    return NPU_OK;
}
