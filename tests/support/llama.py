"""Runs models in llama-cpp-python, on QNN and on ggml's CPU."""

import contextlib
import ctypes as c
import functools
import itertools

import numpy as np

import ggml_npu
from support.graphs import comparison, counted

# Both sides round keys and values to fp16, but ggml's CPU rounds the queries too.
TOLERANCE = {"cpu": 2e-6, "htp": 1e-4, "htp-newest": 1e-4}
# A prompt, some decode steps, then a second turn on the same cache.
CHAT = [[1, 70, 71, 72, 73], [80], [81], [82], [90, 91, 92], [100]]


@functools.cache
def bindings():
    import llama_cpp

    ggml_npu.register()
    return llama_cpp


def load(path, on_qnn=True, **options):
    options = {"n_ctx": 512, "flash_attn": True, "n_threads": 1, "n_threads_batch": 1} | options
    layers = -1 if on_qnn else 0
    return contextlib.closing(
        bindings().Llama(str(path), n_gpu_layers=layers, verbose=False, **options)
    )


def step(model, tokens):
    """Appends the tokens, and returns the logits after the last."""
    model.eval(tokens)
    logits = bindings().llama_get_logits_ith(model.ctx, -1)
    return np.ctypeslib.as_array(logits, [model.n_vocab()]).copy()


def chat(path, turns=CHAT, on_qnn=True, **options):
    with load(path, on_qnn, **options) as model:
        return [step(model, tokens) for tokens in turns]


def compare(paths, turns=CHAT, stands_in=False, **options):
    """`paths` are a model, and its weights expanded to F32 for the CPU."""
    expected, counts = counted(lambda: chat(paths[1], turns, on_qnn=False, **options))
    assert not counts["dispatches"]
    actual, counts = counted(lambda: chat(paths[0], turns, **options))
    return comparison(actual, expected, counts, stands_in)


class Sequences:
    """A context of several sequences, through llama.cpp's own interface."""

    def __init__(self, path, on_qnn=True, flash=True, **options):
        api = self.api = bindings()
        about = api.llama_model_default_params()
        about.n_gpu_layers = 99 if on_qnn else 0
        self.model = api.llama_model_load_from_file(str(path).encode(), about)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        about = api.llama_context_default_params()
        defaults = {"n_ctx": 1024, "n_threads": 1, "n_threads_batch": 1, "flash_attn_type": flash}
        for name, value in (defaults | options).items():
            assert hasattr(about, name)
            setattr(about, name, value)
        self.context = api.llama_init_from_model(self.model, about)
        self.memory = api.llama_get_memory(self.context)

    def close(self):
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)

    def save(self):
        state = (c.c_uint8 * self.api.llama_state_seq_get_size(self.context, 0))()
        assert self.api.llama_state_seq_get_data(self.context, state, len(state), 0) == len(state)
        return state

    def restore(self, state):
        assert self.api.llama_state_seq_set_data(self.context, state, len(state), 0) == len(state)

    def decode(self, lengths, outputs=slice(-1, None)):
        """Adds `lengths[i]` tokens to sequence i. Returns the logits of each one's `outputs`."""
        starts = map(self._length, range(len(lengths)))
        prompts = [
            [
                (37 * position + 11 * sequence) % min(250, self.vocabulary - 3) + 3
                for position in range(start, start + length)
            ]
            for sequence, (start, length) in enumerate(zip(starts, lengths, strict=True))
        ]
        return self.feed(prompts, outputs)

    def remove(self, sequence):
        assert self.api.llama_memory_seq_rm(self.memory, sequence, -1, -1)

    def _length(self, sequence):
        return self.api.llama_memory_seq_pos_max(self.memory, sequence) + 1

    def feed(self, prompts, outputs=slice(-1, None)):
        """As `decode`, with the tokens for each sequence."""
        batch, wanted = self.api.llama_batch_init(sum(map(len, prompts)), 0, 1), []
        for sequence, prompt in enumerate(prompts):
            start, length = self._length(sequence), len(prompt)
            for offset, token in enumerate(prompt):
                i, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[i] = token
                batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = start + offset, 1, sequence
                batch.logits[i] = offset in range(length)[outputs]
                wanted += [i] if batch.logits[i] else []
        assert self.api.llama_decode(self.context, batch) == 0
        self.api.llama_batch_free(batch)
        rows = (self.api.llama_get_logits_ith(self.context, i) for i in wanted)
        return np.array([np.ctypeslib.as_array(row, [self.vocabulary]) for row in rows])


def compare_script(paths, script, stands_in=False, **options):
    """`script(sequences)` returns a list of arrays."""

    def play(path, on_qnn):
        with contextlib.closing(Sequences(path, on_qnn, **options)) as sequences:
            return script(sequences)

    expected, counts = counted(lambda: play(paths[1], False))
    assert not counts["dispatches"]
    actual, counts = counted(lambda: play(paths[0], True))
    return comparison(actual, expected, counts, stands_in)


def filled_state(path, filled, **options):
    """Each batch stops when its last rows are stored, since attention takes nearly all the time."""
    api, writes = bindings(), itertools.count(1)
    name_of = c.CFUNCTYPE(c.c_char_p, c.c_void_p)(("ggml_op_desc", api.llama_cpp._lib))

    @api.ggml_backend_sched_eval_callback
    def until_stored(node, is_asking, _):
        return is_asking and name_of(node) == b"SET_ROWS" and next(writes) % (2 * layers) == 0

    with contextlib.closing(Sequences(path, False, cb_eval=until_stored, **options)) as sequences:
        layers = api.llama_model_n_layer(sequences.model)
        for done in range(0, filled, 512):
            sequences.decode([min(512, filled - done)], slice(0))
        return sequences.save()


def compare_after(paths, filled, script, stands_in=False, **options):
    """As `compare_script`, from a cache in which ggml's CPU has put `filled` tokens."""
    state = filled_state(paths[1], filled, **options)

    def resumed(sequences):
        sequences.restore(state)
        return script(sequences)

    return compare_script(paths, resumed, stands_in, **options)


def lengths(*steps, **options):
    return lambda s: [s.decode(np.atleast_1d(step).tolist(), **options) for step in steps]
