// The plans that are in memory, and their shards. A shard stays while any plan names it.
#pragma once

#include "runtime/capacity.h"
#include "runtime/plan.h"

// NULL unless it is in memory. A plan lasts until the next call that adds, loads or drops.
npu_plan *resident_find(npu_runtime *runtime, npu_digest key);
// Takes the plan over, in place of any other of its key.
npu_status resident_add(npu_runtime *runtime, npu_plan *plan);
// Loads one of the plan's shards, at the cost of others that its model is not running.
npu_status resident_load(npu_runtime *runtime, npu_plan *plan, size_t index, npu_bytes sections, npu_bytes binary);
// Frees the plans of one owner, or with NULL all of them.
void resident_drop(npu_runtime *runtime, const void *owner);
// Frees the plans of all shapes of one part of a model.
void resident_drop_weights(npu_runtime *runtime, npu_digest weights);
// What the latest plans of all other weights have loaded, without their caches. Older shapes can make way.
npu_demand resident_demand(const npu_runtime *runtime, npu_digest except);
// The same for the other splits of the named plan's model. `layers` gets the count of theirs.
npu_demand resident_other_splits(const npu_runtime *runtime, plan_name name, uint64_t *layers);
// The bytes of the loaded shards.
size_t resident_size(const npu_runtime *runtime);
