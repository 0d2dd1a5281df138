#include "os/win32.h"

#include <sddl.h>
#include <stdlib.h>
#include <string.h>

#define LONG_PREFIX L"\\\\?\\"
enum { LONGEST_PLAIN = MAX_PATH - 13, REPLACE_TRIES = 20 }; // a folder must leave room for a short name

// Paths

wchar_t *windows_path_of(const char *path, windows_path wide) {
    wchar_t given[NPU_PATH_MAX], full[NPU_PATH_MAX];
    DWORD length = GetFullPathNameW(windows_widen(path, given, NPU_COUNT(given)), NPU_COUNT(full), full, NULL);
    if (!length || length >= NPU_COUNT(full)) return wcscpy(wide, L"");
    if (length <= LONGEST_PLAIN || !wcsncmp(full, LONG_PREFIX, 4)) return wcscpy(wide, full);
    bool is_share = full[0] == L'\\';
    return wcscat(wcscpy(wide, is_share ? LONG_PREFIX L"UNC" : LONG_PREFIX), full + is_share);
}

bool os_exists(const char *path) {
    windows_path wide;
    return GetFileAttributesW(windows_path_of(path, wide)) != INVALID_FILE_ATTRIBUTES;
}

const char *os_home(void) { return os_variable("USERPROFILE"); }

void os_absolute(const char *path, char absolute[NPU_PATH_MAX]) {
    char expanded[NPU_PATH_MAX];
    windows_path wide;
    bool in_home = path[0] == '~' && strchr("/\\", path[1]) && os_home();
    NPU_FORMAT(expanded, "%s%s", in_home ? os_home() : "", path + in_home);
    wchar_t *full = windows_path_of(expanded, wide);
    if (!wcsncmp(full, LONG_PREFIX L"UNC\\", 8)) *(full += 6) = L'\\';
    else if (!wcsncmp(full, LONG_PREFIX, 4)) full += 4;
    for (char *at = windows_narrow(full, absolute, NPU_PATH_MAX); (at = strchr(at, '\\'));) *at = '/';
}

bool os_user_cache(char folder[NPU_PATH_MAX]) {
    char path[NPU_PATH_MAX];
    const char *local = os_variable("LOCALAPPDATA"), *home = os_home();
    if (!local && !home) return false;
    if (!NPU_FORMAT(path, "%s%s/ggml-npu", local ? local : home, local ? "" : "/AppData/Local")) return false;
    os_absolute(path, folder);
    return true;
}

// Folders

// Only this user and the system may enter. Files inherit that. Free it with LocalFree.
static void *private_access(void) {
    union {
        TOKEN_USER user;
        char room[256];
    } about;
    HANDLE token;
    DWORD size;
    char *user = NULL, rules[300];
    void *descriptor = NULL;
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token)) return NULL;
    if (GetTokenInformation(token, TokenUser, &about, sizeof about, &size) && ConvertSidToStringSidA(about.user.User.Sid, &user) &&
        NPU_FORMAT(rules, "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;%s)", user))
        ConvertStringSecurityDescriptorToSecurityDescriptorA(rules, SDDL_REVISION_1, &descriptor, NULL);
    LocalFree(user);
    CloseHandle(token);
    return descriptor;
}

npu_status os_make_folders(const char *path) {
    char prefix[NPU_PATH_MAX];
    windows_path wide;
    if (!path[0] || !NPU_FORMAT(prefix, "%s/", path)) return npu_fail("not a usable path");
    if (os_exists(path)) return NPU_OK;
    SECURITY_ATTRIBUTES access = {sizeof access, private_access(), FALSE};
    npu_status status = NPU_OK;
    // A drive or a server's name cannot be made, so only the last part's failure counts.
    for (char *slash = prefix; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool is_there = CreateDirectoryW(windows_path_of(prefix, wide), &access) || GetLastError() == ERROR_ALREADY_EXISTS;
        status = is_there ? NPU_OK : windows_error();
        *slash = '/';
    }
    LocalFree(access.lpSecurityDescriptor);
    return status;
}

void os_list_folder(const char *folder, void (*visit)(const char *folder, const char *name, void *state),
                    void *state) {
    char name[NPU_PATH_MAX];
    windows_path wide;
    WIN32_FIND_DATAW entry;
    if (!folder[0] || !NPU_FORMAT(name, "%s/*", folder)) return;
    HANDLE listing = FindFirstFileW(windows_path_of(name, wide), &entry);
    if (listing == INVALID_HANDLE_VALUE) return;
    do
        if (entry.cFileName[0] != L'.') visit(folder, windows_narrow(entry.cFileName, name, sizeof name), state);
    while (FindNextFileW(listing, &entry));
    FindClose(listing);
}

// Files

