#include "cache/cache_file.h"

#include <inttypes.h>
#include <string.h>

#include "os/os.h"

enum { FILE_VERSION = 2 };

_Static_assert(sizeof(wire_file) % 64 == 0, "a context binary stays aligned");

bool cache_file_path(const char *folder, npu_digest key, const char *kind, char path[NPU_PATH_MAX]) {
    return folder[0] &&
           npu_format(path, NPU_PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".%s", folder, key.high, key.low, kind);
}

static npu_digest checksum_of(wire_file header, npu_bytes content) {
    header.checksum = (npu_digest){0};
    return npu_hash(npu_hash((npu_digest){0}, &header, sizeof header), content.data, content.size);
}

static npu_status check(const char *path, const npu_digest *key, cache_file *file) {
    wire_file header;
    if (file->whole.size < sizeof header || memcmp(file->whole.data, WIRE_MAGIC, sizeof header.magic))
        return npu_fail("%s is damaged", path);
    memcpy(&header, file->whole.data, sizeof header);
    file->content = (npu_bytes){(const char *)file->whole.data + sizeof header, file->whole.size - sizeof header};
    if (header.version != FILE_VERSION)
        return npu_fail("%s has format %u, and this ggml-npu reads format %d", path, header.version, FILE_VERSION);
    if (!npu_same(header.checksum, checksum_of(header, file->content))) return npu_fail("%s is damaged", path);
    if (key && !npu_same(header.key, *key))
        return npu_fail("%s was made for another graph or device (%.128s)", path, header.description);
    return NPU_OK;
}

npu_status cache_file_open(const char *path, const npu_digest *key, cache_file *file) {
    *file = (cache_file){0};
    if (!(file->exists = os_exists(path))) return npu_fail_as(NPU_MISSING, "the file does not exist");
    if (!os_map_file(path, &file->whole)) return npu_fail("%s is empty or unreadable", path);
    npu_status status = check(path, key, file);
    if (status) cache_file_close(file);
    return status;
}

void cache_file_close(cache_file *file) { os_free((void *)file->whole.data, file->whole.size); }

npu_status cache_file_write(const npu_device *device, const char *path, npu_digest key, npu_bytes content) {
    wire_file header = {.version = FILE_VERSION, .key = key};
    memcpy(header.magic, WIRE_MAGIC, sizeof header.magic);
    NPU_FORMAT(header.device, "%s", device->name);
    NPU_FORMAT(header.description, "%s", device->description);
    header.checksum = checksum_of(header, content);
    return os_replace_file(path, (npu_bytes[]){{&header, sizeof header}, content}, 2);
}
