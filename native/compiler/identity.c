#include "compiler/identity.h"

#include <string.h>

#include "build_id.h"
#include "compiler/extensions.h"

// The compiler says what is wrong with a file that is missing or damaged.
static npu_digest with_ranges(npu_digest digest, const npu_settings *settings) {
    npu_bytes file;
    if (!settings_use_integers(settings) || !os_map_file(settings->ranges, &file)) return digest;
    digest = npu_hash(digest, file.data, file.size);
    os_free((void *)file.data, file.size);
    return digest;
}

static npu_digest with_target(npu_digest digest, const npu_device *device, const npu_settings *settings) {
    char text[512];
    bool weight_form_matters = device->is_htp || settings_use_integers(settings);
    const char *weights = weight_form_matters ? settings_weights(settings) : "";
    NPU_FORMAT(text, "%s|%s|%u|%u|%s|%zu|%zu|%d|%d|%s", device->name, device->build, device->soc, device->vtcm_mb,
               weights, settings->context_mb, settings->job_mb, settings->keeps_scales_positive, WIRE_VERSION,
               NPU_COMPILER_ID);
    return npu_hash(digest, text, strlen(text));
}

static npu_status find_identity(npu_provider *provider) {
    const npu_settings *settings = provider->cache.settings;
    npu_digest packages;
    uint64_t start = os_now_us();
    npu_status status = extensions_digest(&provider->cache, &provider->tasks.workers, &packages);
    provider->runtime->counters.compile_us += os_now_us() - start;
    npu_digest identity = with_ranges(with_target(packages, provider->cache.device, settings), settings);
    if (provider->certainty == IDENTITY_GUESSED && !status && !npu_same(identity, provider->identity))
        return npu_fail("the compiler could not start before, and has other packages' lowerings. "
                        "Start the program again.");
    provider->identity = identity;
    provider->certainty = status ? IDENTITY_GUESSED : IDENTITY_KNOWN;
    return status;
}

// With no Python, a cache that was filled with no other packages still serves.
npu_digest provider_identity(npu_provider *provider) {
    if (provider->certainty == IDENTITY_UNKNOWN) find_identity(provider);
    return provider->identity;
}

npu_status identity_confirm(npu_provider *provider) {
    return provider->certainty == IDENTITY_KNOWN ? NPU_OK : find_identity(provider);
}
