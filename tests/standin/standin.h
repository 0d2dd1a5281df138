#pragma once

#include <stddef.h>

typedef struct {
    void *data;
    size_t size;
    int file, registrations;
} standin_allocation;

// By its descriptor, or with -1 by its address.
standin_allocation *standin_find(const void *data, int file);
long *standin_counter(const char *name);
// Counts a broken rule. Returns 1.
int standin_violation(const char *what);
// The error that this call must return: always if STANDIN_FAIL_<CALL> is set, and once if the
// counter "fail <call>" is, after as many calls as "pass <call>" says.
long standin_fault(const char *call);
