// How large a model's values get, as ggml's CPU met them when it stood in. It is stored by the model's
// weights, whatever the device and the mode, and the compiler chooses its scales by it.
#pragma once

#include "batch/signature.h"

// The model, or the part of one, that a snapshot computes. `signature` may be NULL.
npu_digest learned_name(const npu_snapshot *s, const npu_signature *signature);
// A wire_seen for each of the snapshot's tensors, or nothing. It lasts until the next call.
npu_bytes learned_find(npu_provider *provider, npu_digest name, const npu_snapshot *s);
// Adds what was seen in each tensor. True if that is enough news to plan the model again.
bool learned_add(npu_provider *provider, npu_digest name, const npu_snapshot *s, const wire_seen *seen);
