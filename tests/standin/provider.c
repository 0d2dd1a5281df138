// A stand-in for what QNN lacks on x86: shared memory, a chip to detect, spill-fill groups, protection
// domains and restarts. It wraps the real HTP library that STANDIN_REAL_QNN names, and all computing stays there.
//
// It reads QNN's structures by byte offset, so that it does not share a mistake with the plugin.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

#define AT(type, base, offset) (*(type *)((char *)(base) + (offset)))

enum { TENSOR_SIZE = 144, ROLE = 24, DATA_TYPE = 32, RANK = 80, DIMENSIONS = 88, MEMORY_TYPE = 96, MEMORY = 104, SIZE = 112 };
enum { DESCRIPTOR_SIZE = 48, TABLE = 40, SLOTS = 64, MOST = 8192 };
enum { INVALID_ARGUMENT = 8000, INVALID_HANDLE = 8001, ALREADY_REGISTERED = 8002, BAD_TENSOR = 6003 };
enum {
    CONTEXT_CREATE = 9, TENSOR_CREATE = 24,
    CONTEXT_FROM_BINARY = 13, CONTEXT_FREE = 14, FINALIZE = 19, GRAPH_RETRIEVE = 20, EXECUTE = 21,
    REGISTER = 35, DEREGISTER = 36, PLATFORM = 37, INFRASTRUCTURE = 39, DEVICE_CREATE = 40,
};
enum { NO_MEMORY = 1002, RESTARTED = 1007 };

typedef uint64_t (*function)(void *, void *, void *, void *, void *, void *, void *);

typedef struct {
    void *context;
    standin_allocation *allocation;
    char *mapping; // our own view of the descriptor, as the NPU would have
    uint64_t offset, size;
    uint32_t data_type;
} registration;

static function real[SLOTS];
static registration registrations[MOST];
static struct {
    void *graph, *context;
    void *first; // of its spill-fill group
    int is_dead; // since a restart
} graphs[MOST];

static uint64_t bytes_of(uint32_t data_type, uint32_t rank, const uint32_t *dimensions) {
    uint64_t size = ((data_type >> 4 & 15) * 10 + (data_type & 15)) / 8; // the bits, in decimal digits
    for (uint32_t i = 0; i < rank; i++) size *= dimensions[i];
    return size;
}

static int is_loaded(const void *context) {
    for (int i = 0; i < MOST; i++)
        if (context && graphs[i].context == context) return 1;
    return 0;
}

// For the test of the stand-in itself.
void *standin_any_context(void) { return graphs[0].context; }

static uint64_t reject(uint64_t code, const char *why) { return standin_violation(why), code; }

// Protection domains. Each holds contexts, their spill-fill buffers, and the whole of any allocation that one of them
// has a handle into. STANDIN_DOMAIN_KB is the size of each, and STANDIN_FAIL_DOMAIN the error of opening a further one.

enum { DOMAINS = 4, DOMAIN_KB = 3506 << 10, CANNOT_MAP = 8003 };

static struct {
    void *context;
    uint64_t size;
    int domain;
} placed[MOST];

static int place_of(const void *context) {
    int i = 0;
    while (placed[i].context != context) i++;
    return i;
}

static int is_mapped(int domain, const standin_allocation *allocation, const registration *end) {
    for (const registration *each = registrations; each < end; each++)
        if (each->context && each->allocation == allocation && placed[place_of(each->context)].domain == domain) return 1;
    return 0;
}

static uint64_t used_of(int domain) {
    uint64_t used = 0;
    for (int i = 0; i < MOST; i++) {
        const registration *each = &registrations[i];
        if (placed[i].context && placed[i].domain == domain) used += placed[i].size;
        if (each->context && placed[place_of(each->context)].domain == domain && !is_mapped(domain, each->allocation, each))
            used += each->allocation->size;
    }
    return used;
}

static int has_room(int domain, uint64_t size) {
    const char *kb = getenv("STANDIN_DOMAIN_KB");
    return used_of(domain) + size <= (uint64_t)(kb ? atol(kb) : DOMAIN_KB) << 10;
}

// A member of a spill-fill group lies with the first. Any other context goes into the first domain that has room.
static uint64_t choose_domain(const void *first, uint64_t size, int *domain) {
    *domain = first ? placed[place_of(first)].domain : 0;
    while (!first && *domain < DOMAINS && !has_room(*domain, size)) ++*domain;
    if (*domain == DOMAINS || !has_room(*domain, size)) return NO_MEMORY;
    return *domain && !used_of(*domain) ? (uint64_t)standin_fault("domain") : 0;
}

