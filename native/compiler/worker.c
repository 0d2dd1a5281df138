#include "compiler/worker.h"

#include <stdlib.h>
#include <string.h>

#include "build_id.h"

// Python and Qualcomm's compiler keep the memory that a large graph took, so their process ends after one.
#define LARGE_EXCHANGE ((size_t)32 << 20)
#define LARGE_PLAN ((size_t)2 << 20)
#define SMALLER "Free some memory, set GGML_NPU_JOBS to 1, or lower GGML_NPU_CONTEXT_MB to compile in smaller shards."

typedef struct {
    const npu_settings *settings;
    npu_question question;
    os_child child;
    uint64_t start;
    size_t moved;
    bool has_died;
} exchange;

void workers_stop(npu_workers *workers) {
    for (size_t i = 0; i < NPU_COUNT(workers->idle); i++) {
        os_stop(&workers->idle[i], NULL, 0);
        os_stop(&workers->idle_yielding[i], NULL, 0);
    }
}

static npu_status spawn(const npu_settings *settings, const npu_device *device, bool yields, os_child *child) {
    char options[14][NPU_PATH_MAX + 16];
    NPU_FORMAT(options[0], "--plugin=%s/%d", NPU_VERSION, WIRE_VERSION);
    NPU_FORMAT(options[1], "--device=%s", device->name);
    NPU_FORMAT(options[2], "--library=%s", device->library);
    NPU_FORMAT(options[3], "--soc=%u", device->soc);
    NPU_FORMAT(options[4], "--vtcm-mb=%u", device->vtcm_mb);
    NPU_FORMAT(options[5], "--weights=%s", settings_weights(settings));
    NPU_FORMAT(options[6], "--cpu-ops=%s", settings->cpu_ops);
    NPU_FORMAT(options[7], "--context-mb=%zu", settings->context_mb);
    NPU_FORMAT(options[8], "--cache=%s", settings->cache);
    NPU_FORMAT(options[9], "--cache-mb=%zu", settings->cache_mb);
    NPU_FORMAT(options[10], "--ranges=%s", settings->ranges);
    NPU_FORMAT(options[11], "--yields=%s", yields ? "1" : "0");
    NPU_FORMAT(options[12], "--scales=%s", settings->keeps_scales_positive ? "positive" : "auto");
    NPU_FORMAT(options[13], "--job-mb=%zu", settings->job_mb);
    const char *arguments[5 + NPU_COUNT(options)] = {settings->python, "-P", "-m", "ggml_npu.compiler.worker"};
    for (size_t i = 0; i < NPU_COUNT(options); i++) arguments[4 + i] = options[i];
    npu_status status = os_spawn(arguments, child);
    if (!status) return NPU_OK;
    return npu_fail("cannot start the compiler with %s: %s. Set GGML_NPU_PYTHON to a Python that "
                    "has ggml-npu installed.", settings->python, status->message);
}

static npu_status died(exchange *e) {
    char fate[512];
    os_stop(&e->child, fate, sizeof fate);
    e->has_died = true;
    bool is_python = !strncmp(fate, "exit", strlen("exit")) && !strstr(fate, "emory") && !strstr(fate, "alloc") &&
                     !strstr(fate, "failed to map");
    if (is_python)
        return npu_fail("the compiler died (%s). Check that GGML_NPU_PYTHON names a Python that has ggml-npu "
                        "installed.", fate);
    return npu_fail("the compiler died (%s). Memory may have run out. " SMALLER, fate);
}

static npu_status keep_waiting(const exchange *e) {
    if (e->question.cancelled && *e->question.cancelled) return npu_fail("compiling was cancelled.");
    if ((os_now_us() - e->start) / 1000000 < e->settings->timeout_seconds) return NPU_OK;
    return npu_fail("the compiler gave no answer in %zu seconds. Raise GGML_NPU_TIMEOUT, or lower "
                    "GGML_NPU_CONTEXT_MB to compile in smaller shards.", e->settings->timeout_seconds);
}

static npu_status send_all(exchange *e, const void *data, size_t size) {
    size_t done = 0;
    os_transfer state;
    while ((state = os_send(&e->child, data, size, &done)) == OS_WAITING) NPU_TRY(keep_waiting(e));
    if (state != OS_DONE) return died(e);
    e->moved += size;
    return NPU_OK;
}

static npu_status receive_all(exchange *e, void *data, size_t size) {
    size_t done = 0;
    os_transfer state;
    while ((state = os_receive(&e->child, data, size, &done)) == OS_WAITING) NPU_TRY(keep_waiting(e));
    return state == OS_DONE ? NPU_OK : died(e);
}

static npu_status send_frame(exchange *e, uint64_t kind, npu_bytes body) {
    NPU_TRY(send_all(e, &(wire_frame){kind, body.size}, sizeof(wire_frame)));
    return send_all(e, body.data, body.size);
}

static npu_status nonsense(void) { return npu_fail("the compiler's reply makes no sense. Check GGML_NPU_PYTHON."); }

