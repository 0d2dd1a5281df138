#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <poll.h>
#include <pthread.h>
#include <pwd.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "os/os.h"

enum { TICK_MS = 100, GRACE_TICKS = 20 };

static npu_status system_error(void) { return npu_fail("%s", strerror(errno)); }

// Threads, time and memory

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} lock;
_Static_assert(sizeof(lock) <= sizeof(os_mutex), "a lock fits");

void os_mutex_init(os_mutex *mutex) {
    *(lock *)mutex = (lock){PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP, PTHREAD_COND_INITIALIZER};
}

void os_lock(os_mutex *mutex) { pthread_mutex_lock(&((lock *)mutex)->mutex); }
bool os_try_lock(os_mutex *mutex) { return pthread_mutex_trylock(&((lock *)mutex)->mutex) == 0; }
void os_unlock(os_mutex *mutex) { pthread_mutex_unlock(&((lock *)mutex)->mutex); }
void os_wake(os_mutex *mutex) { pthread_cond_broadcast(&((lock *)mutex)->condition); }

void os_wait(os_mutex *mutex) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long nanoseconds = until.tv_nsec + TICK_MS * 1000000L;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&((lock *)mutex)->condition, &((lock *)mutex)->mutex, &until);
}

npu_status os_thread_start(os_thread *thread, void *(*work)(void *), void *state) {
    sigset_t all, before;
    pthread_t started;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&started, NULL, work, state);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    thread->handle = error ? 0 : (uintptr_t)started;
    return error ? npu_fail("cannot start a thread: %s", strerror(error)) : NPU_OK;
}

void os_thread_join(os_thread *thread) {
    if (thread->handle) pthread_join((pthread_t)thread->handle, NULL);
}

void os_before_exit(void (*function)(void)) { atexit(function); }
void os_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

size_t os_core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? (size_t)CPU_COUNT(&cores) : 1;
}

uint64_t os_now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

long os_process_id(void) { return getpid(); }
void os_pause(void) { poll(NULL, 0, TICK_MS); }

const char *os_variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

void os_set_variable(const char *name, const char *value) { setenv(name, value, true); }

void os_memory_size(size_t *available, size_t *total) {
    *available = *total = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    FILE *file = fopen("/proc/meminfo", "re");
    if (!file) return;
    size_t kb;
    for (char line[128]; fgets(line, sizeof line, file);)
        if (sscanf(line, "MemAvailable: %zu", &kb) == 1) *available = kb * 1024;
    fclose(file);
}

void *os_alloc(size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return data == MAP_FAILED ? NULL : data;
}

void os_free(void *data, size_t size) {
    if (data) munmap(data, size);
}

void os_zero(void *data, size_t size) {
    if (madvise(data, size, MADV_DONTNEED) != 0) memset(data, 0, size);
}

void os_mapped_file(const void *address, char *path, size_t size) {
    FILE *maps = fopen("/proc/self/maps", "re");
    size_t first, end;
    path[0] = '\0';
    for (char line[NPU_PATH_MAX]; maps && fgets(line, sizeof line, maps);) {
        const char *name = strchr(line, '/');
        if (name && sscanf(line, "%zx-%zx", &first, &end) == 2 && (uintptr_t)address - first < end - first)
            npu_format(path, size, "%.*s", (int)strcspn(name, "\n"), name);
    }
    if (maps) fclose(maps);
}

// The machine

bool os_can_have_npu(void) { return OS_IS_ARM; }
const char *os_wheel_folder(void) { return NULL; }

const char *os_sdk_folder(void) {
#ifdef __ANDROID__
    return "lib/aarch64-android";
#else
    return OS_IS_ARM ? "lib/aarch64-oe-linux-gcc11.2" : "lib/x86_64-linux-clang";
#endif
}