static uint64_t register_one(void *context, const void *descriptor, void **handle) {
    uint32_t rank = AT(uint32_t, descriptor, 0), data_type = AT(uint32_t, descriptor, 24);
    const uint32_t *dimensions = AT(const uint32_t *, descriptor, 8);
    const void *custom = AT(void *, descriptor, 32);
    if (!is_loaded(context)) return reject(INVALID_HANDLE, "no such context");
    if (AT(uint32_t, descriptor, 28) != 2 || !custom || AT(uint32_t, custom, 0) != 1)
        return reject(INVALID_ARGUMENT, "not a custom descriptor of a shared buffer");
    if (!rank || !dimensions || AT(void *, descriptor, 16)) return reject(INVALID_ARGUMENT, "no shape");
    standin_allocation *allocation = standin_find(NULL, AT(int32_t, custom, 16));
    uint64_t offset = AT(uint64_t, custom, 24), size = bytes_of(data_type, rank, dimensions);
    if (!allocation || !allocation->data) return reject(INVALID_ARGUMENT, "not an rpcmem descriptor");
    if (AT(uint64_t, custom, 8) != allocation->size)
        return reject(INVALID_ARGUMENT, "the size is not the whole allocation's");
    if (!size || offset + size > allocation->size) return reject(INVALID_ARGUMENT, "out of bounds");

    int domain = placed[place_of(context)].domain;
    if (!is_mapped(domain, allocation, registrations + MOST) && !has_room(domain, allocation->size)) return CANNOT_MAP;

    registration *slot = NULL;
    for (registration *each = registrations; each < registrations + MOST; each++) {
        if (!each->context) slot = slot ? slot : each;
        else if (each->context == context && each->allocation == allocation && each->offset == offset)
            return reject(ALREADY_REGISTERED, "registered twice");
    }
    char *mapping = mmap(NULL, allocation->size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation->file, 0);
    if (!slot || mapping == MAP_FAILED) abort();
    *slot = (registration){context, allocation, mapping, offset, size, data_type};
    allocation->registrations++;
    ++*standin_counter("registrations");
    *handle = slot;
    return 0;
}

static uint64_t mem_register(void *context, const char *descriptors, uint32_t count, void **handles) {
    uint64_t error = (uint64_t)standin_fault("memRegister");
    for (uint32_t i = 0; !error && i < count; i++)
        error = register_one(context, descriptors + i * DESCRIPTOR_SIZE, &handles[i]);
    return error;
}

static int is_live(const registration *handle) {
    return handle >= registrations && handle < registrations + MOST && handle->context;
}

static uint64_t mem_deregister(registration *const *handles, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        if (!is_live(handles[i])) return reject(INVALID_HANDLE, "deregistering a dead handle");
        munmap(handles[i]->mapping, handles[i]->allocation->size);
        handles[i]->allocation->registrations--;
        handles[i]->context = NULL;
        ++*standin_counter("deregistrations");
    }
    return 0;
}

// A restart ends every context and every vote.
static uint64_t fault(const char *call) {
    uint64_t error = (uint64_t)standin_fault(call);
    for (int i = 0; error == RESTARTED && i < MOST; i++) graphs[i].is_dead = graphs[i].context != NULL;
    if (error == RESTARTED) *standin_counter("corner") = 0;
    return error;
}

static void *joining; // the first of the group of the context that was loaded last

static uint64_t join_group(const void *option, uint64_t *size) {
    const void *custom = AT(void *, option, 8);
    if (AT(uint32_t, option, 0) != 0 || AT(uint32_t, custom, 0) != 2) return reject(5010, "no spill-fill group");
    joining = AT(void *, custom, 8);
    if (joining && !is_loaded(joining)) return reject(5010, "a group whose first context is gone");
    if (!joining) *standin_counter("spill-fill bytes") = (long)AT(uint64_t, custom, 16);
    if (!joining) *size += AT(uint64_t, custom, 16);
    return 0;
}

static uint64_t context_from_binary(void *a, void *b, void **options, void *d, void *binary_size, void **context, void *g) {
    uint64_t error = fault("contextCreateFromBinary");
    const char *room = getenv("STANDIN_MOST_CONTEXTS");
    long loaded = *standin_counter("contexts") - *standin_counter("contexts freed");
    if (!error && room && loaded >= atol(room)) error = NO_MEMORY;
    joining = NULL;
    uint64_t size = (uintptr_t)binary_size;
    int domain = 0, is_in_group = options && !getenv("STANDIN_REAL_GROUPS");
    if (!error && is_in_group) error = join_group(options[0], &size);
    if (!error) error = choose_domain(joining, size, &domain);
    if (!error) error = real[CONTEXT_FROM_BINARY](a, b, is_in_group ? NULL : options, d, binary_size, context, g);
    if (error) return error;

    int place = place_of(NULL);
    placed[place].context = *context;
    placed[place].size = size;
    placed[place].domain = domain;
    if (domain >= *standin_counter("domains")) *standin_counter("domains") = domain + 1;
    if (is_in_group) ++*standin_counter(joining ? "groups joined" : "groups");
    ++*standin_counter("contexts");
    return 0;
}

