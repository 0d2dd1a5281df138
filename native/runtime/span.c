#include "runtime/span.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/codes.h"

#define FOR_ROWS(n)                              \
    for (int64_t i3 = 0; i3 < (n)[2]; i3++)      \
        for (int64_t i2 = 0; i2 < (n)[1]; i2++)  \
            for (int64_t i1 = 0; i1 < (n)[0]; i1++)
#define ROW(nb) (i1 * (nb)[1] + i2 * (nb)[2] + i3 * (nb)[3])

size_t span_extent(const npu_span *span) {
    int64_t extent = span->block_size + (span->ne[0] / span->block_length - 1) * span->nb[0];
    for (int i = 0; i < 4; i++) {
        if (span->ne[i] <= 0) return 0;
        if (i) extent += (span->ne[i] - 1) * span->nb[i];
    }
    return (size_t)extent;
}

static int64_t port_size(const wire_port *port) {
    return port->ne[0] * port->ne[1] * port->ne[2] * port->ne[3] * port->element_size;
}

// Checks

static bool fits(const int64_t *ne, const int64_t *room, int count) {
    for (int i = 0; i < count; i++)
        if (ne[i] > room[i]) return false;
    return true;
}

static bool same_elements(const wire_port *port, const npu_span *span) {
    if (port->converts == CONVERTS_CODES)
        return (!port->is_output || span->block_size == sizeof(float)) && port->element_size == sizeof(uint16_t) && port->nb[0] == sizeof(uint16_t) &&
               span->block_length == 1 && (span->block_size == 2 || span->block_size == 4) && span->nb[0] == span->block_size;
    if (!port->converts) return span->block_length == 1 && span->block_size == port->element_size;
    return port->element_size == sizeof(float) && (port->is_output ? !!span->encode : !!span->decode) &&
           (span->block_length == 1 || port->nb[0] == sizeof(float));
}

static bool is_index(const npu_span *span) {
    return span && span->block_length == 1 && (span->block_size == 4 || span->block_size == 8);
}

static bool is_product_of(const npu_span *result, const npu_span *matrix, const wire_port *port) {
    bool is_readable = matrix->decode || (matrix->block_length == 1 && matrix->block_size == sizeof(float));
    return result->block_size == sizeof(float) && same_elements(port, result) && port->converts == CONVERTS_CODES &&
           is_readable && matrix->nb[0] == matrix->block_size && matrix->ne[0] == port->ne[0] &&
           matrix->ne[1] == result->ne[0] && result->ne[0] > 0 && result->ne[1] <= port->ne[1];
}

static bool suits(const wire_port *port, const npu_span *span, const npu_span *other) {
    if (!span) return port->kind == PORT_BLANK || port->kind == PORT_SCRATCH || port->kind == PORT_PEAKS;
    switch (port->kind) {
    case PORT_VIEW:
        return same_elements(port, span) && fits(span->ne, port->ne, 4);
    case PORT_RANGE:
        return port->args[0] >= 0 &&
               port->args[0] <= (int64_t)span_extent(span) - port_size(port);
    case PORT_INDEX:
        return is_index(span) && fits(span->ne, port->ne, 4);
    case PORT_ROWS:
        return same_elements(port, span) && is_index(other) && span->ne[0] == port->ne[0] &&
               other->ne[0] <= port->ne[1] && other->ne[1] > 0 && other->ne[2] > 0 && span->ne[3] <= port->ne[3] &&
               (port_has_one_head(port) ? port->args[CODES_HEAD] >= 0 && port->args[CODES_HEAD] < span->ne[2]
                                        : span->ne[2] <= port->ne[2]);
    case PORT_ROTARY:
        return is_index(span) && (!other || other->block_size == sizeof(float));
    case PORT_OPERAND:
        return other && is_product_of(span, other, port);
    default:
        return false;
    }
}

npu_status port_check(const wire_port *port, const npu_span *span, const npu_span *other) {
    if (suits(port, span, other)) return NPU_OK;
    return npu_fail("a tensor does not have the shape or type that its graph was compiled for");
}

// Elements

static bool same_layout(const wire_port *port, const npu_span *span) {
    for (int i = 0; i < 4; i++)
        if (span->ne[i] != port->ne[i] || (span->ne[i] > 1 && span->nb[i] != port->nb[i])) return false;
    return !port->converts;
}

