#include "backend/bundle_request.h"

#include <inttypes.h>
#include <string.h>

#include "compiler/saved.h"

// Causes

// Returns how much of the text names the host alone.
static size_t form_of_snapshot(const npu_snapshot *s, char *form, size_t size) {
    const wire_tensor *cache = signature_first_cache(s);
    npu_format(form, size, "ggml %.32s with", host.version());
    size_t length = strlen(form);
    if (cache) npu_format(form + length, size - length, " %" PRId64 " x %" PRId64 " cache cells", cache->ne[2], cache->ne[1]);
    else npu_format(form + length, size - length, " no KV cache");
    return length;
}

npu_status bundle_request_record_form(npu_provider *provider, const npu_snapshot *s) {
    wire_saved header;
    form_of_snapshot(s, header.form, sizeof header.form);
    return bundle_add_form(&provider->cache.bundle, provider->cache.device, header.form);
}

static npu_status cause_of(const npu_cache *cache, const npu_snapshot *s, const npu_lookup *lookup, wire_saved *header) {
    char host_part[sizeof header->form];
    const char *form = header->form, *forms = cache->bundle.label.forms;
    NPU_FORMAT(host_part, "%.*s", (int)form_of_snapshot(s, header->form, sizeof header->form), form);
    if (cache->rejection[0]) return npu_fail("%s", cache->rejection);
    if (lookup->match.signature) return npu_fail("it has this graph only for other weights, or its compilation did not finish");
    if (lookup->is_static) return npu_fail("this batch cannot run in chunks, so it needs a graph of its own");
    if (!forms[0]) return npu_fail("its compilation did not finish");
    if (!strstr(forms, host_part)) return npu_fail("it fits another llama.cpp (%s; this run has %s)", forms, form);
    if (signature_first_cache(s) && !strstr(forms, form))
        return npu_fail("it fits another context size (%s; this run has %s)", forms, form);
    return npu_fail("this graph has another form: another model, other options such as -fa or -ctk, or other shapes");
}

// Saving

// Into the user's own cache, since a bundle is never written.
static npu_status save(const npu_device *device, const npu_snapshot *s, const wire_saved *header, char path[NPU_PATH_MAX]) {
    char folder[NPU_PATH_MAX];
    if (!os_user_cache(folder) || !cache_file_path(folder, s->key, CACHE_MISS, path)) return npu_fail("this user has no home");
    NPU_TRY(os_make_folders(folder));
    return saved_write(device, path, s->key, *header, snapshot_bytes(s), s->constants.items, s->constants.count);
}

npu_status bundle_request_report(npu_provider *provider, const npu_snapshot *s, const npu_lookup *lookup) {
    npu_cache *cache = &provider->cache;
    char cause[1536], path[NPU_PATH_MAX];
    wire_saved header = {provider->identity, .is_static = lookup->is_static};
    NPU_FORMAT(cause, "the bundle in %s cannot serve a graph: %s.", cache->settings->cache,
               cause_of(cache, s, lookup, &header)->message);
    cache->rejection[0] = '\0';
    npu_status status = save(cache->device, s, &header, path);
    if (status) return npu_fail("%s The request could not be saved (%s). Set XDG_CACHE_HOME.", cause, status->message);
    return npu_fail("%s To add it, repeat \"ggml-npu compile\" with --add %s", cause, path);
}
