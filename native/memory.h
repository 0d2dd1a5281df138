// Memory for tensors: shared with the NPU through rpcmem where possible, else ordinary pages.
#pragma once

#include "base.h"

typedef struct {
    char *data;
    size_t size;
    int file; // rpcmem's descriptor, or -1 if the memory is not shared
} npu_memory;

bool memory_can_share(void);
npu_status memory_alloc(size_t size, bool share, npu_memory *memory);
// Its mem handles must be gone first: see executables_forget_memory.
void memory_free(npu_memory *memory);
