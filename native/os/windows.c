// The rest of the library has UTF-8 text, and paths with forward slashes.
#include "os/win32.h"

#include <fcntl.h>
#include <io.h>
#include <psapi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

enum { STACK_SIZE = 8 << 20 };

// Text

wchar_t *windows_widen(const char *text, wchar_t *wide, size_t count) {
    if (!MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, (int)count)) wide[0] = L'\0';
    return wide;
}

char *windows_narrow(const wchar_t *wide, char *text, size_t size) {
    if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, (int)size, NULL, NULL)) text[0] = '\0';
    return text;
}

npu_status windows_error(void) {
    DWORD code = GetLastError(), flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
    wchar_t wide[256];
    char text[768];
    DWORD length = FormatMessageW(flags, NULL, code, 0, wide, NPU_COUNT(wide), NULL);
    while (length && wcschr(L".\r\n ", wide[length - 1])) length--;
    wide[length] = L'\0';
    return length ? npu_fail("%s", windows_narrow(wide, text, sizeof text)) : npu_fail("error %lu", code);
}

// Threads, time and memory

typedef struct {
    CRITICAL_SECTION section;
    CONDITION_VARIABLE condition;
} lock;
_Static_assert(sizeof(lock) <= sizeof(os_mutex), "a lock fits");

void os_mutex_init(os_mutex *mutex) {
    InitializeCriticalSection(&((lock *)mutex)->section);
    InitializeConditionVariable(&((lock *)mutex)->condition);
}

void os_lock(os_mutex *mutex) { EnterCriticalSection(&((lock *)mutex)->section); }
bool os_try_lock(os_mutex *mutex) { return TryEnterCriticalSection(&((lock *)mutex)->section); }
void os_unlock(os_mutex *mutex) { LeaveCriticalSection(&((lock *)mutex)->section); }
void os_wake(os_mutex *mutex) { WakeAllConditionVariable(&((lock *)mutex)->condition); }
void os_wait(os_mutex *mutex) { SleepConditionVariableCS(&((lock *)mutex)->condition, &((lock *)mutex)->section, WINDOWS_TICK_MS); }

typedef struct {
    void *(*work)(void *), *state;
} errand;

static DWORD WINAPI run_errand(void *given) {
    errand own = *(errand *)given;
    free(given);
    return own.work(own.state), 0;
}

npu_status os_thread_start(os_thread *thread, void *(*work)(void *), void *state) {
    errand *given = malloc(sizeof *given);
    if (given) *given = (errand){work, state};
    thread->handle = given ? (uintptr_t)CreateThread(NULL, STACK_SIZE, run_errand, given, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL) : 0;
    if (thread->handle) return NPU_OK;
    npu_status status = npu_fail("cannot start a thread: %s", windows_error()->message);
    free(given);
    return status;
}

void os_thread_join(os_thread *thread) {
    if (thread->handle) WaitForSingleObject((HANDLE)thread->handle, INFINITE), CloseHandle((HANDLE)thread->handle);
}

void os_after_fork(void (*in_child)(void)) { (void)in_child; }

size_t os_core_count(void) {
    DWORD_PTR ours, all;
    return GetProcessAffinityMask(GetCurrentProcess(), &ours, &all) && ours ? (size_t)__builtin_popcountll(ours) : 1;
}

uint64_t os_now_us(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (uint64_t)(now.QuadPart / rate.QuadPart * 1000000 + now.QuadPart % rate.QuadPart * 1000000 / rate.QuadPart);
}

long os_process_id(void) { return (long)GetCurrentProcessId(); }
void os_pause(void) { Sleep(WINDOWS_TICK_MS); }

// Each value that was ever read is kept, so that the result stays valid.
const char *os_variable(const char *name) {
    static SRWLOCK guard = SRWLOCK_INIT;
    static NPU_LIST(char *) kept;
    static wchar_t wide[1 << 15];
    static char text[3 << 15];
    wchar_t key[64];
    const char *found = NULL;
    AcquireSRWLockExclusive(&guard);
    if (GetEnvironmentVariableW(windows_widen(name, key, NPU_COUNT(key)), wide, NPU_COUNT(wide))) {
        windows_narrow(wide, text, sizeof text);
        for (size_t i = 0; i < kept.count && !found; i++)
            if (!strcmp(kept.items[i], text)) found = kept.items[i];
        if (!found && !NPU_RESERVE(kept, kept.count + 1) && (found = kept.items[kept.count] = _strdup(text))) kept.count++;
    }
    ReleaseSRWLockExclusive(&guard);
    return found;
}

void os_set_variable(const char *name, const char *value) {
    wchar_t key[64], wide[4 * NPU_PATH_MAX];
    _wputenv_s(windows_widen(name, key, NPU_COUNT(key)), windows_widen(value, wide, NPU_COUNT(wide)));
}

void os_memory_size(size_t *available, size_t *total) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    *available = memory.ullAvailPhys, *total = memory.ullTotalPhys;
}

void *os_alloc(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void os_free(void *data, size_t size) {
    MEMORY_BASIC_INFORMATION about;
    if (!data || !size || !VirtualQuery(data, &about, sizeof about)) return;
    if (about.Type == MEM_MAPPED) UnmapViewOfFile(data);
    else VirtualFree(data, 0, MEM_RELEASE);
}

void os_zero(void *data, size_t size) {
    if (!VirtualFree(data, size, MEM_DECOMMIT)) memset(data, 0, size);
    else while (!VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE)) os_pause(); // another program took the room
}

// Windows names the file by its device, for which a drive's letter is looked up.
void os_mapped_file(const void *address, char *path, size_t size) {
    wchar_t name[NPU_PATH_MAX], device[MAX_PATH];
    path[0] = '\0';
    if (!GetMappedFileNameW(GetCurrentProcess(), (void *)address, name, NPU_COUNT(name))) return;
    for (wchar_t drive[] = L"A:"; drive[0] <= L'Z' && !path[0]; drive[0]++) {
        size_t length = QueryDosDeviceW(drive, device, NPU_COUNT(device)) ? wcslen(device) : 0;
        if (length < 2 || wcsncmp(name, device, length) || name[length] != L'\\') continue;
        windows_narrow(wmemcpy(name + length - 2, drive, 2), path, size);
    }
}

void os_mute(int unmuted[2]) {
    fflush(stdout);
    fflush(stderr);
    for (int i = 0; i < 2; i++) unmuted[i] = _fileno(i ? stderr : stdout) < 0 ? -1 : _dup(1 + i);
    int null = _open("NUL", _O_WRONLY | _O_NOINHERIT);
    if (null < 0) return;
    for (int i = 0; i < 2; i++)
        if (unmuted[i] >= 0) _dup2(null, 1 + i);
    _close(null);
}

void os_unmute(const int unmuted[2]) {
    fflush(stdout);
    fflush(stderr);
    for (int i = 0; i < 2; i++) {
        if (unmuted[i] < 0) continue;
        _dup2(unmuted[i], 1 + i);
        _close(unmuted[i]);
    }
}
