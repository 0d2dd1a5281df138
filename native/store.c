#include "store.h"

#include <stdlib.h>

#include "cache.h"
#include "platform.h"

enum { MOST_RESIDENT = 1024 };

typedef struct {
    npu_digest key;
    npu_executable *executable;
    const void *owner;
    uint64_t used;
} resident;

static resident residents[MOST_RESIDENT];
static size_t count;
static uint64_t clock;

npu_executable *store_find(npu_digest key) {
    for (size_t i = 0; i < count; i++) {
        if (!npu_same(residents[i].key, key)) continue;
        residents[i].used = ++clock;
        return residents[i].executable;
    }
    return NULL;
}

static void drop_at(size_t index) {
    executable_free(residents[index].executable);
    residents[index] = residents[--count];
}

void store_drop(const void *owner) {
    for (size_t i = count; i-- > 0;)
        if (!owner || residents[i].owner == owner) drop_at(i);
}

static void make_room(size_t wanted) {
    while (count) {
        size_t total = wanted, oldest = 0;
        for (size_t i = 0; i < count; i++) {
            total += residents[i].executable->size;
            if (residents[i].used < residents[oldest].used) oldest = i;
        }
        if (count < MOST_RESIDENT && total <= settings.resident_mb << 20) return;
        drop_at(oldest);
    }
}

static npu_status load(const npu_device *device, npu_bytes compiled, npu_executable **executable) {
    make_room(compiled.size);
    return executable_load(device, compiled, executable);
}

static bool from_disk(const npu_device *device, npu_digest key, npu_executable **executable) {
    cache_entry entry;
    if (!cache_open(key, &entry)) return false;
    npu_status status = load(device, entry.content, executable);
    cache_close(&entry);
    if (status) npu_note("a cached graph is of no use: %s. Compiling it again.", status);
    npu_counters.loads += !status && (*executable)->graph;
    return !status;
}

static npu_status from_compiler(const npu_device *device, npu_digest key, const npu_request *request,
                                npu_executable **executable) {
    npu_bytes compiled;
    npu_status status = worker_compile(device, request, &compiled);
    if (!status && (status = load(device, compiled, executable)))
        status = npu_fail("a graph compiled, but %s. Offload fewer layers, or use a smaller batch.", status);
    if (!status) {
        npu_counters.compiles += (*executable)->graph != NULL;
        cache_store(device, key, compiled);
    }
    free((void *)compiled.data);
    return status;
}

npu_status store_fetch(const npu_device *device, npu_digest key, const npu_request *request,
                       const void *owner, npu_executable **executable) {
    if ((*executable = store_find(key))) return NPU_OK;
    uint64_t start = os_now_us() - npu_counters.compile_us;
    npu_status status = NPU_OK;
    if (!from_disk(device, key, executable)) status = from_compiler(device, key, request, executable);
    if (!status) residents[count++] = (resident){key, *executable, owner, ++clock};
    npu_counters.load_us += os_now_us() - npu_counters.compile_us - start;
    return status;
}
