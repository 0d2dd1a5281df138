#include "compiler/jobs.h"

#include <stdlib.h>
#include <string.h>

#include "compiler/room.h"
#include "compiler/task.h"

enum {
    MOST_THREADS = 64,
    MOST_FAILURES = 2,     // one job may just be unlucky
    WORTH_A_JOB_MS = 4000, // another compiler takes a second or two to start
    WORTH_A_LINE_MS = 2000,
};

// Whoever awaits a task shows its progress. In the background the host may be idle, so the task speaks for itself.
static void tell_progress(const npu_task *task) {
    bool is_brief = task->total < 2 && task->ms_total < WORTH_A_LINE_MS;
    if (task->urgency != TASK_BACKGROUND || is_brief || task->cancelled || task->failures) return;
    char text[REPORT_TEXT_MAX];
    task_report report = task_report_of(task);
    report_progress(&report, true, text);
    if (report.done < report.total)
        npu_note("%s.", text);
    else
        npu_note("compiled %s.", report.title);
}

// Stores the result, and takes it over.
static npu_status deliver(npu_task *task, npu_digest key, const char *kind, npu_buffer result) {
    npu_tasks *tasks = task->all;
    npu_status status = section_add(&result, SECTION_MODEL, &task->model, sizeof task->model);
    if (!status && task->keeps_shards) status = npu_fail("a graph is larger than GGML_NPU_CACHE_MB");
    if (!status) status = cache_store(tasks->cache, key, kind, (npu_bytes){result.items, result.count});
    if (!status && strcmp(kind, CACHE_PLAN)) {
        free(result.items);
        result = (npu_buffer){0};
    }
    status = cache_cannot_write(tasks->cache, status);
    if (!status) return tasks_keep_fresh(tasks, key, result);
    free(result.items);
    return status;
}

static size_t most_compilers(const npu_settings *settings) { return settings->jobs ? settings->jobs : os_core_count(); }

// A model in many splits starts a task for each at once, so those that nobody awaits take turns.
static npu_status ask(npu_task *task, uint64_t kind, npu_bytes body, npu_buffer *answer) {
    npu_tasks *tasks = task->all;
    tasks_lock(tasks);
    while (task->urgency != TASK_AWAITED && !task->cancelled &&
           tasks->yielding >= most_compilers(tasks->cache->settings))
        os_wait(&tasks->workers.lock);
    bool yields = task->urgency != TASK_AWAITED, is_cancelled = task->cancelled;
    if (yields && !is_cancelled) tasks->yielding++;
    tasks_unlock(tasks);
    if (is_cancelled) return npu_fail("compiling was cancelled.");

    npu_question question = {kind, body, task->order.constants, task->order.constant_count, &task->cancelled, yields};
    npu_status status = worker_ask(&tasks->workers, tasks->cache->device, question, answer, NULL);
    tasks_lock(tasks);
    if (yields) tasks->yielding--;
    tasks_unlock(tasks);
    return status;
}

static bool is_compiled(npu_task *task, npu_digest key) {
    return cache_has(task->all->cache, key, CACHE_SHARD) || tasks_have_fresh(task->all, key, NULL);
}

// Jobs

static npu_status compile(npu_task *task, const wire_shard *shard) {
    npu_buffer result;
    npu_bytes recipe = task->recipes;
    if (!bytes_take(&recipe, shard->recipe_start, 1) || recipe.size < shard->recipe_size)
        return npu_fail("a plan lacks a recipe.");
    npu_status status = ask(task, FRAME_COMPILE, (npu_bytes){recipe.data, shard->recipe_size}, &result);
    if (status) return npu_fail_as(status->code, "cannot compile %s: %s", task->plan->title, status->message);
    task->all->workers.runtime->compiles += shard->graph_count;
    npu_bytes note = section_find((npu_bytes){result.items, result.count}, SECTION_NOTE);
    tasks_lock(task->all);
    if (note.size && !task->all->has_noted_shard) npu_note("%.*s", (int)note.size, (const char *)note.data);
    task->all->has_noted_shard |= note.size > 0;
    tasks_unlock(task->all);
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
        if (!other->has_ended && other->wanted > task->wanted &&
            npu_same(other->order.name.weights, task->order.name.weights))
            return true;
    return false;
}

static bool is_longer(const wire_shard *a, const wire_shard *b) {
    return a->job_ms != b->job_ms ? a->job_ms > b->job_ms : a < b;
}

