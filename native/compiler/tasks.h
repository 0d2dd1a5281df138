// A task plans an order and compiles its missing shards, several at once, on threads of its own.
// Those threads never take the runtime's lock, so tokens go on meanwhile.
#pragma once

#include "cache/cache.h"
#include "compiler/order.h"
#include "compiler/report.h"

// A plan or a shard that was just made. It has its bytes unless the cache does.
typedef struct {
    npu_digest key;
    npu_buffer bytes;
} npu_fresh;

typedef struct {
    npu_cache *cache;
    npu_workers workers; // whose lock guards the rest of this too
    struct npu_task *first;
    NPU_LIST(npu_fresh) fresh;
    size_t memory_in_use, memory_for_jobs;
    bool has_noted_shard; // they would all say the same
    npu_digest last_note;
    size_t yielding; // compilers that work for tasks which nobody awaits
    struct {         // of the background tasks that were cancelled
        bool exists;
        size_t shards;
        uint64_t seconds;
        wire_model model;
    } unfinished;
} npu_tasks;

// Unless it is awaited, its compilers yield to the host. In the background it also tells of its progress, compiles
// all of its plan's programs, and is saved for `ggml-npu compile` if it is cancelled.
typedef enum { TASK_AHEAD, TASK_BACKGROUND, TASK_AWAITED } task_urgency;

// `rejected` is the key of a shard whose file is of no use.
npu_status task_start(npu_tasks *tasks, npu_digest identity, const npu_order *order, npu_digest rejected, task_urgency urgency);
// Makes the task of this key, if there is one, at least so urgent.
void task_hasten(npu_tasks *tasks, npu_digest key, task_urgency urgency);
// Whether a task is running for these weights that has no signature, or none yet.
bool tasks_compile_static(npu_tasks *tasks, npu_digest weights);
// NPU_PENDING while the task of this key runs, then once how it ended. With `waits`, takes a fraction of a second.
npu_status task_poll(npu_tasks *tasks, npu_digest key, bool waits, task_report *report);
// These end tasks and wait for that: the one of this key, or all that read these bytes (SIZE_MAX for any).
void task_cancel(npu_tasks *tasks, npu_digest key);
void tasks_cancel_readers(npu_tasks *tasks, npu_bytes bytes);
void tasks_tell_unfinished(const npu_tasks *tasks);
// With `taken`, the caller takes it over.
bool tasks_have_fresh(npu_tasks *tasks, npu_digest key, npu_fresh *taken);
