#include "backend/lookup.h"

#include <stdlib.h>

#include "backend/patience.h"
#include "backend/trial.h"
#include "batch/chunks.h"
#include "check/learned.h"
#include "placement/fit.h"

enum { SLOW_MS = 10000, TOKENS_OF_A_TURN = WIRE_LARGE_CHUNK + 1 }; // that many need a prefill's graphs and a decode's

// Requests

static bool is_for_hardware(const npu_provider *provider) {
    const npu_cache *cache = &provider->cache;
    if (cache->bundle.role) return cache->bundle.label.for_hardware;
    bool shares_weights = os_can_have_npu() || cache->device->is_emulated;
    return cache->device->is_htp && (shares_weights || provider->runtime->mode == NPU_PLAN_ONLY);
}

static void measure_caches(npu_order *request, const npu_signature *signature) {
    const wire_tensor *records = request->tensors.data;
    size_t count = request->tensors.size / sizeof *records;
    FOR_ROLES(role, signature, ROLE_CACHE) {
        size_t root = (size_t)records[role->tensor].root;
        const wire_tensor *cache = &records[root < count ? root : 0];
        uint64_t cells = (uint64_t)(signature->groups[role->group].cells * cache->ne[2]);
        if (!role->start) request->cache_size += (uint64_t)cache->nb[3];
        if (cells > request->cells) request->cells = cells;
    }
}

// A bundle has all of a signature's programs in one plan, so that it holds the weights once.
static void use_signature(npu_order *request, const signature_match *match) {
    bool is_bundled = request->scope.is_whole;
    wire_scope scope =
        is_bundled ? (wire_scope){match->scope.signature_size, .is_whole = true} : signature_plan_scope(match);
    scope.for_hardware = request->scope.for_hardware;
    plan_name *name = &request->name;
    name->family = npu_hash(match->signature->digest, &name->weights, sizeof name->weights);
    name->family = npu_hash(name->family, &scope.many_outputs, sizeof scope.many_outputs);
    name->key = npu_hash(name->family, &scope, is_bundled ? 0 : sizeof scope);
    request->scope = scope;
    request->signature = match->signature->bytes.data;
    measure_caches(request, match->signature);
}

static void add_learned_to_key(npu_order *request) {
    if (request->seen.size) request->name.key = npu_hash(request->name.key, request->seen.data, request->seen.size);
}

static npu_order request_for(npu_provider *provider, const npu_snapshot *s, npu_lookup *lookup) {
    bundle_role role = provider->cache.bundle.role;
    signature_match *match = &lookup->match;
    if (role && match->signature) signature_align_windows(match);
    npu_order request = {
        .name = {.key = s->key, .weights = s->weights_digest, .owner = s->weights, .runner = lookup->runner},
        .want = chunks_want(match),
        .tensors = snapshot_bytes(s),
        .constants = s->constants.items,
        .constant_count = s->constants.count,
        .seen = learned_find(provider, learned_name(s, match->signature), s),
        .scope = {.is_whole = role != BUNDLE_NONE, .for_hardware = is_for_hardware(provider)},
        .is_static = lookup->is_static,
    };
    if (role == BUNDLE_WRITING) request.want.kind = WANT_ALL;
    if (provider->runtime->mode == NPU_PLAN_ONLY) request.want.kind = WANT_NONE;
    if (match->signature) {
        use_signature(&request, match);
    } else if (!role) {
        request.name.key = npu_hash(s->key, &request.scope, sizeof request.scope);
    }
    add_learned_to_key(&request);
    return request;
}

// Signatures

// It runs on a task's thread, so it touches nothing but the request.
static search_result adopt_signature(npu_order *request, npu_bytes described) {
    signature_match match;
    npu_signature *signature = signature_of(request->search.topology, described, request->tensors, &match);
    if (!signature) return SEARCH_FOUND_NONE;
    search_result result = signature->wire->cut ? SEARCH_FOUND_CUT : SEARCH_FOUND_SIGNATURE;
    use_signature(request, &match);
    add_learned_to_key(request);
    request->signature = described.data;
    free(signature);
    return result;
}