// Other processes may read, write, replace and remove it meanwhile.
static HANDLE open_file(const char *path, DWORD access, DWORD creation) {
    windows_path wide;
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE file = CreateFileW(windows_path_of(path, wide), access, sharing, NULL, creation, FILE_ATTRIBUTE_NORMAL, NULL);
    return file == INVALID_HANDLE_VALUE ? NULL : file;
}

bool os_touch(const char *path) {
    FILETIME now;
    HANDLE file = open_file(path, FILE_WRITE_ATTRIBUTES, OPEN_EXISTING);
    GetSystemTimeAsFileTime(&now);
    if (file) SetFileTime(file, NULL, &now, &now), CloseHandle(file);
    return file || os_exists(path);
}

uint64_t os_changed(const char *path) {
    windows_path wide;
    WIN32_FILE_ATTRIBUTE_DATA about;
    if (!GetFileAttributesExW(windows_path_of(path, wide), GetFileExInfoStandard, &about)) return 0;
    return (uint64_t)about.ftLastWriteTime.dwHighDateTime << 32 | about.ftLastWriteTime.dwLowDateTime;
}

size_t os_disk_room(const char *folder) {
    windows_path wide;
    ULARGE_INTEGER room;
    return GetDiskFreeSpaceExW(wcscat(windows_path_of(folder, wide), L"\\"), &room, NULL, NULL) ? room.QuadPart : SIZE_MAX;
}

bool os_map_file(const char *path, npu_bytes *bytes) {
    HANDLE file = open_file(path, GENERIC_READ, OPEN_EXISTING);
    if (!file) return false;
    LARGE_INTEGER size;
    HANDLE mapping = GetFileSizeEx(file, &size) ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    void *data = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, (size_t)size.QuadPart) : NULL;
    if (mapping) CloseHandle(mapping);
    CloseHandle(file);
    if (!data) return false;
    os_touch(path);
    *bytes = (npu_bytes){data, (size_t)size.QuadPart};
    return true;
}

static npu_status write_and_close(HANDLE file, const npu_bytes *parts, size_t count) {
    if (!file) return windows_error();
    npu_status status = NPU_OK;
    for (size_t i = 0; i < count; i++) {
        DWORD written;
        for (size_t done = 0; !status && done < parts[i].size; done += written) {
            DWORD size = (DWORD)min(parts[i].size - done, (size_t)1 << 24);
            if (!WriteFile(file, (const char *)parts[i].data + done, size, &written, NULL)) status = windows_error();
        }
    }
    CloseHandle(file);
    return status;
}

// A file cannot be replaced while a reader or a virus scanner has it open, which soon ends.
static npu_status move(const wchar_t *from, const char *path) {
    windows_path to;
    for (int tries = 1; !MoveFileExW(from, windows_path_of(path, to), MOVEFILE_REPLACE_EXISTING); tries++) {
        bool is_busy = GetLastError() == ERROR_ACCESS_DENIED || GetLastError() == ERROR_SHARING_VIOLATION;
        if (!is_busy || tries == REPLACE_TRIES) return windows_error();
        os_pause();
    }
    return NPU_OK;
}

npu_status os_replace_file(const char *path, const npu_bytes *parts, size_t count) {
    char partial[NPU_PATH_MAX];
    windows_path wide;
    HANDLE file;
    unsigned mark = (unsigned)os_now_us();
    do
        if (!NPU_FORMAT(partial, "%s.%06x.partial", path, mark++ & 0xFFFFFF)) return npu_fail("the path is too long");
    while (!(file = open_file(partial, GENERIC_WRITE, CREATE_NEW)) && GetLastError() == ERROR_FILE_EXISTS);
    npu_status status = write_and_close(file, parts, count);
    if (!status) status = move(windows_path_of(partial, wide), path);
    if (status && file) DeleteFileW(windows_path_of(partial, wide));
    return status;
}

void os_remove_file(const char *path) {
    windows_path wide;
    DeleteFileW(windows_path_of(path, wide));
}

npu_status os_append_file(const char *path, npu_bytes bytes, bool empties) {
    HANDLE file = empties ? open_file(path, GENERIC_WRITE, CREATE_ALWAYS) : open_file(path, FILE_APPEND_DATA | SYNCHRONIZE, OPEN_ALWAYS);
    return write_and_close(file, &bytes, 1);
}

// Only 32 bits of a handle count, so it fits an int.
bool os_lock_slot(const char *path, uint64_t slot, int *lock) {
    OVERLAPPED range = {.Offset = (DWORD)(slot >> 2), .OffsetHigh = (DWORD)(slot >> 34)};
    HANDLE file = open_file(path, GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS);
    *lock = file ? HandleToLong(file) : -1;
    if (!file || LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &range)) return true;
    bool is_held = GetLastError() == ERROR_LOCK_VIOLATION;
    CloseHandle(file);
    *lock = -1;
    return !is_held;
}

void os_unlock_slot(int lock) {
    if (lock >= 0) CloseHandle(LongToHandle(lock));
}
