#include "compiler/tasks.h"

#include <stdlib.h>
#include <string.h>

#include "compiler/room.h"
#include "compiler/saved.h"

enum {
    MOST_THREADS = 64,
    MOST_FAILURES = 2,    // one job may just be unlucky
    WORTH_A_JOB_MS = 4000, // another compiler takes a second or two to start
    WORTH_A_LINE_MS = 2000,
};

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
    uint64_t wanted; // when a batch last asked for it
    bool has_ended, was_running, is_behind_others; // the second, when it was cancelled
    npu_error error; // its code is 0 unless the task failed
} npu_task;

#define LOCK(tasks) os_lock(&(tasks)->workers.lock)
#define UNLOCK(tasks) (os_wake(&(tasks)->workers.lock), os_unlock(&(tasks)->workers.lock))

// Progress. The callers hold the lock.

static task_report report_of(const npu_task *task) {
    uint64_t ms = ((task->has_ended ? task->end : os_now_us()) - task->start) / 1000, ms_left = task->ms_total - task->ms_done;
    task_report report = {.done = task->done, .total = task->total, .seconds = ms / 1000,
                          .is_behind_others = task->is_behind_others};
    if (!task->total) return report;
    NPU_FORMAT(report.title, "%s", task->plan->title);
    // Until each thread has finished a job, the guesses have not been held against this machine.
    report.seconds_left = (task->done >= task->threads ? ms_left * ms / task->ms_done : ms_left / task->threads) / 1000;
    return report;
}

