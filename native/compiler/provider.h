// Where answers, signatures and plans come from: memory, else the cache or a bundle, else the compiler.
#pragma once

#include "cache/answers.h"
#include "compiler/retry.h"
#include "compiler/tasks.h"

typedef NPU_LIST(npu_digest) npu_keys;

typedef struct npu_provider {
    npu_runtime *runtime;
    npu_cache cache;
    npu_answers answers;
    npu_tasks tasks;
    npu_digest identity; // see provider_identity
    enum { IDENTITY_UNKNOWN, IDENTITY_GUESSED, IDENTITY_KNOWN } certainty;
    npu_keys prepared; // what has been started ahead of its use
    npu_failures failures;
    enum { AUDIENCE_UNKNOWN, AUDIENCE_CHAT, AUDIENCE_OTHER } audience; // these two decide GGML_NPU_COMPILE=auto
    bool has_large_model;
    struct npu_fit *fit;      // see placement/fit.h
} npu_provider;

typedef enum {
    PROVIDE_STORED,     // or else fail with NPU_MISSING
    PROVIDE_WAITING,    // for the compiler, without the runtime's lock
    PROVIDE_BACKGROUND, // or else fail with NPU_PENDING
} provider_patience;

// The runtime's, for the library's questions.
npu_status provider_of(npu_runtime *runtime, npu_provider **provider);
// The same, to serve ggml on the device that the settings choose. If they leave it open, it `says` which.
npu_status provider_open(npu_runtime *runtime, bool says, npu_provider **provider);
// Of all that a compiled graph depends on, besides the graph.
npu_digest provider_identity(npu_provider *provider);
// The answers that go with that identity and the settings.
npu_answers *provider_answers(npu_provider *provider);
// A short question about a snapshot. The caller frees the answer.
npu_status provider_ask(npu_provider *provider, uint64_t kind, npu_bytes tensors, npu_buffer *answer, bool *is_refusal);

// Whether this key has been planned.
bool provider_knows(npu_provider *provider, npu_digest key);
// The order's plan, with the shards loaded that it wants. From a bundle it is always PROVIDE_STORED.
npu_status provider_plan(npu_provider *provider, const npu_order *order, provider_patience patience, npu_abort abort,
                         npu_plan **plan);
// Starts compiling what will be wanted soon, unless that was done before.
void provider_prepare(npu_provider *provider, const npu_order *order);
// Waits until the cache has what the request wants, and loads none of it.
npu_status provider_compile(npu_provider *provider, const npu_order *request, npu_abort abort);
// Call this before constants in these bytes change or go.
void provider_forget(npu_provider *provider, npu_bytes bytes);
