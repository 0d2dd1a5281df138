// A stand-in for libascendcl.so, written from its documented behaviour and stricter than that.
// Device addresses cannot be read by the host, queued work happens only when its stream is
// synchronised, nothing else may touch that work's memory before then, and every breach of a rule
// counts as a violation.
//
// Its one kind of model computes scaled = image * weight[channel] + shift[channel], and the total
// of each image in the batch.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BAD_ARGUMENT = 100000, NOT_STARTED = 100001, STARTED_AGAIN = 100002, BAD_MODEL = 100013 };
enum { BAD_DEVICE = 107001, NO_CONTEXT = 107002, NO_MEMORY = 207001, INJECTED = 507899, BAD_BATCH = 145013 };
enum { DEVICES = 2, MOST = 1024, HEADER = 256, CHANNELS = 2, HEIGHT = 3, WIDTH = 4, PLANE = HEIGHT * WIDTH };
enum { ALIGNMENT = 64, PADDING = 32 };

typedef struct {
    uint32_t gear_count, gears[4]; // with no gears, the batch is 1
    uint32_t format, needs_work, varies_in_height;
    float weights[CHANNELS];
} payload;

typedef enum { FREE, CONTEXT, STREAM, MEMORY, MODEL, DESCRIPTION, DATASET, BUFFER } kind;

typedef struct object {
    kind kind;
    struct object *context;
    int device;                          // of a context
    char *address, *bytes;               // of memory; a buffer has the address alone
    size_t size;                         // of those, or how many parts a dataset has
    struct object *parts[3];             // a dataset's buffers; a model's memory
    payload model;                       // of a model or a description
    struct object *described;            // the model of a description, or that last ran on a dataset
    uint64_t batch;
} object;

typedef struct {
    char name[128];
    size_t count;
    int64_t dims[128];
} io_dims;

typedef struct {
    size_t count;
    uint64_t sizes[128];
} batches;

typedef struct {
    const char *start;
    size_t size;
    int written;
} range;

// Queued work: a model's run, or else a copy from ranges[1] to ranges[0], or else a fill.
typedef struct task {
    struct task *next;
    object *stream, *model, *inputs, *outputs;
    range ranges[5];
    int value;
} task;

static object objects[MOST];
static task *queued; // in order, for all streams
static pid_t started_in;
static int device_uses[DEVICES];
static _Thread_local object *current;
static _Thread_local const char *message;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// For the tests. `standin_countdown` makes that call from now fail, of those that can.
long standin_violations, standin_inits, standin_allocations, standin_countdown, standin_on_device;
long standin_host_copies, standin_device_copies, standin_queued, standin_runs, standin_streams;
int (*standin_during_run)(void); // called as the device would run a model; not zero fails the run

long standin_leaks(void) {
    long count = device_uses[0] + device_uses[1];
    for (int i = 0; i < MOST; i++) count += objects[i].kind != FREE;
    return count;
}

__attribute__((destructor)) static void report_at_exit(void) {
    if (getenv("STANDIN_REPORT"))
        fprintf(stderr, "ACL stand-in: %ld runs, %ld violations, %ld leaks\n", standin_runs, standin_violations, standin_leaks());
}

static int violation(int code, const char *why) {
    fprintf(stderr, "ACL stand-in: %s\n", message = why);
    standin_violations++;
    return code;
}

static void unlock(int *held) { (void)held, pthread_mutex_unlock(&mutex); }

#define LOCK __attribute__((cleanup(unlock), unused)) int held = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, why) if (!(condition)) return violation(BAD_ARGUMENT, why)
#define STARTED LOCK; if (started_in != getpid()) return violation(NOT_STARTED, "not initialised, or in a fork")
#define IN_CONTEXT STARTED; if (!is(current, CONTEXT)) return violation(NO_CONTEXT, "no current context")
#define MAY_FAIL(result) if (standin_countdown && !--standin_countdown) return message = "injected", result

static int is(const object *item, kind wanted) {
    return item >= objects && item < objects + MOST && item->kind == wanted;
}