static uint64_t graph_retrieve(void *context, void *name, void **graph) {
    uint64_t error = real[GRAPH_RETRIEVE](context, name, graph, 0, 0, 0, 0);
    int i = 0;
    while (graphs[i].context) i++;
    if (!error) graphs[i].graph = *graph, graphs[i].context = context, graphs[i].first = joining, graphs[i].is_dead = 0;
    return error;
}

static uint64_t context_free(void *context, void *profile) {
    for (int i = 0; i < MOST; i++) {
        if (registrations[i].context == context) standin_violation("a context freed before its handles");
        if (graphs[i].context && graphs[i].first == context) standin_violation("a group outlives its first context");
        if (placed[i].context == context) placed[i].context = NULL;
        if (graphs[i].context == context) graphs[i].graph = graphs[i].context = NULL;
    }
    ++*standin_counter("contexts freed");
    return real[CONTEXT_FREE](context, profile, 0, 0, 0, 0, 0);
}

// Turns each mem handle into a client buffer on our own mapping.
static uint64_t resolve(const void *context, char *tensors, uint32_t count) {
    for (char *tensor = tensors; tensor < tensors + count * TENSOR_SIZE; tensor += TENSOR_SIZE) {
        uint32_t data_type = AT(uint32_t, tensor, DATA_TYPE);
        uint64_t size = bytes_of(data_type, AT(uint32_t, tensor, RANK), AT(uint32_t *, tensor, DIMENSIONS));
        int by_handle = AT(uint32_t, tensor, MEMORY_TYPE) == 1;
        *standin_counter(by_handle ? "bytes by handle" : "bytes by client buffer") += (long)size;
        if (!by_handle) continue;
        const registration *handle = AT(registration *, tensor, MEMORY);
        if (!is_live(handle) || handle->context != context)
            return reject(BAD_TENSOR, "a dead handle, or another context's");
        if (handle->size != size || handle->data_type != data_type)
            return reject(BAD_TENSOR, "a handle that was registered for another tensor");
        AT(uint32_t, tensor, MEMORY_TYPE) = 0;
        AT(char *, tensor, MEMORY) = handle->mapping + handle->offset;
        AT(uint32_t, tensor, SIZE) = (uint32_t)size;
    }
    return 0;
}

static uint64_t execute(void *graph, const void *inputs, uint32_t input_count, const void *outputs,
                        uint32_t output_count, void *profile, void *signal) {
    void *context = NULL;
    for (int i = 0; i < MOST && !context; i++) {
        if (graphs[i].graph != graph) continue;
        if (graphs[i].is_dead) return reject(RESTARTED, "a graph from before a restart");
        context = graphs[i].context;
    }
    char *tensors = malloc((input_count + output_count) * TENSOR_SIZE);
    char *results = tensors + input_count * TENSOR_SIZE;
    memcpy(tensors, inputs, input_count * TENSOR_SIZE);
    memcpy(results, outputs, output_count * TENSOR_SIZE);
    uint64_t error = fault("before"); // with no time spent on computing
    if (!error) error = resolve(context, tensors, input_count + output_count);
    if (!error)
        error = real[EXECUTE](graph, tensors, (void *)(uintptr_t)input_count, results,
                              (void *)(uintptr_t)output_count, profile, signal);
    free(tensors);
    // A fault comes after the outputs were written, which is the worst moment for the caller.
    return error ? error : fault("graphExecute");
}

// With STANDIN_STALL, the compiler writes its process id to that file, and hangs inside QNN.
static uint64_t finalize(void *graph, void *profile, void *signal) {
    FILE *file = getenv("STANDIN_STALL") ? fopen(getenv("STANDIN_STALL"), "w") : NULL;
    if (file) fprintf(file, "%d\n", getpid()), fclose(file);
    while (file) pause();
    uint64_t error = fault("graphFinalize");
    return error ? error : real[FINALIZE](graph, profile, signal, 0, 0, 0, 0);
}

// The compiler is another process, so what it asks for goes to the file that STANDIN_LOG names.
static void record(const char *what, uint32_t value) {
    FILE *file = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
    if (file) fprintf(file, "%s %u\n", what, value), fclose(file);
}

