#include "qnn/skeletons.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"

// Its folders are joined by semicolons. FastRPC ignores the older variable when the newer is set.
const char *skeletons_variable(void) { return os_variable("DSP_LIBRARY_PATH") ? "DSP_LIBRARY_PATH" : "ADSP_LIBRARY_PATH"; }

typedef struct {
    uint32_t architecture;
    bool found;
} search;

enum { FIRST_WITH_CATALOGUE = 73 };

static bool is_signed(const char *folder, unsigned architecture) {
    char catalogue[NPU_PATH_MAX];
    if (!OS_SIGNS_SKELETONS || architecture < FIRST_WITH_CATALOGUE) return true;
    return NPU_FORMAT(catalogue, "%s/libqnnhtpv%u.cat", folder, architecture) && os_exists(catalogue);
}

static void visit_file(const char *folder, const char *name, void *state) {
    search *wanted = state;
    unsigned architecture;
    int end = 0;
    if (sscanf(name, "libQnnHtpV%3uSkel.so%n", &architecture, &end) == 1 && end && !name[end] && is_signed(folder, architecture))
        wanted->found |= !wanted->architecture || wanted->architecture == architecture;
}

// The first match wins, and a skeleton must be of its stub's release, so ours go first.
static void prepend(const char *variable, const char *folder) {
    char path[4 * NPU_PATH_MAX];
    if (!NPU_FORMAT(path, "%s", folder)) return;
    for (const char *rest = os_variable(variable); rest;) {
        size_t length = strcspn(rest, ";"), used = strlen(path);
        bool is_ours = length == strlen(folder) && !strncmp(rest, folder, length);
        if (!is_ours && !npu_format(path + used, sizeof path - used, ";%.*s", (int)length, rest)) return;
        rest = rest[length] ? rest + length + 1 : NULL;
    }
    os_set_variable(variable, path);
}

static void announce(const char *folder) {
    search any = {0};
    os_list_folder(folder, visit_file, &any);
    if (!any.found) return;
    prepend("ADSP_LIBRARY_PATH", folder); // older releases of FastRPC know no other
    prepend(skeletons_variable(), folder);
}

static void visit_sdk(const char *lib, const char *name, void *state) {
    char folder[NPU_PATH_MAX];
    (void)state;
    if (!strncmp(name, "hexagon-v", strlen("hexagon-v")) && NPU_FORMAT(folder, "%s/%s/unsigned", lib, name))
        announce(folder);
}

// The Python package keeps them beside the other libraries, and the SDK in folders of their own.
void skeletons_announce(const char *qnn_folder) {
    char lib[NPU_PATH_MAX];
    if (NPU_FORMAT(lib, "%s/..", qnn_folder)) os_list_folder(lib, visit_sdk, NULL);
    announce(qnn_folder);
}

bool skeletons_found(uint32_t architecture) {
    char folder[NPU_PATH_MAX];
    search wanted = {.architecture = architecture};
    for (const char *rest = os_variable(skeletons_variable()); rest;) {
        int length = (int)strcspn(rest, ";");
        if (NPU_FORMAT(folder, "%.*s", length, rest)) os_list_folder(folder, visit_file, &wanted);
        rest = rest[length] ? rest + length + 1 : NULL;
    }
    return wanted.found;
}

bool skeletons_are_bypassed(uint32_t architecture, const char *logged) {
    if (strstr(logged, "qnn_open failed") || strstr(logged, "Unable to load lib")) return true;
    return OS_SIGNS_SKELETONS && !skeletons_found(architecture);
}

void skeletons_warn_of_bypass(uint32_t architecture) {
    npu_note("warning: libQnnHtpV%uSkel.so did not load, so the driver's older QNN is in use, and some ops may stay on "
             "the CPU. Put that file and its .cat file beside QNN's libraries, update the NPU's driver, and run "
             "\"ggml-npu cache clear\".", architecture);
}