static int is_ours(const object *item, kind wanted) { return is(item, wanted) && item->context == current; }

// Slots are taken in turn, so that a stale handle does not soon become a live one.
static object *make(kind wanted) {
    static int next;
    for (int tried = 0; objects[next = (next + 1) % MOST].kind != FREE; tried++)
        if (tried == MOST) abort();
    objects[next] = (object){.kind = wanted, .context = current};
    return &objects[next];
}

static int context_holds(const object *context, kind wanted) {
    for (int i = 0; i < MOST; i++)
        if (objects[i].kind == wanted && objects[i].context == context) return 1;
    return 0;
}

static object *memory_at(const void *address) {
    for (object *each = objects; each < objects + MOST; each++)
        if (each->kind == MEMORY && (uintptr_t)address - (uintptr_t)each->address < each->size) return each;
    return NULL;
}

// The bytes behind a range of device addresses, or NULL.
static void *on_device(const void *address, size_t size) {
    const object *memory = memory_at(address);
    size_t offset = memory ? (size_t)((const char *)address - memory->address) : 0;
    return is_ours(memory, MEMORY) && size <= memory->size - offset ? memory->bytes + offset : NULL;
}

static size_t padded(size_t size) { return (size + PADDING - 1) / PADDING * PADDING + PADDING; }

// Whether work that is queued, on any stream but `ordered`, must end before this use of a range.
static int is_busy(range use, const object *ordered) {
    for (const task *each = queued; each; each = each->next)
        for (const range *its = each->ranges; each->stream != ordered && its < each->ranges + 5; its++)
            if ((use.written || its->written) && use.start < its->start + its->size && its->start < use.start + use.size)
                return 1;
    return 0;
}

static int is_queued(const object *item) {
    for (const task *each = queued; each; each = each->next)
        if (item == each->stream || item == each->model || item == each->inputs || item == each->outputs) return 1;
    return 0;
}

static int enqueue(task work) {
    REQUIRE(is_ours(work.stream, STREAM), "another context's stream");
    for (const range *use = work.ranges; use < work.ranges + 5; use++)
        REQUIRE(!is_busy(*use, work.stream), "memory used before another stream was synchronised");
    task **end = &queued;
    for (; *end; end = &(*end)->next)
        REQUIRE(!work.model || (*end)->model != work.model || (*end)->stream == work.stream, "a model on two streams at once");
    *end = memcpy(malloc(sizeof work), &work, sizeof work);
    return standin_queued++, 0;
}

// The process, devices, contexts and streams

int aclInit(const char *configuration) {
    LOCK;
    REQUIRE(!configuration, "no such configuration");
    if (getenv("STANDIN_NO_DRIVER")) return 507008;
    if (!standin_inits) started_in = getpid();
    return standin_inits++ ? STARTED_AGAIN : 0;
}

int aclFinalize(void) { return violation(0, "finalising ends ACL for all of its users"); }
const char *aclGetRecentErrMsg(void) { return message; }
int aclrtGetDeviceCount(uint32_t *count) { STARTED; return *count = DEVICES, 0; }
int aclrtGetRunMode(int *mode) { STARTED; MAY_FAIL(INJECTED); return *mode = !standin_on_device, 0; }

int aclrtSetDevice(int device) {
    STARTED;
    MAY_FAIL(INJECTED);
    if (device < 0 || device >= DEVICES) return BAD_DEVICE;
    return device_uses[device]++, 0;
}

int aclrtResetDevice(int device) {
    STARTED;
    REQUIRE(device >= 0 && device < DEVICES && device_uses[device], "a reset without its SetDevice");
    int contexts = 0;
    for (int i = 0; i < MOST; i++) contexts += objects[i].kind == CONTEXT && objects[i].device == device;
    REQUIRE(contexts < device_uses[device], "a device reset before its context was destroyed");
    return device_uses[device]--, 0;
}

int aclrtCreateContext(object **context, int device) {
    STARTED;
    MAY_FAIL(INJECTED);
    REQUIRE(device >= 0 && device < DEVICES && device_uses[device], "a context on a device that is not set");
    *context = current = make(CONTEXT);
    current->device = device;
    return 0;
}

