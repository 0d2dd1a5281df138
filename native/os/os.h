// Every call to the operating system. A status from here is a cause alone, without advice.
#pragma once

#include "base/base.h"

#ifdef __x86_64__
#define OS_IS_ARM false
#else
#define OS_IS_ARM true
#endif

#ifdef _WIN32
#define OS_FASTRPC "libcdsprpc.dll"
#define OS_QNN_LIBRARY_FORMAT "%s/Qnn%s.dll"
#define OS_PATH_SEPARATOR ";"
#define OS_MUST_FREE_HTP true // or else it aborts as the process exits
#define OS_SIGNS_SKELETONS true // with a catalogue that lies beside each
#define OS_NPU_ADVICE "Update the NPU's driver"
#else
#define OS_FASTRPC "libcdsprpc.so"
#define OS_QNN_LIBRARY_FORMAT "%s/libQnn%s.so"
#define OS_PATH_SEPARATOR ":"
#define OS_MUST_FREE_HTP false
#define OS_SIGNS_SKELETONS false
#define OS_NPU_ADVICE "Check that you may open /dev/fastrpc-cdsp"
#endif

// Where there can be none, Qualcomm's HTP library is a simulator.
bool os_can_have_npu(void);
// Where QNN's libraries for this machine are in Qualcomm's SDK, and in its wheel unless at the top.
const char *os_sdk_folder(void);
const char *os_wheel_folder(void);
// Its status has advice too.
npu_status os_open_fastrpc(void **library);
// The interpreter of the environment that the plugin is installed in, or else a name for PATH.
void os_find_python(char python[NPU_PATH_MAX]);

// The function runs as the process exits, before the clean-up of any library that is loaded by now.
void os_before_exit(void (*function)(void));

// Begins a function that runs as the process exits. On Windows a DLL's destructors come too late for
// that: its other threads are gone by then, and so is QNN.
#ifdef _WIN32
#define OS_AT_EXIT(name)                                                             \
    static void name(void);                                                          \
    __attribute__((constructor)) static void name##_later(void) { os_before_exit(name); } \
    static void name(void)
#else
#define OS_AT_EXIT(name) __attribute__((destructor)) static void name(void)
#endif

// A recursive lock, with a condition to wait for.
typedef struct {
    _Alignas(16) char opaque[128];
} os_mutex;

void os_mutex_init(os_mutex *mutex);
void os_lock(os_mutex *mutex);
bool os_try_lock(os_mutex *mutex);
void os_unlock(os_mutex *mutex);
// Gives up a lock that is held once, until os_wake or for a fraction of a second.
void os_wait(os_mutex *mutex);
void os_wake(os_mutex *mutex);

// Such a thread takes none of the host's signals.
typedef struct {
    uintptr_t handle;
} os_thread;

npu_status os_thread_start(os_thread *thread, void *(*work)(void *), void *state);
void os_thread_join(os_thread *thread);
void os_after_fork(void (*in_child)(void));
size_t os_core_count(void);

uint64_t os_now_us(void);
long os_process_id(void);
void os_pause(void); // for a fraction of a second
// NULL if it is unset or empty.
const char *os_variable(const char *name);
void os_set_variable(const char *name, const char *value);
void os_memory_size(size_t *available, size_t *total);
// Zeroed whole pages, which cost nothing until they are written.
void *os_alloc(size_t size);
void os_free(void *data, size_t size);
// Makes what os_alloc gave as it was at first.
void os_zero(void *data, size_t size);
// The file that this address is mapped from, or nothing.
void os_mapped_file(const void *address, char *path, size_t size);

npu_status os_library_open(const char *path, void **library);
// The loaded library that holds this code, or else the program.
void *os_library_at(const void *address);
// Stores the function's address at `function`. False if there is none.
bool os_library_function(void *library, const char *name, void *function);
void os_plugin_folder(char folder[NPU_PATH_MAX]);
// The file of the running program, or nothing.
void os_program_path(char path[NPU_PATH_MAX]);

// Between these calls, what the process prints is discarded.
void os_mute(int saved[2]);
void os_unmute(const int saved[2]);

bool os_exists(const char *path);
void os_absolute(const char *path, char absolute[NPU_PATH_MAX]);
const char *os_home(void);
bool os_user_cache(char folder[NPU_PATH_MAX]);
npu_status os_make_folders(const char *path);
// Visits each name that does not start with a dot. A folder that cannot be read has none.
void os_list_folder(const char *folder, void (*visit)(const char *folder, const char *name, void *state),
                    void *state);
// False if there is no such file. Otherwise marks it as just used.
bool os_touch(const char *path);
// When it last changed, in any unit, or 0.
uint64_t os_changed(const char *path);
// SIZE_MAX if that is unknown.
size_t os_disk_room(const char *folder);
// Maps a file to read it, and marks it as just used. Release it with os_free.
bool os_map_file(const char *path, npu_bytes *bytes);
// Writes fail at a limit on the size of files, and raise no signal. Readers see the whole new file or none of it.
npu_status os_replace_file(const char *path, const npu_bytes *parts, size_t count);
// With `empties`, what the file held goes first.
npu_status os_append_file(const char *path, npu_bytes bytes, bool empties);
void os_remove_file(const char *path); // if it is there
// False if another process holds this slot of the file. A lock ends with its process at the latest.
// Where there are no locks, it succeeds and `lock` is -1.
bool os_lock_slot(const char *path, uint64_t slot, int *lock);
void os_unlock_slot(int lock);

// A child process that talks over its standard input. What it prints is kept aside.
typedef struct {
    long id, parent;
#ifdef _WIN32
    struct os_process *process;
#else
    int socket, log;
#endif
} os_child;

typedef enum { OS_DONE, OS_WAITING, OS_CLOSED } os_transfer;

npu_status os_spawn(const char *const *arguments, os_child *child);
// These move what they can within a fraction of a second, and advance `done`.
os_transfer os_send(const os_child *child, const void *data, size_t size, size_t *done);
os_transfer os_receive(const os_child *child, void *data, size_t size, size_t *done);
// Ends the child. With `fate`, first lets it end by itself and describes how it did.
void os_stop(os_child *child, char *fate, size_t fate_size);
