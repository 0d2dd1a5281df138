#include "runtime/plan.h"

#include <stdlib.h>
#include <string.h>

#include "qnn/handles.h"
#include "runtime/logits.h"
#include "runtime/watch.h"

// Reading. A plan comes from a file, so nothing in it is trusted.

typedef struct {
    npu_bytes ports, tables, calls, arguments;
} unread;

static npu_status read_program(npu_device *device, const npu_plan *plan, const wire_program *wire, unread *rest,
                               npu_program *program) {
    const wire_port *ports = BYTES_TAKE(&rest->ports, wire->port_count, wire_port);
    npu_bytes table = {bytes_take(&rest->tables, wire->table_size, 1), wire->table_size};
    *program = (npu_program){.bucket = wire->bucket, .call_count = wire->call_count,
                             .calls = BYTES_TAKE(&rest->calls, wire->call_count, wire_call)};
    if (!ports || !wire->port_count || !table.data || !program->calls) return npu_fail("it is cut short");
    size_t count = 0;
    for (size_t i = 0; i < program->call_count; count += program->calls[i++].argument_count)
        if (program->calls[i].shard >= plan->shard_count) return npu_fail("it calls a shard that it lacks");
    if (!(program->arguments = BYTES_TAKE(&rest->arguments, count, uint32_t))) return npu_fail("it is cut short");
    for (size_t i = 0; i < count; i++)
        if (program->arguments[i] >= wire->port_count) return npu_fail("it binds a port that it lacks");
    if (!(program->hints = calloc(count + 1, sizeof(size_t)))) return npu_out_of_memory(count);
    return readwrite_open(&program->ports, device, ports, wire->port_count, table);
}

static void read_text(npu_bytes section, char *zeros, size_t size) {
    if (section.size) memcpy(zeros, section.data, section.size < size ? section.size : size - 1);
}

static npu_status read_plan(npu_device *device, npu_digest identity, npu_bytes all, npu_plan *plan) {
    npu_bytes header = section_find(all, SECTION_PLAN);
    npu_bytes shards = section_find(all, SECTION_SHARDS), programs = section_find(all, SECTION_PROGRAMS);
    if (header.size < sizeof plan->wire) return npu_fail("it is cut short");
    memcpy(&plan->wire, header.data, sizeof plan->wire);
    read_text(section_find(all, SECTION_TITLE), plan->title, sizeof plan->title);
    read_text(section_find(all, SECTION_WHY_STATIC), plan->why_static, sizeof plan->why_static);
    read_text(section_find(all, SECTION_REFUSAL), plan->refusal, sizeof plan->refusal);
    npu_bytes widths = section_find(all, SECTION_WIDTHS);
    plan->widths = widths.data, plan->width_count = widths.size / sizeof(wire_width);
    plan->about = (wire_shard *)shards.data;
    plan->shard_count = shards.size / sizeof(wire_shard);
    for (size_t i = 0; i < plan->shard_count; i++)
        plan->about[i].content = npu_hash(identity, &plan->about[i].content, sizeof(npu_digest));

    plan->shards = calloc(plan->shard_count + 1, sizeof *plan->shards);
    plan->is_wanted = calloc(plan->shard_count + 1, sizeof *plan->is_wanted);
    plan->programs = calloc(programs.size / sizeof(wire_program) + 1, sizeof *plan->programs);
    if (!plan->shards || !plan->is_wanted || !plan->programs) return npu_out_of_memory(all.size);
    unread rest = {section_find(all, SECTION_PORTS), section_find(all, SECTION_TABLES),
                   section_find(all, SECTION_CALLS), section_find(all, SECTION_ARGUMENTS)};
    for (const wire_program *wire; (wire = BYTES_TAKE(&programs, 1, wire_program));)
        NPU_TRY(read_program(device, plan, wire, &rest, &plan->programs[plan->program_count++]));
    return NPU_OK;
}

npu_status plan_read(npu_device *device, npu_digest identity, npu_bytes sections, npu_plan **read) {
    npu_plan *plan = *read = calloc(1, sizeof *plan);
    if (!plan) return npu_out_of_memory(sizeof *plan);
    plan->digest = npu_hash(identity, sections.data, sections.size);
    if ((plan->bytes = malloc(sections.size + 1)) && sections.size) memcpy(plan->bytes, sections.data, sections.size);
    npu_status status = plan->bytes ? read_plan(device, identity, (npu_bytes){plan->bytes, sections.size}, plan)
                                    : npu_out_of_memory(sections.size);
    if (status) plan_free(plan), *read = NULL;
    return status;
}

void plan_free(npu_plan *plan) {
    if (!plan) return;
    for (size_t i = 0; i < plan->program_count; i++) {
        readwrite_close(&plan->programs[i].ports);
        free(plan->programs[i].hints);
    }
    free(plan->programs);
    free(plan->shards);
    free(plan->is_wanted);
    free(plan->bytes);
    free(plan);
}

// Choosing

