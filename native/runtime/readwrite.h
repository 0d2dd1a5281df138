// The read/write wrapper: finds memory for each port from its span, and commits results after a run.
#pragma once

#include "qnn/device.h"
#include "runtime/span.h"

typedef struct {
    wire_port wire;
    size_t size;
    size_t staging_offset;
    int64_t *row_offsets; // of a PORT_ROWS
    int64_t row_counts[3];
    float *scratch; // of a PORT_OPERAND: two of its rows
    bool may_write_in_place; // its owner vouches that this output's span overlaps no other
    // In the run that was bound last:
    char *data;
    const npu_memory *memory; // which holds `data`, if it is one of ours
    bool staged;
} npu_port;

typedef struct npu_ports {
    npu_device *device;
    npu_port *ports; // outputs last
    size_t count, input_count;
    char *table;
    npu_memory staging;
} npu_ports;

// Whether or not it succeeds, readwrite_close frees what this made.
npu_status readwrite_open(npu_ports *ports, npu_device *device, const wire_port *wires, size_t count,
                          npu_bytes table);
void readwrite_close(npu_ports *ports);
// These two add to `copied` the bytes that they copy.
npu_status readwrite_bind(npu_ports *ports, const npu_span *spans, size_t span_count, uint64_t *copied);
void readwrite_commit(const npu_ports *ports, const npu_span *spans, uint64_t *copied);
