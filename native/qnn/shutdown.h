// Gives a device's handles back to QNN as the process exits.
#pragma once

#include "qnn/device.h"

// Frees them in the reverse order of their making. From then on, the device refuses all work.
void shutdown_device(npu_device *device);
