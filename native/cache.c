#include "cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

enum { CACHE_VERSION = 1 };
static const char MAGIC[8] = {'g', 'g', 'm', 'l', '-', 'n', 'p', 'u'};

// ggml_npu/cache.py reads this too.
typedef struct {
    char magic[8];
    uint32_t version, reserved;
    npu_digest checksum; // of the content, seeded with the key
    char device[16], description[80];
} entry_header;

static bool path_of(npu_digest key, const char *suffix, char path[NPU_PATH_MAX]) {
    return settings.cache[0] && npu_format(path, NPU_PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".%s",
                                           settings.cache, key.high, key.low, suffix);
}

static npu_status prepare(npu_digest key, const char *suffix, char path[NPU_PATH_MAX]) {
    return path_of(key, suffix, path) ? os_make_folders(settings.cache) : "no usable path";
}

// Compiled graphs

bool cache_open(npu_digest key, const char *kind, cache_entry *entry) {
    char path[NPU_PATH_MAX];
    entry_header header;
    if (!path_of(key, kind, path) || !os_map_file(path, &entry->file)) return false;
    if (entry->file.size >= sizeof header) {
        memcpy(&header, entry->file.data, sizeof header);
        entry->content = (npu_bytes){(const char *)entry->file.data + sizeof header,
                                     entry->file.size - sizeof header};
        if (!memcmp(header.magic, MAGIC, sizeof MAGIC) && header.version == CACHE_VERSION &&
            npu_same(header.checksum, npu_hash(key, entry->content.data, entry->content.size)))
            return true;
    }
    npu_note("%s is damaged or of another format. Compiling it again.", path);
    cache_close(entry);
    return false;
}

void cache_close(cache_entry *entry) { os_free((void *)entry->file.data, entry->file.size); }

void cache_store(const npu_device *device, npu_digest key, const char *kind, npu_bytes content) {
    static bool warned;
    char path[NPU_PATH_MAX];
    entry_header header = {.version = CACHE_VERSION, .checksum = npu_hash(key, content.data, content.size)};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    NPU_FORMAT(header.device, "%s", device->name);
    NPU_FORMAT(header.description, "%s", device->description);
    npu_status status = prepare(key, kind, path);
    if (!status) status = os_replace_file(path, (npu_bytes[]){{&header, sizeof header}, content}, 2);
    if (status && !warned)
        npu_note("warning: cannot write to the cache %s (%s), so graphs will be compiled again next "
                 "time. Set GGML_NPU_CACHE to a folder that you can write.", settings.cache, status);
    warned |= status != NPU_OK;
}

// Answers. A record is a digest of the question and its answer together, so a damaged record
// matches no question. The file is a list of them, and memory holds them as an open hash set.

static struct {
    npu_digest *slots;
    size_t count, capacity; // a power of two
    bool loaded;
} answers;

static npu_digest record_of(npu_digest key, bool answer) {
    npu_digest record = npu_hash(key, answer ? "y" : "n", 1);
    record.high |= 1; // an empty slot has 0
    return record;
}

static npu_digest *slot_for(npu_digest record) {
    size_t mask = answers.capacity - 1, i = record.low & mask;
    while (answers.slots[i].high && !npu_same(answers.slots[i], record)) i = (i + 1) & mask;
    return &answers.slots[i];
}

static bool grow(void) {
    npu_digest *old = answers.slots;
    size_t old_capacity = answers.capacity, capacity = old_capacity ? 2 * old_capacity : 1024;
    npu_digest *slots = calloc(capacity, sizeof *slots);
    if (!slots) return false;
    answers.slots = slots;
    answers.capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i].high) *slot_for(old[i]) = old[i];
    free(old);
    return true;
}

static void remember(npu_digest record) {
    if (2 * answers.count >= answers.capacity && !grow()) return;
    npu_digest *slot = slot_for(record);
    answers.count += !slot->high;
    *slot = record;
}

static void load_answers(npu_digest identity) {
    char path[NPU_PATH_MAX];
    npu_bytes file;
    answers.loaded = true;
    if (!path_of(identity, "ops", path) || !os_map_file(path, &file)) return;
    const npu_digest *records = file.data;
    for (size_t i = 0; i < file.size / sizeof *records; i++) remember(records[i]);
    // A torn record would shift all that are appended after it.
    size_t torn = file.size % sizeof *records;
    if (torn) os_replace_file(path, &(npu_bytes){file.data, file.size - torn}, 1);
    os_free((void *)file.data, file.size);
}

bool answers_find(npu_digest identity, npu_digest key, bool *answer) {
    if (!answers.loaded) load_answers(identity);
    if (!answers.capacity) return false;
    *answer = slot_for(record_of(key, true))->high != 0;
    return *answer || slot_for(record_of(key, false))->high;
}

void answers_add(npu_digest identity, npu_digest key, bool answer) {
    char path[NPU_PATH_MAX];
    npu_digest record = record_of(key, answer);
    remember(record);
    // The warning is left to cache_store: some hosts hide stderr while a model loads.
    if (!prepare(identity, "ops", path)) os_append_file(path, (npu_bytes){&record, sizeof record});
}
