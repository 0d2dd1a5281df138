// A table that we fill is measured with a decoy, whose every slot notes that it was called: the host's own
// accessor then shows which slot it uses. A structure that we read is compared with one that the host has made.
#include "ggml/layout.h"

#include <string.h>

#include "os/os.h"

#define SLOT(table, member) (offsetof(table, member) / sizeof(void *))

enum { NO_SLOT = 99, ARENA_SIZE = 8192, GRAPH_SIZE = 8 };

// Decoys

static size_t called; // the first slot, under the runtime's lock

static uintptr_t note_call(size_t slot) {
    static uint64_t result[64]; // ggml asserts that some are not null
    if (called == NO_SLOT) called = slot;
    return (uintptr_t)result;
}

// clang-format off
#define DECOY_SLOTS(X) \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) \
    X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define DEFINE_SLOT(index) static uintptr_t slot_##index(void) { return note_call(index); }
#define LIST_SLOT(index) slot_##index,
DECOY_SLOTS(DEFINE_SLOT)
static uintptr_t (*const DECOY[])(void) = {DECOY_SLOTS(LIST_SLOT)};
// clang-format on

// The arguments of every accessor are integers or pointers, and extra ones do no harm.
typedef uintptr_t (*accessor)(const void *, const void *, uintptr_t, uintptr_t);

// The slot that the function calls, or whose content it returns.
static size_t slot_used(void *library, const char *name, const void *first, const void *second) {
    accessor function;
    if (!os_library_function(library, name, &function)) return NO_SLOT;
    called = NO_SLOT;
    uintptr_t result = function(first, second, 0, 1);
    for (size_t i = 0; called == NO_SLOT && i < NPU_COUNT(DECOY); i++)
        if (result == (uintptr_t)DECOY[i]) return i;
    return called;
}

typedef struct {
    const char *accessor;
    size_t slot;
} expectation;

#define HAS_SLOTS(library, ...) has_slots(library, (const expectation[]){__VA_ARGS__, {NULL, 0}})

static bool has_slots(void *library, const expectation *each) {
    uint64_t table[NPU_COUNT(DECOY)], spare[32] = {0};
    for (; each->accessor; each++) {
        memcpy(table, DECOY, sizeof table);
        if (slot_used(library, each->accessor, table, spare) != each->slot) return false;
    }
    return true;
}

// The tables that we fill

static bool knows_registry(void *library) {
    return HAS_SLOTS(library, {"ggml_backend_reg_name", SLOT(ggml_registry, name)},
                     {"ggml_backend_reg_dev_count", SLOT(ggml_registry, device_count)},
                     {"ggml_backend_reg_dev_get", SLOT(ggml_registry, device)},
                     {"ggml_backend_reg_get_proc_address", SLOT(ggml_registry, function)});
}

static bool knows_device(void *library) {
    return HAS_SLOTS(library, {"ggml_backend_dev_name", SLOT(ggml_device, name)},
                     {"ggml_backend_dev_description", SLOT(ggml_device, description)},
                     {"ggml_backend_dev_memory", SLOT(ggml_device, memory)},
                     {"ggml_backend_dev_type", SLOT(ggml_device, type)},
                     {"ggml_backend_dev_get_props", SLOT(ggml_device, properties)},
                     {"ggml_backend_dev_init", SLOT(ggml_device, start)},
                     {"ggml_backend_dev_buffer_type", SLOT(ggml_device, buffer_type)},
                     {"ggml_backend_dev_buffer_from_host_ptr", SLOT(ggml_device, buffer_from_host_ptr)},
                     {"ggml_backend_dev_supports_op", SLOT(ggml_device, supports_op)},
                     {"ggml_backend_dev_supports_buft", SLOT(ggml_device, supports_buffer_type)},
                     {"ggml_backend_dev_backend_reg", SLOT(ggml_device, registry)});
}

// ggml clears them before it asks a device, which shows their size.
static bool knows_properties(void *library) {
    unsigned char bytes[256];
    size_t cleared = 0;
    memset(bytes, 0xFF, sizeof bytes);
    slot_used(library, "ggml_backend_dev_get_props", DECOY, bytes);
    while (cleared < sizeof bytes && !bytes[cleared]) cleared++;
    return cleared == sizeof(ggml_device_properties);
}

static bool knows_backend(void *library) {
    return HAS_SLOTS(library, {"ggml_backend_guid", SLOT(ggml_backend, guid)},
                     {"ggml_backend_name", SLOT(ggml_backend, name)}, {"ggml_backend_free", SLOT(ggml_backend, free)},
                     {"ggml_backend_graph_compute_async", SLOT(ggml_backend, compute)},
                     {"ggml_backend_get_device", SLOT(ggml_backend, device)});
}

