// Measures the host's structures, since ggml changes them with no new version number.
#pragma once

#include "ggml/host.h"

// Fills in which of the known layouts the host has. Fails if one is not as abi.h has it.
npu_status layout_measure(void *library, ggml_host *found);
