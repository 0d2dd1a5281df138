#include "compiler/retry.h"

#include "os/os.h"

enum { LEAST_PAUSE_US = 1000000, MOST_DOUBLINGS = 6 };

typedef struct retry_failure {
    npu_digest key;
    unsigned count;
    uint64_t retry_at;
    npu_error error;
} failure;

static failure *find(const npu_failures *failures, npu_digest key) {
    for (size_t i = 0; i < failures->count; i++)
        if (npu_same(failures->items[i].key, key)) return &failures->items[i];
    return NULL;
}

npu_status retry_pause(const npu_failures *failures, npu_digest key) {
    const failure *last = find(failures, key);
    if (!last || os_now_us() >= last->retry_at) return NPU_OK;
    return npu_fail_as(last->error.code, "%s", last->error.message);
}

static uint64_t pause_after(unsigned count, uint64_t took_us) {
    if (count == 1) return 0;
    uint64_t unit = took_us > LEAST_PAUSE_US ? took_us : LEAST_PAUSE_US;
    return unit << (count - 1 < MOST_DOUBLINGS ? count - 1 : MOST_DOUBLINGS);
}

npu_status retry_record(npu_failures *failures, npu_digest key, uint64_t took_us, npu_status status) {
    failure *last = find(failures, key);
    if (!status) {
        if (last) *last = failures->items[--failures->count];
        return NPU_OK;
    }
    if (!last) {
        NPU_TRY(NPU_RESERVE(*failures, failures->count + 1));
        last = &failures->items[failures->count++];
        *last = (failure){.key = key};
    }
    last->count++;
    last->retry_at = os_now_us() + pause_after(last->count, took_us);
    last->error = *status;
    return status;
}
