// A stand-in for rules that only a device enforces. It wraps the library that STANDIN_INNER_QNN names.
//
// - A process crashes if it exits with a handle that has not been freed, or frees them out of order.
// - With STANDIN_SESSIONS, only so many processes can open the NPU at once. Each locks a byte of the file that
//   STANDIN_EVENTS names, which also gets a line for each event below.
// - With STANDIN_NO_SKELETON, the NPU opens with the errors that QNN logs on Windows as it turns to the driver's QNN.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TABLE = 5, SLOTS = 64, NO_TRANSPORT = 14001, CONTROL_LATENCY = 2 };
enum { BACKEND_FREE = 8, CONTEXT_FROM_BINARY = 13, CONTEXT_FREE = 14, EXECUTE = 21, LOG_CREATE = 25, LOG_FREE = 27 };
enum { INFRASTRUCTURE = 39, DEVICE_CREATE = 40, DEVICE_FREE = 43 };

typedef uint64_t (*function)(void *, void *, void *, void *, void *, void *, void *);

static function inner[SLOTS], inner_vote;
static void (*log_callback)(const char *, int, uint64_t, va_list);
static long contexts;
static int has_device, has_backend, has_log, events = -1;

static void require(int holds, const char *violation) {
    if (holds) return;
    fprintf(stderr, "stand-in: %s\n", violation);
    abort();
}

static void at_exit(void) { require(!has_device && !has_backend && !has_log, "a handle outlives QNN"); }

static void log_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_callback(format, 1, 0, arguments);
    va_end(arguments);
}

static int take_session(void) {
    const char *most = getenv("STANDIN_SESSIONS");
    for (long i = 0; most && i < atol(most); i++)
        if (!fcntl(events, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = i, .l_len = 1})) return 1;
    return !most;
}

static uint64_t log_create(void *callback, void *level, void *log) {
    log_callback = callback;
    return inner[LOG_CREATE](callback, level, log, 0, 0, 0, 0);
}

static uint64_t device_create(void *log, void *options, void *device) {
    if (!take_session()) {
        dprintf(events, "no session\n");
        return NO_TRANSPORT;
    }
    if (getenv("STANDIN_NO_SKELETON"))
        log_error("DspTransport.openSession qnn_open failed, 0x%x, prio %d", 0x80000406, 100);
    has_device = has_backend = has_log = 1;
    atexit(at_exit);
    return inner[DEVICE_CREATE](log, options, device, 0, 0, 0, 0);
}

static uint64_t context_from_binary(void *a, void *b, void *c, void *d, void *e, void *f, void *g) {
    require(has_device, "a context on a device that was freed");
    uint64_t error = inner[CONTEXT_FROM_BINARY](a, b, c, d, e, f, g);
    if (!error) contexts++;
    return error;
}

// A library's static objects may be made as late as this, and are then the first to be destroyed.
static uint64_t execute(void *a, void *b, void *c, void *d, void *e, void *f, void *g) {
    static int has_run;
    if (!has_run) atexit(at_exit);
    has_run = 1;
    return inner[EXECUTE](a, b, c, d, e, f, g);
}

static uint64_t context_free(void *context, void *profile) {
    contexts--;
    return inner[CONTEXT_FREE](context, profile, 0, 0, 0, 0, 0);
}

static uint64_t free_one(int slot, void *handle, int *is_alive, const char *name) {
    *is_alive = 0;
    uint64_t error = inner[slot](handle, 0, 0, 0, 0, 0, 0);
    dprintf(events, "%s %u\n", name, (unsigned)error);
    return error;
}

static uint64_t device_free(void *device) {
    require(!contexts, "a device freed before its contexts");
    return free_one(DEVICE_FREE, device, &has_device, "deviceFree");
}

static uint64_t backend_free(void *backend) {
    require(!has_device, "a backend freed before its device");
    return free_one(BACKEND_FREE, backend, &has_backend, "backendFree");
}

static uint64_t log_free(void *log) {
    require(!has_backend, "a log freed before its backend");
    return free_one(LOG_FREE, log, &has_log, "logFree");
}

static uint64_t vote(void *voter, const uint32_t **options) {
    uint64_t error = inner_vote(voter, options, 0, 0, 0, 0, 0);
    for (; !error && *options; options++)
        if ((*options)[0] == CONTROL_LATENCY) dprintf(events, "latency %u\n", (*options)[1]);
    return error;
}

static uint64_t infrastructure(void **found) {
    static void *ours[5];
    uint64_t error = inner[INFRASTRUCTURE](found, 0, 0, 0, 0, 0, 0);
    if (error) return error;
    memcpy(ours, *found, sizeof ours);
    inner_vote = ours[3];
    ours[3] = vote;
    *found = ours;
    return 0;
}

uint64_t QnnInterface_getProviders(void ***providers, uint32_t *count) {
    static void *provider[TABLE + SLOTS], *list[] = {provider};
    uint64_t (*get)(void ***, uint32_t *) = dlsym(dlopen(getenv("STANDIN_INNER_QNN"), RTLD_NOW), __func__);
    if (get(providers, count)) return 1;
    if (events < 0) events = open(getenv("STANDIN_EVENTS"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    memcpy(provider, **providers, sizeof provider);
    void **table = provider + TABLE;
    memcpy(inner, table, sizeof inner);
    table[BACKEND_FREE] = backend_free;
    table[CONTEXT_FROM_BINARY] = context_from_binary;
    table[CONTEXT_FREE] = context_free;
    table[EXECUTE] = execute;
    table[LOG_CREATE] = log_create;
    table[LOG_FREE] = log_free;
    table[INFRASTRUCTURE] = infrastructure;
    table[DEVICE_CREATE] = device_create;
    table[DEVICE_FREE] = device_free;
    *providers = list;
    return 0;
}
