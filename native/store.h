// Finds the executable for a key: in memory, else on disk, else from the compiler.
#pragma once

#include "executable.h"
#include "worker.h"

// NULL unless it is in memory. An executable lasts until the next store_fetch or store_drop.
npu_executable *store_find(npu_digest key);
// `owner` is what store_drop knows it by, or NULL.
npu_status store_fetch(const npu_device *device, npu_digest key, const npu_request *request,
                       const void *owner, npu_executable **executable);
// Frees the executables of one owner, or with NULL all of them.
void store_drop(const void *owner);