static const wire_shard *longest_after(const npu_task *task, const wire_shard *tried) {
    const wire_shard *longest = NULL;
    for (size_t i = 0; i < task->plan->shard_count; i++) {
        const wire_shard *each = &task->plan->about[i];
        if (!task->is_missing[i] || (tried && !is_longer(tried, each))) continue;
        if (!longest || is_longer(each, longest)) longest = each;
    }
    return longest;
}

// The longest job that is left, unless memory is short or others who share the cache have it in hand.
// `*is_over` if there is none to wait for.
static const wire_shard *take_job(npu_task *task, int *claim, bool *is_over) {
    const npu_plan *plan = task->plan;
    *is_over = true;
    for (const wire_shard *tried = NULL, *next; !task->cancelled && task->failures < MOST_FAILURES; tried = next) {
        next = longest_after(task, tried);
        if (!next) break;
        *is_over = false;
        if (is_overtaken(task)) break;
        if (!has_memory_for(task->all, next)) continue;
        if (cache_claim(task->all->cache, next->content, claim)) {
            task->is_missing[next - plan->about] = false;
            return next;
        }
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
    tasks_lock(tasks);
    for (bool is_over = false; !is_over;) {
        int claim;
        const wire_shard *shard = take_job(task, &claim, &is_over);
        if (!shard && !is_over) os_wait(&tasks->workers.lock);
        if (!shard) continue;
        bool is_needed = npu_same(shard->content, task->rejected) || !is_compiled(task, shard->content);
        tasks->memory_in_use += shard->job_memory;
        task->is_behind_others = false;
        tasks_unlock(tasks);
        npu_status status = is_needed ? compile(task, shard) : NPU_OK;
        os_unlock_slot(claim);
        tasks_lock(tasks);
        tasks->memory_in_use -= shard->job_memory;
        if (!status) {
            task->done++;
            task->ms_done += shard->job_ms;
        }
        record_failure(task, status);
        tell_progress(task);
    }
    tasks_unlock(tasks);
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
        if (!task->is_missing[i]) continue;
        count++;
        ms += shard->job_ms;
    }
    // A plan that does not fit is delivered with no shards, and loading it tells why.
    if (!count || room_check_device(tasks->cache, &task->order, plan)) return NPU_OK;
    NPU_TRY(room_check(tasks->cache, &task->order, plan, task->is_missing));
    // Trimming the cache for the last shards would remove the first.
    task->keeps_shards = !tasks->cache->bundle.role && size > settings->cache_mb << 20;
    size_t threads = most_compilers(settings), worth = settings->jobs ? count : 1 + ms / WORTH_A_JOB_MS;
    if (threads > worth) threads = worth;
    if (threads > count) threads = count;

    tasks_lock(tasks);
    npu_digest digest = npu_hash(task->order.name.weights, note.data, note.size);
    if (note.size && !tasks->workers.runtime->is_quiet && !npu_same(digest, tasks->last_note))
        npu_note("%.*s", (int)note.size, (const char *)note.data);
    tasks->last_note = digest;
    task->threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    task->total = count;
    task->ms_total = ms;
    task->start = os_now_us();
    tell_progress(task);
    tasks_unlock(tasks);
    return NPU_OK;
}

static npu_status store_signature(npu_tasks *tasks, npu_digest key, npu_bytes signature) {
    npu_status status = cache_store(tasks->cache, key, CACHE_SIGNATURE, signature);
    if (!status) return NPU_OK;
    NPU_TRY(cache_cannot_write(tasks->cache, status));
    npu_buffer copy = {0};
    NPU_TRY(task_copy_bytes(signature, &copy));
    return tasks_keep_fresh(tasks, key, copy);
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
    tasks_lock(tasks);
    *is_over = result == SEARCH_FOUND_CUT || *tasks_find(tasks, order.name.key);
    if (!*is_over) task->order = order;
    tasks_unlock(tasks);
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
    NPU_TRY(task_copy_bytes(stored, &copy));
    NPU_TRY(deliver(task, task->order.name.key, CACHE_PLAN, copy));
    if (task->total) run_jobs(task);
    return NPU_OK;
}

void *task_run(void *state) {
    npu_task *task = state;
    npu_buffer answer = {0};
    npu_status status = carry_out(task, &answer);
    free(answer.items);
    char path[NPU_PATH_MAX];
    bool is_finished = !status && !task->failures && !task->cancelled && task->order.want.kind == WANT_ALL;
    if (is_finished && cache_file_path(task->all->cache->settings->cache, task->order.name.key, CACHE_UNFINISHED, path))
        os_remove_file(path);
    tasks_lock(task->all);
    record_failure(task, status);
    task->has_ended = true;
    task->end = os_now_us();
    tasks_unlock(task->all);
    return NULL;
}
