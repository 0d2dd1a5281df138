// Libraries, and what is found through them: the machine, the NPU's driver and the plugin's own place.
#include "os/win32.h"

#include <string.h>

static HMODULE plugin;

// ggml may unload a backend, but QNN's threads and our counters outlive that.
__attribute__((constructor)) static void pin(void) {
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, (void *)&plugin,
                       &plugin);
}

// This is the program's list of exit functions, where `atexit` would add to this DLL's own.
void os_before_exit(void (*function)(void)) {
    int (*add)(void (*)(void));
    if (os_library_function(GetModuleHandleW(L"ucrtbase.dll"), "_crt_atexit", &add)) add(function);
}

// The machine

// An x64 program on a Snapdragon reaches the NPU too, through Qualcomm's ARM64EC libraries.
bool os_can_have_npu(void) {
    BOOL(WINAPI * machines)(HANDLE, USHORT *, USHORT *);
    USHORT process, machine = 0;
    if (os_library_function(GetModuleHandleW(L"kernel32.dll"), "IsWow64Process2", &machines))
        machines(GetCurrentProcess(), &process, &machine);
    return OS_IS_ARM || machine == IMAGE_FILE_MACHINE_ARM64;
}

const char *os_sdk_folder(void) {
    return OS_IS_ARM           ? "lib/aarch64-windows-msvc"
           : os_can_have_npu() ? "lib/arm64x-windows-msvc"
                               : "lib/x86_64-windows-msvc";
}

const char *os_wheel_folder(void) { return OS_IS_ARM ? NULL : os_can_have_npu() ? "libs/arm64ec" : "libs/amd64"; }

// The plugin is installed as PREFIX/Lib/site-packages/ggml_npu/ggml-npu.dll.
void os_find_python(char python[NPU_PATH_MAX]) {
    static const char *const PLACES[] = {"Scripts/python.exe", "python.exe"};
    char folder[NPU_PATH_MAX], path[NPU_PATH_MAX];
    os_plugin_folder(folder);
    for (size_t i = 0; i < NPU_COUNT(PLACES); i++) {
        if (!NPU_FORMAT(path, "%s/../../../%s", folder, PLACES[i]) || !os_exists(path)) continue;
        os_absolute(path, python);
        return;
    }
    strcpy(python, "python");
}

// FastRPC lies in the driver store, beside the binary of the driver's service.
static bool find_fastrpc(const wchar_t *service, char path[NPU_PATH_MAX]) {
    wchar_t key[128] = L"SYSTEM\\CurrentControlSet\\Services\\", wide[NPU_PATH_MAX];
    char driver[NPU_PATH_MAX];
    DWORD size = sizeof wide;
    if (RegGetValueW(HKEY_LOCAL_MACHINE, wcscat(key, service), L"ImagePath", RRF_RT_REG_SZ, NULL, wide, &size))
        return false;
    const char *start = windows_narrow(wide, driver, sizeof driver), *root = os_variable("SystemRoot");
    if (!_strnicmp(start, "\\SystemRoot\\", strlen("\\SystemRoot\\"))) start += strlen("\\SystemRoot\\");
    if (!strncmp(start, "\\??\\", strlen("\\??\\"))) start += strlen("\\??\\");
    if (!root || strchr(start, ':')) root = NULL;
    return npu_format(path, NPU_PATH_MAX, "%s%s%s/../" OS_FASTRPC, root ? root : "", root ? "/" : "", start) &&
           os_exists(path);
}

npu_status os_open_fastrpc(void **library) {
    char path[NPU_PATH_MAX];
    // Older drivers have only the second service.
    if (find_fastrpc(L"qcnspmcdm", path) || find_fastrpc(L"qcadsprpc", path)) {
        npu_status status = os_library_open(path, library);
        return status ? npu_fail("%s. " OS_NPU_ADVICE ".", status->message) : NPU_OK;
    }
    if (!os_library_open(OS_FASTRPC, library)) return NPU_OK;
    return npu_fail(OS_FASTRPC " is missing. On a Snapdragon, install the NPU's driver through Windows Update.");
}

// Libraries

npu_status os_library_open(const char *path, void **library) {
    windows_path wide;
    DWORD mode;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); // or a damaged file opens a dialog
    // What it needs is looked for beside it, and never in the current folder.
    DWORD flags = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    if (strpbrk(path, "/\\"))
        *library = LoadLibraryExW(windows_path_of(path, wide), NULL, flags | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
    else
        *library = LoadLibraryExW(windows_widen(path, wide, NPU_COUNT(wide)), NULL, flags);
    DWORD error = GetLastError();
    SetThreadErrorMode(mode, NULL);
    SetLastError(error);
    return *library ? NPU_OK : npu_fail("%s: %s", path, windows_error()->message);
}

void *os_library_at(const void *address) {
    HMODULE library;
    return GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address, &library) ? library
                                                                                         : GetModuleHandleW(NULL);
}

// As dlsym does, this also asks the DLLs that it links against: ggml is several.
bool os_library_function(void *library, const char *name, void *function) {
    const char *base = library;
    FARPROC address = library ? GetProcAddress(library, name) : NULL;
    if (library && !address) {
        const IMAGE_NT_HEADERS *headers = (const void *)(base + ((const IMAGE_DOS_HEADER *)library)->e_lfanew);
        DWORD imports = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
        for (const IMAGE_IMPORT_DESCRIPTOR *each = (const void *)(base + imports); imports && each->Name && !address;
             each++) {
            HMODULE other = GetModuleHandleA(base + each->Name);
            if (other) address = GetProcAddress(other, name);
        }
    }
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

void os_plugin_folder(char folder[NPU_PATH_MAX]) {
    windows_path wide;
    char path[NPU_PATH_MAX];
    wide[GetModuleFileNameW(plugin, wide, NPU_COUNT(wide) - 1)] = L'\0';
    os_absolute(windows_narrow(wide, path, sizeof path), folder);
    char *slash = strrchr(folder, '/');
    *(slash ? slash : folder) = '\0';
}

void os_program_path(char path[NPU_PATH_MAX]) {
    windows_path wide;
    wide[GetModuleFileNameW(NULL, wide, NPU_COUNT(wide) - 1)] = L'\0';
    windows_narrow(wide, path, NPU_PATH_MAX);
}
