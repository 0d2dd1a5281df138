// Preloaded, it counts the allocations that the plugin's own code makes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
long watching, plugin_allocations;

static void note(const void *caller) {
    Dl_info info;
    if (watching && dladdr(caller, &info) && strstr(info.dli_fname, "libggml-npu.so")) plugin_allocations++;
}

void *malloc(size_t size) { return note(__builtin_return_address(0)), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return note(__builtin_return_address(0)), __libc_calloc(count, size); }
void *realloc(void *data, size_t size) { return note(__builtin_return_address(0)), __libc_realloc(data, size); }
