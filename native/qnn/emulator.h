// QNN's function table, answered by a Python process that computes graphs in NumPy.
#pragma once

#include "qnn/abi.h"

// The process starts with the first context. `python` must outlive it.
const qnn_provider *emulator_provider(const char *python);