static npu_status send_weight(exchange *e, npu_bytes request) {
    const wire_constant *part = BYTES_TAKE(&request, 1, wire_constant);
    for (size_t i = 0; part && i < e->question.constant_count; i++) {
        const npu_constant *each = &e->question.constants[i];
        if (npu_same(each->digest, part->digest) && part->offset <= each->bytes.size &&
            part->size <= each->bytes.size - part->offset)
            return send_frame(e, FRAME_WEIGHT, (npu_bytes){(const char *)each->bytes.data + part->offset, part->size});
    }
    return nonsense();
}

// The answer has a zero after it, and room for the section that is added to a shard.
static npu_status converse(exchange *e, wire_frame *frame, npu_buffer *answer) {
    NPU_TRY(send_frame(e, e->question.kind, e->question.body));
    for (;;) {
        NPU_TRY(receive_all(e, frame, sizeof *frame));
        if (frame->kind < FRAME_RESULT || frame->kind > FRAME_WEIGHT || frame->size >= PTRDIFF_MAX) return nonsense();
        NPU_TRY(NPU_RESERVE(*answer, frame->size + 2 * sizeof(wire_model)));
        NPU_TRY(receive_all(e, answer->items, frame->size));
        answer->items[answer->count = frame->size] = '\0';
        if (frame->kind != FRAME_WEIGHT) return NPU_OK;
        NPU_TRY(send_weight(e, (npu_bytes){answer->items, answer->count}));
    }
}

static void swap_idle(npu_workers *workers, const npu_device *device, exchange *e) {
    os_child *slot = e->question.yields ? &workers->idle_yielding[device->kind] : &workers->idle[device->kind];
    os_lock(&workers->lock);
    os_child idle = *slot;
    *slot = e->child;
    e->child = idle;
    os_unlock(&workers->lock);
}

// An idle compiler is among the first that a system short of memory kills. Then nothing can be sent to it, unless
// it is still dying. But a job that kills its compiler is not repeated here, since that may take minutes.
static bool died_while_idle(const exchange *e) { return e->has_died && (!e->moved || e->question.kind != FRAME_COMPILE); }

static npu_status converse_with_any(npu_workers *workers, const npu_device *device, exchange *e, wire_frame *frame,
                                    npu_buffer *answer) {
    swap_idle(workers, device, e);
    if (e->child.id) {
        npu_status status = converse(e, frame, answer);
        if (!died_while_idle(e)) return status;
    }
    workers->runtime->compiler_starts++;
    NPU_TRY(spawn(e->settings, device, e->question.yields, &e->child));
    return converse(e, frame, answer);
}

static npu_status ask_once(npu_workers *workers, const npu_device *device, npu_question question, npu_buffer *answer,
                           bool *is_refusal) {
    exchange e = {&workers->runtime->settings, question, .start = os_now_us()};
    wire_frame frame = {0};
    *answer = (npu_buffer){0};
    npu_status status = converse_with_any(workers, device, &e, &frame, answer);
    bool is_large = e.moved > LARGE_EXCHANGE || answer->count > (question.kind == FRAME_PLAN ? LARGE_PLAN : LARGE_EXCHANGE);
    if (!status && !is_large) swap_idle(workers, device, &e);
    os_stop(&e.child, NULL, 0);

    if (is_refusal) *is_refusal = frame.kind == FRAME_REFUSAL;
    // Where no refusal is expected, it is of the user's settings.
    if (!status && frame.kind == FRAME_REFUSAL && !is_refusal && question.kind != FRAME_COMPILE)
        status = npu_fail_as(NPU_INVALID, "%s", answer->items);
    if (!status && (frame.kind == FRAME_ERROR || (frame.kind == FRAME_REFUSAL && !is_refusal)))
        status = answer->count ? npu_fail("%s", answer->items) : npu_fail_as(NPU_NO_MEMORY, "the compiler ran out of memory. " SMALLER);
    if (status) free(answer->items), *answer = (npu_buffer){0};
    return status;
}

// On a board each compiler opens a session on the NPU, and FastRPC has only a few.

static bool take_turn(npu_workers *workers, const _Atomic bool *cancelled) {
    os_lock(&workers->lock);
    while (workers->most_busy && workers->busy >= workers->most_busy && !(cancelled && *cancelled)) os_wait(&workers->lock);
    bool has_turn = !workers->most_busy || workers->busy < workers->most_busy;
    if (has_turn) workers->busy++;
    os_unlock(&workers->lock);
    return has_turn;
}

// Returns whether to ask again, among fewer compilers.
static bool end_turn(npu_workers *workers, bool lacked_session) {
    os_lock(&workers->lock);
    workers->busy--;
    bool asks_again = lacked_session && (workers->busy || workers->most_busy != 1);
    if (asks_again) workers->most_busy = workers->busy ? workers->busy : 1;
    os_wake(&workers->lock);
    os_unlock(&workers->lock);
    return asks_again;
}

npu_status worker_ask(npu_workers *workers, const npu_device *device, npu_question question, npu_buffer *answer,
                      bool *is_refusal) {
    *answer = (npu_buffer){0};
    while (take_turn(workers, question.cancelled)) {
        npu_status status = ask_once(workers, device, question, answer, is_refusal);
        bool lacked_session = status && device->has_fastrpc && strstr(status->message, "deviceCreate");
        if (!end_turn(workers, lacked_session)) return status;
    }
    return npu_fail("compiling was cancelled.");
}
