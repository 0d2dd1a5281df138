#include "compiler/tasks.h"

#include <stdlib.h>
#include <string.h>

#include "compiler/jobs.h"
#include "compiler/saved.h"

// Starting and ending. The callers hold the runtime's lock, or else only poll.

// Its thread has been joined, if it had one.
static void free_task(npu_task *task) {
    plan_free(task->plan);
    free(task->is_missing);
    free(task->request.items);
    free(task->signature.items);
    free((void *)task->order.constants);
    free(task);
}

static npu_status write_request(npu_task *task, const npu_order *order) {
    npu_constant *constants = calloc(order->constant_count + 1, sizeof *constants);
    wire_constant *listed = calloc(order->constant_count + 1, sizeof *listed);
    const void *largest = NULL;
    task->order.constants = constants;
    for (size_t i = 0; constants && listed && i < order->constant_count; i++) {
        constants[i] = order->constants[i];
        listed[i] = (wire_constant){constants[i].digest, 0, constants[i].bytes.size};
        if (listed[i].size <= task->model.size) continue;
        task->model.digest = listed[i].digest;
        task->model.size = listed[i].size;
        largest = constants[i].bytes.data;
    }
    char path[sizeof task->model.path] = "";
    if (largest) os_mapped_file(largest, path, sizeof path);
    const char *name = path; // a bundle goes to other people, so it has the file's name alone
    for (const char *at = path; *at && task->all->cache->bundle.role; at++)
        if (*at == '/' || *at == '\\') name = at + 1;
    NPU_FORMAT(task->model.path, "%s", name);
    npu_status status = constants && listed ? section_add(&task->request, SECTION_CONSTANTS, listed,
                                                          order->constant_count * sizeof *listed)
                                            : npu_out_of_memory(order->constant_count * sizeof *listed);
    free(listed);
    NPU_TRY(status);
    NPU_TRY(section_add(&task->request, SECTION_TENSORS, order->tensors.data, order->tensors.size));
    NPU_TRY(section_add(&task->request, SECTION_SEEN, order->seen.data, order->seen.size));
    // These are of use until the request grows, which is after the search.
    task->order.tensors = section_find((npu_bytes){task->request.items, task->request.count}, SECTION_TENSORS);
    task->order.seen = section_find((npu_bytes){task->request.items, task->request.count}, SECTION_SEEN);
    if (!order->signature) return NPU_OK;
    NPU_TRY(task_copy_bytes((npu_bytes){order->signature, order->scope.signature_size}, &task->signature));
    task->order.signature = task->signature.items;
    return NPU_OK;
}

npu_status task_start(npu_tasks *tasks, npu_digest identity, const npu_order *order, npu_digest rejected,
                      task_urgency urgency) {
    npu_task *task = malloc(sizeof *task);
    if (!task) return npu_out_of_memory(sizeof *task);
    *task = (npu_task){.all = tasks,
                       .identity = identity,
                       .rejected = rejected,
                       .order = *order,
                       .urgency = urgency,
                       .start = os_now_us()};
    if (urgency != TASK_AHEAD) task->wanted = task->start;
    if (urgency == TASK_BACKGROUND) task->order.want.kind = WANT_ALL;
    npu_status status = write_request(task, order);
    if (!status) status = os_thread_start(&task->thread, task_run, task);
    if (status) {
        free_task(task);
        return status;
    }
    tasks_lock(tasks);
    task->next = tasks->first;
    tasks->first = task;
    tasks_unlock(tasks);
    return NPU_OK;
}

void task_hasten(npu_tasks *tasks, npu_digest key, task_urgency urgency) {
    os_lock(&tasks->workers.lock);
    npu_task *task = *tasks_find(tasks, key);
    if (task && task->urgency < urgency) task->urgency = urgency;
    if (task) task->wanted = os_now_us();
    os_unlock(&tasks->workers.lock);
}

bool tasks_compile_static(npu_tasks *tasks, npu_digest weights) {
    os_lock(&tasks->workers.lock);
    const npu_task *task = tasks->first;
    while (task && (task->has_ended || task->order.signature || !npu_same(task->order.name.weights, weights)))
        task = task->next;
    os_unlock(&tasks->workers.lock);
    return task != NULL;
}

npu_status task_poll(npu_tasks *tasks, npu_digest key, bool waits, task_report *report) {
    os_lock(&tasks->workers.lock);
    npu_task **link = tasks_find(tasks, key);
    if (waits && *link && !(*link)->has_ended) {
        os_wait(&tasks->workers.lock);
        link = tasks_find(tasks, key);
    }
    npu_task *task = *link;
    bool is_running = task && !task->has_ended;
    if (task) *report = task_report_of(task);
    if (task && !is_running) *link = task->next;
    os_unlock(&tasks->workers.lock);
    if (!task || is_running) return task ? npu_fail_as(NPU_PENDING, "it is compiling") : NPU_OK;
    npu_status status = task->error.code ? npu_fail_as(task->error.code, "%s", task->error.message) : NPU_OK;
    os_thread_join(&task->thread);
    free_task(task);
    return status;
}

static bool reads(const npu_task *task, npu_bytes bytes) {
    uintptr_t start = (uintptr_t)bytes.data;
    for (size_t i = 0; i < task->order.constant_count; i++)
        if ((uintptr_t)task->order.constants[i].bytes.data - start < bytes.size) return true;
    return false;
}

// Its thread has ended.
static void save_unfinished(const npu_task *task) {
    npu_tasks *tasks = task->all;
    const npu_order *order = &task->order;
    char path[NPU_PATH_MAX];
    wire_saved header = {task->identity, .is_static = order->is_static};
    npu_bytes tensors = section_find((npu_bytes){task->request.items, task->request.count}, SECTION_TENSORS);
    if (cache_prepare(tasks->cache, order->name.key, CACHE_UNFINISHED, path) ||
        saved_write(tasks->cache->device, path, order->name.key, header, tensors, order->constants,
                    order->constant_count))
        return;
    tasks->unfinished.exists = true;
    tasks->unfinished.shards += task->total - task->done;
    tasks->unfinished.seconds += task_report_of(task).seconds_left;
    if (task->model.size > tasks->unfinished.model.size) tasks->unfinished.model = task->model;
}

void tasks_tell_unfinished(const npu_tasks *tasks) {
    if (tasks->unfinished.exists)
        report_unfinished(tasks->unfinished.shards, tasks->unfinished.seconds, tasks->unfinished.model.path);
}

static void cancel(npu_tasks *tasks, const npu_digest *key, npu_bytes bytes) {
    tasks_lock(tasks);
    npu_task *cancelled = NULL;
    for (npu_task **link = &tasks->first, *task; (task = *link);) {
        task->was_running = !task->has_ended;
        task->cancelled = key ? npu_same(task->order.name.key, *key) : bytes.size == SIZE_MAX || reads(task, bytes);
        if (!task->cancelled) {
            link = &task->next;
            continue;
        }
        *link = task->next;
        task->next = cancelled;
        cancelled = task;
    }
    tasks_unlock(tasks);
    while (cancelled) {
        npu_task *task = cancelled;
        cancelled = task->next;
        os_thread_join(&task->thread);
        bool is_whole = !task->error.code && task->done == task->total;
        if (task->urgency == TASK_BACKGROUND && task->was_running && !is_whole) save_unfinished(task);
        free_task(task);
    }
}

void task_cancel(npu_tasks *tasks, npu_digest key) { cancel(tasks, &key, (npu_bytes){0}); }
void tasks_cancel_readers(npu_tasks *tasks, npu_bytes bytes) { cancel(tasks, NULL, bytes); }
