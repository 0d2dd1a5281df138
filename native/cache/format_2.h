// Bundles of format 2 have no plans: one file holds a snapshot's graphs, with their ports.
#pragma once

#include "cache/cache.h"
#include "runtime/plan.h"

#define FORMAT_2_KIND CACHE_SHARD // of such a file

// Whether such a bundle is being read. Nothing else here may be called otherwise.
bool format_2_applies(const npu_cache *cache);
// Describes such a file as a plan and as its one shard, in the same run of sections.
npu_status format_2_read(npu_bytes content, npu_buffer *sections, npu_bytes *binary);
// Tells the plan that was read from those sections that its shard is in its own file.
void format_2_finish_plan(npu_plan *plan, npu_digest key);
// Describes a signature of that format in today's sections.
npu_status format_2_read_signature(npu_bytes content, npu_buffer *sections);
