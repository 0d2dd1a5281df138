// Prints a model's logits as raw floats, after a prompt and each of three more tokens.
// Usage: logits MODEL [PLUGIN]. It is built against each host's own headers.
#include <llama.h>
#include <stdio.h>

int main(int count, char **arguments) {
    ggml_backend_load_all_from_path(LIBRARIES);
    if (count > 2 && !ggml_backend_load(arguments[2])) return 3;
    llama_backend_init();
    struct llama_model_params placement = llama_model_default_params();
    placement.n_gpu_layers = 99;
    struct llama_model *model = llama_model_load_from_file(arguments[1], placement);
    if (!model) return 1;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = 256;
    options.n_threads = 1;
    options.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;

    llama_token tokens[] = {1, 70, 71, 72, 73, 80, 81, 82};
    size_t vocabulary = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int start = 0, end = 5; end <= 8; start = end++) {
        if (llama_decode(context, llama_batch_get_one(tokens + start, end - start))) return 1;
        fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocabulary, stdout);
    }
    llama_free(context);
    llama_model_free(model);
    return 0;
}