int aclrtDestroyContext(object *context) {
    STARTED;
    REQUIRE(is(context, CONTEXT), "no such context");
    for (kind each = STREAM; each <= BUFFER; each++)
        REQUIRE(!context_holds(context, each), "a context destroyed before what it holds");
    return context->kind = FREE;
}

int aclrtGetCurrentContext(object **context) { STARTED; return is(current, CONTEXT) ? *context = current, 0 : NO_CONTEXT; }
int aclrtSetCurrentContext(object *context) { STARTED; REQUIRE(is(context, CONTEXT), "no such context"); return current = context, 0; }
int aclrtCreateStream(object **stream) { IN_CONTEXT; MAY_FAIL(INJECTED); return standin_streams++, *stream = make(STREAM), 0; }

int aclrtDestroyStream(object *stream) {
    IN_CONTEXT;
    REQUIRE(is_ours(stream, STREAM) && !is_queued(stream), "a busy stream, or another context's");
    return stream->kind = FREE;
}

// Memory

int aclrtMalloc(void **address, size_t size, int policy) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    REQUIRE(size && policy >= 0 && policy <= 5, "allocating nothing, or by an unknown policy");
    if (size >> 32) return NO_MEMORY;
    object *memory = make(MEMORY);
    *address = memory->address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memory->bytes = memset(malloc(padded(size)), 0xA5, memory->size = size);
    return standin_allocations++, 0;
}

int aclrtFree(void *address) {
    IN_CONTEXT;
    object *memory = memory_at(address);
    REQUIRE(is_ours(memory, MEMORY) && memory->address == address, "freeing what this context did not allocate");
    REQUIRE(!is_busy((range){address, memory->size, 1}, NULL), "memory freed before its stream was synchronised");
    for (object *each = objects; each < objects + MOST; each++) {
        REQUIRE(each->kind != BUFFER || (size_t)(each->address - memory->address) >= memory->size, "memory freed before its buffer");
        REQUIRE(each->kind != MODEL || (each->parts[0] != memory && each->parts[1] != memory),
                "a loaded model's memory freed");
    }
    munmap(address, memory->size);
    free(memory->bytes);
    return memory->kind = FREE;
}

static int is_apart(const char *a, const char *b, size_t size) { return a + size <= b || b + size <= a; }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t count, int direction) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    int to_device = !!memory_at(to), from_device = !!memory_at(from);
    REQUIRE(direction == (standin_on_device ? 3 : to_device + 2 * from_device), "the wrong direction");
    void *target = to_device ? on_device(to, room) : to;
    const void *source = from_device ? on_device(from, count) : from;
    REQUIRE(count <= room && target && source, "a copy out of bounds");
    REQUIRE(!is_busy((range){to, count, 1}, NULL) && !is_busy((range){from, count, 0}, NULL),
            "memory copied before its stream was synchronised");
    REQUIRE(is_apart(to, from, count), "a copy onto itself");
    ++*(to_device && from_device ? &standin_device_copies : &standin_host_copies);
    return memcpy(target, source, count), 0;
}

// There is no aclrtMallocHost here, so no host memory may be queued.
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t count, int direction, object *stream) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    REQUIRE(direction == 3 && count <= room && on_device(to, room) && on_device(from, count), "a queued copy outside this device's memory");
    REQUIRE(((uintptr_t)to | (uintptr_t)from) % ALIGNMENT == 0, "a queued copy that is not aligned");
    REQUIRE(is_apart(to, from, count), "a copy onto itself");
    return standin_device_copies++, enqueue((task){.stream = stream, .ranges = {{to, count, 1}, {from, count, 0}}});
}

int aclrtMemset(void *to, size_t room, int32_t value, size_t count) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    REQUIRE(count && count <= room && on_device(to, room), "a fill out of bounds");
    REQUIRE(!is_busy((range){to, count, 1}, NULL), "memory filled before its stream was synchronised");
    return memset(on_device(to, room), value, count), 0;
}

