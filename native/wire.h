// What the plugin and the compiler exchange. ggml_npu/wire.py is the other side.
#pragma once

#include "base.h"

enum { WIRE_VERSION = 1, WIRE_SOURCES = 10, WIRE_PARAMS = 16, WIRE_RANK = 8, WIRE_NONE = -1 };

typedef enum {
    FRAME_SUPPORTS = 1, // a snapshot of one node
    FRAME_COMPILE,      // a snapshot, then the bytes of each constant
    FRAME_RESULT,
    FRAME_REFUSAL,
    FRAME_ERROR,
    FRAME_PROGRESS,
} wire_frame_kind;

typedef struct {
    uint32_t kind;
    uint32_t tensor_count; // of a request's snapshot
    uint64_t size;
} wire_frame;

enum {
    TENSOR_CONSTANT = 1,   // its bytes are baked into the graph
    TENSOR_KEPT = 2,       // what the graph writes to it must reach memory
    TENSOR_PERSISTENT = 4, // it outlives the graph, as a KV cache does
};

// A snapshot is an array of these, each after the tensors that it refers to.
typedef struct {
    char op[24]; // empty unless this graph computes the tensor
    uint32_t type, flags;
    int32_t root; // the tensor that owns the memory
    int32_t sources[WIRE_SOURCES];
    int32_t params[WIRE_PARAMS];
    uint32_t reserved;
    int64_t offset, ne[4], nb[4];
} wire_tensor;
_Static_assert(sizeof(wire_tensor) == 216, "no hidden padding: these bytes are hashed");

typedef enum {
    PORT_VIEW,   // the span's elements
    PORT_RANGE,  // bytes of the span from args.offset, as they lie
    PORT_INDEX,  // row numbers as int32, checked and moved into a window
    PORT_ROWS,   // an output whose rows go where the `other` span says
    PORT_ROTARY, // cosines, then sines, of the span's positions; `other` divides the frequencies
    PORT_BLANK,  // zeros, since QNN wants every graph to have an input
    PORT_KINDS,
} wire_port_kind;

// One of the frequencies in a PORT_ROTARY's table.
typedef struct {
    float frequency, magnitude;
    int32_t section; // which of a token's positions it turns with
    int32_t factor;  // which element of `other` divides it
} wire_rotation;

// One input or output of a QNN graph, and how to fill it or where to put it.
typedef struct {
    uint32_t id, data_type, is_output, rank, dimensions[WIRE_RANK];
    uint32_t kind;
    int32_t span, other;
    uint32_t element_size;
    uint32_t converts; // the port holds float32, whatever the span's type
    uint32_t fill;     // an element for where the port is larger than the span
    int64_t ne[4], nb[4]; // the port's bytes, along the span's axes
    union {
        int64_t offset;
        // Row r lies at (r - first) / period and (r - first) % period in a count by width window.
        struct {
            int64_t limit, first, period, width, count;
        } window;
        struct {
            int64_t start, size;
        } table;
    } args;
} wire_port;
_Static_assert(sizeof(wire_port) == 176, "ggml_npu/wire.py has the same layout");

// A compiler's result: this, the ports (inputs first), their tables, then the context binary.
typedef struct {
    uint32_t cut; // if not 0 there is no graph: compile this many nodes apart from the rest
    uint32_t port_count;
    uint64_t table_size, binary_size;
} wire_manifest;
