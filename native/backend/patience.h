// Whether a compute waits for the compiler, or lets ggml's CPU answer meanwhile. See GGML_NPU_COMPILE.
#pragma once

#include "ggml/snapshot.h"

provider_patience patience_for(npu_provider *provider, const npu_snapshot *s);
// Whether a token may be in hand that must not wait for the compiler.
bool patience_is_answering(const npu_provider *provider);