char *port_in_place(const wire_port *port, const npu_span *span) {
    if (port->kind == PORT_RANGE) return span->data + port->args[0];
    if (port_float_arg(port, FLOAT_EXPONENT)) return NULL;
    return port->kind == PORT_VIEW && !span->transient && same_layout(port, span) ? span->data : NULL;
}

// How many elements of a row one call can convert.
static int64_t run_length(const wire_port *port, const npu_span *span) {
    bool packed = span->nb[0] == span->block_size && port->nb[0] == sizeof(float);
    return packed ? span->ne[0] : span->block_length;
}

static inline void write_codes(const wire_port *port, char *restrict to, const char *restrict from, int64_t size, int64_t count) {
    float per_step = 1 / float_of_bits((uint32_t)port->args[CODES_STEP]), zero = (float)port->args[CODES_ZERO];
    for (int64_t i = 0; i < count; i++)
        ((uint16_t *)to)[i] = (uint16_t)code_of(real_read(from + i * size, size), per_step, zero, UINT16_MAX);
}

static void read_row(const wire_port *port, char *to, const npu_span *span, const char *from) {
    if (port->converts == CONVERTS_CODES) { // constant sizes let the compiler use vectors
        if (span->block_size == 2) write_codes(port, to, from, 2, span->ne[0]);
        else write_codes(port, to, from, 4, span->ne[0]);
        return;
    }
    if (!port->converts) {
        copy_strided(to, port->nb[0], from, span->nb[0], span->ne[0], span->block_size);
        return;
    }
    for (int64_t i = 0, n = run_length(port, span); i < span->ne[0]; i += n)
        span->decode(from + i / span->block_length * span->nb[0], (float *)(to + i * port->nb[0]), n);
}

void port_read_codes(const wire_port *port, float *restrict to, const char *restrict from, int64_t count) {
    float step = float_of_bits((uint32_t)port->args[CODES_STEP]), zero = (float)port->args[CODES_ZERO];
    for (int64_t i = 0; i < count; i++) to[i] = (((const uint16_t *)from)[i] - zero) * step;
}

static void write_row(const wire_port *port, const char *from, const npu_span *span, char *to) {
    if (port->converts == CONVERTS_CODES) {
        port_read_codes(port, (float *)to, from, span->ne[0]);
        return;
    }
    if (!port->converts) {
        copy_strided(to, span->nb[0], from, port->nb[0], span->ne[0], span->block_size);
        return;
    }
    for (int64_t i = 0, n = run_length(port, span); i < span->ne[0]; i += n)
        span->encode((const float *)(from + i * port->nb[0]), to + i / span->block_length * span->nb[0], n);
}

static void pad(const wire_port *port, const npu_span *span, char *staged) {
    if (fits(port->ne, span->ne, 4)) return;
    if (!port->fill) memset(staged, 0, (size_t)port_size(port));
    else copy_strided(staged, port->element_size, (const char *)&port->fill, 0,
                      port_size(port) / port->element_size, port->element_size);
}

// Row numbers

int64_t span_integer(const npu_span *span, int64_t offset) {
    int64_t wide;
    int32_t narrow;
    if (span->block_size == 8) return memcpy(&wide, span->data + offset, 8), wide;
    return memcpy(&narrow, span->data + offset, 4), narrow;
}

static npu_status bad_row(int64_t row, int64_t limit) {
    return npu_fail("the graph asks for row %" PRId64 " of a tensor with %" PRId64 " rows", row, limit);
}

static npu_status stage_indices(const wire_port *port, const npu_span *span, char *staged) {
    int64_t period = port->args[WINDOW_PERIOD], width = port->args[WINDOW_WIDTH];
    int64_t count = port->args[WINDOW_COUNT], limit = port->args[WINDOW_LIMIT];
    int64_t lowest = width > limit ? -1 : 0; // a window with a row to spare starts with -1, for none
    FOR_ROWS(span->ne + 1) {
        for (int64_t i = 0; i < span->ne[0]; i++) {
            int64_t row = span_integer(span, ROW(span->nb) + i * span->nb[0]);
            if (row < lowest || row >= limit) return bad_row(row, limit);
            row -= port->args[WINDOW_FIRST] + lowest;
            bool inside = row >= 0 && row / period < count && row % period < width;
            int32_t place = (int32_t)(inside ? row / period * width + row % period : count * width);
            memcpy(staged + ROW(port->nb) + i * port->nb[0], &place, sizeof place);
        }
    }
    return NPU_OK;
}

