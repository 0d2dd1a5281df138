#include "batch/signature.h"

#include <stdlib.h>
#include <string.h>

#include "cache/format_2.h"

enum { MOST_OF_A_TOPOLOGY = 64, MOST_TENSORS = 1 << 24, BUCKET_WINDOWS = 2 };

// Reading. A signature comes from a file, so nothing in it is trusted.

static bool is_sound_group(const wire_group *group) {
    for (int i = 0; i < WIRE_WINDOWS; i++)
        if (group->windows[i] < 1 || group->windows[i] > group->cells) return false;
    return group->cells <= INT32_MAX;
}

static bool is_sound_cache(const wire_role *cache) {
    unsigned axes = 0;
    for (int i = 0; i < AXES; i++) axes |= 1u << (cache->order[i] & 31) | (cache->order[i] & ~3u);
    return axes == 7 && (uint32_t)cache->transposed < 2 && cache->heads > 0 && cache->heads <= UINT16_MAX &&
           cache->channels > 0 && cache->start >= 0;
}

static bool read_role(npu_signature *it, const wire_role *role) {
    uint32_t count = it->wire->tensor_count;
    bool has_group = (uint32_t)role->group < it->group_count;
    if ((uint32_t)role->tensor >= count || (uint64_t)role->channels > UINT16_MAX << 4) return false;
    if (role->kind == ROLE_MASK && has_group && !it->masks[role->group]) it->masks[role->group] = role;
    if (role->kind == ROLE_CELLS && has_group && !it->cells[role->group]) it->cells[role->group] = role;
    if (role->kind == ROLE_OUTPUTS) it->outputs = role;
    if (role->kind == ROLE_PICKS) it->picks = role;
    return role->kind == ROLE_CELLS ? has_group : role->kind != ROLE_PICKED || (uint64_t)role->start < count;
}

// Once all roles are known.
static bool place_role(npu_signature *it, const wire_role *role) {
    bool has_cache = (uint32_t)role->group < it->group_count && it->cells[role->group] && it->masks[role->group];
    bool *is_made = &it->tensors[role->tensor].is_made;
    switch (role->kind) {
    case ROLE_MASK: return *is_made = has_cache, true;
    case ROLE_CACHE: return *is_made = has_cache && is_sound_cache(role);
    case ROLE_CELLS:
    case ROLE_BY_CELL: return *is_made = has_cache;
    case ROLE_PICKED_MASK: return *is_made = has_cache && it->picks;
    case ROLE_PICKED: return *is_made = it->picks;
    case ROLE_PICKS:
    case ROLE_OUTPUTS: return *is_made = it->outputs && !it->longest;
    case ROLE_PAIRS:
        *is_made = it->longest ? role->group == WIRE_NONE : has_cache;
        return *is_made;
    case ROLE_UNMASKED:
        *is_made = (uint32_t)role->group < it->group_count;
        return *is_made;
    case ROLE_ENCODED: return (uint32_t)role->group < it->group_count;
    case ROLE_SAVES:
    case ROLE_STATE:
    case ROLE_SOURCES:
    case ROLE_TAIL: return !it->longest;
    default: return role->kind == ROLE_SCANNED;
    }
}

static bool read_parts(npu_signature *it) {
    npu_bytes groups = section_find(it->bytes, SECTION_GROUPS), roles = section_find(it->bytes, SECTION_ROLES);
    npu_bytes terms = section_find(it->bytes, SECTION_TERMS);
    it->wire = section_find(it->bytes, SECTION_SIGNATURE).data;
    it->groups = groups.data, it->group_count = groups.size / sizeof *it->groups;
    it->roles = roles.data, it->role_count = roles.size / sizeof *it->roles;
    it->terms = terms.data, it->term_count = terms.size / sizeof *it->terms;
    for (size_t i = 0; i < NPU_COUNT(it->wire->lengths); i++)
        if (it->wire->lengths[i] > it->longest) it->longest = it->wire->lengths[i];
    bool sound = it->group_count <= WIRE_GROUPS && it->wire->lanes <= WIRE_LANES && !(it->longest && it->group_count);
    for (size_t i = 0; sound && i < it->group_count; i++) sound = is_sound_group(&it->groups[i]);
    for (size_t i = 0; sound && i < it->role_count; i++) sound = read_role(it, &it->roles[i]);
    for (size_t i = 0; sound && i < it->role_count; i++) sound = place_role(it, &it->roles[i]);
    for (uint32_t i = 0; sound && i < it->term_count; i++) {
        const wire_term *term = &it->terms[i];
        if (term->tensor >= it->wire->tensor_count || term->slot >= SLOT_COUNT || term->variables >> VAR_COUNT) return false;
        signature_tensor *tensor = &it->tensors[term->tensor];
        if (!tensor->term_end) tensor->first_term = i;
        tensor->term_end = i + 1;
        it->variables |= term->ignored ? 0 : term->variables;
    }
    return sound;
}

