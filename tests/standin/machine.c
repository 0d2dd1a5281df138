// A stand-in for a smaller machine, for LD_PRELOAD. STANDIN_MEMORY_MB is its free memory,
// STANDIN_TOTAL_MB all of it, and STANDIN_DISK_MB the room on its disks.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

long sysconf(int name) {
    long (*real)(int) = (long (*)(int))dlsym(RTLD_NEXT, "sysconf");
    const char *total = name == _SC_PHYS_PAGES ? getenv("STANDIN_TOTAL_MB") : NULL;
    return total ? (atol(total) << 20) / real(_SC_PAGESIZE) : real(name);
}

FILE *fopen(const char *path, const char *mode) {
    static _Thread_local char text[64];
    const char *free = getenv("STANDIN_MEMORY_MB");
    if (free && !strcmp(path, "/proc/meminfo"))
        return fmemopen(text, (size_t)sprintf(text, "MemAvailable: %ld kB\n", atol(free) << 10), "r");
    return ((FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

int statvfs(const char *path, struct statvfs *disk) {
    int result = ((int (*)(const char *, struct statvfs *))dlsym(RTLD_NEXT, "statvfs"))(path, disk);
    const char *room = getenv("STANDIN_DISK_MB");
    if (room && !result) disk->f_bavail = (fsblkcnt_t)(atol(room) << 20) / disk->f_frsize;
    return result;
}
