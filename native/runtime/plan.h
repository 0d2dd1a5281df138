// How a snapshot runs: a program for each bucket, whose calls are graphs in shards.
#pragma once

#include "runtime/shard.h"

typedef struct {
    wire_bucket bucket;
    npu_ports ports;
    const wire_call *calls;
    size_t call_count;
    const uint32_t *arguments;
    size_t *hints; // one for each argument
} npu_program;

typedef struct {
    npu_digest key;
    npu_digest family;  // not zero for those that differ only in how many cache cells they read
    npu_digest weights; // the same for all shapes of one part of a model
    const void *owner;  // the buffer of its weights, or NULL
    const void *runner; // who used it last
} plan_name;

typedef struct npu_plan {
    plan_name name;
    npu_digest digest;
    wire_plan wire;
    char title[128], why_static[160];
    char refusal[256]; // why its one node cannot run on the device, or empty
    const wire_width *widths; // none, unless it computes in integers
    size_t width_count;
    npu_program *programs;
    size_t program_count;
    wire_shard *about;  // of each shard, with its key for `content`
    npu_shard **shards; // these are there while the plan is resident
    bool *is_wanted;    // see plan_mark
    size_t shard_count;
    uint64_t used;
    bool is_costed;
    char *bytes;
} npu_plan;

typedef enum { WANT_BATCH, WANT_ALL, WANT_FEW_OUTPUTS, WANT_NONE } want_kind;

// Which programs. For a batch, `bucket` has its tokens (0 for static shapes), outputs and windows.
// Its `least` says how many of the last tokens have their recurrent states saved, one by one.
typedef struct {
    want_kind kind;
    wire_bucket bucket;
} npu_want;

typedef struct {
    bool (*asks)(void *state); // or NULL
    void *state;
} npu_abort;

// `identity` is of all that a compiled graph depends on, besides the graph.
npu_status plan_read(npu_device *device, npu_digest identity, npu_bytes sections, npu_plan **plan);
void plan_free(npu_plan *plan);
// The largest program that this many remaining tokens are worth, or NULL.
npu_program *plan_choose(const npu_plan *plan, const wire_bucket *batch, int64_t remaining);
// How many of those tokens that program takes.
int64_t plan_takes(const npu_program *program, const wire_bucket *batch, int64_t remaining);
// Sets `is_wanted` for the shards that those programs call.
void plan_mark(npu_plan *plan, const npu_want *want);
// The same, and whether all of those are loaded.
bool plan_is_loaded(const npu_runtime *runtime, npu_plan *plan, const npu_want *want);

// These two are a run. Until the second it has changed no span, and its results are in its ports.
npu_status program_execute(npu_runtime *runtime, const npu_plan *plan, npu_program *program, const npu_span *spans,
                           size_t count, npu_abort abort);
void program_commit(npu_runtime *runtime, const npu_program *program, const npu_span *spans);
