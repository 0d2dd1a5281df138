// A task, and the state that all tasks share. tasks.c starts and ends them, and jobs.c carries them out.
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

typedef struct npu_task {
    struct npu_task *next;
    npu_tasks *all;
    npu_digest identity, rejected;
    npu_order order; // with its own copy of the constants
    npu_buffer request, signature;
    wire_model model;
    _Atomic task_urgency urgency;
    os_thread thread;
    _Atomic bool cancelled;

    npu_plan *plan;
    npu_bytes recipes;
    bool keeps_shards; // the cache is too small for them
    // Under the lock:
    bool *is_missing; // and nobody here has taken it
    size_t done, total, failures, threads;
    uint64_t start, end, ms_done, ms_total;
    uint64_t wanted;                               // when a batch last asked for it
    bool has_ended, was_running, is_behind_others; // the second, when it was cancelled
    npu_error error;                               // its code is 0 unless the task failed
} npu_task;

static inline void tasks_lock(npu_tasks *tasks) { os_lock(&tasks->workers.lock); }

// It wakes whoever waits for a change.
static inline void tasks_unlock(npu_tasks *tasks) {
    os_wake(&tasks->workers.lock);
    os_unlock(&tasks->workers.lock);
}

// The callers of these two hold the lock. The first gives the link to a key's task, which is NULL if it has none.
npu_task **tasks_find(npu_tasks *tasks, npu_digest key);
task_report task_report_of(const npu_task *task);
// With `taken`, the caller takes it over.
bool tasks_have_fresh(npu_tasks *tasks, npu_digest key, npu_fresh *taken);
// Takes `result` over, even if it fails.
npu_status tasks_keep_fresh(npu_tasks *tasks, npu_digest key, npu_buffer result);
npu_status task_copy_bytes(npu_bytes bytes, npu_buffer *copy);
