// Finds the ggml that has loaded the plugin, and fills in `host`.
#pragma once

#include "base/base.h"

// `caller` is an address in the host's code. Refuses a ggml whose layouts we do not know.
npu_status attach_to_host(const void *caller);
