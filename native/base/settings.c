#include "base/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"
#include "base/chips.h"

static bool is_word(const char *text, const char *word) {
    for (; *word; text++, word++)
        if (tolower((unsigned char)*text) != tolower((unsigned char)*word)) return false;
    return !*text;
}

static bool parse_count(const char *text, size_t *count) {
    char *end;
    unsigned long long value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || value < 1 || value > INT32_MAX) return false;
    *count = (size_t)value;
    return true;
}

static npu_status read_count(const char *name, size_t fallback, size_t *count) {
    const char *text = os_variable(name);
    *count = fallback;
    if (!text || parse_count(text, count)) return NPU_OK;
    return npu_fail("%s is \"%s\". Set it to a whole number, 1 or more.", name, text);
}

static bool read_path(const char *name, char path[NPU_PATH_MAX]) {
    const char *text = os_variable(name);
    if (text) os_absolute(text, path);
    return text != NULL;
}

const char *settings_device_word(npu_device_kind kind) {
    static const char *const WORDS[] = {"htp", "cpu", "gpu", "emulator", "auto"};
    return WORDS[kind];
}

npu_status settings_parse_device(const char *text, npu_device_kind *kind) {
    for (*kind = DEVICE_HTP; *kind <= DEVICE_AUTO; ++*kind)
        if (is_word(text ? text : "auto", settings_device_word(*kind))) return NPU_OK;
    return npu_fail("GGML_NPU_DEVICE is \"%s\". Set it to auto, htp, cpu, gpu or emulator.", text);
}

static npu_status read_soc(uint32_t *soc) {
    const char *text = os_variable("GGML_NPU_SOC");
    const npu_soc *chip = text ? chips_named(text) : NULL;
    size_t id = chip ? chip->id : 0;
    if (text && !chip && !parse_count(text, &id))
        return npu_fail("GGML_NPU_SOC is \"%s\". Set it to a chip that \"ggml-npu devices\" lists, such as SM8750 "
                        "or \"X Elite\", or to QNN's number for it.", text);
    *soc = (uint32_t)id;
    return NPU_OK;
}

// The place of the variable's value among the words. Unset, it is the first.
#define READ_CHOICE(name, place, ...) read_choice(name, place, (const char *const[]){__VA_ARGS__, NULL})

static npu_status read_choice(const char *name, int *place, const char *const *words) {
    const char *text = os_variable(name);
    char list[128] = "";
    for (*place = 0; words[*place]; ++*place) {
        if (!text || is_word(text, words[*place])) return NPU_OK;
        if (list[0]) strcat(list, words[*place + 1] ? ", " : " or ");
        strcat(list, words[*place]);
    }
    return npu_fail("%s is \"%s\". Set it to %s.", name, text, list);
}

static const char *const WEIGHTS[] = {"packed", "f16", "int8", "int4", NULL};

const char *settings_weights(const npu_settings *s) { return WEIGHTS[s->weights]; }

static npu_status read_choices(npu_settings *s) {
    int weights, power, memory, compile, check, bundling, scales;
    NPU_TRY(read_choice("GGML_NPU_WEIGHTS", &weights, WEIGHTS));
    NPU_TRY(READ_CHOICE("GGML_NPU_SCALES", &scales, "auto", "positive"));
    s->keeps_scales_positive = scales;
    NPU_TRY(READ_CHOICE("GGML_NPU_POWER", &power, "burst", "balanced", "saver"));
    NPU_TRY(READ_CHOICE("GGML_NPU_MEMORY", &memory, "shared", "client"));
    NPU_TRY(READ_CHOICE("GGML_NPU_COMPILE", &compile, "auto", "wait", "background"));
    NPU_TRY(READ_CHOICE("GGML_NPU_CHECK", &check, "off", "warn", "fail"));
    NPU_TRY(READ_CHOICE("GGML_NPU_BUNDLING", &bundling, "", "hardware", "simulator", "cache"));
    s->weights = (npu_weights)weights, s->shares_memory = !memory;
    s->compile = (npu_compile)compile;
    s->power = (npu_power)power, s->bundling = (npu_bundling)bundling;
    s->check = os_variable("GGML_NPU_CHECK") ? (npu_check)check : CHECK_DEFAULT;
    return NPU_OK;
}

