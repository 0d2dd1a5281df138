#include "qnn/shutdown.h"

#include "qnn/context.h"

void shutdown_device(npu_device *device) {
    if (!device->started || device->is_forked || device->is_shut_down) return;
    context_close_all(device);
    device->is_shut_down = true;
    if (device->handle) device->api->device_free(device->handle);
    device->api->backend_free(device->backend);
    device->api->log_free(device->log);
}