// Whoever awaits a task shows its progress. In the background the host may be idle, so the task speaks for itself.
static void tell_progress(const npu_task *task) {
    bool is_brief = task->total < 2 && task->ms_total < WORTH_A_LINE_MS;
    if (task->urgency != TASK_BACKGROUND || is_brief || task->cancelled || task->failures) return;
    char text[REPORT_TEXT_MAX];
    task_report report = report_of(task);
    report_progress(&report, true, text);
    if (report.done < report.total) npu_note("%s.", text);
    else npu_note("compiled %s.", report.title);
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

// Takes `result` over, even if it fails.
static npu_status keep_fresh(npu_tasks *tasks, npu_digest key, npu_buffer result) {
    npu_fresh stale = {0};
    LOCK(tasks);
    tasks_have_fresh(tasks, key, &stale);
    npu_status status = NPU_RESERVE(tasks->fresh, tasks->fresh.count + 1);
    if (!status) tasks->fresh.items[tasks->fresh.count++] = (npu_fresh){key, result};
    UNLOCK(tasks);
    free(stale.bytes.items);
    if (status) free(result.items);
    return status;
}

static npu_status copy_of(npu_bytes bytes, npu_buffer *copy) {
    NPU_TRY(NPU_RESERVE(*copy, bytes.size + 1));
    if (bytes.size) memcpy(copy->items, bytes.data, bytes.size);
    copy->count = bytes.size;
    return NPU_OK;
}

// Stores the result, and takes it over.
static npu_status deliver(npu_task *task, npu_digest key, const char *kind, npu_buffer result) {
    npu_tasks *tasks = task->all;
    npu_status status = section_add(&result, SECTION_MODEL, &task->model, sizeof task->model);
    if (!status && task->keeps_shards) status = npu_fail("a graph is larger than GGML_NPU_CACHE_MB");
    if (!status) status = cache_store(tasks->cache, key, kind, (npu_bytes){result.items, result.count});
    if (!status && strcmp(kind, CACHE_PLAN)) free(result.items), result = (npu_buffer){0};
    status = cache_cannot_write(tasks->cache, status);
    if (!status) return keep_fresh(tasks, key, result);
    free(result.items);
    return status;
}

static size_t most_compilers(const npu_settings *settings) { return settings->jobs ? settings->jobs : os_core_count(); }

// A model in many splits starts a task for each at once, so those that nobody awaits take turns.
static npu_status ask(npu_task *task, uint64_t kind, npu_bytes body, npu_buffer *answer) {
    npu_tasks *tasks = task->all;
    LOCK(tasks);
    while (task->urgency != TASK_AWAITED && !task->cancelled && tasks->yielding >= most_compilers(tasks->cache->settings))
        os_wait(&tasks->workers.lock);
    bool yields = task->urgency != TASK_AWAITED, is_cancelled = task->cancelled;
    if (yields && !is_cancelled) tasks->yielding++;
    UNLOCK(tasks);
    if (is_cancelled) return npu_fail("compiling was cancelled.");

    npu_question question = {kind, body, task->order.constants, task->order.constant_count, &task->cancelled, yields};
    npu_status status = worker_ask(&tasks->workers, tasks->cache->device, question, answer, NULL);
    LOCK(tasks);
    if (yields) tasks->yielding--;
    UNLOCK(tasks);
    return status;
}

static bool is_compiled(npu_task *task, npu_digest key) {
    return cache_has(task->all->cache, key, CACHE_SHARD) || tasks_have_fresh(task->all, key, NULL);
}

// Jobs

static npu_status compile(npu_task *task, const wire_shard *shard) {
    npu_buffer result;
    npu_bytes recipe = task->recipes;
    if (!bytes_take(&recipe, shard->recipe_start, 1) || recipe.size < shard->recipe_size) return npu_fail("a plan lacks a recipe.");
    npu_status status = ask(task, FRAME_COMPILE, (npu_bytes){recipe.data, shard->recipe_size}, &result);
    if (status) return npu_fail_as(status->code, "cannot compile %s: %s", task->plan->title, status->message);
    task->all->workers.runtime->compiles += shard->graph_count;
    npu_bytes note = section_find((npu_bytes){result.items, result.count}, SECTION_NOTE);
    LOCK(task->all);
    if (note.size && !task->all->has_noted_shard) npu_note("%.*s", (int)note.size, (const char *)note.data);
    task->all->has_noted_shard |= note.size > 0;
    UNLOCK(task->all);
    return deliver(task, shard->content, CACHE_SHARD, result);
}

static bool has_memory_for(npu_tasks *tasks, const wire_shard *shard) {
    size_t total;
    if (!tasks->memory_in_use) os_memory_size(&tasks->memory_for_jobs, &total);
    return !tasks->memory_in_use || tasks->cache->settings->jobs ||
           tasks->memory_in_use + shard->job_memory <= tasks->memory_for_jobs / 4 * 3;
}

// A long prompt passes through KV buckets that it will not need again, so the one that was wanted last comes first.
static bool is_overtaken(const npu_task *task) {
    for (const npu_task *other = task->all->first; other && task->urgency != TASK_AWAITED; other = other->next)
        if (!other->has_ended && other->wanted > task->wanted && npu_same(other->order.name.weights, task->order.name.weights))
            return true;
    return false;
}

// The longest job that is left, unless memory is short or others who share the cache have it in hand.
// `*is_over` if there is none to wait for.
static const wire_shard *take_job(npu_task *task, int *claim, bool *is_over) {
    const npu_plan *plan = task->plan;
    *is_over = true;
    for (const wire_shard *tried = NULL, *next; !task->cancelled && task->failures < MOST_FAILURES; tried = next) {
#define IS_LONGER(a, b) ((a)->job_ms != (b)->job_ms ? (a)->job_ms > (b)->job_ms : (a) < (b))
        next = NULL;
        for (const wire_shard *each = plan->about; each < plan->about + plan->shard_count; each++)
            if (task->is_missing[each - plan->about] && (!tried || IS_LONGER(tried, each)) && (!next || IS_LONGER(each, next)))
                next = each;
        if (!next) break;
        *is_over = false;
        if (is_overtaken(task)) break;
        if (!has_memory_for(task->all, next)) continue;
        if (cache_claim(task->all->cache, next->content, claim)) return task->is_missing[next - plan->about] = false, next;
        if (npu_same(next->content, task->rejected)) task->rejected = (npu_digest){0}; // it is being replaced
        task->is_behind_others = true;
    }
    return NULL;
}

static void record_failure(npu_task *task, npu_status status) {
    if (status && !task->failures++) task->error = *status;
}

static void *do_jobs(void *state) {
    npu_task *task = state;
    npu_tasks *tasks = task->all;
    LOCK(tasks);
    for (bool is_over = false; !is_over;) {
        int claim;
        const wire_shard *shard = take_job(task, &claim, &is_over);
        if (!shard && !is_over) os_wait(&tasks->workers.lock);
        if (!shard) continue;
        bool is_needed = npu_same(shard->content, task->rejected) || !is_compiled(task, shard->content);
        tasks->memory_in_use += shard->job_memory;
        task->is_behind_others = false;
        UNLOCK(tasks);
        npu_status status = is_needed ? compile(task, shard) : NPU_OK;
        os_unlock_slot(claim);
        LOCK(tasks);
        tasks->memory_in_use -= shard->job_memory;
        if (!status) {
            task->done++;
            task->ms_done += shard->job_ms;
        }
        record_failure(task, status);
        tell_progress(task);
    }
    UNLOCK(tasks);
    return NULL;
}

static void run_jobs(npu_task *task) {
    os_thread others[MOST_THREADS] = {0};
    for (size_t i = 1; i < task->threads && !os_thread_start(&others[i], do_jobs, task);) i++;
    do_jobs(task);
    for (size_t i = 1; i < task->threads; i++) os_thread_join(&others[i]);
}

// Planning

static bool is_all_stored(npu_task *task) {
    char path[NPU_PATH_MAX];
    cache_file file;
    npu_plan *plan = NULL;
    const npu_cache *cache = task->all->cache;
    if (!cache_file_path(cache->settings->cache, task->order.name.key, CACHE_PLAN, path) ||
        cache_file_open(path, &task->order.name.key, &file))
        return false;
    bool is_stored = !plan_read(cache->device, task->identity, file.content, &plan);
    cache_file_close(&file);
    if (plan) plan_mark(plan, &task->order.want);
    for (size_t i = 0; is_stored && i < plan->shard_count; i++)
        is_stored = !plan->is_wanted[i] || is_compiled(task, plan->about[i].content);
    plan_free(plan);
    return is_stored;
}

static npu_status list_jobs(npu_task *task, npu_plan *plan, npu_bytes note) {
    npu_tasks *tasks = task->all;
    const npu_settings *settings = tasks->cache->settings;
    size_t count = 0, size = 0, ms = 0;
    if (!(task->is_missing = calloc(plan->shard_count + 1, sizeof(bool)))) return npu_out_of_memory(plan->shard_count);
    plan_mark(plan, &task->order.want);
    for (size_t i = 0; i < plan->shard_count; i++) {
        const wire_shard *shard = &plan->about[i];
        if (!plan->is_wanted[i]) continue;
        size += shard->size;
        task->is_missing[i] = npu_same(shard->content, task->rejected) || !is_compiled(task, shard->content);
        if (task->is_missing[i]) count++, ms += shard->job_ms;
    }
    // A plan that does not fit is delivered with no shards, and loading it tells why.
    if (!count || room_check_device(tasks->cache, &task->order, plan)) return NPU_OK;
    NPU_TRY(room_check(tasks->cache, &task->order, plan, task->is_missing));
    // Trimming the cache for the last shards would remove the first.
    task->keeps_shards = !tasks->cache->bundle.role && size > settings->cache_mb << 20;
    size_t threads = most_compilers(settings), worth = settings->jobs ? count : 1 + ms / WORTH_A_JOB_MS;
    if (threads > worth) threads = worth;
    if (threads > count) threads = count;

    LOCK(tasks);
    npu_digest digest = npu_hash(task->order.name.weights, note.data, note.size);
    if (note.size && !tasks->workers.runtime->is_quiet && !npu_same(digest, tasks->last_note))
        npu_note("%.*s", (int)note.size, (const char *)note.data);
    tasks->last_note = digest;
    task->threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    task->total = count, task->ms_total = ms, task->start = os_now_us();
    tell_progress(task);
    UNLOCK(tasks);
    return NPU_OK;
}

static npu_task **find(npu_tasks *tasks, npu_digest key) {
    npu_task **link = &tasks->first;
    while (*link && !npu_same((*link)->order.name.key, key)) link = &(*link)->next;
    return link;
}

static npu_status store_signature(npu_tasks *tasks, npu_digest key, npu_bytes signature) {
    npu_status status = cache_store(tasks->cache, key, CACHE_SIGNATURE, signature);
    if (!status) return NPU_OK;
    NPU_TRY(cache_cannot_write(tasks->cache, status));
    npu_buffer copy = {0};
    NPU_TRY(copy_of(signature, &copy));
    return keep_fresh(tasks, key, copy);
}

// With a signature the task gets another key. `*is_over` if nothing is left for it to do.
static npu_status search(npu_task *task, bool *is_over) {
    npu_tasks *tasks = task->all;
    NPU_TRY(ask(task, FRAME_FIND_SIGNATURE, (npu_bytes){task->request.items, task->request.count}, &task->signature));
    npu_bytes signature = {task->signature.items, task->signature.count};
    npu_order order = task->order;
    search_result result = order.search.adopt(&order, signature);
    if (result == SEARCH_FOUND_NONE) return NPU_OK;
    NPU_TRY(store_signature(tasks, order.search.key, signature));
    order.may_be_stored = true;
    LOCK(tasks);
    *is_over = result == SEARCH_FOUND_CUT || *find(tasks, order.name.key);
    if (!*is_over) task->order = order;
    UNLOCK(tasks);
    return NPU_OK;
}

static npu_status carry_out(npu_task *task, npu_buffer *answer) {
    const npu_order *order = &task->order;
    bool is_over = false;
    if (order->search.adopt) NPU_TRY(search(task, &is_over));
    if (is_over || (order->may_be_stored && is_all_stored(task))) return NPU_OK;
    NPU_TRY(section_add(&task->request, SECTION_SCOPE, &order->scope, sizeof order->scope));
    NPU_TRY(section_add(&task->request, SECTION_SIGNATURE, order->signature, order->scope.signature_size));
    NPU_TRY(ask(task, FRAME_PLAN, (npu_bytes){task->request.items, task->request.count}, answer));
    npu_bytes all = {answer->items, answer->count}, stored = section_find(all, SECTION_STORED);
    npu_buffer copy = {0};
    task->recipes = section_find(all, SECTION_RECIPES);
    NPU_TRY(plan_read(task->all->cache->device, task->identity, stored, &task->plan));
    NPU_TRY(list_jobs(task, task->plan, section_find(all, SECTION_NOTE)));
    NPU_TRY(copy_of(stored, &copy));
    NPU_TRY(deliver(task, task->order.name.key, CACHE_PLAN, copy));
    if (task->total) run_jobs(task);
    return NPU_OK;
}

static void *run_task(void *state) {
    npu_task *task = state;
    npu_buffer answer = {0};
    npu_status status = carry_out(task, &answer);
    free(answer.items);
    char path[NPU_PATH_MAX];
    bool is_finished = !status && !task->failures && !task->cancelled && task->order.want.kind == WANT_ALL;
    if (is_finished && cache_file_path(task->all->cache->settings->cache, task->order.name.key, CACHE_UNFINISHED, path))
        os_remove_file(path);
    LOCK(task->all);
    record_failure(task, status);
    task->has_ended = true;
    task->end = os_now_us();
    UNLOCK(task->all);
    return NULL;
}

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
        task->model.digest = listed[i].digest, task->model.size = listed[i].size, largest = constants[i].bytes.data;
    }
    char path[sizeof task->model.path] = "";
    if (largest) os_mapped_file(largest, path, sizeof path);
    const char *name = path; // a bundle goes to other people, so it has the file's name alone
    for (const char *at = path; *at && task->all->cache->bundle.role; at++)
        if (*at == '/' || *at == '\\') name = at + 1;
    NPU_FORMAT(task->model.path, "%s", name);
    npu_status status = constants && listed ? section_add(&task->request, SECTION_CONSTANTS, listed, order->constant_count * sizeof *listed)
                                            : npu_out_of_memory(order->constant_count * sizeof *listed);
    free(listed);
    NPU_TRY(status);
    NPU_TRY(section_add(&task->request, SECTION_TENSORS, order->tensors.data, order->tensors.size));
    NPU_TRY(section_add(&task->request, SECTION_SEEN, order->seen.data, order->seen.size));
    // These are of use until the request grows, which is after the search.
    task->order.tensors = section_find((npu_bytes){task->request.items, task->request.count}, SECTION_TENSORS);
    task->order.seen = section_find((npu_bytes){task->request.items, task->request.count}, SECTION_SEEN);
    if (!order->signature) return NPU_OK;
    NPU_TRY(copy_of((npu_bytes){order->signature, order->scope.signature_size}, &task->signature));
    task->order.signature = task->signature.items;
    return NPU_OK;
}

