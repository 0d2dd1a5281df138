// A failure may pass, as a moment of low memory does. So whatever failed is tried again: at once the first time, and
// then after ever longer pauses, so that a failure which lasts costs the tokens little.
#pragma once

#include "base/base.h"

typedef NPU_LIST(struct retry_failure) npu_failures;

// The key's last failure, until it is time to try again.
npu_status retry_pause(const npu_failures *failures, npu_digest key);
// Records how an attempt ended that took this long, and returns `status`.
npu_status retry_record(npu_failures *failures, npu_digest key, uint64_t took_us, npu_status status);
