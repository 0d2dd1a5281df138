#include "placement/experts.h"

#include <stdlib.h>
#include <string.h>

static bool is_op(const ggml_tensor *node, const char *op) { return !strcmp(host.op_name(node), op); }

// Asking the compiler

static wire_tensor record_of(const ggml_tensor *tensor, int32_t index) {
    wire_tensor record = {.type = (uint32_t)tensor->type, .root = index};
    memcpy(record.ne, tensor->ne, sizeof record.ne);
    memcpy(record.nb, tensor->nb, sizeof record.nb);
    for (int i = 0; i < WIRE_SOURCES; i++) record.sources[i] = WIRE_NONE;
    return record;
}

// The question is the same for every count of tokens, so that a prefill and a decode are cut alike.
static bool decodes_on_device(npu_provider *provider, const ggml_tensor *node) {
    wire_tensor records[] = {record_of(node->src[0], 0), record_of(node, 1)};
    records[0].flags = TENSOR_CONSTANT;
    records[1].sources[0] = 0;
    records[1].ne[2] = 1;
    records[1].nb[3] = records[1].nb[2];
    NPU_FORMAT(records[1].op, "%s", WIRE_DECODE_OP);

    npu_answers *answers = provider_answers(provider);
    npu_digest key = npu_hash(answers->name, records, sizeof records);
    bool decodes, is_refused;
    if (answers_find(answers, key, &decodes)) return decodes;
    if (provider->cache.bundle.role == BUNDLE_READING) return true;
    npu_buffer reason;
    if (provider_ask(provider, FRAME_SUPPORTS, (npu_bytes){records, sizeof records}, &reason, &is_refused)) return true;
    free(reason.items);
    answers_add(answers, key, !is_refused);
    return !is_refused;
}

// Finding a block

// Whether the node adds biases to the experts' results, weighs them or sums them. `results` has a row for each choice.
static bool finishes_block(const ggml_tensor *node, const ggml_tensor **results) {
    if (is_op(node, "ADD")) return root_of(node->src[1]) == *results && node->ne[2] == 1;
    if (!(is_op(node, "ADD_ID") || is_op(node, "MUL")) || node->src[0] != *results) return false;
    *results = node;
    return true;
}

// After the last matmul with the first one's choices, and the sum of its results. It is `first` for a lone matmul.
static size_t end_of_block(const tensor_list *nodes, size_t first) {
    size_t last = first;
    for (size_t i = first + 1; i < nodes->count; i++) {
        if (!is_op(nodes->items[i], "MUL_MAT_ID")) continue;
        if (nodes->items[i]->src[2] != nodes->items[first]->src[2]) break;
        last = i;
    }
    if (last == first) return first;
    const ggml_tensor *results = nodes->items[last];
    size_t end = last + 1;
    while (end < nodes->count && finishes_block(nodes->items[end], &results)) end++;
    return end;
}

bool experts_set_apart(npu_provider *provider, const tensor_list *nodes, size_t first, size_t *end) {
    if (!provider->cache.device->is_htp || !host.backend_of_type) return false;
    for (size_t i = first; i < *end; i++) {
        const ggml_tensor *node = nodes->items[i];
        if (!is_op(node, "MUL_MAT_ID") || !buffer_is_constant(root_of(node->src[0]))) continue;
        size_t after = end_of_block(nodes, i);
        if (after == i) continue;
        if (decodes_on_device(provider, node)) {
            i = after - 1;
            continue;
        }
        *end = i == first ? after : i;
        return i == first;
    }
    return false;
}

// Computing

bool experts_are_few(const ggml_tensor *first) { return first->ne[1] * first->ne[2] < first->src[0]->ne[2]; }

// ggml's CPU ends the process on an expert that does not exist.
static npu_status check_choices(const ggml_tensor *node) {
    npu_span choices;
    NPU_TRY(buffer_span(node->src[2], &choices));
    for (int64_t token = 0; token < choices.ne[1]; token++) {
        for (int64_t slot = 0; slot < choices.ne[0]; slot++) {
            int64_t choice = span_integer(&choices, token * choices.nb[1] + slot * choices.nb[0]);
            if (choice < 0 || choice >= node->src[0]->ne[2])
                return npu_fail("a token chose an expert that does not exist.");
        }
    }
    return NPU_OK;
}

npu_status experts_compute(npu_runtime *runtime, npu_cpu *cpu, const ggml_graph *graph, const npu_snapshot *block,
                           npu_abort abort) {
    npu_status status = check_choices(block->nodes.items[0]);
    if (status) return runtime->mode == NPU_RUN ? status : NPU_OK; // where nothing is executed, nothing was chosen
    if (!runtime->counters.cpu_expert_blocks && runtime->mode == NPU_RUN && !runtime->is_quiet)
        npu_note("for a few tokens ggml's CPU multiplies the chosen experts, which is expected to be quicker. "
                 "GGML_NPU_CPU_OPS=none keeps them on %s.",
                 runtime->chosen->name);
    uint64_t start = os_now_us();
    status = cpu_compute(cpu, graph, block, 0, block->nodes.count, abort);
    cpu->us += os_now_us() - start;
    runtime->counters.cpu_expert_blocks++;
    return status;
}

// Loading

// llama.cpp tries each weight in a node of its own, before it has a place.
static bool is_tried(const ggml_tensor *weight) {
    return weight->buffer && !weight->data && buffer_usage(weight) != GGML_USAGE_WEIGHTS && !weight->view_src;
}

// A bundle has graphs only for the splits that it was made with, so it records this rule.
static bool biases_follow(npu_provider *provider) {
    if (!provider->cache.bundle.role) return true;
    npu_answers *answers = provider_answers(provider);
    npu_digest key = npu_hash(answers->name, "biases", strlen("biases"));
    if (provider->cache.bundle.role == BUNDLE_WRITING) answers_add(answers, key, true);
    return answers_include(answers, key, true);
}

bool experts_take_biases(npu_provider *provider, const ggml_tensor *node, bool is_supported, bool *are_refused) {
    if (is_op(node, "MUL_MAT_ID") && is_tried(node->src[0])) *are_refused = !is_supported;
    if (*are_refused && is_op(node, "ADD_ID") && is_tried(node->src[1]) && biases_follow(provider)) return false;
    return is_supported;
}
