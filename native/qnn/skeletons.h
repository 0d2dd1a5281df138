// The skeleton libraries: the half of QNN that FastRPC loads onto the NPU itself.
#pragma once

#include "base/base.h"

// Puts their folders first in FastRPC's search path.
void skeletons_announce(const char *qnn_folder);
// Whether that path has the one for this architecture, such as 79, or with 0 for any.
bool skeletons_found(uint32_t architecture);
// The variable that holds that path.
const char *skeletons_variable(void);
// Whether QNN opened the NPU without its own skeleton, given the first error that it logged meanwhile.
// On Windows it then goes on with the driver's older QNN, which refuses newer ops.
bool skeletons_are_bypassed(uint32_t architecture, const char *logged);
void skeletons_warn_of_bypass(uint32_t architecture);
