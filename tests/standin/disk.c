// A stand-in for a disk that fails, for LD_PRELOAD. A write to a file whose path holds STANDIN_DISK
// gets 100 bytes in. Then the disk is full or, with STANDIN_DISK_KILLS, the process is killed.
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ROOM = 100 };

ssize_t write(int file, const void *data, size_t size) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, getenv("STANDIN_DISK")))
        return syscall(SYS_write, file, data, size);
    off_t used = lseek(file, 0, SEEK_END);
    if (used < ROOM) return syscall(SYS_write, file, data, size < (size_t)(ROOM - used) ? size : (size_t)(ROOM - used));
    if (getenv("STANDIN_DISK_KILLS")) raise(SIGKILL);
    errno = ENOSPC;
    return -1;
}
