#include "backend/lookup.h"

#include "batch/chunks.h"
#include "check/learned.h"

enum { SLOW_MS = 10000, TOKENS_OF_A_TURN = 129 }; // that many need a prompt's graphs and a token's

// A bundle has all of a signature's programs in one plan, so that it holds the weights once.
static wire_scope scope_of(const npu_provider *provider, signature_match *match) {
    const npu_cache *cache = &provider->cache;
    wire_scope scope = match->signature ? match->scope : (wire_scope){0};
    bool shares_weights = os_can_have_npu() || cache->device->is_emulated;
    scope.for_hardware = cache->device->is_htp && (shares_weights || provider->runtime->mode == NPU_PLAN_ONLY);
    if (!cache->bundle.role) return scope;
    if (match->signature) signature_align_windows(match);
    return (wire_scope){scope.signature_size, .is_whole = true, .for_hardware = cache->bundle.label.for_hardware};
}

static npu_order plain_order_of(const npu_provider *provider, const npu_snapshot *s, const void *runner, signature_match *match) {
    npu_order order = {
        .name = {.key = s->key, .weights = s->weights_digest, .owner = s->weights, .runner = runner},
        .tensors = snapshot_bytes(s),
        .constants = s->constants.items,
        .constant_count = s->constants.count,
        .scope = scope_of(provider, match),
    };
    order.want = chunks_want(match);
    if (provider->cache.bundle.role == BUNDLE_WRITING) order.want.kind = WANT_ALL;
    if (provider->runtime->mode == NPU_PLAN_ONLY) order.want.kind = WANT_NONE;
    bool is_bundled = provider->cache.bundle.role;
    if (!match->signature) {
        if (!is_bundled) order.name.key = npu_hash(s->key, &order.scope, sizeof order.scope);
        return order;
    }
    order.signature = match->signature->bytes.data;
    order.name.family = npu_hash(match->signature->digest, &s->weights_digest, sizeof(npu_digest));
    order.name.family = npu_hash(order.name.family, &order.scope.many_outputs, sizeof order.scope.many_outputs);
    order.name.key = npu_hash(order.name.family, &order.scope, is_bundled ? 0 : sizeof order.scope);
    FOR_ROLES(role, match->signature, ROLE_CACHE) {
        size_t root = (size_t)s->records.items[role->tensor].root;
        const wire_tensor *cache = &s->records.items[root < s->records.count ? root : 0];
        uint64_t cells = (uint64_t)(match->signature->groups[role->group].cells * cache->ne[2]);
        order.cache_size += role->start ? 0 : (uint64_t)cache->nb[3];
        if (cells > order.cells) order.cells = cells;
    }
    return order;
}

static npu_order order_of(npu_provider *provider, const npu_snapshot *s, const void *runner, signature_match *match) {
    npu_order order = plain_order_of(provider, s, runner, match);
    order.seen = learned_find(provider, learned_name(s, match->signature), s);
    if (order.seen.size) order.name.key = npu_hash(order.name.key, order.seen.data, order.seen.size);
    return order;
}

static npu_status match_signature(npu_provider *provider, npu_signature **known, const npu_snapshot *s, bool asks,
                                  npu_lookup *lookup) {
    if (lookup->is_static || lookup->match.signature) return NPU_OK;
    NPU_TRY(signature_find(provider, known, s, asks, &lookup->match));
    // A saved request has no tensors to look at.
    lookup->is_static = lookup->match.signature && s->tensors.count && !batch_is_usual((batch_view){&lookup->match, s->tensors.items});
    if (lookup->is_static) lookup->match.signature = NULL;
    return NPU_OK;
}

npu_status lookup_plan(npu_provider *provider, npu_signature **known, const npu_snapshot *s, npu_lookup *lookup) {
    const npu_cache *cache = &provider->cache;
    if (cache->bundle.misfit[0])
        return npu_fail("the bundle in %s does not suit this machine: %s. Compile it again to match.",
                        cache->settings->cache, cache->bundle.misfit);
    NPU_TRY(match_signature(provider, known, s, false, lookup));
    // If it has been planned for its static shapes, the compiler found no signature for it.
    if (!lookup->match.signature && cache->bundle.role != BUNDLE_READING &&
        !provider_knows(provider, order_of(provider, s, NULL, &lookup->match).name.key))
        NPU_TRY(match_signature(provider, known, s, true, lookup));
    if (lookup->match.signature && (lookup->cut = lookup->match.signature->wire->cut)) return NPU_OK;
    npu_order order = order_of(provider, s, lookup->runner, &lookup->match);
    bool waits = !cache->settings->compiles_in_background || provider->runtime->mode != NPU_RUN;
    NPU_TRY(provider_plan(provider, &order, waits ? PROVIDE_WAITING : PROVIDE_BACKGROUND, lookup->abort, &lookup->plan));
    lookup->cut = lookup->plan->wire.cut;
    return NPU_OK;
}

void lookup_ahead(npu_provider *provider, const npu_snapshot *s, const npu_lookup *lookup) {
    const npu_plan *plan = lookup->plan;
    signature_match next = lookup->match;
    bool is_simulated = provider->cache.device->is_htp && !os_can_have_npu(); // a token takes longer than compiling
    if (!next.signature || provider->runtime->mode != NPU_RUN || is_simulated || !signature_grow_windows(&next)) return;
    uint64_t ms = 0;
    for (size_t i = 0; i < plan->shard_count; i++) ms += plan->about[i].job_ms;
    if (plan->shard_count < 2 && ms < SLOW_MS) return;
    next.values[VAR_TOKENS] = TOKENS_OF_A_TURN;
    npu_order order = order_of(provider, s, lookup->runner, &next);
    provider_prepare(provider, &order);
}
