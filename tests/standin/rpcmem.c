// A stand-in for the allocator in libcdsprpc.so, which exists only on a Snapdragon. Its memory is
// really shareable through a descriptor. It also keeps the counts and the faults of both stand-ins.
#define _GNU_SOURCE
#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

static standin_allocation allocations[4096];
static struct {
    char name[48];
    long value;
} counters[128];

long *standin_counter(const char *name) {
    size_t i = 0;
    while (counters[i].name[0] && strcmp(counters[i].name, name) != 0) i++;
    snprintf(counters[i].name, sizeof counters[i].name, "%s", name);
    return &counters[i].value;
}

int standin_violation(const char *what) {
    fprintf(stderr, "stand-in: %s\n", what);
    ++*standin_counter("violations");
    return 1;
}

long standin_fault(const char *call) {
    char name[48];
    snprintf(name, sizeof name, "STANDIN_FAIL_%s", call);
    for (char *letter = name; *letter; letter++) *letter = (char)toupper(*letter);
    if (getenv(name)) return atol(getenv(name));
    snprintf(name, sizeof name, "pass %s", call);
    if (*standin_counter(name)) return --*standin_counter(name), 0;
    snprintf(name, sizeof name, "fail %s", call);
    long *once = standin_counter(name), code = *once;
    *once = 0;
    return code;
}

standin_allocation *standin_find(const void *data, int file) {
    for (size_t i = 0; i < sizeof allocations / sizeof *allocations; i++)
        if (file >= 0 ? allocations[i].data && allocations[i].file == file : allocations[i].data == data)
            return &allocations[i];
    return NULL;
}

void *rpcmem_alloc(int heap, uint32_t flags, int size) {
    standin_allocation *slot = standin_find(NULL, -1);
    if ((heap != 25 || flags != 1 || size <= 0) && standin_violation("wrong rpcmem_alloc")) return NULL;
    if (!slot || standin_fault("rpcmem_alloc")) return NULL;
    int file = memfd_create("rpcmem", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, size) != 0) abort();
    void *data = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) abort();
    memset(data, 0x7E, (size_t)size); // nothing promises zeros, and as fp16 this is a NaN
    *slot = (standin_allocation){data, (size_t)size, file, 0};
    ++*standin_counter("allocations");
    return data;
}

int rpcmem_to_fd(void *data) {
    standin_allocation *found = data ? standin_find(data, -1) : NULL;
    return found ? found->file : -standin_violation("rpcmem_to_fd of a stranger");
}

void rpcmem_free(void *data) {
    standin_allocation *found = data ? standin_find(data, -1) : NULL;
    if (!found && standin_violation("rpcmem_free of a stranger")) return;
    if (found->registrations) standin_violation("rpcmem_free of registered memory");
    munmap(data, found->size);
    close(found->file);
    found->data = NULL;
    ++*standin_counter("frees");
}
