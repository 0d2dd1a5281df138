// Carries out the compile requests that a bundle's miss or an unfinished run has saved.
#include <stdlib.h>
#include <string.h>

#include "backend/lookup.h"
#include "compiler/saved.h"

static npu_status find_constants(npu_snapshot *s, npu_bytes digests, const npu_bytes *weights, size_t count) {
    size_t wanted = digests.size / sizeof(npu_digest);
    NPU_TRY(NPU_RESERVE(s->constants, wanted));
    npu_digest *known = calloc(count + 1, sizeof *known);
    if (!known) return npu_out_of_memory(count * sizeof *known);
    for (size_t i = 0; i < count; i++) known[i] = npu_hash((npu_digest){0}, weights[i].data, weights[i].size);
    for (const npu_digest *digest; (digest = BYTES_TAKE(&digests, 1, npu_digest));) {
        size_t at = 0;
        while (at < count && !npu_same(known[at], *digest)) at++;
        if (at == count) break;
        s->constants.items[s->constants.count++] = (npu_constant){*digest, weights[at]};
        s->weights_digest = npu_hash(s->weights_digest, digest, sizeof *digest);
    }
    free(known);
    return s->constants.count == wanted ? NPU_OK : npu_fail("it needs weights that this model does not have");
}

// Makes the request a snapshot again.
static npu_status restore(npu_digest identity, npu_bytes content, const npu_bytes *weights, size_t count,
                          wire_saved *header, npu_snapshot *s) {
    npu_bytes tensors, digests;
    NPU_TRY(saved_read(content, header, &tensors, &digests));
    if (!npu_same(header->identity, identity))
        return npu_fail("it comes from a bundle with another target or settings");
    NPU_TRY(find_constants(s, digests, weights, count));
    NPU_TRY(NPU_RESERVE(s->records, header->tensor_count));
    memcpy(s->records.items, tensors.data, tensors.size);
    s->records.count = header->tensor_count;
    s->key = npu_hash(npu_hash(identity, &s->weights_digest, sizeof(npu_digest)), tensors.data, tensors.size);
    return NPU_OK;
}

static npu_status read_request(npu_provider *provider, const char *path, const npu_bytes *weights, size_t count,
                               wire_saved *header, npu_snapshot *s) {
    cache_file file;
    NPU_TRY(cache_file_open(path, NULL, &file));
    npu_status status = restore(provider_identity(provider), file.content, weights, count, header, s);
    cache_file_close(&file);
    return status;
}

static npu_status carry_out(npu_provider *provider, const char *path, const npu_bytes *weights, size_t count,
                            npu_snapshot *s, npu_signature **known) {
    npu_bundle *bundle = &provider->cache.bundle;
    wire_saved header;
    npu_status status = read_request(provider, path, weights, count, &header, s);
    if (status && !bundle->role) return NPU_OK; // a cache has those of other models too
    if (status) return npu_fail("cannot add %s: %s. Copy the request that the miss named.", path, status->message);
    npu_lookup lookup = {.is_static = header.is_static, .is_unfinished = !bundle->role};
    NPU_TRY(lookup_plan(provider, known, s, &lookup));
    if (bundle->role) return bundle_add_form(bundle, provider->cache.device, header.form);
    os_remove_file(path);
    return NPU_OK;
}

npu_status npu_add_request(const char *path, const npu_bytes *weights, size_t count) {
    npu_runtime *runtime = runtime_enter();
    npu_provider *provider;
    npu_snapshot s = {0};
    npu_signature *known = NULL;
    npu_status status = provider_open(runtime, false, &provider);
    if (!status && !runtime->settings.bundling) status = npu_fail("nothing is being compiled ahead of its use");
    if (!status) status = carry_out(provider, path, weights, count, &s, &known);
    if (runtime->provider) provider_forget(runtime->provider, (npu_bytes){NULL, SIZE_MAX});
    runtime_leave(runtime);
    snapshot_free(&s);
    free(known); // there is at most one
    return status;
}