// The Windows x64 wheel has a folder for each kind of machine.
static void enter_wheel(char folder[NPU_PATH_MAX]) {
    char inner[NPU_PATH_MAX];
    if (os_wheel_folder() && NPU_FORMAT(inner, "%s/%s", folder, os_wheel_folder()) && os_exists(inner)) strcpy(folder, inner);
}

static void find_qnn(npu_settings *s) {
    static const char *const SDKS[] = {"QAIRT_SDK_ROOT", "QNN_SDK_ROOT"};
    char folder[NPU_PATH_MAX];
    if (read_path(s->qnn_source = "GGML_NPU_QNN_DIR", s->qnn_folder)) return;
    for (size_t i = 0; i < NPU_COUNT(SDKS); i++) {
        if (!read_path(s->qnn_source = SDKS[i], folder)) continue;
        NPU_FORMAT(s->qnn_folder, "%s/%s", folder, os_sdk_folder());
        return;
    }
    s->qnn_source = NULL;
    os_plugin_folder(folder);
    const char *slash = strrchr(folder, '/');
    NPU_FORMAT(s->qnn_folder, "%.*s/onnxruntime_qnn", slash ? (int)(slash - folder) : 0, folder);
}

static void find_python(char python[NPU_PATH_MAX]) {
    const char *named = os_variable("GGML_NPU_PYTHON");
    if (!named) os_find_python(python);
    else if (strpbrk(named, "/\\")) os_absolute(named, python);
    else npu_format(python, NPU_PATH_MAX, "%s", named);
}

npu_status settings_read(npu_settings *s) {
    size_t available, total;
    os_memory_size(&available, &total);
    memset(s, 0, sizeof *s);
    npu_note_flags(os_variable("GGML_NPU_FLAGS"));
    NPU_TRY(settings_parse_device(os_variable("GGML_NPU_DEVICE"), &s->device));
    NPU_TRY(read_soc(&s->soc));
    NPU_TRY(read_choices(s));
    NPU_TRY(read_count("GGML_NPU_JOBS", 0, &s->jobs));
    NPU_TRY(read_count("GGML_NPU_JOB_MB", 0, &s->job_mb));
    NPU_TRY(read_count("GGML_NPU_VTCM_MB", 0, &s->vtcm_mb));
    NPU_TRY(read_count("GGML_NPU_CONTEXT_MB", 2048, &s->context_mb));
    NPU_TRY(read_count("GGML_NPU_MAX_NODES", INT32_MAX, &s->max_nodes));
    NPU_TRY(read_count("GGML_NPU_TIMEOUT", 3600, &s->timeout_seconds));
    NPU_TRY(read_count("GGML_NPU_CACHE_MB", 16384, &s->cache_mb));
    NPU_TRY(read_count("GGML_NPU_RESIDENT_MB", total / 4 >> 20, &s->resident_mb));
    const char *ops = os_variable("GGML_NPU_CPU_OPS");
    if (ops && !NPU_FORMAT(s->cpu_ops, "%s", ops))
        return npu_fail("GGML_NPU_CPU_OPS is too long. Name each op once.");
    if (!read_path("GGML_NPU_CACHE", s->cache) && !os_user_cache(s->cache)) s->cache[0] = '\0';
    read_path("GGML_NPU_RANGES", s->ranges);
    read_path("GGML_NPU_STATS", s->stats);
    read_path("GGML_NPU_TRACE", s->trace);
    find_qnn(s);
    enter_wheel(s->qnn_folder);
    find_python(s->python);
    return NPU_OK;
}
