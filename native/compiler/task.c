#include "compiler/task.h"

#include <stdlib.h>
#include <string.h>

npu_task **tasks_find(npu_tasks *tasks, npu_digest key) {
    npu_task **link = &tasks->first;
    while (*link && !npu_same((*link)->order.name.key, key)) link = &(*link)->next;
    return link;
}

task_report task_report_of(const npu_task *task) {
    uint64_t ms = ((task->has_ended ? task->end : os_now_us()) - task->start) / 1000,
             ms_left = task->ms_total - task->ms_done;
    task_report report = {
        .done = task->done, .total = task->total, .seconds = ms / 1000, .is_behind_others = task->is_behind_others};
    if (!task->total) return report;
    NPU_FORMAT(report.title, "%s", task->plan->title);
    // Until each thread has finished a job, the guesses have not been held against this machine.
    report.seconds_left = (task->done >= task->threads ? ms_left * ms / task->ms_done : ms_left / task->threads) / 1000;
    return report;
}

// Results

bool tasks_have_fresh(npu_tasks *tasks, npu_digest key, npu_fresh *taken) {
    os_lock(&tasks->workers.lock);
    size_t i = 0;
    while (i < tasks->fresh.count && !npu_same(tasks->fresh.items[i].key, key)) i++;
    bool is_there = i < tasks->fresh.count;
    if (is_there && taken) {
        *taken = tasks->fresh.items[i];
        tasks->fresh.items[i] = tasks->fresh.items[--tasks->fresh.count];
    }
    os_unlock(&tasks->workers.lock);
    return is_there;
}

npu_status tasks_keep_fresh(npu_tasks *tasks, npu_digest key, npu_buffer result) {
    npu_fresh stale = {0};
    tasks_lock(tasks);
    tasks_have_fresh(tasks, key, &stale);
    npu_status status = NPU_RESERVE(tasks->fresh, tasks->fresh.count + 1);
    if (!status) tasks->fresh.items[tasks->fresh.count++] = (npu_fresh){key, result};
    tasks_unlock(tasks);
    free(stale.bytes.items);
    if (status) free(result.items);
    return status;
}

npu_status task_copy_bytes(npu_bytes bytes, npu_buffer *copy) {
    NPU_TRY(NPU_RESERVE(*copy, bytes.size + 1));
    if (bytes.size) memcpy(copy->items, bytes.data, bytes.size);
    copy->count = bytes.size;
    return NPU_OK;
}
