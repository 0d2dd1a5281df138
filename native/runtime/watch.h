// The host's half of keeping a graph within fp16. It scales what crosses the ports by powers of two,
// and reads the peaks that the graph gives out. ggml_npu/passes/watch.py is the other half.
#pragma once

#include "runtime/readwrite.h"

// A number at least this low stands for minus infinity in a mask.
#define WATCH_LOWEST (-1e9f)

// These fail with NPU_OVERFLOW. The first is for ports that are bound, and the second follows their run.
npu_status watch_inputs(const npu_ports *ports);
npu_status watch_results(const npu_ports *ports);

// After watch_results has failed: visits each magnitude inside an op that was beyond its limit. It visits
// none if a tensor overflowed too, since all that came after that is meaningless.
void watch_inner_peaks(const npu_ports *ports, void (*visit)(void *state, int32_t tensor, float peak), void *state);
