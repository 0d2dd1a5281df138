// The file beside the copy is UTF-8. It has a heading, the plugin's path, and then a line NAME=VALUE for each
// variable that is to be set unless it is already. ggml_npu/host/ollama.py writes it.
#include "backend/forward.h"

#include <string.h>

#include "base/sections.h"
#include "os/os.h"

#define FILE_NAME "installed.txt"
#define HEADING "ggml-npu installed 1"
#define BOM "\xEF\xBB\xBF" // some editors add it
#define ADVICE "Run \"ggml-npu ollama install\" again."

// False at the end of the text, and for a line that does not fit.
static bool take_line(npu_bytes *text, char line[NPU_PATH_MAX]) {
    const char *start = text->data, *end = memchr(start, '\n', text->size);
    size_t length = end ? (size_t)(end - start) : text->size, taken = end ? length + 1 : length;
    *text = (npu_bytes){start + taken, text->size - taken};
    if (length && start[length - 1] == '\r') length--;
    return taken && npu_format(line, NPU_PATH_MAX, "%.*s", (int)length, start);
}

static bool read_file(npu_bytes text, char plugin[NPU_PATH_MAX]) {
    char line[NPU_PATH_MAX];
    if (text.size >= strlen(BOM) && !memcmp(text.data, BOM, strlen(BOM))) bytes_take(&text, strlen(BOM), 1);
    if (!take_line(&text, line) || strcmp(line, HEADING) || !take_line(&text, plugin)) return false;
    while (take_line(&text, line)) {
        char *equals = strchr(line, '=');
        if (!equals) continue;
        *equals = '\0';
        if (!os_variable(line)) os_set_variable(line, equals + 1);
    }
    return true;
}

npu_status forward_find(npu_attach_function *attach) {
    char folder[NPU_PATH_MAX], path[NPU_PATH_MAX], plugin[NPU_PATH_MAX];
    npu_bytes text;
    void *library;
    *attach = NULL;
    os_plugin_folder(folder);
    if (!NPU_FORMAT(path, "%s/" FILE_NAME, folder) || !os_exists(path)) return NPU_OK;
    if (!os_map_file(path, &text)) return npu_fail("%s is empty or unreadable. " ADVICE, path);
    bool is_whole = read_file(text, plugin);
    os_free((void *)text.data, text.size);
    if (!is_whole) return npu_fail("%s is damaged. " ADVICE, path);
    npu_status status = os_library_open(plugin, &library);
    if (status)
        return npu_fail("the installed plugin does not load: %s. This program's user must be able to read it. If it "
                        "has moved, run \"ggml-npu ollama install\" again.",
                        status->message);
    if (os_library_function(library, "npu_attach", attach)) return NPU_OK;
    return npu_fail("%s is from an older ggml-npu. Upgrade it, or run \"ggml-npu ollama remove\".", plugin);
}
