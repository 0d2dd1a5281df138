#include "ggml/attach.h"

#include <stdio.h>
#include <string.h>

#include "ggml/layout.h"
#include "os/os.h"

#define SUPPORTED "ggml-npu needs ggml 0.10 or later with backend API 2 or 3, as a shared library"

static npu_status find_functions(void *library, ggml_host *found) {
    const struct {
        const char *name;
        void *function;
    } wanted[] = {
        {"ggml_version", &found->version},
        {"ggml_op_desc", &found->op_name},
        {"ggml_op_name", &found->op_family},
        {"ggml_get_type_traits", &found->type_traits},
        {"ggml_nbytes", &found->nbytes},
        {"ggml_tensor_overhead", &found->tensor_overhead},
        {"ggml_backend_reg_count", &found->registry_count},
        {"ggml_backend_reg_get", &found->registry_get},
        {"ggml_backend_buffer_init", &found->buffer_init},
        {"ggml_backend_buffer_is_host", &found->buffer_is_host},
        {"ggml_backend_cpu_buffer_from_ptr", &found->cpu_buffer_from_ptr},
        {"ggml_backend_buffer_get_type", &found->buffer_type_of},
        {"ggml_backend_buffer_set_usage", &found->buffer_set_usage},
        {"ggml_backend_buffer_free", &found->buffer_free},
    };
    for (size_t i = 0; i < NPU_COUNT(wanted); i++)
        if (!os_library_function(library, wanted[i].name, wanted[i].function))
            return npu_fail("this program does not export %s. " SUPPORTED ".", wanted[i].name);
    os_library_function(library, "ggml_backend_init_by_type", &found->backend_of_type); // only cpu.c needs it
    return NPU_OK;
}

static void find_cpu_traits(ggml_host *found) {
    for (size_t i = 0; i < found->registry_count() && !found->cpu_traits; i++) {
        const void *code;
        memcpy(&code, &found->registry_get(i)->name, sizeof code);
        os_library_function(os_library_at(code), "ggml_get_type_traits_cpu", &found->cpu_traits);
    }
    // With another layout, the reference encoders serve.
    if (found->cpu_traits && found->cpu_traits(GGML_TYPE_Q4_0)->dot_type != GGML_TYPE_Q8_0) found->cpu_traits = NULL;
}

npu_status attach_to_host(const void *caller) {
    ggml_host found = {0};
    void *library = os_library_at(caller);
    NPU_TRY(find_functions(library, &found));
    const char *version = found.version();
    if (host.api_version && host.version != found.version)
        return npu_fail("the plugin already serves another ggml (%s) in this process. Use one "
                        "process for each.",
                        host.version());

    // The tables changed at 0.10 while the API version did not.
    int major = 0, minor = 0;
    if (sscanf(version, "%d.%d", &major, &minor) != 2 || (major == 0 && minor < 10))
        return npu_fail("this program has ggml %s. " SUPPORTED ". Update the program.", version);
    if (!found.registry_count())
        return npu_fail("ggml has no backend yet, so its API is unknown. Call ggml_backend_load_all "
                        "before loading the plugin.");
    found.api_version = found.registry_get(0)->api_version;
    if (found.api_version != 2 && found.api_version != 3)
        return npu_fail("this program has ggml %s with backend API %d. " SUPPORTED ". Update ggml-npu.", version,
                        found.api_version);
    NPU_TRY(layout_measure(library, &found));
    find_cpu_traits(&found);
    host = found;
    return NPU_OK;
}
