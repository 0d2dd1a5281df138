// A stand-in for another GPU's backend, such as OpenCL's or Hexagon's, in a host of backend API 2. It ends the
// program as soon as that puts it to use.
#include <stdio.h>
#include <stdlib.h>

#include "ggml/abi.h"

static ggml_registry registry;

static const char *name(ggml_device *device) { return "OtherGPU"; }
static int type(ggml_device *device) { return GGML_DEVICE_GPU; }
static void memory(ggml_device *device, size_t *free, size_t *total) { *free = *total = (size_t)8 << 30; }
static void properties(ggml_device *device, ggml_device_properties *about) {}

static ggml_buffer_type *buffer_type(ggml_device *device) {
    fputs("stand-in: the other GPU was given a share\n", stderr);
    _Exit(9);
}

static ggml_device device = {name, name, memory, type, properties, .buffer_type = buffer_type, .registry = &registry};

static const char *registry_name(ggml_registry *r) { return "Other"; }
static size_t device_count(ggml_registry *r) { return 1; }
static ggml_device *get_device(ggml_registry *r, size_t index) { return &device; }

static ggml_registry registry = {2, registry_name, device_count, get_device};

ggml_registry *ggml_backend_init(void) { return &registry; }
