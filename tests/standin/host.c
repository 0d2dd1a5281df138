// A stand-in for a ggml that the plugin must refuse. It links against a real one, and replaces those of its
// functions that the defines name, as a release with other layouts would have them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

#ifdef VERSION
const char *ggml_version(void) { return VERSION; }
#endif

#ifdef API
void *ggml_backend_reg_get(void) {
    static int registry[16] = {API};
    return registry;
}
#endif

#ifdef BACKENDS
size_t ggml_backend_reg_count(void) { return BACKENDS; }
#endif

#ifdef OVERHEAD
size_t ggml_tensor_overhead(void) { return OVERHEAD; }
#endif

// This accessor finds its function in another slot of the table.
#ifdef MOVED
uintptr_t MOVED(uintptr_t (**table)(void)) { return table[SLOT](); }
#endif

#ifdef PROPERTIES
void ggml_backend_dev_get_props(void (**table)(void), void *properties) {
    memset(properties, 0, PROPERTIES);
    table[4]();
}
#endif

#ifdef BUFFER_SLOTS
static struct {
    void *table[BUFFER_SLOTS], *type, *context;
    size_t size;
} buffer = {.type = &buffer};

void *ggml_backend_buffer_get_type(void) { return buffer.type; }
void *ggml_backend_cpu_buffer_from_ptr(void) { return &buffer; }
void ggml_backend_buffer_free(void) {}
#endif

#ifdef TRAITS
void *ggml_get_type_traits(int type) {
    static char traits[64][TRAITS];
    return memcpy(traits[type], REAL(ggml_get_type_traits)(type), 56);
}
#endif

// Two words of the graph, or of its last tensor, change places.
#ifdef SWAPPED
void ggml_build_forward_expand(void **graph, void **tensor) {
    REAL(ggml_build_forward_expand)(graph, tensor);
    void *word = SWAPPED[SLOT];
    SWAPPED[SLOT] = SWAPPED[SLOT + 1];
    SWAPPED[SLOT + 1] = word;
}
#endif

// Exits with 0 if the plugin registers, and with 3 if it declines.
int main(int count, char **arguments) {
    void *(*init)(void) = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "ggml_backend_init");
    return init() ? 0 : 3;
}
