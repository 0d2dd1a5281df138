#include "qnn/power.h"

enum { SVS = 0x40, NOMINAL_PLUS = 0x70, HIGHEST = 0xA0 }; // voltage corners
enum { CONTROL_LATENCY_US = 100 }; // the longest that the host's CPU may take to wake for a result
enum { ADJUSTS = 0x1, SAVES = 0x4, PERFORMS = 0x10 };

static const struct {
    uint32_t scales, mode, corner, sleep_latency_us, polling_us;
} VOTES[] = {
    [POWER_BURST] = {false, PERFORMS, HIGHEST, 40, 9999},
    [POWER_BALANCED] = {true, ADJUSTS, NOMINAL_PLUS, 1000, 0},
    [POWER_SAVER] = {true, SAVES, SVS, 1000, 0},
};

static npu_status vote(npu_device *device) {
    const qnn_htp_infrastructure *htp = NULL;
    NPU_TRY(qnn_check(device->api->device_infrastructure(&htp), "reach the NPU's power settings"));
    if (!htp || htp->type != QNN_HTP_PERFORMANCE) return npu_fail("QNN offers no power settings");
    NPU_TRY(qnn_check(htp->create_voter(0, 0, &device->voter), "join the vote for power"));
    device->vote = htp;

    uint32_t corner = VOTES[device->power].corner;
    qnn_htp_clock clock = {true, corner, corner, corner};
    qnn_htp_power clocks = {
        .option = QNN_HTP_POWER_CLOCKS,
        .clocks = {.voter = device->voter, .sets_scaling = true, .scales = VOTES[device->power].scales,
                   .mode = VOTES[device->power].mode, .sets_sleep_latency = true,
                   .sleep_latency_us = VOTES[device->power].sleep_latency_us, .bus = clock, .core = clock},
    };
    NPU_TRY(qnn_check(htp->vote(device->voter, (const qnn_htp_power *[]){&clocks, NULL}), "vote for power"));

    qnn_htp_power latency = {.option = QNN_HTP_POWER_CONTROL_LATENCY, .control_latency_us = CONTROL_LATENCY_US};
    if (device->power != POWER_SAVER)
        NPU_TRY(qnn_check(htp->vote(device->voter, (const qnn_htp_power *[]){&latency, NULL}), "vote for quick calls"));

    // Apart, since NPUs before V69 cannot be polled, and they still want the clocks.
    qnn_htp_power polling = {.option = QNN_HTP_POWER_POLLING, .polling_us = VOTES[device->power].polling_us};
    if (!polling.polling_us) return NPU_OK;
    return qnn_check(htp->vote(device->voter, (const qnn_htp_power *[]){&polling, NULL}), "poll for results");
}

void power_retain(npu_device *device) {
    npu_status status = device->vote || !device->has_fastrpc ? NPU_OK : vote(device);
    if (status && !device->warned.of_power) npu_note("warning: %s, so the NPU may run slowly.", status->message);
    device->warned.of_power |= status != NPU_OK;
}

void power_release(npu_device *device) {
    if (device->vote && !device->is_forked) device->vote->destroy_voter(device->voter);
    device->vote = NULL;
}
