// Recognises a snapshot by a signature that the compiler has described before, with no Python.
#pragma once

#include "ggml/snapshot.h"

typedef struct {
    uint32_t first_term, term_end;
    bool is_made;            // a chunk has a span of its own making in this tensor's place
    const wire_role *state; // that it is a view of, or NULL
} signature_tensor;

// They are small, and stay in their list for good.
typedef struct npu_signature {
    struct npu_signature *next;
    npu_digest topology, digest;
    npu_bytes bytes;
    const wire_signature *wire;
    const wire_group *groups;
    const wire_role *roles;
    const wire_term *terms;
    size_t group_count, role_count, term_count;
    uint32_t variables, longest;                            // the latter is 0 if a batch can be divided
    const wire_role *masks[WIRE_GROUPS], *cells[WIRE_GROUPS]; // each group's first. With no cache it has no cells.
    const wire_role *outputs, *picks;
    signature_tensor tensors[];
} npu_signature;

#define FOR_ROLES(role, signature, wanted)                                                                       \
    for (const wire_role *role = (signature)->roles; role < (signature)->roles + (signature)->role_count; role++) \
        if (role->kind == (wanted))

typedef struct {
    const npu_signature *signature;
    int64_t values[VAR_COUNT];
    wire_scope scope; // the graphs that can run it
} signature_match;

// Where the compiler's description of a snapshot is to be stored.
typedef struct {
    bool is_vacant; // it may have a signature, but none is known
    npu_digest topology, key;
} signature_place;

// These two leave match->signature NULL if they find none. The first looks in memory and in the cache.
void signature_find(npu_provider *provider, npu_signature **known, const npu_snapshot *s, signature_match *match,
                    signature_place *place);
npu_status signature_ask(npu_provider *provider, npu_signature **known, const npu_snapshot *s, const signature_place *place,
                         signature_match *match);
// Reads a description, on any thread. NULL unless it matches the snapshot's `tensors`. The caller frees it.
npu_signature *signature_of(npu_digest topology, npu_bytes described, npu_bytes tensors, signature_match *match);
int64_t signature_number(const npu_signature *signature, int32_t tensor, uint32_t slot, const int64_t *values);
// How many cells the graphs show of a group.
int64_t signature_window(const signature_match *match, int32_t group);
// That of the plan which has the match's graphs.
wire_scope signature_plan_scope(const signature_match *match);
// Gives each group the same rung of its ladder of windows, as in a bundle's graphs.
void signature_align_windows(signature_match *match);
// Moves each KV bucket, or each that is nearly full, to the next. False if none has moved.
bool signature_grow_windows(signature_match *match, bool if_nearly_full);
// The first tensor of the snapshot that may be a KV cache, or NULL.
const wire_tensor *signature_first_cache(const npu_snapshot *s);
// A digest of all in the snapshot that the token count and the context leave alone.
npu_digest signature_topology(const npu_snapshot *s, npu_digest seed);