static npu_signature *read_sections(npu_bytes bytes) {
    wire_signature header;
    npu_bytes section = section_find(bytes, SECTION_SIGNATURE);
    if (section.size < sizeof header) return NULL;
    memcpy(&header, section.data, sizeof header);
    size_t size = sizeof(npu_signature) + header.tensor_count * sizeof(signature_tensor);
    npu_signature *signature = header.tensor_count <= MOST_TENSORS ? calloc(1, size + bytes.size) : NULL;
    if (!signature) return NULL;
    signature->bytes = (npu_bytes){memcpy((char *)signature + size, bytes.data, bytes.size), bytes.size};
    if (read_parts(signature)) return signature;
    free(signature);
    return NULL;
}

static npu_signature *read_signature(npu_digest topology, npu_bytes bytes, bool is_format_2) {
    npu_buffer converted = {0};
    bool is_old = is_format_2 && !format_2_read_signature(bytes, &converted);
    npu_signature *signature = read_sections(is_old ? (npu_bytes){converted.items, converted.count} : bytes);
    if (signature) signature->topology = topology, signature->digest = npu_hash(topology, bytes.data, bytes.size);
    free(converted.items);
    return signature;
}

// Numbers

typedef struct {
    const wire_term *first, *end;
    uint32_t variables;
} number;

static number number_at(const npu_signature *signature, const wire_term *first) {
    number it = {first, first, 0};
    while (it.end < signature->terms + signature->term_count && it.end->tensor == first->tensor && it.end->slot == first->slot)
        it.variables |= it.end++->variables;
    return it;
}

#define FOR_CHECKED_NUMBERS(it, signature)                                                       \
    for (number it = {.end = (signature)->terms}; it.end < (signature)->terms + (signature)->term_count;) \
        if (it = number_at(signature, it.end), !it.first->ignored)

static int64_t value_of(number it, const int64_t *values) {
    uint64_t sum = 0;
    for (const wire_term *term = it.first; term < it.end; term++) {
        uint64_t product = (uint64_t)term->factor;
        for (uint32_t bits = term->variables; bits; bits &= bits - 1) {
            int variable = __builtin_ctz(bits);
            product *= (uint64_t)values[variable == VAR_TOKENS_AGAIN ? VAR_TOKENS : variable];
        }
        sum += product;
    }
    return (int64_t)sum;
}

int64_t signature_number(const npu_signature *signature, int32_t tensor, uint32_t slot, const int64_t *values) {
    for (uint32_t i = signature->tensors[tensor].first_term; i < signature->tensors[tensor].term_end; i++)
        if (signature->terms[i].slot == slot) return value_of(number_at(signature, &signature->terms[i]), values);
    return 0;
}

static int64_t actual_of(number it, const npu_snapshot *s) {
    const wire_tensor *record = &s->records.items[it.first->tensor];
    uint32_t slot = it.first->slot;
    int32_t param;
    if (slot >= SLOT_PARAMS) return memcpy(&param, record->params + (slot - SLOT_PARAMS) * sizeof param, sizeof param), param;
    return slot >= SLOT_NB ? record->nb[slot - SLOT_NB] : slot >= SLOT_NE ? record->ne[slot - SLOT_NE] : record->offset;
}

// Matching

// Reads each variable off a number in which it is the only unknown.
static bool solve(const npu_signature *signature, const npu_snapshot *s, int64_t *values) {
    uint32_t unknown = signature->variables & ~(1u << VAR_TOKENS_AGAIN), before = 0;
    values[VAR_TOKENS] = values[VAR_STREAMS] = 1;
    while (unknown && unknown != before) {
        before = unknown;
        FOR_CHECKED_NUMBERS(it, signature) {
            uint32_t own = it.variables & unknown;
            if (!own || own & (own - 1) || it.variables & 1u << VAR_TOKENS_AGAIN) continue;
            int64_t *value = &values[__builtin_ctz(own)], rest, step;
            *value = 0, rest = value_of(it, values);
            *value = 1, step = value_of(it, values);
            if (__builtin_sub_overflow(step, rest, &step) || __builtin_sub_overflow(actual_of(it, s), rest, &rest)) return false;
            if (step <= 0) continue;
            if ((*value = rest / step) < 0 || *value > INT32_MAX) return false;
            unknown &= ~own;
        }
    }
    FOR_CHECKED_NUMBERS(it, signature)
        if (value_of(it, values) != actual_of(it, s)) return false;
    return values[VAR_TOKENS] && values[VAR_STREAMS];
}