npu_status task_start(npu_tasks *tasks, npu_digest identity, const npu_order *order, npu_digest rejected, task_urgency urgency) {
    npu_task *task = malloc(sizeof *task);
    if (!task) return npu_out_of_memory(sizeof *task);
    *task = (npu_task){.all = tasks, .identity = identity, .rejected = rejected, .order = *order,
                       .urgency = urgency, .start = os_now_us()};
    if (urgency != TASK_AHEAD) task->wanted = task->start;
    if (urgency == TASK_BACKGROUND) task->order.want.kind = WANT_ALL;
    npu_status status = write_request(task, order);
    if (status || (status = os_thread_start(&task->thread, run_task, task))) return free_task(task), status;
    LOCK(tasks);
    task->next = tasks->first;
    tasks->first = task;
    UNLOCK(tasks);
    return NPU_OK;
}

void task_hasten(npu_tasks *tasks, npu_digest key, task_urgency urgency) {
    os_lock(&tasks->workers.lock);
    npu_task *task = *find(tasks, key);
    if (task && task->urgency < urgency) task->urgency = urgency;
    if (task) task->wanted = os_now_us();
    os_unlock(&tasks->workers.lock);
}

bool tasks_compile_static(npu_tasks *tasks, npu_digest weights) {
    os_lock(&tasks->workers.lock);
    const npu_task *task = tasks->first;
    while (task && (task->has_ended || task->order.signature || !npu_same(task->order.name.weights, weights))) task = task->next;
    os_unlock(&tasks->workers.lock);
    return task != NULL;
}