npu_status port_locate_rows(const wire_port *port, const npu_span *span, const npu_span *indices, const int64_t counts[3],
                            int64_t *offsets) {
    int64_t start = port_has_one_head(port) ? port->args[CODES_HEAD] * span->nb[2] : 0;
    FOR_ROWS(counts) {
        int64_t row = span_integer(indices, i1 * indices->nb[0] + i2 % indices->ne[1] * indices->nb[1] +
                                              i3 % indices->ne[2] * indices->nb[2]);
        if (row < 0 || row >= span->ne[1]) return bad_row(row, span->ne[1]);
        *offsets++ = start + row * span->nb[1] + i2 * span->nb[2] + i3 * span->nb[3];
    }
    return NPU_OK;
}

// Angles. They reach tens of thousands of radians, far beyond what fp16 resolves.

static void put_real(const wire_port *port, char *staged, int64_t index, float number) {
    if (port->converts == CONVERTS_CODES) write_codes(port, staged + 2 * index, (const char *)&number, sizeof number, 1);
    else ((float *)staged)[index] = number;
}

// The port is [2, tokens, rotations]; its ne[3] is 1.
static npu_status stage_rotary(const wire_port *port, const char *table, const npu_span *positions,
                               const npu_span *factors, char *staged) {
    int64_t count = port->ne[0], room = port->ne[1], sections = 1;
    const wire_rotation *rotations = (const wire_rotation *)(table + port->args[0]);
    for (int64_t i = 0; i < count; i++) {
        const wire_rotation *r = &rotations[i];
        if (r->section < 0 || r->section > 3 || r->factor < 0 || (factors && r->factor >= factors->ne[0]))
            return npu_fail("a RoPE table does not match its tensors");
        if (r->section) sections = 4;
    }
    // A token's several positions are in rows of their own, or one after another in one row.
    bool has_rows = positions->ne[1] >= sections;
    int64_t given = has_rows ? positions->ne[0] : positions->ne[0] / sections, tokens = given < room ? given : room;
    int64_t section_step = has_rows ? positions->nb[1] : tokens * positions->nb[0];
    for (int64_t i = tokens * count; i < room * count; i++) put_real(port, staged, i, 0), put_real(port, staged, room * count + i, 0);
    for (int64_t token = 0; token < tokens; token++) {
        for (int64_t i = 0; i < count; i++) {
            const wire_rotation *r = &rotations[i];
            float factor = 1;
            if (factors) memcpy(&factor, factors->data + r->factor * factors->nb[0], sizeof factor);
            int64_t position = span_integer(positions, r->section * section_step + token * positions->nb[0]);
            double angle = (double)position * r->frequency / factor;
            put_real(port, staged, token * count + i, r->magnitude * (float)cos(angle));
            put_real(port, staged, (room + token) * count + i, r->magnitude * (float)sin(angle));
        }
    }
    return NPU_OK;
}

// Whole ports

npu_status port_stage(const wire_port *port, const char *table, const npu_span *span,
                      const npu_span *other, char *staged) {
    switch (port->kind) {
    case PORT_VIEW:
        pad(port, span, staged);
        FOR_ROWS(span->ne + 1) read_row(port, staged + ROW(port->nb), span, span->data + ROW(span->nb));
        return NPU_OK;
    case PORT_INDEX:
        pad(port, span, staged);
        return stage_indices(port, span, staged);
    case PORT_ROTARY:
        return stage_rotary(port, table, span, other, staged);
    default:
        memset(staged, 0, (size_t)port_size(port));
        return NPU_OK;
    }
}

size_t port_commit(const wire_port *port, const char *staged, const npu_span *span,
                 const int64_t *row_offsets, const int64_t row_counts[3]) {
    const int64_t *rows = row_offsets ? row_counts : span->ne + 1;
    size_t size = (size_t)(span->ne[0] * rows[0] * rows[1] * rows[2] * port->element_size);
    if (!row_offsets && same_layout(port, span)) {
        memcpy(span->data, staged, (size_t)port_size(port));
        return size;
    }
    FOR_ROWS(rows) {
        char *to = span->data + (row_offsets ? *row_offsets++ : ROW(span->nb));
        write_row(port, staged + ROW(port->nb), span, to);
    }
    return size;
}