npu_status os_open_fastrpc(void **library) {
    if (!os_library_open(OS_FASTRPC, library)) return NPU_OK;
#ifdef __ANDROID__
    return npu_fail(OS_FASTRPC " is missing. An APK must name it in <uses-native-library>.");
#else
    // FastRPC installs itself under this name, but Qualcomm's stubs link against the other.
    Dl_info info;
    void *versioned = dlopen(OS_FASTRPC ".1", RTLD_LAZY), *inside = versioned ? dlsym(versioned, "rpcmem_alloc") : NULL;
    if (inside && dladdr(inside, &info))
        return npu_fail("QNN needs the name " OS_FASTRPC ", and there is only %s. Link the one to the other, or "
                        "install FastRPC's development package.", info.dli_fname);
    return npu_fail(OS_FASTRPC " is missing. On a Snapdragon, install FastRPC.");
#endif
}

// Cuts off the last part of a path and returns it.
static const char *leave(char *path) {
    char *slash = strrchr(path, '/');
    if (!slash) return "";
    *slash = '\0';
    return slash + 1;
}

// The plugin is installed as PREFIX/lib/python3.N/site-packages/ggml_npu/libggml-npu.so.
void os_find_python(char python[NPU_PATH_MAX]) {
    char prefix[NPU_PATH_MAX];
    os_plugin_folder(prefix);
    leave(prefix);
    leave(prefix);
    const char *name = leave(prefix);
    if (strncmp(name, "python3", strlen("python3")) != 0) name = "python3";
    leave(prefix);
    npu_format(python, NPU_PATH_MAX, "%s/bin/%s", prefix, name);
    if (!os_exists(python)) npu_format(python, NPU_PATH_MAX, "%s", name);
}

// Libraries

npu_status os_library_open(const char *path, void **library) {
    *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return *library ? NPU_OK : npu_fail("%s", dlerror());
}

void *os_library_at(const void *address) {
    Dl_info info;
    void *library = dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    return library ? library : dlopen(NULL, RTLD_LAZY);
}

bool os_library_function(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

void os_plugin_folder(char folder[NPU_PATH_MAX]) {
    Dl_info info;
    char *slash = NULL;
    static const char in_plugin;
    if (dladdr(&in_plugin, &info) && realpath(info.dli_fname, folder)) slash = strrchr(folder, '/');
    *(slash ? slash : folder) = '\0';
}

void os_program_path(char path[NPU_PATH_MAX]) {
    if (!realpath("/proc/self/exe", path)) path[0] = '\0';
}

void os_mute(int unmuted[2]) {
    fflush(stdout);
    fflush(stderr);
    for (int i = 0; i < 2; i++) unmuted[i] = fcntl(STDOUT_FILENO + i, F_DUPFD_CLOEXEC, 3);
    int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    if (null < 0) return;
    for (int i = 0; i < 2; i++)
        if (unmuted[i] >= 0) dup2(null, STDOUT_FILENO + i);
    close(null);
}

void os_unmute(const int unmuted[2]) {
    fflush(stdout);
    fflush(stderr);
    for (int i = 0; i < 2; i++) {
        if (unmuted[i] < 0) continue;
        dup2(unmuted[i], STDOUT_FILENO + i);
        close(unmuted[i]);
    }
}

// Files

bool os_exists(const char *path) { return access(path, F_OK) == 0; }

const char *os_home(void) {
    const char *home = getenv("HOME");
    if (home && home[0]) return home;
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : NULL;
}

void os_absolute(const char *path, char absolute[NPU_PATH_MAX]) {
    char here[NPU_PATH_MAX];
    if (path[0] == '~' && (path[1] == '/' || !path[1]) && os_home())
        npu_format(absolute, NPU_PATH_MAX, "%s%s", os_home(), path + 1);
    else if (path[0] != '/' && getcwd(here, sizeof here))
        npu_format(absolute, NPU_PATH_MAX, "%s/%s", here, path);
    else
        npu_format(absolute, NPU_PATH_MAX, "%s", path);
}

bool os_user_cache(char folder[NPU_PATH_MAX]) {
    const char *xdg = getenv("XDG_CACHE_HOME");
    if (xdg && xdg[0] == '/') return npu_format(folder, NPU_PATH_MAX, "%s/ggml-npu", xdg);
    return os_home() && npu_format(folder, NPU_PATH_MAX, "%s/.cache/ggml-npu", os_home());
}

npu_status os_make_folders(const char *path) {
    char prefix[NPU_PATH_MAX];
    if (!path[0] || !NPU_FORMAT(prefix, "%s/", path)) return npu_fail("not a usable path");
    for (char *slash = prefix; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(prefix, 0700) != 0 && errno != EEXIST) return system_error();
        *slash = '/';
    }
    return NPU_OK;
}