int aclrtMemsetAsync(void *to, size_t room, int32_t value, size_t count, object *stream) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    REQUIRE(count && count <= room && on_device(to, room), "a fill out of bounds");
    return enqueue((task){.stream = stream, .ranges = {{to, count, 1}}, .value = value});
}

// Models

static size_t largest(const payload *model) { return model->gear_count ? model->gears[model->gear_count - 1] : 1; }
static size_t work_size(const payload *model) { return model->needs_work ? largest(model) * sizeof(double) : 0; }

static int parse(const char *data, size_t size, payload *model) {
    REQUIRE(!!memory_at(data) == !!standin_on_device, "the model's bytes are on the wrong side");
    if (standin_on_device) data = on_device(data, size);
    if (!data || size != HEADER + sizeof *model || (memcmp(data, "IMOD", 4) && memcmp(data, "OM2!", 4)))
        return message = "not a model", BAD_MODEL;
    return memcpy(model, data + HEADER, sizeof *model), 0;
}

int aclmdlQuerySizeFromMem(const void *data, size_t size, size_t *work, size_t *weights) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    payload model;
    int error = parse(data, size, &model);
    if (!error) *work = work_size(&model), *weights = sizeof model.weights;
    return error;
}

int aclmdlLoadFromMemWithMem(const void *data, size_t size, uint32_t *id, void *work, size_t work_room,
                             void *weights, size_t weight_room) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    payload about;
    int error = parse(data, size, &about);
    if (error) return error;
    REQUIRE(work_room >= work_size(&about) && (work_room ? !!on_device(work, work_room) : !work), "bad work memory");
    REQUIRE(weight_room >= sizeof about.weights && on_device(weights, weight_room), "bad weight memory");
    object *model = make(MODEL);
    model->model = about, model->parts[0] = memory_at(work), model->parts[1] = memory_at(weights);
    memcpy(model->parts[1]->bytes, about.weights, sizeof about.weights);
    return *id = (uint32_t)(model - objects), 0;
}

#define MODEL_OF(id) object *model = objects + (id) % MOST; REQUIRE(is_ours(model, MODEL), "no such model in this context")

int aclmdlUnload(uint32_t id) {
    IN_CONTEXT;
    MODEL_OF(id);
    REQUIRE(!is_queued(model), "unloaded before its stream was synchronised");
    for (const object *each = objects; each < objects + MOST; each++)
        REQUIRE(each->kind != DATASET || each->described != model, "unloaded before its datasets went");
    return model->kind = FREE;
}

// Descriptions

void *aclmdlCreateDesc(void) { LOCK; MAY_FAIL(NULL); return make(DESCRIPTION); }

int aclmdlDestroyDesc(object *description) {
    IN_CONTEXT;
    REQUIRE(is(description, DESCRIPTION) && !is(description->described, MODEL), "a loaded model's description");
    return description->kind = FREE;
}

int aclmdlGetDesc(object *description, uint32_t id) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    MODEL_OF(id);
    REQUIRE(is(description, DESCRIPTION), "no such description");
    return description->model = model->model, description->described = model, 0;
}

enum { IMAGE, SHIFT, GEAR, SCALED, TOTAL, NO_PORT };
static const struct {
    const char *name;
    int type;
    size_t size; // for a batch of one
} PORTS[] = {
    {"image", 0, 4 * CHANNELS * PLANE}, {"shift", 3, 4 * CHANNELS}, {"ascend_mbatch_shape_data", 9, 8},
    {"scaled", 0, 4 * CHANNELS * PLANE}, {"sum/total:0", 11, 8},    {"", -1, 0},
};

static int is_image(int port) { return port == IMAGE || port == SCALED; }
static int is_batched(int port) { return is_image(port) || port == TOTAL; }
static size_t size_at(size_t batch, int port) { return PORTS[port].size * (is_batched(port) ? batch : 1); }
static size_t size_of(const object *of, int port) { return size_at(largest(&of->model), port); }

