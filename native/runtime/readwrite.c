#include "runtime/readwrite.h"

#include <stdlib.h>
#include <string.h>

#include "base/sections.h"
#include "qnn/handles.h"
#include "qnn/memory.h"

static bool limits_cover(npu_bytes table, uint64_t start, uint64_t count) {
    if (start % 4 || !bytes_take(&table, start, 1)) return false;
    for (const wire_limit *limit; count; count -= limit->length)
        if (!(limit = BYTES_TAKE(&table, 1, wire_limit)) || limit->length > count) return false;
    return true;
}

// A plan comes from a file, so nothing in it is trusted before this has passed.
static bool is_sound(const wire_port *port, npu_bytes table, size_t *size) {
    uint64_t element = port->element_size, total = element, by_axes = element, last = element;
    if (port->kind > PORT_OPERAND || port->rank < 1 || port->rank > WIRE_RANK) return false;
    if (element < 1 || element > 16 || (port->fill && element > sizeof port->fill)) return false;
    bool is_result = port->kind == PORT_ROWS || port->kind == PORT_PEAKS || port->kind == PORT_OPERAND;
    if (port->kind != PORT_VIEW && is_result != !!port->is_output) return false;
    for (uint32_t i = 0; i < port->rank; i++)
        if ((total *= port->dimensions[i]) > UINT32_MAX) return false;
    for (int i = 0; i < 4; i++) {
        if (port->ne[i] < 1 || port->ne[i] > UINT32_MAX || port->nb[i] < 0 || port->nb[i] > UINT32_MAX ||
            port->nb[i] % (int64_t)element)
            return false;
        by_axes *= (uint64_t)port->ne[i];
        last += (uint64_t)(port->ne[i] - 1) * (uint64_t)port->nb[i];
        if (by_axes > total || last > total) return false;
    }
    *size = total;
    if (by_axes != total) return false;
    if (port->kind == PORT_INDEX) {
        int64_t width = port->args[WINDOW_WIDTH], count = port->args[WINDOW_COUNT];
        return element == 4 && port->args[WINDOW_FIRST] >= 0 && port->args[WINDOW_PERIOD] > 0 &&
               width > 0 && count > 0 && count <= INT32_MAX / width;
    }
    if (port->kind == PORT_PEAKS)
        return (element == 2 || element == 4) && limits_cover(table, (uint64_t)port->args[0], total / element);
    if (port->kind == PORT_ROTARY) {
        uint64_t start = (uint64_t)port->args[0];
        return element == (port->converts == CONVERTS_CODES ? 2 : 4) && port->ne[2] == 2 && start % 4 == 0 && start <= table.size &&
               (uint64_t)port->ne[0] * sizeof(wire_rotation) <= table.size - start;
    }
    return true;
}

static npu_status open_port(npu_port *port) {
    const wire_port *wire = &port->wire;
    if (wire->kind == PORT_OPERAND) {
        port->scratch = calloc((size_t)wire->ne[0], 2 * sizeof(float));
        return port->scratch ? NPU_OK : npu_out_of_memory((size_t)wire->ne[0] * 2 * sizeof(float));
    }
    if (wire->kind != PORT_ROWS) return NPU_OK;
    size_t size = (size_t)(wire->ne[1] * wire->ne[2] * wire->ne[3]) * sizeof(int64_t);
    return (port->row_offsets = malloc(size)) ? NPU_OK : npu_out_of_memory(size);
}

npu_status readwrite_open(npu_ports *ports, npu_device *device, const wire_port *wires,
                          size_t count, npu_bytes table) {
    *ports = (npu_ports){
        .device = device,
        .ports = calloc(count, sizeof(npu_port)),
        .table = malloc(table.size + 1),
    };
    if (!ports->ports || !ports->table) return npu_out_of_memory(table.size);
    if (table.size) memcpy(ports->table, table.data, table.size);

    // Every port has room for staging. Where that room is never written, it costs no memory;
    // shared memory does cost, so there a range, which is read in place, gets none.
    size_t staged = 0;
    for (size_t i = 0; i < count; i++) {
        npu_port *port = &ports->ports[ports->count++];
        memcpy(&port->wire, &wires[i], sizeof port->wire);
        if (!is_sound(&port->wire, table, &port->size) ||
            (!port->wire.is_output && ports->input_count++ != i))
            return npu_fail("its description of tensor %zu is damaged", i);
        NPU_TRY(open_port(port));
        port->staging_offset = staged;
        if (port->wire.kind != PORT_RANGE)
            staged += (port->size + HANDLE_ALIGNMENT - 1) / HANDLE_ALIGNMENT * HANDLE_ALIGNMENT;
    }
    ports->staging.size = staged;
    return NPU_OK;
}

void readwrite_close(npu_ports *ports) {
    memory_free(ports->device, &ports->staging);
    for (size_t i = 0; i < ports->count; i++) {
        free(ports->ports[i].row_offsets);
        free(ports->ports[i].scratch);
    }
    free(ports->ports);
    free(ports->table);
}

static npu_status bind_port(npu_ports *ports, npu_port *port, const npu_span *span, const npu_span *other,
                            uint64_t *copied) {
    const wire_port *wire = &port->wire;
    NPU_TRY(port_check(wire, span, other));

    // Outputs are staged as a rule: they may overlap inputs, and a failed run must change nothing.
    char *in_place = wire->is_output && !port->may_write_in_place ? NULL : port_in_place(wire, span);
    port->staged = !in_place;
    port->memory = in_place ? span->memory : &ports->staging;
    port->data = in_place ? in_place : ports->staging.data + port->staging_offset;
    if (!in_place && !wire->is_output && wire->kind != PORT_SCRATCH) {
        NPU_TRY(port_stage(wire, ports->table, span, other, port->data));
        *copied += port->size;
    }
    if (wire->kind == PORT_ROWS) {
        memcpy(port->row_counts, (int64_t[]){other->ne[0], port_has_one_head(wire) ? 1 : span->ne[2], span->ne[3]}, sizeof port->row_counts);
        NPU_TRY(port_locate_rows(wire, span, other, port->row_counts, port->row_offsets));
    }
    return NPU_OK;
}

static const npu_span *span_at(const npu_span *spans, size_t count, int32_t index) {
    return index >= 0 && (size_t)index < count ? &spans[index] : NULL;
}

npu_status readwrite_bind(npu_ports *ports, const npu_span *spans, size_t count, uint64_t *copied) {
    // Only now, since most of a bundle's graphs may never run.
    if (!ports->staging.data) NPU_TRY(memory_alloc(ports->device, ports->staging.size, &ports->staging));
    for (size_t i = 0; i < ports->count; i++) {
        const wire_port *wire = &ports->ports[i].wire;
        NPU_TRY(bind_port(ports, &ports->ports[i], span_at(spans, count, wire->span),
                          span_at(spans, count, wire->other), copied));
    }
    return NPU_OK;
}

void readwrite_commit(const npu_ports *ports, const npu_span *spans, uint64_t *copied) {
    for (size_t i = ports->input_count; i < ports->count; i++) {
        const npu_port *port = &ports->ports[i];
        if (!port->staged || port->wire.kind == PORT_PEAKS || port->wire.kind == PORT_OPERAND) continue;
        *copied += port_commit(&port->wire, port->data, &spans[port->wire.span], port->row_offsets, port->row_counts);
    }
}
