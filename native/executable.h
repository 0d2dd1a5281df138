// A compiled graph, loaded into QNN and ready to run on spans.
#pragma once

#include "readwrite.h"

typedef struct npu_executable {
    struct npu_executable *next;
    uint32_t cut; // see wire_manifest
    void *graph;  // NULL if there is nothing to run
    npu_ports ports;
    size_t size; // of its context binary
} npu_executable;

// `compiled` is a compiler's result. It is not needed afterwards.
npu_status executable_load(const npu_device *device, npu_bytes compiled, npu_executable **loaded);
void executable_free(npu_executable *executable);
npu_status executable_run(npu_executable *executable, const npu_span *spans, size_t count);

// Gives up every mem handle into memory that is about to be freed.
void executables_forget_memory(const npu_memory *memory);