static int dims_of(const object *of, int port, int64_t batch, io_dims *out) {
    LOCK;
    MAY_FAIL(INJECTED);
    REQUIRE(port != NO_PORT, "no such input or output");
    int64_t height = of->model.varies_in_height ? -1 : HEIGHT;
    if (!is_image(port)) *out = (io_dims){.count = 1, .dims = {port == TOTAL ? batch : port == SHIFT ? CHANNELS : 1}};
    else if (of->model.format) *out = (io_dims){.count = 4, .dims = {batch, height, WIDTH, CHANNELS}};
    else *out = (io_dims){.count = 4, .dims = {batch, CHANNELS, height, WIDTH}};
    return strcpy(out->name, "acl_modelId_1_replaced"), 0;
}

size_t aclmdlGetNumInputs(const object *of) { return of->model.gear_count ? 3 : 2; }
size_t aclmdlGetNumOutputs(const object *of) { return (void)of, 2; }

#define SIDE(Side, first)                                                                                       \
    static int Side(const object *of, size_t i) { return i < aclmdlGetNum##Side##s(of) ? first + (int)i : NO_PORT; } \
    size_t aclmdlGet##Side##SizeByIndex(const object *of, size_t i) { return size_of(of, Side(of, i)); }       \
    const char *aclmdlGet##Side##NameByIndex(const object *of, size_t i) { return PORTS[Side(of, i)].name; }    \
    int aclmdlGet##Side##DataType(const object *of, size_t i) { return PORTS[Side(of, i)].type; }               \
    int aclmdlGet##Side##Format(const object *of, size_t i) { return is_image(Side(of, i)) ? (int)of->model.format : 2; } \
    int aclmdlGet##Side##Dims(const object *of, size_t i, io_dims *out) { return dims_of(of, Side(of, i), of->model.gear_count ? -1 : 1, out); }
SIDE(Input, IMAGE)
SIDE(Output, SCALED)

int aclmdlGetCurOutputDims(const object *of, size_t index, io_dims *out) {
    return dims_of(of, Output(of, index), of->model.gear_count ? (int64_t)of->described->batch : 1, out);
}

int aclmdlGetDynamicBatch(const object *of, batches *out) {
    for (out->count = 0; out->count < of->model.gear_count; out->count++) out->sizes[out->count] = of->model.gears[out->count];
    return 0;
}

// Datasets

void *aclmdlCreateDataset(void) { LOCK; MAY_FAIL(NULL); return make(DATASET); }
int aclmdlDestroyDataset(object *dataset) { IN_CONTEXT; REQUIRE(is_ours(dataset, DATASET) && !is_queued(dataset), "no such dataset, or a busy one"); return dataset->kind = FREE; }
int aclDestroyDataBuffer(object *buffer) { IN_CONTEXT; REQUIRE(is_ours(buffer, BUFFER), "no such buffer"); return buffer->kind = FREE; }

void *aclCreateDataBuffer(void *address, size_t size) {
    LOCK;
    MAY_FAIL(NULL);
    if (!on_device(address, size)) return violation(0, "a buffer outside device memory"), NULL;
    object *buffer = make(BUFFER);
    return buffer->address = address, buffer->size = size, buffer;
}

int aclmdlAddDatasetBuffer(object *dataset, object *buffer) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    REQUIRE(is_ours(dataset, DATASET) && is_ours(buffer, BUFFER) && dataset->size < 3, "cannot add this buffer");
    return dataset->parts[dataset->size++] = buffer, 0;
}

// Running

static void *bytes_of(const object *dataset, size_t index) { return on_device(dataset->parts[index]->address, 1); }

static int holds(const object *dataset, size_t batch, int first, size_t count) {
    if (!is_ours(dataset, DATASET) || dataset->size != count) return 0;
    for (size_t i = 0; i < count; i++) {
        const object *buffer = dataset->parts[i];
        if (!is(buffer, BUFFER) || buffer->size < size_at(batch, first + (int)i)) return 0;
        if ((uintptr_t)buffer->address % ALIGNMENT) return 0;
    }
    return 1;
}

