// Keeps on the device as many of a model's layers as fit there. The rest has no plan, so ggml's CPU stands in.
#pragma once

#include "ggml/snapshot.h"

// As provider_plan, or else it sets `cut`: so many of the snapshot's nodes may fit. If none does, it fails with
// NPU_NO_ROOM, and with the same message for every part of the model.
npu_status fit_plan(npu_provider *provider, const npu_snapshot *s, npu_order *order, provider_patience patience,
                    npu_abort abort, npu_plan **plan, size_t *cut);

// For `explain`, while the model is loaded.
NPU_API void npu_get_fit(wire_fit *report);