npu_program *plan_choose(const npu_plan *plan, const wire_bucket *batch, int64_t remaining) {
    npu_program *best = NULL;
    bool saves = batch->least && remaining <= batch->least;
    for (npu_program *each = plan->programs; each < plan->programs + plan->program_count; each++) {
        const wire_bucket *bucket = &each->bucket;
        if (bucket->many_outputs == batch->many_outputs && bucket->lanes == batch->lanes &&
            (saves ? bucket->least == WIRE_SAVING : bucket->least <= remaining - batch->least) &&
            !bucket->tokens == !batch->tokens && !memcmp(bucket->windows, batch->windows, sizeof bucket->windows) &&
            (!best || bucket->tokens > best->bucket.tokens))
            best = each;
    }
    return best;
}

int64_t plan_takes(const npu_program *program, const wire_bucket *batch, int64_t remaining) {
    if (program->bucket.least != WIRE_SAVING) remaining -= batch->least;
    return remaining < program->bucket.tokens ? remaining : program->bucket.tokens;
}

static void mark(npu_plan *plan, const npu_program *program) {
    for (size_t i = 0; i < program->call_count; i++) plan->is_wanted[program->calls[i].shard] = true;
}

void plan_mark(npu_plan *plan, const npu_want *want) {
    memset(plan->is_wanted, 0, plan->shard_count * sizeof *plan->is_wanted);
    for (const npu_program *each = plan->programs; each < plan->programs + plan->program_count; each++)
        if (want->kind == WANT_ALL || (want->kind == WANT_FEW_OUTPUTS && !each->bucket.many_outputs)) mark(plan, each);
    const npu_program *program;
    for (int64_t left = want->bucket.tokens; want->kind == WANT_BATCH && (program = plan_choose(plan, &want->bucket, left));) {
        mark(plan, program);
        if ((left -= plan_takes(program, &want->bucket, left)) <= 0) break;
    }
}

bool plan_is_loaded(const npu_runtime *runtime, npu_plan *plan, const npu_want *want) {
    plan_mark(plan, want);
    for (size_t i = 0; i < plan->shard_count; i++)
        if (plan->is_wanted[i] && !shard_is_loaded(runtime, plan->shards[i])) return false;
    return true;
}

// Running

static bool fits(const npu_shard *shard, const wire_call *call, const npu_ports *ports, const uint32_t *arguments) {
    if (call->graph >= shard->graph_count || shard->graphs[call->graph].count != call->argument_count) return false;
    const wire_end *ends = shard->ends + (shard->graphs[call->graph].tensors - shard->tensors);
    for (uint32_t i = 0; i < call->argument_count; i++)
        if (ends[i].size != ports->ports[arguments[i]].size) return false;
    return true;
}

// QNN takes one mem handle for each address in a context, and each window sees a cache at another size.
static void follow_window(npu_shard *shard, const npu_program *program) {
    if (!memcmp(shard->last.windows, program->bucket.windows, sizeof shard->last.windows)) return;
    handles_forget_tensors(program->ports.device, shard->context.handle);
    shard->last = program->bucket;
}

static void add_estimate(wire_estimate *sum, const wire_estimate *estimate) {
    sum->us += estimate->us;
    sum->cycles += estimate->cycles;
    sum->bytes_read += estimate->bytes_read;
    sum->bytes_spilled += estimate->bytes_spilled;
    sum->bytes_written += estimate->bytes_written;
    sum->uncosted_ops += estimate->uncosted_ops;
}

npu_status program_execute(npu_runtime *runtime, const npu_plan *plan, npu_program *program, const npu_span *spans,
                           size_t count, npu_abort abort) {
    uint64_t start = trace_now(&runtime->trace);
    NPU_TRY(readwrite_bind(&program->ports, spans, count, &runtime->counters.bytes_copied));
    runtime->overflowed = NULL;
    if (runtime->mode == NPU_RUN) NPU_TRY(watch_inputs(&program->ports));
    trace_span(&runtime->trace, "bind", start);
    runtime->last_bucket = program->bucket;
    size_t next = 0;
    for (const wire_call *call = program->calls; call < program->calls + program->call_count; call++) {
        npu_shard *shard = plan->shards[call->shard];
        const uint32_t *arguments = program->arguments + next;
        if (abort.asks && abort.asks(abort.state)) return npu_fail_as(NPU_ABORTED, "the host aborted the run");
        if (!shard_is_loaded(runtime, shard) || !fits(shard, call, &program->ports, arguments))
            return npu_fail("a compiled graph is damaged");
        if (runtime->mode == NPU_RUN) {
            follow_window(shard, program);
            NPU_TRY(execute_graph(runtime, &shard->context, &shard->graphs[call->graph], &program->ports, arguments,
                                  program->hints + next, "run a graph"));
        }
        runtime->counters.dispatches++;
        add_estimate(&runtime->estimated, &shard->wires[call->graph].estimate);
        next += call->argument_count;
    }
    npu_status status = runtime->mode == NPU_RUN ? watch_results(&program->ports) : NPU_OK;
    if (status) runtime->overflowed = &program->ports;
    return status;
}

void program_commit(npu_runtime *runtime, const npu_program *program, const npu_span *spans) {
    uint64_t start = trace_now(&runtime->trace);
    readwrite_commit(&program->ports, spans, &runtime->counters.bytes_copied);
    if (runtime->mode == NPU_RUN) logits_mend(&program->ports, spans);
    runtime->commits++;
    trace_span(&runtime->trace, "commit", start);
}
