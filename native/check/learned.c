#include "check/learned.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CHANGES = 16 }; // in one process, so that no run of inputs can keep the compiler busy

typedef struct npu_lessons {
    struct npu_lessons *next;
    npu_digest name;
    NPU_LIST(wire_lesson) known; // in the order of their keys
    unsigned changes;
    NPU_LIST(wire_seen) found;
} npu_lessons;

npu_digest learned_name(const npu_snapshot *s, const npu_signature *signature) {
    npu_digest name = s->weights_digest;
    if (!s->constants.count) {
        npu_bytes records = snapshot_bytes(s);
        name = signature ? signature->digest : npu_hash(name, records.data, records.size);
    }
    return npu_hash(name, CACHE_LEARNED, strlen(CACHE_LEARNED));
}

// Keys. A node is known by how many weights came before it, its op, and how many like it have come since the
// last weight. So it keeps its key at any length, and whatever form the attention of other layers has.

typedef struct {
    const wire_tensor *records;
    uint64_t weights;
    size_t last_weight;
} walk;

static uint64_t key_of(walk *it, size_t index) {
    const wire_tensor *record = &it->records[index];
    if (record->flags & TENSOR_CONSTANT) {
        it->weights++;
        it->last_weight = index;
    }
    bool is_view = !record->op[0] && (size_t)record->root != index;
    if (record->flags & TENSOR_CONSTANT || is_view) return 0;
    uint64_t place[] = {it->weights, record->type, 0};
    for (const wire_tensor *other = it->records + it->last_weight; other < record; other++) {
        bool is_like = other->type == record->type && !memcmp(other->op, record->op, sizeof record->op);
        if (is_like && (other->op[0] || other->root == other - it->records)) place[2]++;
    }
    return npu_hash(npu_hash((npu_digest){0}, place, sizeof place), record->op, sizeof record->op).low | 1;
}

static size_t position_of(const npu_lessons *lessons, uint64_t key) {
    size_t low = 0, high = lessons->known.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (lessons->known.items[middle].key < key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static wire_seen *seen_at(const npu_lessons *lessons, uint64_t key) {
    size_t at = position_of(lessons, key);
    return at < lessons->known.count && lessons->known.items[at].key == key ? &lessons->known.items[at].seen : NULL;
}

// Merging

static bool is_news(const wire_seen *old, const wire_seen *now) {
    return now->peak > 1.1f * old->peak || now->inner > 1.1f * old->inner ||
           now->has_infinities > old->has_infinities || (now->quiet && now->quiet < 0.9f * old->quiet);
}

static void merge(npu_lessons *lessons, uint64_t key, const wire_seen *now) {
    wire_seen *old = seen_at(lessons, key);
    if (old) {
        old->peak = fmaxf(old->peak, now->peak);
        old->inner = fmaxf(old->inner, now->inner);
        old->has_infinities |= now->has_infinities;
        if (now->quiet && (!old->quiet || now->quiet < old->quiet)) old->quiet = now->quiet;
    } else if (!NPU_RESERVE(lessons->known, lessons->known.count + 1)) {
        size_t at = position_of(lessons, key);
        wire_lesson *place = lessons->known.items + at;
        memmove(place + 1, place, (lessons->known.count++ - at) * sizeof *place);
        *place = (wire_lesson){key, *now};
    }
}

static void merge_stored(npu_cache *cache, npu_lessons *lessons) {
    cache_file file;
    if (!cache_open(cache, lessons->name, CACHE_LEARNED, &file)) return;
    npu_bytes stored = section_find(file.content, SECTION_LESSONS);
    for (const wire_lesson *each; (each = BYTES_TAKE(&stored, 1, wire_lesson));) merge(lessons, each->key, &each->seen);
    cache_file_close(&file);
}

static npu_status store(npu_cache *cache, const npu_lessons *lessons) {
    npu_buffer content = {0};
    size_t size = lessons->known.count * sizeof(wire_lesson);
    npu_status status = section_add(&content, SECTION_LESSONS, lessons->known.items, size);
    if (!status) status = cache_store(cache, lessons->name, CACHE_LEARNED, (npu_bytes){content.items, content.count});
    free(content.items);
    return cache_cannot_write(cache, status);
}

// NULL if nothing is known of it, unless it `starts`.
static npu_lessons *lessons_of(npu_provider *provider, npu_digest name, bool starts) {
    npu_lessons *lessons = provider->runtime->lessons;
    while (lessons && !npu_same(lessons->name, name)) lessons = lessons->next;
    if (lessons || !(starts || cache_has(&provider->cache, name, CACHE_LEARNED))) return lessons;
    if (!(lessons = calloc(1, sizeof *lessons))) return NULL;
    lessons->name = name;
    lessons->next = provider->runtime->lessons;
    provider->runtime->lessons = lessons;
    merge_stored(&provider->cache, lessons);
    return lessons;
}

npu_bytes learned_find(npu_provider *provider, npu_digest name, const npu_snapshot *s) {
    size_t count = s->records.count;
    npu_lessons *lessons = provider->cache.device->is_htp ? lessons_of(provider, name, false) : NULL;
    if (!lessons || !lessons->known.count || NPU_RESERVE(lessons->found, count)) return (npu_bytes){0};
    walk it = {.records = s->records.items};
    for (size_t i = 0; i < count; i++) {
        const wire_seen *seen = seen_at(lessons, key_of(&it, i));
        lessons->found.items[i] = seen ? *seen : (wire_seen){0};
    }
    return (npu_bytes){lessons->found.items, count * sizeof(wire_seen)};
}

bool learned_add(npu_provider *provider, npu_digest name, const npu_snapshot *s, const wire_seen *seen) {
    npu_lessons *lessons = provider->cache.bundle.role == BUNDLE_READING ? NULL : lessons_of(provider, name, true);
    if (!lessons || lessons->changes == MOST_CHANGES) return false;
    bool has_news = false;
    walk it = {.records = s->records.items};
    for (size_t i = 0; i < s->records.count && !has_news; i++) {
        uint64_t key = key_of(&it, i);
        const wire_seen *old = seen_at(lessons, key);
        has_news = key && (!old || is_news(old, &seen[i]));
    }
    if (!has_news) return false;

    merge_stored(&provider->cache, lessons); // another process may have learned more meanwhile
    it = (walk){.records = s->records.items};
    for (size_t i = 0; i < s->records.count; i++) {
        uint64_t key = key_of(&it, i);
        if (key) merge(lessons, key, &seen[i]);
    }
    lessons->changes++;
    npu_status status = store(&provider->cache, lessons);
    if (status) npu_note("warning: %s", status->message);
    return true;
}
