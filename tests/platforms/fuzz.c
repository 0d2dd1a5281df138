// Mutates stored files behind a right checksum, and gives them to the C readers. It is linked with
// the plugin's sources under the sanitizers: fuzz SEED ROUNDS SCRATCH FILE...
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache/format_2.h"
// Their readers are private.
#include "backend/saved_requests.c"
#include "batch/signature.c"

static npu_device device = {.name = "fuzz", .build = ""};
static npu_runtime runtime = {.mode = NPU_COMPILE_ONLY}; // QNN is never called
static npu_digest identity;
static uint64_t state;

static uint64_t below(uint64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 24) % limit;
}

// An allocation of just its size, so that ASan sees any read past the end.
static npu_bytes mutated(npu_bytes good, size_t reach) {
    static const uint64_t EDGES[] = {0, 1, 2, 3, 8, 255, 65536, INT32_MAX, 1u << 31, UINT32_MAX, INT64_MAX, UINT64_MAX};
    size_t size = below(10) ? good.size : below(good.size);
    unsigned char *data = memcpy(malloc(size ? size : 1), good.data, size);
    if (reach > size) reach = size;
    for (uint64_t changes = 1 + below(3); reach >= 16 && changes--;) {
        size_t at = below((below(3) || reach < 600 ? reach : 600) - 8);
        if (below(3)) memcpy(data + at / 4 * 4, &EDGES[below(NPU_COUNT(EDGES))], below(2) ? 4 : 8);
        else data[at] ^= 1 << below(8);
    }
    return (npu_bytes){data, size};
}

// Each port is bound to a span of its own shape, and committed.
static void exercise(npu_ports *ports) {
    for (size_t i = 0; i < ports->count; i++) {
        const wire_port *wire = &ports->ports[i].wire;
        size_t size = ports->ports[i].size;
        if (size > 1 << 16 || wire->kind == PORT_RANGE || wire->kind == PORT_ROWS) continue;
        npu_span span = {.data = calloc(1, size), .block_length = 1, .block_size = wire->element_size};
        for (int64_t axis = 0, stride = span.block_size; axis < 4; stride *= wire->ne[axis++])
            span.ne[axis] = wire->ne[axis], span.nb[axis] = stride;
        char *staged = calloc(1, size);
        if (!port_check(wire, &span, NULL)) {
            if (wire->is_output) port_commit(wire, staged, &span, NULL, NULL);
            else port_stage(wire, ports->table, &span, NULL, staged);
        }
        free(staged);
        free(span.data);
    }
}

static bool read_as_plan(npu_bytes bytes) {
    npu_plan *plan;
    if (plan_read(&device, identity, bytes, &plan)) return false;
    plan_mark(plan, &(npu_want){.kind = WANT_ALL});
    if (plan->program_count) exercise(&plan->programs[0].ports);
    plan_free(plan);
    return true;
}

static bool read_as_shard(npu_bytes bytes) {
    npu_shard shard = {0};
    bool is_taken = !shard_load(&runtime, &device, bytes, section_find(bytes, SECTION_BINARY), &shard);
    shard_unload(&device, &shard);
    return is_taken;
}

static bool read_as_format_2(npu_bytes bytes) {
    npu_buffer sections = {0};
    npu_bytes binary;
    bool is_taken = !format_2_read(bytes, &sections, &binary);
    npu_bytes converted = {sections.items, sections.count};
    is_taken = is_taken && read_as_plan(converted) && read_as_shard(converted);
    free(sections.items);
    return is_taken;
}

static bool read_as_signature(npu_bytes bytes) {
    npu_signature *signature = read_signature((npu_digest){0}, bytes, false);
    npu_snapshot s = {0};
    signature_match match;
    if (!signature) return false;
    if (signature->wire->tensor_count < 1 << 16 && !NPU_RESERVE(s.records, signature->wire->tensor_count)) {
        s.records.count = signature->wire->tensor_count;
        for (size_t i = 0; i < s.records.count; i++) s.records.items[i] = (wire_tensor){.ne = {1, 1, 1, 1}};
        if (matches(signature, &s, &match)) signature_align_windows(&match), signature_grow_windows(&match, true);
    }
    snapshot_free(&s);
    free(signature);
    return true;
}

static bool read_as_request(npu_bytes bytes) {
    wire_saved header;
    npu_snapshot s = {0};
    npu_status status = restore(identity, bytes, NULL, 0, &header, &s);
    snapshot_free(&s);
    return !status || strstr(status->message, "needs weights");
}

static bool read_as_label(npu_bytes bytes) {
    char path[NPU_PATH_MAX];
    npu_bundle bundle = {0};
    NPU_FORMAT(path, "%s/ggml-npu.bundle", runtime.settings.cache);
    if (cache_file_write(&device, path, (npu_digest){0}, bytes)) abort();
    bundle_open_to_read(&bundle, &runtime.settings, &device);
    return !strstr(bundle.misfit, "damaged");
}

// No change to a file may get past its envelope.
static void try_envelope(npu_bytes good) {
    char path[NPU_PATH_MAX];
    npu_bytes bytes = mutated(good, good.size);
    NPU_FORMAT(path, "%s/entry", runtime.settings.cache);
    if (os_replace_file(path, &bytes, 1)) abort();
    bool is_same = bytes.size == good.size && !memcmp(bytes.data, good.data, good.size);
    if (!npu_check_entry(path) != is_same) abort();
    free((void *)bytes.data);
}

int main(int count, char **arguments) {
    static const struct {
        const char *kind;
        bool (*read)(npu_bytes);
    } READERS[] = {{"plan", read_as_plan},       {"graph", read_as_shard},  {"format-2", read_as_format_2},
                   {"step", read_as_signature}, {"request", read_as_request}, {"bundle", read_as_label}};
    state = strtoull(arguments[1], NULL, 10);
    NPU_FORMAT(runtime.settings.cache, "%s", arguments[3]);
    for (int i = 4; i < count; i++) {
        const char *kind = strrchr(arguments[i], '.') + 1;
        size_t at = 0;
        while (strcmp(READERS[at].kind, kind)) at++;
        bool (*read)(npu_bytes) = READERS[at].read;
        cache_file file;
        if (cache_file_open(arguments[i], NULL, &file)) abort();
        npu_bytes good = file.content;
        size_t taken = 0, rounds = strtoull(arguments[2], NULL, 10);
        if (read == read_as_request) memcpy(&identity, good.data, sizeof identity);
        // The context binaries are left out.
        uint64_t *seed = memcpy(malloc(good.size), good.data, good.size);
        if (read == read_as_shard) good.size = (size_t)((const char *)section_find(good, SECTION_BINARY).data - (const char *)good.data);
        if (read == read_as_format_2) good.size -= seed[1], seed[1] = 0;
        for (size_t round = 0; round < rounds; round++) {
            npu_bytes bytes = mutated((npu_bytes){seed, good.size}, good.size);
            taken += read(bytes);
            free((void *)bytes.data);
            if (round % 50 == 0) try_envelope(file.whole);
        }
        printf("%s %zu %zu\n", kind, taken, rounds - taken);
        free(seed);
        cache_file_close(&file);
    }
    return 0;
}
