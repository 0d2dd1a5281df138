// A compile request in a file, which `ggml-npu compile` can carry out later. It names its weights only by digest.
#pragma once

#include "cache/cache_file.h"
#include "compiler/worker.h"

// This fills in the header's counts.
npu_status saved_write(const npu_device *device, const char *path, npu_digest key, wire_saved header, npu_bytes tensors,
                       const npu_constant *constants, size_t constant_count);
// The parts point into `content`.
npu_status saved_read(npu_bytes content, wire_saved *header, npu_bytes *tensors, npu_bytes *digests);
