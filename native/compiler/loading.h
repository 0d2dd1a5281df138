// Loads a plan and its shards from the cache, a bundle, or the memory of the task that has just made them.
#pragma once

#include "compiler/provider.h"

// Whether the cache or the bundle has this key's plan. Its shards may be missing.
bool loading_has_plan(const npu_provider *provider, npu_digest key);
// Loads the shards that the request wants, or fails with NPU_MISSING.
// `useless` gets the key of a shard that is there, but must be compiled again.
npu_status loading_load(npu_provider *provider, const npu_order *request, npu_plan **plan, npu_digest *useless);
