// The plugin's lines on stderr.
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/base.h"

#define PREFIX "GGML_NPU_"

static char flags[512]; // with a space before and after each

void npu_note_flags(const char *names) { NPU_FORMAT(flags, " %s ", names ? names : ""); }

// If the text starts with a variable that the user gave as a flag, this writes the flag, and returns the variable's
// length.
static size_t write_flag(const char *text, char **to) {
    char name[32] = " ";
    if (strncmp(text, PREFIX, strlen(PREFIX))) return 0;
    text += strlen(PREFIX);
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");
    if (!length || length > sizeof name - 3) return 0;
    for (size_t i = 0; i < length; i++) name[i + 1] = text[i] == '_' ? '-' : (char)tolower((unsigned char)text[i]);
    name[length + 1] = ' ';
    if (!strstr(flags, name)) return 0;
    *to += sprintf(*to, "--%.*s", (int)length, name + 1);
    return strlen(PREFIX) + length;
}

// A file's name or a model's own text may hold codes that a terminal would obey. Returns how many bytes it took.
static size_t write_letter(const unsigned char *text, char **to) {
    size_t length = text[0] == 0xC2 && text[1] >= 0x80 && text[1] < 0xA0 ? 2 : 1;
    if (length == 2 || text[0] == 0x7F || (text[0] < ' ' && text[0] != '\n' && text[0] != '\t')) {
        *to += sprintf(*to, "\\x%02x", text[length - 1]);
    } else {
        *(*to)++ = (char)text[0];
    }
    return length;
}

void npu_note(const char *format, ...) {
    char text[NPU_MESSAGE_MAX], line[4 * NPU_MESSAGE_MAX], *end = line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const char *at = text; *at;) {
        size_t taken = write_flag(at, &end);
        at += taken ? taken : write_letter((const unsigned char *)at, &end);
    }
    *end = '\0';
    fprintf(stderr, "ggml-npu: %s\n", line);
}
