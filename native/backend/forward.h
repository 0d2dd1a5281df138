// A copy of the plugin in another program's folder, such as Ollama's, hands over to the installed plugin. So it
// needs no variable to find QNN and the compiler, and does not go stale when the package is upgraded.
#pragma once

#include "base/base.h"
#include "ggml/abi.h"

typedef ggml_registry *(*npu_attach_function)(const void *caller);

// As ggml_backend_init, for the ggml that has the address `caller`. Copies from older releases call it too.
NPU_API ggml_registry *npu_attach(const void *caller);

// Gives the installed plugin's npu_attach if this is such a copy, and otherwise NULL.
npu_status forward_find(npu_attach_function *attach);