// The most cells that those groups show which have this one of a bucket's windows.
static int64_t cells_in_window(const signature_match *match, size_t window) {
    int64_t most = match->values[VAR_CELLS + window];
    for (size_t g = BUCKET_WINDOWS; !window && g < match->signature->group_count; g++)
        if (match->values[VAR_CELLS + g] > most) most = match->values[VAR_CELLS + g];
    return most;
}

static size_t window_count(const npu_signature *signature) {
    return signature->group_count < BUCKET_WINDOWS ? signature->group_count : BUCKET_WINDOWS;
}

int64_t signature_window(const signature_match *match, int32_t group) {
    int64_t window = match->scope.windows[group == 1], cells = match->signature->groups[group].cells;
    return window < cells ? window : cells;
}

static bool matches(const npu_signature *signature, const npu_snapshot *s, signature_match *match) {
    signature_match found = {.signature = signature, .scope.signature_size = (uint32_t)signature->bytes.size};
    int64_t *values = found.values;
    if (signature->wire->tensor_count != s->records.count || !solve(signature, s, values)) return false;
    if (signature->longest) {
        int64_t most = values[VAR_OUTPUTS] > values[VAR_PICKS] ? values[VAR_OUTPUTS] : values[VAR_PICKS];
        if (values[VAR_TOKENS] < signature->wire->shortest || values[VAR_TOKENS] > signature->longest || most > values[VAR_TOKENS])
            return false;
    }
    found.scope.many_outputs = signature->outputs && values[VAR_OUTPUTS] > 1 && values[VAR_TOKENS] > 1;
    for (size_t g = 0; g < window_count(signature); g++)
        for (int i = WIRE_WINDOWS; i-- > 0 && signature->groups[g].windows[i] >= cells_in_window(&found, g);)
            found.scope.windows[g] = (uint32_t)signature->groups[g].windows[i];
    for (size_t g = 0; g < signature->group_count; g++)
        if (values[VAR_CELLS + g] < 1 || signature_window(&found, (int32_t)g) < values[VAR_CELLS + g]) return false;
    *match = found;
    return true;
}

static bool is_encoded(const npu_signature *signature, size_t group) {
    FOR_ROLES(role, signature, ROLE_ENCODED)
        if ((size_t)role->group == group) return true;
    return false;
}

wire_scope signature_plan_scope(const signature_match *match) {
    wire_scope scope = match->scope;
    for (size_t g = 0; g < window_count(match->signature); g++)
        if (is_encoded(match->signature, g)) scope.windows[g] = (uint32_t)match->signature->groups[g].cells;
    return scope;
}

void signature_align_windows(signature_match *match) {
    const wire_group *groups = match->signature->groups;
    int rung = 0;
    for (size_t g = 0; g < window_count(match->signature); g++)
        while (rung < WIRE_WINDOWS - 1 && groups[g].windows[rung] < match->scope.windows[g]) rung++;
    for (size_t g = 0; g < window_count(match->signature); g++)
        if (groups[g].windows[rung] > match->scope.windows[g]) match->scope.windows[g] = (uint32_t)groups[g].windows[rung];
}

bool signature_grow_windows(signature_match *match, bool if_nearly_full) {
    const wire_group *groups = match->signature->groups;
    bool grew = false;
    for (size_t g = 0; g < window_count(match->signature); g++) {
        if (is_encoded(match->signature, g)) continue;
        uint32_t *window = &match->scope.windows[g];
        int rung = 0;
        while (rung < WIRE_WINDOWS && groups[g].windows[rung] <= *window) rung++;
        if (rung == WIRE_WINDOWS || (if_nearly_full && 4 * cells_in_window(match, g) < 3 * (int64_t)*window)) continue;
        *window = (uint32_t)groups[g].windows[rung];
        grew = true;
    }
    return grew;
}

// Finding

const wire_tensor *signature_first_cache(const npu_snapshot *s) {
    for (size_t i = 0; s->records.count > 8 && i < s->records.count; i++) {
        const wire_tensor *record = &s->records.items[i];
        if (!record->op[0] && record->flags == (TENSOR_PERSISTENT | TENSOR_KEPT)) return record;
    }
    return NULL;
}

