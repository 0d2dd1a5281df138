// What the files for Windows share. Each uses only those before it: windows.c, windows_files.c,
// windows_libraries.c and windows_child.c.
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "os/os.h"

enum { WINDOWS_TICK_MS = 100 };

typedef wchar_t windows_path[NPU_PATH_MAX + 16];

// Text that does not fit comes out empty.
wchar_t *windows_widen(const char *text, wchar_t *wide, size_t count);
char *windows_narrow(const wchar_t *wide, char *text, size_t size);
// A full path, in the form that has no limit of 260 characters if it needs that.
wchar_t *windows_path_of(const char *path, windows_path wide);
npu_status windows_error(void);
