// For LD_PRELOAD: small changes to a stock program of llama.cpp's.
#include <signal.h>
#include <stdlib.h>

#ifdef LOADS_BACKENDS
// A build with GGML_BACKEND_DL does this as it starts. One that has its CPU backend linked in does not.
void ggml_backend_load_all(void);
__attribute__((constructor)) static void load(void) {
    unsetenv("LD_PRELOAD");
    ggml_backend_load_all();
}
#endif

#ifdef EXITS_ON_SIGTERM
// ggml-rpc-server has no way to end in which the plugin could write its counters.
static void end(int number) { exit(number != SIGTERM); }
__attribute__((constructor)) static void handle(void) { signal(SIGTERM, end); }
#endif