#define HAS_BUFFER_TYPE(library, table)                                                                                \
    HAS_SLOTS(library, {"ggml_backend_buft_name", SLOT(table, name)},                                                  \
              {"ggml_backend_buft_alloc_buffer", SLOT(table, alloc)},                                                  \
              {"ggml_backend_buft_get_alignment", SLOT(table, alignment)},                                             \
              {"ggml_backend_buft_get_max_size", SLOT(table, max_size)},                                               \
              {"ggml_backend_buft_get_device", SLOT(table, device)})

static bool knows_buffer_type(void *library, ggml_host *found) {
    found->has_long_buffer_type = HAS_BUFFER_TYPE(library, ggml_long_buffer_type);
    return found->has_long_buffer_type || HAS_BUFFER_TYPE(library, ggml_short_buffer_type);
}

// A buffer's type lies just after its table, so one of the CPU's shows how long that is.
static bool knows_buffer_fields(ggml_buffer *buffer, npu_bytes memory, ggml_host *found) {
    void *const *slots = (void *const *)buffer;
    size_t count = 0;
    while (count <= GGML_LONG_TABLE && slots[count] != found->buffer_type_of(buffer)) count++;
    if (count != GGML_SHORT_TABLE && count != GGML_LONG_TABLE) return false;
    found->buffer_slots = count;
    found->buffer_set_usage(buffer, GGML_USAGE_COMPUTE);
    const ggml_buffer_fields *fields = (const ggml_buffer_fields *)(slots + count);
    return fields->context == memory.data && fields->size == memory.size && fields->usage == GGML_USAGE_COMPUTE;
}

// It takes over a buffer of the CPU's, and frees it.
static bool knows_buffer_table(void *library, ggml_buffer *buffer, void *memory, const ggml_host *found) {
    ggml_tensor tensor = {.buffer = buffer, .ne = {1, 1, 1, 1}, .nb = {4, 4, 4, 4}, .data = memory};
    memcpy(buffer, DECOY, found->buffer_slots * sizeof(void *));
    bool is_known =
        slot_used(library, "ggml_backend_buffer_get_base", buffer, NULL) == SLOT(ggml_buffer_table, base) &&
        slot_used(library, "ggml_backend_tensor_memset", &tensor, NULL) == SLOT(ggml_buffer_table, memset) &&
        slot_used(library, "ggml_backend_tensor_set", &tensor, memory) == SLOT(ggml_buffer_table, set) &&
        slot_used(library, "ggml_backend_tensor_get", &tensor, memory) == SLOT(ggml_buffer_table, get) &&
        slot_used(library, "ggml_backend_buffer_copy_tensor", &tensor, &tensor) == SLOT(ggml_buffer_table, copy) &&
        slot_used(library, "ggml_backend_buffer_clear", buffer, NULL) == SLOT(ggml_buffer_table, clear);
    return slot_used(library, "ggml_backend_buffer_free", buffer, NULL) == SLOT(ggml_buffer_table, free) && is_known;
}

static bool knows_buffer(void *library, ggml_host *found) {
    static _Alignas(64) char memory[64];
    ggml_buffer *buffer = found->cpu_buffer_from_ptr(memory, sizeof memory);
    if (buffer && knows_buffer_fields(buffer, (npu_bytes){memory, sizeof memory}, found))
        return knows_buffer_table(library, buffer, memory, found);
    found->buffer_free(buffer);
    return false;
}

// The structures that we read

static bool knows_type_traits(const ggml_host *found) {
    const ggml_type_traits *single = found->type_traits(GGML_TYPE_F32), *half = found->type_traits(GGML_TYPE_F16);
    const ggml_type_traits *blocks = found->type_traits(GGML_TYPE_Q4_0);
    if (half != single + 1 || half->is_quantized || !blocks->is_quantized) return false;
    if (blocks->block_length != 32 || blocks->block_size != 18 || !half->to_float || !half->from_float) return false;
    uint16_t one[2] = {0x3C00, 0};
    float value = 0;
    half->to_float(one, &value, 1);
    return value == 1;
}

typedef struct {
    size_t size;
    void *memory;
    bool no_alloc;
} arena_options;

