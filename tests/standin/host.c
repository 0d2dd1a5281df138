// A stand-in for a ggml that the plugin must refuse. Defines give its version, API and layout.
#include <dlfcn.h>
#include <stddef.h>

static int registry[8] = {API};

const char *ggml_version(void) { return VERSION; }
size_t ggml_tensor_overhead(void) { return OVERHEAD; }
size_t ggml_backend_reg_count(void) { return BACKENDS; }
void *ggml_backend_reg_get(void) { return registry; }
void ggml_op_desc(void) {}
void ggml_op_name(void) {}
void ggml_get_type_traits(void) {}
void ggml_nbytes(void) {}
void ggml_backend_buffer_init(void) {}
void ggml_backend_buffer_is_host(void) {}
void ggml_backend_buffer_free(void) {}

static struct {
    void *table[SLOTS], *type, *context;
    size_t size;
} buffer = {.type = &buffer};

void *ggml_backend_buffer_get_type(void) { return buffer.type; }

void *ggml_backend_cpu_buffer_from_ptr(void *data, size_t size) {
    buffer.context = data;
    buffer.size = size;
    return &buffer;
}

// Exits with 0 if the plugin registers, and with 3 if it declines.
int main(int count, char **arguments) {
    void *(*init)(void) = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "ggml_backend_init");
    return init() ? 0 : 3;
}
