#include "compiler/extensions.h"

#include <stdlib.h>
#include <string.h>

#include "build_id.h"

static npu_digest hash_text(npu_digest seed, const char *text) { return npu_hash(seed, text, text ? strlen(text) : 0); }

static bool ends_with(const char *text, const char *end) {
    size_t length = strlen(text);
    return length >= strlen(end) && !strcmp(text + length - strlen(end), end);
}

// Folders list their files in no set order, so digests are summed.
static void add_stamp(npu_digest *sum, const char *path) {
    npu_digest digest = hash_text((npu_digest){os_changed(path), 0}, path);
    sum->low += digest.low, sum->high += digest.high;
}

static void visit(const char *folder, const char *name, void *sum) {
    char path[NPU_PATH_MAX];
    if (ends_with(name, "-info") && NPU_FORMAT(path, "%s/%s", folder, name)) add_stamp(sum, path);
}

// A path is a source file, or a folder in which packages are installed.
static wire_witness witness_of(const npu_settings *settings, npu_bytes paths) {
    const char *slash = strrchr(settings->python, '/');
    wire_witness seen = {.python = npu_hash((npu_digest){0}, settings->python, slash ? (size_t)(slash - settings->python) : 0)};
    for (const char *end; paths.size && (end = memchr(paths.data, '\0', paths.size));) {
        const char *path = bytes_take(&paths, (size_t)(end - (const char *)paths.data) + 1, 1);
        if (ends_with(path, ".py")) add_stamp(&seen.stamp, path);
        else os_list_folder(path, visit, &seen.stamp);
    }
    return seen;
}

static bool still_holds(const npu_settings *settings, npu_bytes answer, npu_digest *digest) {
    npu_bytes stored = section_find(answer, SECTION_STORED), found = section_find(answer, SECTION_DIGEST);
    wire_witness now = witness_of(settings, section_find(answer, SECTION_PATHS));
    const wire_witness *then = BYTES_TAKE(&stored, 1, wire_witness);
    if (!then || found.size != sizeof *digest || !npu_same(then->stamp, now.stamp)) return false;
    *digest = *(const npu_digest *)found.data;
    return npu_same(then->python, now.python) || !os_exists(settings->python);
}

// PYTHONPATH counts only by the packages that it has.
static npu_digest key_of_answer(void) {
    char folder[NPU_PATH_MAX];
    npu_digest packages = {0};
    for (const char *rest = os_variable("PYTHONPATH"); rest && *rest; rest += *rest != '\0') {
        int length = (int)strcspn(rest, OS_PATH_SEPARATOR);
        if (NPU_FORMAT(folder, "%.*s", length, rest)) os_list_folder(length ? folder : ".", visit, &packages);
        rest += length;
    }
    os_plugin_folder(folder);
    return hash_text(hash_text(packages, NPU_COMPILER_ID), folder);
}

npu_status extensions_digest(npu_cache *cache, npu_workers *workers, npu_digest *digest) {
    npu_digest key = key_of_answer();
    cache_file file;
    if (cache_open(cache, key, CACHE_PACKAGES, &file)) {
        bool holds = still_holds(cache->settings, file.content, digest);
        cache_file_close(&file);
        if (holds) return NPU_OK;
    }
    npu_buffer answer;
    *digest = (npu_digest){0};
    NPU_TRY(worker_ask(workers, cache->device, (npu_question){.kind = FRAME_FIND_PACKAGES}, &answer, NULL));
    wire_witness now = witness_of(cache->settings, section_find((npu_bytes){answer.items, answer.count}, SECTION_PATHS));
    npu_status status = section_add(&answer, SECTION_STORED, &now, sizeof now);
    npu_bytes whole = {answer.items, answer.count};
    if (!status) still_holds(cache->settings, whole, digest);
    if (!status && !cache->bundle.role) cache_store(cache, key, CACHE_PACKAGES, whole); // a graph's store will warn
    free(answer.items);
    return status;
}