typedef struct {
    void *(*open)(arena_options);
    void (*close)(void *arena);
    ggml_tensor *(*matrix)(void *arena, int type, int64_t columns, int64_t rows);
    ggml_tensor *(*view)(void *arena, ggml_tensor *, int64_t length, size_t offset);
    ggml_tensor *(*add)(void *arena, ggml_tensor *, ggml_tensor *);
    void (*set_output)(ggml_tensor *);
    ggml_graph *(*graph)(void *arena, size_t size, bool has_gradients);
    void (*expand)(ggml_graph *, ggml_tensor *);
} builders;

static bool find_builders(void *library, builders *ggml) {
    return os_library_function(library, "ggml_init", &ggml->open) &&
           os_library_function(library, "ggml_free", &ggml->close) &&
           os_library_function(library, "ggml_new_tensor_2d", &ggml->matrix) &&
           os_library_function(library, "ggml_view_1d", &ggml->view) &&
           os_library_function(library, "ggml_add", &ggml->add) &&
           os_library_function(library, "ggml_set_output", &ggml->set_output) &&
           os_library_function(library, "ggml_new_graph_custom", &ggml->graph) &&
           os_library_function(library, "ggml_build_forward_expand", &ggml->expand);
}

// `sum` adds a view of `matrix` to itself.
static bool knows_tensor(const ggml_tensor *matrix, const ggml_tensor *view, const ggml_tensor *sum) {
    bool has_shape = matrix->type == GGML_TYPE_F16 && matrix->ne[1] == 3 && matrix->nb[1] == 10 && !matrix->op;
    bool has_view = view->view_src == matrix && view->view_offs == 4 && view->op_params[0] == 4 &&
                    matrix->data == matrix + 1 && view->data == (char *)matrix->data + 4;
    bool has_sources = sum->op && sum->src[0] == view && sum->src[1] == view;
    return has_shape && has_view && has_sources && sum->flags == (GGML_FLAG_OUTPUT | GGML_FLAG_COMPUTE);
}

// Its arrays follow it, so each pointer is checked before it is followed.
static bool knows_graph(const ggml_graph *graph, const ggml_tensor *view, const ggml_tensor *sum) {
    ggml_tensor **nodes = (ggml_tensor **)(graph + 1);
    if (graph->size != GRAPH_SIZE || graph->n_nodes != 2 || graph->n_leafs != 1 || graph->nodes != nodes) return false;
    const void *arrays[] = {graph->use_counts, graph->visited.used, graph->visited.keys};
    for (size_t i = 0; i < NPU_COUNT(arrays); i++)
        if ((uintptr_t)arrays[i] - (uintptr_t)graph > ARENA_SIZE / 4) return false;
    return graph->visited.size <= 8 * GRAPH_SIZE && nodes[1] == sum && host_use_count(graph, view) == 2;
}

static const char *unknown_in_a_graph(void *library, const ggml_host *found) {
    _Alignas(64) char memory[ARENA_SIZE];
    builders ggml;
    if (found->tensor_overhead() != GGML_TENSOR_OVERHEAD) return "tensor";
    if (!find_builders(library, &ggml)) return "graph";
    void *arena = ggml.open((arena_options){sizeof memory, memory, false});
    ggml_tensor *matrix = ggml.matrix(arena, GGML_TYPE_F16, 5, 3);
    ggml_tensor *view = ggml.view(arena, matrix, 2, 4);
    ggml_tensor *sum = ggml.add(arena, view, view);
    ggml_graph *graph = ggml.graph(arena, GRAPH_SIZE, false);
    ggml.set_output(sum);
    ggml.expand(graph, sum);
    const char *unknown = NULL;
    if (!knows_graph(graph, view, sum)) unknown = "graph";
    if (!knows_tensor(matrix, view, sum)) unknown = "tensor";
    ggml.close(arena);
    return unknown;
}

// Each measurement may rely on those before it.
static const char *first_unknown(void *library, ggml_host *found) {
    const char *unknown = unknown_in_a_graph(library, found);
    if (unknown) return unknown;
    if (!knows_type_traits(found)) return "type traits";
    if (!knows_registry(library)) return "registry";
    if (!knows_device(library)) return "device";
    if (!knows_properties(library)) return "device properties";
    if (!knows_backend(library)) return "backend";
    if (!knows_buffer_type(library, found)) return "buffer type";
    return knows_buffer(library, found) ? NULL : "buffer";
}

npu_status layout_measure(void *library, ggml_host *found) {
    const char *unknown = first_unknown(library, found);
    if (!unknown) return NPU_OK;
    return npu_fail("this program's ggml %s has a %s layout that ggml-npu does not know. Update ggml-npu, or use an "
                    "unmodified ggml with its default limits.",
                    found->version(), unknown);
}
