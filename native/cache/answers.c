#include "cache/answers.h"

#include <stdlib.h>

#include "os/os.h"

// A record is a digest of the question and its answer together, so a damaged record
// matches no question. The file is a list of them, and memory holds them as an open hash set.

static npu_digest record_of(npu_digest key, bool answer) {
    npu_digest record = npu_hash(key, answer ? "y" : "n", 1);
    record.high |= 1; // an empty slot has 0
    return record;
}

static npu_digest *slot_for(const npu_answers *answers, npu_digest record) {
    size_t mask = answers->capacity - 1, i = record.low & mask;
    while (answers->slots[i].high && !npu_same(answers->slots[i], record)) i = (i + 1) & mask;
    return &answers->slots[i];
}

static bool grow(npu_answers *answers) {
    npu_digest *old = answers->slots;
    size_t old_capacity = answers->capacity, capacity = old_capacity ? 2 * old_capacity : 1024;
    npu_digest *slots = calloc(capacity, sizeof *slots);
    if (!slots) return false;
    answers->slots = slots;
    answers->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i].high) *slot_for(answers, old[i]) = old[i];
    free(old);
    return true;
}

static void remember(npu_answers *answers, npu_digest record) {
    if (2 * answers->count >= answers->capacity && !grow(answers)) return;
    npu_digest *slot = slot_for(answers, record);
    answers->count += !slot->high;
    *slot = record;
}

static void load_answers(npu_answers *answers) {
    char path[NPU_PATH_MAX];
    npu_bytes file;
    answers->loaded = true;
    if (!cache_file_path(answers->cache->settings->cache, answers->name, CACHE_SUPPORT, path) || !os_map_file(path, &file)) return;
    const npu_digest *records = file.data;
    for (size_t i = 0; i < file.size / sizeof *records; i++) remember(answers, records[i]);
    // A torn record would shift all that are appended after it.
    size_t torn = file.size % sizeof *records;
    if (torn && answers->cache->bundle.role != BUNDLE_READING)
        os_replace_file(path, &(npu_bytes){file.data, file.size - torn}, 1);
    os_free((void *)file.data, file.size);
}

bool answers_include(npu_answers *answers, npu_digest key, bool answer) {
    if (!answers->loaded) load_answers(answers);
    return answers->capacity && slot_for(answers, record_of(key, answer))->high;
}

bool answers_find(npu_answers *answers, npu_digest key, bool *answer) {
    *answer = answers_include(answers, key, true);
    return *answer || answers_include(answers, key, false);
}

void answers_add(npu_answers *answers, npu_digest key, bool answer) {
    char path[NPU_PATH_MAX];
    npu_digest record = record_of(key, answer);
    if (answers_include(answers, key, answer)) return;
    remember(answers, record);
    // The warning is left to whoever stores a graph: some hosts hide stderr while a model loads.
    if (answers->cache->bundle.role != BUNDLE_READING && !cache_prepare(answers->cache, answers->name, CACHE_SUPPORT, path))
        os_append_file(path, (npu_bytes){&record, sizeof record}, false);
}

void answers_remember(npu_answers *answers, npu_digest key, bool answer) { remember(answers, record_of(key, answer)); }