void os_list_folder(const char *folder, void (*visit)(const char *folder, const char *name, void *state),
                    void *state) {
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.') visit(folder, entry->d_name, state);
    closedir(listing);
}

bool os_touch(const char *path) { return utimensat(AT_FDCWD, path, NULL, 0) == 0 || os_exists(path); }

uint64_t os_changed(const char *path) {
    struct stat about;
    return stat(path, &about) ? 0 : (uint64_t)about.st_mtim.tv_sec * 1000000000 + (uint64_t)about.st_mtim.tv_nsec;
}

size_t os_disk_room(const char *folder) {
    struct statvfs disk;
    return statvfs(folder, &disk) || !disk.f_blocks ? SIZE_MAX : (size_t)disk.f_bavail * disk.f_frsize;
}

bool os_map_file(const char *path, npu_bytes *bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    struct stat about;
    void *data = MAP_FAILED;
    if (fstat(file, &about) == 0 && S_ISREG(about.st_mode))
        data = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    futimens(file, NULL);
    close(file);
    if (data == MAP_FAILED) return false;
    *bytes = (npu_bytes){data, (size_t)about.st_size};
    return true;
}

static npu_status write_and_close(int file, const npu_bytes *parts, size_t count) {
    if (file < 0) return system_error();
    // At the limit on a file's size a write fails, and also raises a signal that would end the host.
    sigset_t too_large, before;
    sigemptyset(&too_large);
    sigaddset(&too_large, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &too_large, &before);
    npu_status status = NPU_OK;
    for (size_t i = 0; i < count; i++) {
        for (size_t done = 0; !status && done < parts[i].size;) {
            ssize_t n = write(file, (const char *)parts[i].data + done, parts[i].size - done);
            if (n >= 0) done += (size_t)n;
            else if (errno != EINTR) status = system_error();
        }
    }
    if (status) sigtimedwait(&too_large, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (close(file) != 0 && !status) status = system_error();
    return status;
}

npu_status os_replace_file(const char *path, const npu_bytes *parts, size_t count) {
    char partial[NPU_PATH_MAX];
    if (!NPU_FORMAT(partial, "%s.XXXXXX.partial", path)) return npu_fail("the path is too long");
    int file = mkostemps(partial, (int)strlen(".partial"), O_CLOEXEC);
    npu_status status = write_and_close(file, parts, count);
    if (!status && rename(partial, path) != 0) status = system_error();
    if (status && file >= 0) unlink(partial);
    return status;
}

void os_remove_file(const char *path) { unlink(path); }

npu_status os_append_file(const char *path, npu_bytes bytes, bool empties) {
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (empties ? O_TRUNC : 0);
    return write_and_close(open(path, flags, empties ? 0666 : 0600), &bytes, 1);
}

bool os_lock_slot(const char *path, uint64_t slot, int *lock) {
    struct flock range = {.l_type = F_WRLCK, .l_start = (off_t)(slot >> 2), .l_len = 1};
    *lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (*lock < 0 || fcntl(*lock, F_OFD_SETLK, &range) == 0) return true;
    bool is_held = errno == EAGAIN || errno == EACCES;
    close(*lock);
    *lock = -1;
    return !is_held;
}

void os_unlock_slot(int lock) {
    if (lock < 0) return;
    fcntl(lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK}); // a fork may share the descriptor
    close(lock);
}

