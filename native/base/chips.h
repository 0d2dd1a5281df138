// The chips that we know. Their table is in ggml_npu/qnn/chips.py.
#pragma once

#include "base/base.h"

typedef struct {
    const char *name;
    const char *keys; // its names, reduced, with a space on each side
    uint32_t id, vtcm_mb, domain_mb, domains;
    bool has_fp16, packs_weights, maps_far;
} npu_soc;

// These give NULL for an unknown chip. A name's case and spacing do not matter.
const npu_soc *chips_named(const char *name);
const npu_soc *chips_numbered(uint32_t id);
// Its name, or else its number in `text`.
const char *chips_text(uint32_t id, char text[16]);
