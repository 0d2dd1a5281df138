// Gets the plan for a snapshot: that of its signature if it has one, else one for its static shapes.
#pragma once

#include "batch/signature.h"

typedef struct {
    const void *runner;
    npu_abort abort;
    bool is_static; // its masks or cell numbers do not let it run in chunks; if set before, no signature is sought
    bool is_unfinished; // an earlier run left it: compile all its programs, and load none
    signature_match match;
    size_t cut;     // if not 0, so many nodes are to be taken apart from the rest; and else there is a
    npu_plan *plan; // with the shards loaded that this batch needs
} npu_lookup;

// It fails with NPU_MISSING if a bundle lacks it, and with NPU_PENDING while it compiles in the background.
npu_status lookup_plan(npu_provider *provider, npu_signature **known, const npu_snapshot *s, npu_lookup *lookup);
// Starts on the next window, if this one is nearly full and compiling is slow.
void lookup_ahead(npu_provider *provider, const npu_snapshot *s, const npu_lookup *lookup);