// The child process

static int start(const char *const *arguments, int socket, int log, pid_t *id) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    // In a group of its own, the child outlives a Ctrl-C that its host survives.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    int error = posix_spawnp(id, arguments[0], &files, &attributes, (char *const *)arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

npu_status os_spawn(const char *const *arguments, os_child *child) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) return system_error();
    int log = (int)syscall(SYS_memfd_create, "ggml-npu compiler", MFD_CLOEXEC); // Android wraps it from API 30
    pid_t id = 0;
    int error = log < 0 ? errno : start(arguments, sockets[1], log, &id);
    close(sockets[1]);
    if (error) {
        close(sockets[0]);
        if (log >= 0) close(log);
        return npu_fail("%s", strerror(error));
    }
    *child = (os_child){.id = id, .parent = getpid(), .socket = sockets[0], .log = log};
    return NPU_OK;
}

static bool ready(const os_child *child, short event) {
    return poll(&(struct pollfd){.fd = child->socket, .events = event}, 1, TICK_MS) > 0;
}

static os_transfer advance(ssize_t moved, size_t size, size_t *done) {
    if (moved < 0 && (errno == EINTR || errno == EAGAIN)) return OS_WAITING;
    if (moved <= 0) return OS_CLOSED;
    *done += (size_t)moved;
    return *done == size ? OS_DONE : OS_WAITING;
}

os_transfer os_send(const os_child *child, const void *data, size_t size, size_t *done) {
    if (*done == size) return OS_DONE;
    if (!ready(child, POLLOUT)) return OS_WAITING;
    const char *rest = (const char *)data + *done;
    return advance(send(child->socket, rest, size - *done, MSG_NOSIGNAL | MSG_DONTWAIT), size, done);
}

os_transfer os_receive(const os_child *child, void *data, size_t size, size_t *done) {
    if (*done == size) return OS_DONE;
    if (!ready(child, POLLIN)) return OS_WAITING;
    return advance(recv(child->socket, (char *)data + *done, size - *done, MSG_DONTWAIT), size, done);
}

static const char *last_line(int log, char *text, size_t size) {
    off_t start = lseek(log, 0, SEEK_END) - (off_t)size + 1;
    ssize_t length = pread(log, text, size - 1, start > 0 ? start : 0);
    while (length > 0 && text[length - 1] == '\n') length--;
    text[length > 0 ? length : 0] = '\0';
    const char *line = strrchr(text, '\n');
    return line ? line + 1 : text;
}

static void describe(int how, int log, char *fate, size_t size) {
    char text[400];
    const char *line = last_line(log, text, sizeof text);
    if (WIFSIGNALED(how))
        npu_format(fate, size, "signal %d, %s", WTERMSIG(how), strsignal(WTERMSIG(how)));
    else
        npu_format(fate, size, "exit status %d%s%s", WEXITSTATUS(how), line[0] ? ": " : "", line);
}

void os_stop(os_child *child, char *fate, size_t fate_size) {
    if (!child->id) return;
    if (child->parent == getpid()) { // a forked host leaves its parent's child alone
        pid_t id = (pid_t)child->id;
        int how = 0;
        pid_t ended = waitpid(id, &how, WNOHANG);
        for (int i = 0; fate && !ended && i < GRACE_TICKS; i++) {
            os_pause();
            ended = waitpid(id, &how, WNOHANG);
        }
        if (!ended) {
            kill(-id, SIGKILL);
            while (waitpid(id, &how, 0) < 0 && errno == EINTR) continue;
        }
        if (fate) describe(how, child->log, fate, fate_size);
    }
    close(child->socket);
    close(child->log);
    child->id = 0;
}
