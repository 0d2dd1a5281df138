#include "base/chips.h"

#include <ctype.h>
#include <string.h>

#define BRAND "snapdragon"

static const npu_soc CHIPS[] = {
#include "base/chip_table.h"
};

const npu_soc *chips_named(const char *name) {
    char reduced[64] = "", key[sizeof reduced + 2];
    for (size_t length = 0; *name; name++) {
        if (length == sizeof reduced - 1) return NULL;
        if (!strchr(" _-", *name)) reduced[length++] = (char)tolower((unsigned char)*name);
    }
    NPU_FORMAT(key, " %s ", reduced + (strncmp(reduced, BRAND, strlen(BRAND)) ? 0 : strlen(BRAND)));
    for (size_t i = 0; i < NPU_COUNT(CHIPS); i++)
        if (strstr(CHIPS[i].keys, key)) return &CHIPS[i];
    return NULL;
}

const npu_soc *chips_numbered(uint32_t id) {
    for (size_t i = 0; i < NPU_COUNT(CHIPS); i++)
        if (CHIPS[i].id == id) return &CHIPS[i];
    return NULL;
}

const char *chips_text(uint32_t id, char text[16]) {
    const npu_soc *chip = chips_numbered(id);
    npu_format(text, 16, "SoC %u", id);
    return chip ? chip->name : text;
}
