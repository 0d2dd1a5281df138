#include "cache/format_2.h"

#include <stdlib.h>
#include <string.h>

// The file has this, its graphs, and last the context binary.
typedef struct {
    uint32_t cut, graph_count;
    uint64_t binary_size, spill_size;
} manifest;

// Followed by its ports, inputs first, and their tables.
typedef struct {
    uint32_t port_count, table_size;
    wire_bucket bucket;
    wire_estimate estimate;
} graph;

// A signature has this, its caches, and nine numbers for each tensor: those of the first nine slots.
typedef struct {
    uint32_t tensor_count, group_count, cache_count;
    int32_t output_ids;
    struct {
        int32_t mask, key_indices, value_indices, transposed_rows;
        wire_group ladder;
    } groups[2];
} signature;

typedef struct {
    int32_t span, group, transposed, order[3];
} cache;

typedef struct {
    int64_t factor;
    uint32_t variables, ignored;
} number;

bool format_2_applies(const npu_cache *cache) { return cache->bundle.role == BUNDLE_READING && cache->bundle.label.format == 2; }

static npu_status add(npu_buffer *to, const void *data, size_t size) {
    NPU_TRY(NPU_RESERVE(*to, to->count + size + 1));
    memcpy(to->items + to->count, data, size);
    to->count += size;
    return NPU_OK;
}

#define ADD(tag, type, ...) NPU_TRY(add(&parts[tag], &(type){__VA_ARGS__}, sizeof(type)))

static npu_status read_graph(npu_bytes *rest, uint32_t index, npu_buffer *parts) {
    graph old;
    const void *header = bytes_take(rest, 1, sizeof old);
    if (!header) return npu_fail("it is cut short");
    memcpy(&old, header, sizeof old);
    const char *ports = bytes_take(rest, old.port_count, sizeof(wire_port)), *table = bytes_take(rest, old.table_size, 1);
    if (!ports || !table) return npu_fail("it is cut short");
    uint32_t outputs = 0;
    for (uint32_t i = 0; i < old.port_count; i++) {
        wire_port port;
        memcpy(&port, ports + i * sizeof port, sizeof port);
        wire_end end = {port.id, port.data_type, port.element_size, port.rank, {0}};
        for (uint32_t axis = 0; axis < port.rank && axis < WIRE_RANK; axis++) end.size *= end.dimensions[axis] = port.dimensions[axis];
        outputs += port.is_output != 0;
        NPU_TRY(add(&parts[SECTION_ENDS], &end, sizeof end));
        ADD(SECTION_ARGUMENTS, uint32_t, i);
    }
    ADD(SECTION_PROGRAMS, wire_program, old.port_count, old.table_size, old.bucket, 1, 0);
    ADD(SECTION_CALLS, wire_call, 0, index, old.port_count);
    ADD(SECTION_GRAPHS, wire_graph, old.port_count - outputs, outputs, old.estimate);
    NPU_TRY(add(&parts[SECTION_PORTS], ports, old.port_count * sizeof(wire_port)));
    return add(&parts[SECTION_TABLES], table, old.table_size);
}

static npu_status read_parts(npu_bytes rest, npu_buffer *parts, npu_bytes *binary) {
    const manifest *old = BYTES_TAKE(&rest, 1, manifest);
    if (!old || old->binary_size > rest.size) return npu_fail("it is cut short");
    rest.size -= old->binary_size;
    *binary = (npu_bytes){(const char *)rest.data + rest.size, old->binary_size};
    ADD(SECTION_PLAN, wire_plan, .cut = old->cut);
    ADD(SECTION_CONTEXT, wire_context, old->spill_size);
    if (old->graph_count) ADD(SECTION_SHARDS, wire_shard, .graph_count = old->graph_count, .size = old->binary_size);
    for (uint32_t i = 0; i < old->graph_count; i++) NPU_TRY(read_graph(&rest, i, parts));
    return NPU_OK;
}

// Frees the parts, even if making them has failed.
static npu_status join(npu_status status, npu_buffer *parts, size_t count, npu_buffer *sections) {
    for (size_t tag = 0; tag < count; tag++) {
        if (!status && parts[tag].items) status = section_add(sections, tag, parts[tag].items, parts[tag].count);
        free(parts[tag].items);
    }
    return status;
}

npu_status format_2_read(npu_bytes content, npu_buffer *sections, npu_bytes *binary) {
    npu_buffer parts[SECTION_ENDS + 1] = {0};
    return join(read_parts(content, parts, binary), parts, NPU_COUNT(parts), sections);
}

void format_2_finish_plan(npu_plan *plan, npu_digest key) {
    if (plan->shard_count) plan->about->content = key;
}

static npu_status read_signature(npu_bytes rest, npu_buffer *parts) {
    const signature *old = BYTES_TAKE(&rest, 1, signature);
    const cache *caches = old ? BYTES_TAKE(&rest, old->cache_count, cache) : NULL;
    const number *numbers = caches ? BYTES_TAKE(&rest, (size_t)old->tensor_count * SLOT_PARAMS, number) : NULL;
    if (!numbers || rest.size || !old->group_count || old->group_count > NPU_COUNT(old->groups)) return npu_fail("it is none");
    ADD(SECTION_SIGNATURE, wire_signature, .tensor_count = old->tensor_count, .fuses = true);
    if (old->output_ids != WIRE_NONE) ADD(SECTION_ROLES, wire_role, .tensor = old->output_ids, .kind = ROLE_OUTPUTS);
    for (int32_t i = 0; (uint32_t)i < old->group_count; i++) {
        int32_t rows = old->groups[i].transposed_rows;
        NPU_TRY(add(&parts[SECTION_GROUPS], &old->groups[i].ladder, sizeof(wire_group)));
        ADD(SECTION_ROLES, wire_role, .tensor = old->groups[i].mask, .kind = ROLE_MASK, .group = i);
        ADD(SECTION_ROLES, wire_role, .tensor = old->groups[i].key_indices, .kind = ROLE_CELLS, .group = i, .channels = 1);
        ADD(SECTION_ROLES, wire_role, .tensor = old->groups[i].value_indices, .kind = ROLE_CELLS, .group = i, .channels = rows ? rows : 1);
    }
    for (const cache *it = caches; it < caches + old->cache_count; it++) {
        if ((uint32_t)it->span >= old->tensor_count) return npu_fail("it is damaged");
        const number *lengths = numbers + (size_t)it->span * SLOT_PARAMS + SLOT_NE;
        ADD(SECTION_ROLES, wire_role, it->span, ROLE_CACHE, it->group, it->transposed, {it->order[0], it->order[1], it->order[2]},
            (int32_t)lengths[2].factor, lengths[it->transposed != 0].factor, 0);
    }
    for (size_t i = 0; i < (size_t)old->tensor_count * SLOT_PARAMS; i++)
        ADD(SECTION_TERMS, wire_term, (uint32_t)(i / SLOT_PARAMS), i % SLOT_PARAMS, numbers[i].variables, numbers[i].ignored, numbers[i].factor);
    return NPU_OK;
}

npu_status format_2_read_signature(npu_bytes content, npu_buffer *sections) {
    npu_buffer parts[SECTION_TERMS + 1] = {0};
    return join(read_signature(content, parts), parts, NPU_COUNT(parts), sections);
}