static void drop_if_unusual(const npu_snapshot *s, npu_lookup *lookup) {
    // A saved request has no tensors to look at.
    if (!lookup->match.signature || !s->tensors.count) return;
    lookup->is_static = !batch_is_usual((batch_view){&lookup->match, s->tensors.items});
    if (lookup->is_static) lookup->match.signature = NULL;
}

// In the background it leaves the search to the request's task.
static npu_status find_request(npu_provider *provider, npu_signature **known, const npu_snapshot *s,
                               provider_patience patience, npu_lookup *lookup, npu_order *request) {
    signature_place place = {0};
    if (!lookup->is_static) signature_find(provider, known, s, &lookup->match, &place);
    drop_if_unusual(s, lookup);
    *request = request_for(provider, s, lookup);
    // If it has been planned for its static shapes, the compiler found no signature for it.
    if (!place.is_vacant || provider->cache.bundle.role == BUNDLE_READING ||
        provider_knows(provider, request->name.key))
        return NPU_OK;
    if (patience == PROVIDE_BACKGROUND) {
        request->search.adopt = adopt_signature;
        request->search.topology = place.topology;
        request->search.key = place.key;
        return NPU_OK;
    }
    NPU_TRY(signature_ask(provider, known, s, &place, &lookup->match));
    drop_if_unusual(s, lookup);
    *request = request_for(provider, s, lookup);
    return NPU_OK;
}

// Plans

static npu_status compile_all_programs(npu_provider *provider, const npu_snapshot *s, npu_lookup *lookup) {
    npu_order request = request_for(provider, s, lookup);
    request.want.kind = WANT_ALL;
    return provider_compile(provider, &request, lookup->abort);
}

// For `ggml-npu compile` with no bundle.
static npu_status compile_every_kv_bucket(npu_provider *provider, const npu_snapshot *s, npu_lookup lookup) {
    do {
        NPU_TRY(compile_all_programs(provider, s, &lookup));
    } while (lookup.match.signature && signature_grow_windows(&lookup.match, false));
    return NPU_OK;
}

static npu_status check_fit(const npu_cache *cache) {
    if (!cache->bundle.misfit[0]) return NPU_OK;
    return npu_fail("the bundle in %s does not suit this machine: %s. Compile it again to match.",
                    cache->settings->cache, cache->bundle.misfit);
}

npu_status lookup_plan(npu_provider *provider, npu_signature **known, const npu_snapshot *s, npu_lookup *lookup) {
    const npu_cache *cache = &provider->cache;
    NPU_TRY(check_fit(cache));
    provider_patience patience = patience_for(provider, s);
    npu_order request;
    NPU_TRY(find_request(provider, known, s, patience, lookup, &request));
    if (lookup->match.signature) lookup->cut = lookup->match.signature->wire->cut;
    if (lookup->cut) return NPU_OK;
    if (lookup->is_unfinished) return compile_all_programs(provider, s, lookup);
    if (cache->settings->bundling == BUNDLING_FOR_CACHE && provider->runtime->mode == NPU_COMPILE_ONLY) {
        NPU_TRY(compile_every_kv_bucket(provider, s, *lookup));
        request = request_for(provider, s, lookup);
    }
    NPU_TRY(fit_plan(provider, s, &request, patience, lookup->abort, &lookup->plan, &lookup->cut));
    if (lookup->cut) return NPU_OK;
    NPU_TRY(trial_run(provider, request, lookup->plan, lookup->abort));
    return check_fit(cache);
}

void lookup_ahead(npu_provider *provider, const npu_snapshot *s, const npu_lookup *lookup) {
    const npu_plan *plan = lookup->plan;
    npu_lookup next = *lookup;
    bool is_simulated = provider->cache.device->is_htp && !os_can_have_npu(); // a token takes longer than compiling
    if (!next.match.signature || provider->runtime->mode != NPU_RUN || is_simulated) return;
    if (!signature_grow_windows(&next.match, true)) return;
    uint64_t ms = 0;
    for (size_t i = 0; i < plan->shard_count; i++) ms += plan->about[i].job_ms;
    if (plan->shard_count < 2 && ms < SLOW_MS) return;
    next.match.values[VAR_TOKENS] = TOKENS_OF_A_TURN;
    npu_order request = request_for(provider, s, &next);
    provider_prepare(provider, &request);
}