npu_status task_poll(npu_tasks *tasks, npu_digest key, bool waits, task_report *report) {
    os_lock(&tasks->workers.lock);
    npu_task **link = find(tasks, key);
    if (waits && *link && !(*link)->has_ended) os_wait(&tasks->workers.lock), link = find(tasks, key);
    npu_task *task = *link;
    bool is_running = task && !task->has_ended;
    if (task) *report = report_of(task);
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
        saved_write(tasks->cache->device, path, order->name.key, header, tensors, order->constants, order->constant_count))
        return;
    tasks->unfinished.exists = true;
    tasks->unfinished.shards += task->total - task->done;
    tasks->unfinished.seconds += report_of(task).seconds_left;
    if (task->model.size > tasks->unfinished.model.size) tasks->unfinished.model = task->model;
}

void tasks_tell_unfinished(const npu_tasks *tasks) {
    if (tasks->unfinished.exists) report_unfinished(tasks->unfinished.shards, tasks->unfinished.seconds, tasks->unfinished.model.path);
}

static void cancel(npu_tasks *tasks, const npu_digest *key, npu_bytes bytes) {
    LOCK(tasks);
    npu_task *cancelled = NULL;
    for (npu_task **link = &tasks->first, *task; (task = *link);) {
        task->was_running = !task->has_ended;
        task->cancelled = key ? npu_same(task->order.name.key, *key) : bytes.size == SIZE_MAX || reads(task, bytes);
        if (task->cancelled) *link = task->next, task->next = cancelled, cancelled = task;
        else link = &task->next;
    }
    UNLOCK(tasks);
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
