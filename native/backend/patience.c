#include "backend/patience.h"

#include <string.h>

// Up to so many MB of weights compile in a few seconds.
enum { QUICK_MB_ON_HTP = 16, QUICK_MB = 64 };

// Any other program may be a benchmark or a test, which must never measure the CPU under our name.
static bool is_chat_program(void) {
    static const char *const CHATS[] = {"llama-cli", "llama-server"};
    char path[NPU_PATH_MAX];
    os_program_path(path);
    const char *name = path;
    for (const char *at = path; *at; at++)
        if (*at == '/' || *at == '\\') name = at + 1;
    for (size_t i = 0; i < NPU_COUNT(CHATS); i++)
        if (!strncmp(name, CHATS[i], strlen(CHATS[i]))) return true;
    return false;
}

// A model may be many small splits, so this goes by the buffer that holds the weights.
static bool has_many_weights(const npu_device *device, const npu_snapshot *s) {
    size_t quick = (size_t)(device->is_htp ? QUICK_MB_ON_HTP : QUICK_MB) << 20;
    for (size_t i = 0; i < s->tensors.count; i++)
        if (s->records.items[i].flags & TENSOR_CONSTANT && s->tensors.items[i]->buffer &&
            host_buffer_fields(s->tensors.items[i]->buffer)->size > quick)
            return true;
    return false;
}

provider_patience patience_for(npu_provider *provider, const npu_snapshot *s) {
    npu_compile setting = provider->cache.settings->compile;
    if (provider->runtime->mode != NPU_RUN || setting == COMPILE_WAIT) return PROVIDE_WAITING;
    if (setting == COMPILE_BACKGROUND) return PROVIDE_BACKGROUND;
    if (provider->audience == AUDIENCE_UNKNOWN) provider->audience = is_chat_program() ? AUDIENCE_CHAT : AUDIENCE_OTHER;
    if (provider->audience != AUDIENCE_CHAT) return PROVIDE_WAITING;
    // Its sampler and its draft model are small, but no token should wait for them either.
    if (!provider->has_large_model) provider->has_large_model = has_many_weights(provider->cache.device, s);
    return provider->has_large_model ? PROVIDE_BACKGROUND : PROVIDE_WAITING;
}

bool patience_is_answering(const npu_provider *provider) {
    const npu_runtime *runtime = provider->runtime;
    bool is_impatient = provider->has_large_model || runtime->settings.compile == COMPILE_BACKGROUND;
    return is_impatient && runtime->mode == NPU_RUN && runtime->counters.splits;
}

void npu_set_chat(bool is_chat) {
    npu_runtime *runtime = runtime_enter();
    npu_provider *provider;
    if (!provider_of(runtime, &provider)) provider->audience = is_chat ? AUDIENCE_CHAT : AUDIENCE_OTHER;
    runtime_leave(runtime);
}
