#include "executable.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

static npu_executable *executables;

static npu_status load(const npu_device *device, npu_bytes compiled, npu_executable *executable) {
    wire_manifest manifest;
    if (compiled.size < sizeof manifest) return npu_fail("it is cut short");
    memcpy(&manifest, compiled.data, sizeof manifest);
    size_t rest = compiled.size - sizeof manifest, ports_size = manifest.port_count * sizeof(wire_port);
    if (ports_size > rest || manifest.table_size > rest - ports_size ||
        manifest.binary_size != rest - ports_size - manifest.table_size)
        return npu_fail("its parts do not add up to its size");
    executable->cut = manifest.cut;
    executable->size = manifest.binary_size;
    if (!manifest.port_count) return NPU_OK;

    const char *wire_ports = (const char *)compiled.data + sizeof manifest;
    npu_bytes table = {wire_ports + ports_size, manifest.table_size};
    npu_ports *ports = &executable->ports;
    NPU_TRY(readwrite_open(ports, device, wire_ports, manifest.port_count, table));
    const char *binary = wire_ports + ports_size + table.size;
    qnn_error error = device->api->context_from_binary(device->backend, device->handle, NULL, binary,
                                                       manifest.binary_size, &ports->context, NULL);
    if (error) ports->context = NULL;
    NPU_TRY(qnn_check(error, "load it"));
    return qnn_check(device->api->graph_retrieve(ports->context, "graph", &executable->graph),
                     "find its graph");
}

npu_status executable_load(const npu_device *device, npu_bytes compiled, npu_executable **loaded) {
    npu_executable *executable = calloc(1, sizeof *executable);
    if (!executable) return npu_out_of_memory(sizeof *executable);
    executable->next = executables;
    executables = executable;
    npu_status status = load(device, compiled, executable);
    if (status) executable_free(executable);
    *loaded = status ? NULL : executable;
    return status;
}

void executable_free(npu_executable *executable) {
    npu_executable **link = &executables;
    while (*link != executable) link = &(*link)->next;
    *link = executable->next;
    npu_ports *ports = &executable->ports;
    readwrite_close(ports);
    if (ports->context) ports->device->api->context_free(ports->context, NULL);
    free(executable);
}

static npu_status execute(npu_executable *executable) {
    npu_ports *ports = &executable->ports;
    uint32_t inputs = (uint32_t)ports->input_count, outputs = (uint32_t)ports->count - inputs;
    uint64_t start = os_now_us();
    qnn_error error = ports->device->api->graph_execute(executable->graph, ports->tensors, inputs,
                                                        ports->tensors + inputs, outputs, NULL, NULL);
    npu_counters.execute_us += os_now_us() - start;
    npu_counters.dispatches += !error;
    return qnn_check(error, "run a graph");
}

npu_status executable_run(npu_executable *executable, const npu_span *spans, size_t count) {
    if (!executable->graph) return NPU_OK;
    NPU_TRY(readwrite_bind(&executable->ports, spans, count));
    NPU_TRY(execute(executable));
    readwrite_commit(&executable->ports, spans); // only after success: a failed run changes nothing
    return NPU_OK;
}

void executables_forget_memory(const npu_memory *memory) {
    for (npu_executable *each = executables; each; each = each->next)
        readwrite_forget(&each->ports, memory);
}