// STANDIN_FAIL_SHARING refuses a context that shares weights.
static uint64_t context_create(void *backend, void *device, void **options, void *context) {
    for (void **each = options; each && *each; each++)
        if (AT(uint32_t, AT(void *, *each, 8), 0) == 1 && standin_fault("sharing")) return 5010;
    uint64_t error = real[CONTEXT_CREATE](backend, device, options, context, 0, 0, 0);
    for (; !error && options && *options; options++) record("context option", AT(uint32_t, AT(void *, *options, 8), 0));
    return error;
}

static uint64_t tensor_create(void *graph, void *tensor) {
    record(AT(uint32_t, tensor, ROLE) <= 1 ? "port in memory" : "other in memory", AT(uint32_t, tensor, MEMORY_TYPE));
    return real[TENSOR_CREATE](graph, tensor, 0, 0, 0, 0, 0);
}

static uint64_t device_create(void *log, void *options, void *device) {
    uint64_t error = fault("deviceCreate");
    return error ? error : real[DEVICE_CREATE](log, options, device, 0, 0, 0, 0);
}

// The real library's description, of the chip that STANDIN_CHIP gives as "SoC VTCM architecture".
static uint64_t platform(void *log, void **about) {
    uint64_t error = real[PLATFORM](log, about, 0, 0, 0, 0, 0);
    unsigned soc, vtcm, architecture;
    if (error || sscanf(getenv("STANDIN_CHIP") ?: "69 8 79", "%u %u %u", &soc, &vtcm, &architecture) != 3) return error;
    void *chip = AT(void *, AT(void *, *about, 16), 32);
    AT(uint64_t, chip, 8) = vtcm, AT(uint32_t, chip, 16) = soc, AT(uint32_t, chip, 24) = architecture;
    return 0;
}

// Votes are read here, and then go on to the real library.

static function real_power[3];

static uint64_t create_voter(void *device, void *core, void *voter) {
    uint64_t error = real_power[0](device, core, voter, 0, 0, 0, 0);
    *standin_counter("voters") += !error;
    return error;
}

static uint64_t destroy_voter(void *voter) {
    --*standin_counter("voters");
    *standin_counter("corner") = *standin_counter("polling") = 0;
    return real_power[1](voter, 0, 0, 0, 0, 0, 0);
}

static uint64_t vote(void *voter, void **options) {
    uint64_t error = fault("setPowerConfig");
    if (!error) error = real_power[2](voter, options, 0, 0, 0, 0, 0);
    for (; !error && *options; options++) {
        const uint32_t *words = *options;
        if (words[0] == 3) *standin_counter("polling") = words[1];
        if (words[0] != 1) continue;
        if (words[1] != (uint32_t)(uintptr_t)voter || !words[2] || !words[9] || !words[13] || words[11] != words[15])
            return reject(INVALID_ARGUMENT, "a vote for another voter, or for only some clocks");
        *standin_counter("scaling") = words[3];
        *standin_counter("corner") = words[15];
    }
    return error;
}

static uint64_t infrastructure(void **found) {
    static void *ours[5] = {NULL, create_voter, destroy_voter, vote};
    uint64_t error = real[INFRASTRUCTURE](found, 0, 0, 0, 0, 0, 0);
    if (error) return error;
    memcpy(ours, *found, sizeof(uint32_t));
    memcpy(real_power, (void **)*found + 1, sizeof real_power);
    *found = ours;
    return 0;
}

uint64_t QnnInterface_getProviders(void ***providers, uint32_t *count) {
    static void *provider[TABLE / sizeof(void *) + SLOTS], *list[] = {provider};
    void *library = dlopen(getenv("STANDIN_REAL_QNN"), RTLD_NOW);
    uint64_t (*get)(void ***, uint32_t *) = library ? dlsym(library, "QnnInterface_getProviders") : NULL;
    if (!get || get(providers, count)) return 1;
    memcpy(provider, **providers, sizeof provider);
    void **table = provider + TABLE / sizeof(void *);
    memcpy(real, table, sizeof real);
    table[CONTEXT_FROM_BINARY] = context_from_binary;
    table[CONTEXT_CREATE] = context_create;
    table[TENSOR_CREATE] = tensor_create;
    table[CONTEXT_FREE] = context_free;
    table[FINALIZE] = finalize;
    table[GRAPH_RETRIEVE] = graph_retrieve;
    table[EXECUTE] = execute;
    table[REGISTER] = mem_register;
    table[DEREGISTER] = mem_deregister;
    table[PLATFORM] = platform;
    table[INFRASTRUCTURE] = infrastructure;
    table[DEVICE_CREATE] = device_create;
    *providers = list;
    *count = 1;
    return 0;
}
