// A task plans an order and compiles its missing shards, several at once, on threads of its own.
// Those threads never take the runtime's lock, so tokens go on meanwhile.
#pragma once

#include "compiler/task.h"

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