int aclmdlSetDynamicBatchSize(uint32_t id, object *inputs, size_t index, uint64_t batch) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    MODEL_OF(id);
    REQUIRE(index == GEAR && holds(inputs, 1, IMAGE, 3), "not the input that holds the batch size");
    REQUIRE(!is_queued(model), "a batch size set before the model's stream was synchronised");
    for (uint32_t i = 0; i < model->model.gear_count; i++)
        if (model->model.gears[i] == batch) return *(uint64_t *)bytes_of(inputs, GEAR) = model->batch = batch, 0;
    return violation(BAD_BATCH, "not one of the model's batch sizes");
}

int aclmdlExecuteAsync(uint32_t id, object *inputs, object *outputs, object *stream) {
    IN_CONTEXT;
    MAY_FAIL(INJECTED);
    MODEL_OF(id);
    size_t batch = model->model.gear_count ? model->batch : 1;
    REQUIRE(batch, "no batch size was set");
    REQUIRE(holds(inputs, batch, IMAGE, aclmdlGetNumInputs(model)) && holds(outputs, batch, SCALED, 2),
            "datasets that do not match the model");
    task work = {.stream = stream, .model = model, .inputs = inputs, .outputs = outputs};
    for (size_t i = 0; i < inputs->size; i++)
        work.ranges[2 + i] = (range){inputs->parts[i]->address, size_at(batch, IMAGE + (int)i), 0};
    for (int i = 0; i < 2; i++) work.ranges[i] = (range){outputs->parts[i]->address, size_at(batch, SCALED + i), 1};
    for (const range *output = work.ranges; output < work.ranges + 2; output++)
        for (const range *other = output + 1; other < work.ranges + 5; other++)
            REQUIRE(output->start + output->size <= other->start || other->start + other->size <= output->start,
                    "an output over another buffer");
    return inputs->described = outputs->described = model, enqueue(work);
}

static void compute(const object *model, const object *inputs, const object *outputs) {
    const float *image = bytes_of(inputs, 0), *weights = (float *)model->parts[1]->bytes;
    const int32_t *shift = bytes_of(inputs, 1);
    float *scaled = bytes_of(outputs, 0);
    double *totals = model->parts[0] ? (void *)model->parts[0]->bytes : bytes_of(outputs, 1);
    uint64_t batch = model->model.gear_count ? *(uint64_t *)bytes_of(inputs, GEAR) : 1;
    // An operator may write into the padding that every buffer is meant to have.
    for (int i = 0; i < 2; i++) memset(bytes_of(outputs, i), 0xEE, padded(size_at(batch, SCALED + i)));
    memset(totals, 0, batch * sizeof *totals);
    for (size_t i = 0; i < batch * CHANNELS * PLANE; i++) {
        size_t channel = (model->model.format ? i : i / PLANE) % CHANNELS;
        totals[i / (CHANNELS * PLANE)] += scaled[i] = image[i] * weights[channel] + (float)shift[channel];
    }
    memmove(bytes_of(outputs, 1), totals, batch * sizeof *totals);
    standin_runs++;
}

static int perform(const task *work) {
    MAY_FAIL(INJECTED);
    const range *to = &work->ranges[0], *from = &work->ranges[1];
    if (!work->model && from->size) return memcpy(on_device(to->start, to->size), on_device(from->start, to->size), to->size), 0;
    if (!work->model) return memset(on_device(to->start, to->size), work->value, to->size), 0;
    int (*hook)(void) = standin_during_run;
    pthread_mutex_unlock(&mutex);
    int failed = hook && hook();
    pthread_mutex_lock(&mutex);
    return failed ? (message = "injected", INJECTED) : (compute(work->model, work->inputs, work->outputs), 0);
}

// As on a real stream, a failure does not stop the tasks after it.
int aclrtSynchronizeStream(object *stream) {
    IN_CONTEXT;
    REQUIRE(is_ours(stream, STREAM), "another context's stream");
    int error = 0;
    while (is_queued(stream)) {
        task *work = queued, **link = &queued;
        while (work->stream != stream) work = work->next;
        int status = perform(work);
        error = error ? error : status;
        while (*link != work) link = &(*link)->next;
        *link = work->next;
        free(work);
    }
    return error;
}
