#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

npu_status npu_fail_as(npu_code code, const char *format, ...) {
    static _Thread_local npu_error error;
    char text[NPU_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    strcpy(error.message, text);
    error.code = code;
    return &error;
}

npu_status npu_out_of_memory(size_t size) {
    return npu_fail_as(NPU_NO_MEMORY, "cannot allocate %zu bytes. Free some memory, or offload fewer layers.", size);
}

bool npu_format(char *text, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return length >= 0 && (size_t)length < size;
}

npu_status npu_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    if (wanted <= *capacity) return NPU_OK;
    size_t count = wanted > 2 * *capacity ? wanted : 2 * *capacity;
    void *memory;
    memcpy(&memory, items, sizeof memory);
    if (count > SIZE_MAX / item_size || !(memory = realloc(memory, count * item_size)))
        return npu_out_of_memory(count * item_size);
    memcpy(items, &memory, sizeof memory);
    *capacity = count;
    return NPU_OK;
}