// A host that builds a graph for each batch has ggml allocate its inputs.
static bool may_have_one(const npu_snapshot *s) {
    for (size_t i = 0; !s->is_stepped && i < s->records.count; i++) {
        const wire_tensor *record = &s->records.items[i];
        if (!record->op[0] && (size_t)record->root == i && !(record->flags & (TENSOR_CONSTANT | TENSOR_PERSISTENT))) return true;
    }
    return signature_first_cache(s);
}

npu_digest signature_topology(const npu_snapshot *s, npu_digest digest) {
    for (size_t i = 0; i < s->records.count; i++) {
        const wire_tensor *record = &s->records.items[i];
        size_t size = strcmp(record->op, "PAD") ? offsetof(wire_tensor, offset) : offsetof(wire_tensor, params);
        digest = npu_hash(digest, record, record->flags & (TENSOR_CONSTANT | TENSOR_PERSISTENT) ? sizeof *record : size);
    }
    return digest;
}

npu_signature *signature_of(npu_digest topology, npu_bytes described, npu_bytes tensors, signature_match *match) {
    npu_snapshot s = {.records = {(wire_tensor *)tensors.data, tensors.size / sizeof(wire_tensor), 0}};
    npu_signature *signature = read_signature(topology, described, false);
    if (signature && matches(signature, &s, match)) return signature;
    free(signature);
    return NULL;
}

static void keep(npu_signature *signature, npu_signature **known, const npu_snapshot *s) {
    FOR_ROLES(state, signature, ROLE_STATE)
        for (size_t i = 0; i < s->records.count && i < signature->wire->tensor_count; i++)
            if (s->records.items[i].root == state->tensor) signature->tensors[i].state = state;
    signature->next = *known;
    *known = signature;
}

// One that a task has found, and the cache could not take.
static void keep_fresh(npu_provider *provider, npu_signature **known, const npu_snapshot *s, const signature_place *place) {
    npu_fresh fresh = {0};
    if (!tasks_have_fresh(&provider->tasks, place->key, &fresh)) return;
    npu_signature *signature = read_signature(place->topology, (npu_bytes){fresh.bytes.items, fresh.bytes.count}, false);
    if (signature) keep(signature, known, s);
    free(fresh.bytes.items);
}

static bool match_known(const npu_signature *known, npu_digest topology, const npu_snapshot *s, signature_match *match) {
    for (const npu_signature *each = known; each; each = each->next)
        if (npu_same(each->topology, topology) && matches(each, s, match)) return true;
    return false;
}

// A topology's signatures are stored under consecutive numbers. This leaves `place` at the first that is free.
static bool match_stored(npu_cache *cache, npu_signature **known, const npu_snapshot *s, signature_match *match,
                         signature_place *place) {
    for (uint32_t slot = 0; slot < MOST_OF_A_TOPOLOGY; slot++) {
        cache_file file;
        place->key = npu_hash(place->topology, &slot, sizeof slot);
        if (!cache_open(cache, place->key, CACHE_SIGNATURE, &file)) break;
        npu_signature *stored = read_signature(place->topology, file.content, format_2_applies(cache));
        cache_file_close(&file);
        if (!stored) break;
        if (matches(stored, s, match)) {
            keep(stored, known, s);
            return true;
        }
        free(stored);
    }
    return false;
}

void signature_find(npu_provider *provider, npu_signature **known, const npu_snapshot *s, signature_match *match,
                    signature_place *place) {
    match->signature = NULL;
    place->is_vacant = false;
    if (!may_have_one(s)) return;
    place->topology = signature_topology(s, provider_identity(provider));
    if (match_known(*known, place->topology, s, match) || match_stored(&provider->cache, known, s, match, place)) return;
    keep_fresh(provider, known, s, place);
    place->is_vacant = !match_known(*known, place->topology, s, match);
}

npu_status signature_ask(npu_provider *provider, npu_signature **known, const npu_snapshot *s, const signature_place *place,
                         signature_match *match) {
    npu_buffer answer;
    NPU_TRY(provider_ask(provider, FRAME_FIND_SIGNATURE, snapshot_bytes(s), &answer, NULL));
    npu_bytes described = {answer.items, answer.count};
    npu_status status = NPU_OK;
    npu_signature *signature = signature_of(place->topology, described, snapshot_bytes(s), match);
    if (signature) {
        keep(signature, known, s);
        status = cache_cannot_write(&provider->cache, cache_store(&provider->cache, place->key, CACHE_SIGNATURE, described));
    }
    free(answer.items);
    return status;
}
