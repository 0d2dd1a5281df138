#include "qnn/emulator.h"

#include <stdlib.h>
#include <string.h>

#include "os/os.h"

// ggml_npu/emulator/server.py is the other side of these.
enum { LOAD = 1, RUN, FREE };

typedef struct {
    uint64_t kind, context;
    char graph[32];
    uint64_t size;
} request;

typedef struct {
    uint64_t failed, size;
} reply;

enum { FAILED = 1000 }; // QNN's least specific error

typedef struct graph {
    request run;
    struct graph *next;
} graph;

typedef struct {
    uint64_t id;
    graph *graphs;
} context;

// Like a library of QNN's, the table has one state in a process.
static struct {
    const char *python;
    qnn_log_callback log;
    os_mutex lock;
    os_child child;
    uint64_t last_context;
    uint64_t last_lost; // contexts up to this one were in a process that has ended
} emulator;

NPU_PRINTF(2) static qnn_error fail(qnn_error error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    emulator.log(format, QNN_LOG_ERRORS, 0, arguments);
    va_end(arguments);
    return error;
}

// To the executor this is a restart of the NPU, after which it loads its contexts again.
static qnn_error lose_child(void) {
    char fate[256] = "";
    os_stop(&emulator.child, fate, sizeof fate);
    emulator.last_lost = emulator.last_context;
    return fail(QNN_RESTARTED, "the emulator's process ended with %s", fate);
}

static bool send_all(const void *data, size_t size) {
    size_t done = 0;
    os_transfer state = OS_WAITING;
    while (state == OS_WAITING) state = os_send(&emulator.child, data, size, &done);
    return state == OS_DONE;
}

static bool receive_all(void *data, size_t size) {
    size_t done = 0;
    os_transfer state = OS_WAITING;
    while (state == OS_WAITING) state = os_receive(&emulator.child, data, size, &done);
    return state == OS_DONE;
}

static qnn_error receive_failure(uint64_t size) {
    char *message = calloc(size + 1, 1);
    qnn_error error = message && receive_all(message, size) ? fail(FAILED, "%s", message) : lose_child();
    free(message);
    return error;
}

static qnn_error receive_outputs(const qnn_tensor *outputs, uint32_t count) {
    reply answer;
    if (!receive_all(&answer, sizeof answer)) return lose_child();
    if (answer.failed) return receive_failure(answer.size);
    uint64_t expected = 0;
    for (uint32_t i = 0; i < count; i++) expected += outputs[i].memory_size;
    if (answer.size != expected) return lose_child();
    for (uint32_t i = 0; i < count; i++) {
        if (!receive_all(outputs[i].memory, outputs[i].memory_size)) return lose_child();
    }
    return 0;
}

static qnn_error load(const void *binary, uint64_t size, uint64_t *id) {
    if (!emulator.child.id) {
        const char *arguments[] = {emulator.python, "-P", "-m", "ggml_npu.emulator", NULL};
        npu_status status = os_spawn(arguments, &emulator.child);
        if (status) return fail(FAILED, "cannot start %s: %s. Check GGML_NPU_PYTHON", emulator.python, status->message);
    }
    *id = ++emulator.last_context;
    request asked = {.kind = LOAD, .context = *id, .size = size};
    if (!send_all(&asked, sizeof asked) || !send_all(binary, size)) return lose_child();
    return receive_outputs(NULL, 0);
}

// An exchange about a context that has been loaded.
static qnn_error exchange(request asked, const qnn_tensor *inputs, uint32_t input_count, const qnn_tensor *outputs,
                          uint32_t output_count) {
    if (asked.context <= emulator.last_lost) return QNN_RESTARTED;
    for (uint32_t i = 0; i < input_count; i++) asked.size += inputs[i].memory_size;
    if (!send_all(&asked, sizeof asked)) return lose_child();
    for (uint32_t i = 0; i < input_count; i++) {
        if (!send_all(inputs[i].memory, inputs[i].memory_size)) return lose_child();
    }
    return receive_outputs(outputs, output_count);
}

// The table

static qnn_error log_create(qnn_log_callback callback, int level, void **log) {
    (void)level;
    emulator.log = callback;
    *log = NULL;
    return 0;
}

static qnn_error context_from_binary(void *backend, void *device, const qnn_config **options, const void *binary,
                                     uint64_t size, void **handle, void *profile) {
    (void)backend;
    (void)device;
    (void)options;
    (void)profile;
    context *loaded = calloc(1, sizeof *loaded);
    if (!loaded) return QNN_NO_MEMORY;
    os_lock(&emulator.lock);
    qnn_error error = load(binary, size, &loaded->id);
    os_unlock(&emulator.lock);
    if (error) {
        free(loaded);
        return error;
    }
    *handle = loaded;
    return 0;
}

static qnn_error context_free(void *handle, void *profile) {
    (void)profile;
    context *loaded = handle;
    os_lock(&emulator.lock);
    qnn_error error = exchange((request){.kind = FREE, .context = loaded->id}, NULL, 0, NULL, 0);
    os_unlock(&emulator.lock);
    while (loaded->graphs) {
        graph *first = loaded->graphs;
        loaded->graphs = first->next;
        free(first);
    }
    free(loaded);
    return error;
}

static qnn_error graph_retrieve(void *handle, const char *name, void **found) {
    context *loaded = handle;
    graph *added = malloc(sizeof *added);
    if (!added) return QNN_NO_MEMORY;
    *added = (graph){.run = {.kind = RUN, .context = loaded->id}, .next = loaded->graphs};
    NPU_FORMAT(added->run.graph, "%s", name);
    loaded->graphs = added;
    *found = added;
    return 0;
}

static qnn_error graph_execute(void *handle, const qnn_tensor *inputs, uint32_t input_count, qnn_tensor *outputs,
                               uint32_t output_count, void *profile, void *signal) {
    (void)profile;
    (void)signal;
    const graph *found = handle;
    os_lock(&emulator.lock);
    qnn_error error = exchange(found->run, inputs, input_count, outputs, output_count);
    os_unlock(&emulator.lock);
    return error;
}

const qnn_provider *emulator_provider(const char *python) {
    static const qnn_provider provider = {
        .api_major = QNN_API_MAJOR,
        .log_create = log_create,
        .context_from_binary = context_from_binary,
        .context_free = context_free,
        .graph_retrieve = graph_retrieve,
        .graph_execute = graph_execute,
    };
    emulator.python = python;
    os_mutex_init(&emulator.lock);
    return &provider;
}
