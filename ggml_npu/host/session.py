"""A model in llama.cpp's own interface, whose graphs can be watched node by node."""

import contextlib
import ctypes as c
import itertools
import mmap
import os
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ggml_npu.errors import NpuError
from ggml_npu.host import llama
from ggml_npu.host.tensors import F32, Floats, Ggml, Tensor

BATCH = 512  # the most tokens in one graph, as in llama.cpp's programs
FLASH = {"auto": -1, "off": 0, "on": 1}
_NO_VOCABULARY = 0
_NO_ROPE = -1

# Gets each node that does work, and its number, before it is computed. If it returns a function,
# the graph is cut after that node and the function is called there.
Visitor = Callable[[int, Tensor], Callable[[], None] | None]


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


class Model(contextlib.AbstractContextManager["Model"]):
    """A loaded GGUF file. Failures are raised as `NpuError`."""

    def __init__(self, path: Path, with_plugin: bool = True) -> None:
        llama.check_gguf(path)
        self.path, self.ggml = path, llama.ggml(with_plugin)
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @cached_property
    def embeds(self) -> bool:
        """Whether its results are embeddings. Otherwise they are logits."""
        return True

    @abstractmethod
    def run(
        self,
        batches: Sequence[Any],
        visitor: Visitor | None = None,
        all_outputs: bool = True,
        state: "State | None" = None,
    ) -> Floats:
        """Computes the batches in turn, from `state` or else afresh. Returns a row an output."""

    def expand(self, addresses: Iterable[int]) -> None:
        """Turns these weights, which the CPU holds, into F32. A temporary file backs them."""
        tensors = [Tensor.from_address(address) for address in addresses]
        if not (tensors := [tensor for tensor in tensors if tensor.type != F32]):
            return
        starts = []
        try:
            with tempfile.TemporaryFile() as file:
                for tensor in tensors:
                    starts.append(file.seek(-(-file.tell() // 64) * 64))
                    file.write(self.ggml.values(tensor).data)
                file.flush()
                mapping = self._exit.enter_context(mmap.mmap(file.fileno(), 0))
        except OSError as error:
            raise NpuError(
                f"cannot expand the weights to F32 in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for 4 bytes a weight."
            ) from None
        base = c.addressof(c.c_char.from_buffer(mapping))
        for tensor, start in zip(tensors, starts, strict=True):
            tensor.type, tensor.data = F32, base + start
            tensor.nb[:] = self.ggml.strides(F32, tensor.ne)


class Session(Model):
    """With no `offload`, llama.cpp sees no device at all.

    `poll` is called between nodes, and may raise to end the job. Weights on the CPU can be read
    back unless it `repacks` them for speed.

    Of a model that `has_encoder`, such as T5, this is the decoder, and `Encoder` is the other half.
    """

    def __init__(
        self,
        path: Path,
        offload: llama.Offload | None,
        context: int,
        flash: str,
        poll: Callable[[], None] = lambda: None,
        repacks: bool = False,
    ) -> None:
        super().__init__(path, with_plugin=bool(offload))
        api = self._api = llama.bindings(with_plugin=False)
        self.context, self.flash, self._poll = context, flash, poll
        about = api.llama_model_default_params()
        about.use_extra_bufts = repacks
        no_devices = (c.c_void_p * 1)()
        if offload:
            offload.apply(about)
        else:
            about.devices, about.n_gpu_layers = c.addressof(no_devices), 0
        self.handle = api.llama_model_load_from_file(os.fsencode(path), about)
        if not self.handle:
            raise llama.cannot_load(path, "it gave no reason")
        self._exit.callback(api.llama_model_free, self.handle)
        self._vocabulary = api.llama_model_get_vocab(self.handle)
        self.has_encoder = bool(
            api.llama_model_has_encoder(self.handle) and api.llama_model_has_decoder(self.handle)
        )
        self.source: Sequence[int] = ()  # what the encoder reads as each context starts

    @property
    def name(self) -> str:
        return llama.model_name(self.handle, self.path)

    @cached_property
    def embeds(self) -> bool:
        api = self._api
        with self._open(None, self.flash, embeds=False) as handle:
            is_encoder = not api.llama_get_memory(handle)
            is_pooled = api.llama_pooling_type(handle) != api.LLAMA_POOLING_TYPE_NONE
        return bool((is_encoder or is_pooled) and not api.llama_model_is_diffusion(self.handle))

    @cached_property
    def cells(self) -> int:
        """The most tokens that a context holds. It is 0 for a model with no memory."""
        with self.open() as context:
            return context.cells

    @property
    def longest_text(self) -> int:
        """The most tokens that it embeds at once."""
        return int(min(BATCH, self.context, self._api.llama_model_n_ctx_train(self.handle)))

    @property
    def decoder_start(self) -> int:
        """The first token that the decoder of a model with an encoder gets."""
        token = self._api.llama_model_decoder_start_token(self.handle)
        return int(token if token >= 0 else max(self._api.llama_vocab_bos(self._vocabulary), 0))

    def tokenize(self, text: str, most: int, markers: bool = False) -> list[int]:
        """The start of a text. With `markers`, those of a chat template become their own tokens."""
        data = text[: 64 * most].encode(errors="surrogateescape")
        return self.tokens_of(data, True, markers)[:most]

    def tokens_of(self, data: bytes, adds_ends: bool, markers: bool) -> list[int]:
        """It `adds_ends` as the model wants them: a token for the start of a text, or its end."""
        if self._api.llama_vocab_type(self._vocabulary) == _NO_VOCABULARY:
            return [byte % self.words for byte in data]
        tokens = (c.c_int32 * (3 * len(data) + 8))()  # a space can become three bytes
        count = self._api.llama_tokenize(
            self._vocabulary, data, len(data), tokens, len(tokens), adds_ends, markers
        )
        return list(tokens[: max(count, 0)])

    def piece(self, token: int, markers: bool = False) -> bytes:
        """A token's text, which may be part of a letter."""
        if token < 0 or self._api.llama_vocab_type(self._vocabulary) == _NO_VOCABULARY:
            return b""
        write = partial(self._api.llama_token_to_piece, self._vocabulary, token)
        room = c.create_string_buffer(-write(None, 0, 0, markers))
        write(room, len(room), 0, markers)
        return room.raw

    @property
    def words(self) -> int:
        return int(self._api.llama_vocab_n_tokens(self._vocabulary))

    def opening(self, text: str, as_chat: bool) -> list[int]:
        """A prompt, as a user's turn if llama.cpp knows the template. It needs a tokenizer."""
        api, data = self._api, text.encode()
        if api.llama_vocab_type(self._vocabulary) == _NO_VOCABULARY:
            return []
        if as_chat and (template := api.llama_model_chat_template(self.handle, None)):
            turn, room = api.llama_chat_message(b"user", data), c.create_string_buffer(1024)
            size = api.llama_chat_apply_template(template, c.byref(turn), 1, True, room, len(room))
            data = room.raw[:size] if 0 < size <= len(room) else data
        return self.tokens_of(data, adds_ends=True, markers=True)

    @contextlib.contextmanager
    def start(self, visitor: Visitor | None = None, flash: str = "") -> Iterator["Context"]:
        """A new context, with an empty cache. The visitor does not see an encoder's nodes."""
        if self.has_encoder and not self.source:
            raise NpuError(
                f"{self.path} has an encoder and a decoder, and this command handles only one of "
                'them. Run it through "ggml-npu exec --stats FILE" to see what is offloaded.'
            )
        with self.open(visitor, flash, self.embeds) as context:
            if self.has_encoder:
                context.watch.visitor = None
                context.encode(self.source)
                context.watch.visitor = visitor
            yield context

    @contextlib.contextmanager
    def open(
        self, visitor: Visitor | None = None, flash: str = "", embeds: bool = False
    ) -> Iterator["Context"]:
        """A context in which nothing has run."""
        watch = Watch(self.ggml, visitor, self._poll)
        callback = self._api.ggml_backend_sched_eval_callback(watch) if visitor else None
        with self._open(callback, flash or self.flash, embeds) as handle:
            yield Context(self._api, self.handle, handle, watch, embeds)

    @contextlib.contextmanager
    def _open(self, callback: Any, flash: str, embeds: bool) -> Iterator[Any]:
        api = self._api
        about = api.llama_context_default_params()
        about.n_ctx, about.n_batch, about.n_ubatch = self.context, BATCH, BATCH
        about.n_threads = about.n_threads_batch = thread_count()
        about.flash_attn_type, about.embeddings = FLASH[flash], embeds
        if callback:
            about.cb_eval = callback
        if not (handle := api.llama_init_from_model(self.handle, about)):
            raise NpuError(
                f"llama.cpp cannot start {self.path}: {llama.reason('it gave no reason')}. "
                "Try a smaller --context."
            )
        try:
            yield handle
        finally:
            api.llama_free(handle)

    def run(
        self,
        batches: Sequence[Sequence[int]],
        visitor: Visitor | None = None,
        all_outputs: bool = True,
        state: "State | None" = None,
    ) -> Floats:
        with self.start(visitor) as context:
            if state:
                context.restore(state)
            return np.concatenate([context.decode(tokens, all_outputs) for tokens in batches])


class Encoder(Model):
    """The half of a model such as T5 that reads the prompt. It lasts as long as its session."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.path, with_plugin=False)
        self._session = session

    def expand(self, addresses: Iterable[int]) -> None:
        self._session.expand(addresses)

    def run(
        self,
        batches: Sequence[Sequence[int]],
        visitor: Visitor | None = None,
        all_outputs: bool = True,
        state: "State | None" = None,
    ) -> Floats:
        with self._session.open(visitor) as context:
            return np.concatenate([context.encode(tokens) for tokens in batches])


@dataclass(frozen=True)
class State:
    """What a context remembers of its first `position` tokens. It suits any device."""

    position: int
    data: "c.Array[c.c_uint8]"


class Context:
    """One sequence. It holds up to `cells` tokens, and takes up to `batch` at once."""

    def __init__(self, api: Any, model: Any, handle: Any, watch: "Watch", embeds: bool) -> None:
        self._api, self._model, self.handle = api, model, handle
        self.watch, self._embeds = watch, embeds
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self.position = 0
        self.batch: int = api.llama_n_ubatch(handle)
        self.cells: int = api.llama_n_ctx(handle) if api.llama_get_memory(handle) else 0
        if api.llama_model_rope_type(model) == _NO_ROPE:  # ggml aborts past a table of positions
            self.cells = min(self.cells, api.llama_model_n_ctx_train(model))

    def decode(self, tokens: Sequence[int], all_outputs: bool) -> Floats:
        """Appends the tokens. Returns the outputs' logits, or the embeddings."""
        if self._embeds:
            self._compute(self._api.llama_decode, tokens, all_outputs=True)
            self.position += len(tokens)
            return self._embeddings(len(tokens))
        logits = []
        for start in range(0, len(tokens), self.batch):
            batch = tokens[start : start + self.batch]
            self._compute(self._api.llama_decode, batch, all_outputs)
            self.position += len(batch)
            shape = (len(batch) if all_outputs else 1, self._words)
            rows = self._api.llama_get_logits(self.handle)
            logits.append(np.ctypeslib.as_array(rows, shape).copy())
        return np.concatenate(logits) if all_outputs and len(logits) > 1 else logits[-1]

    def encode(self, tokens: Sequence[int]) -> Floats:
        """Starts afresh, with the encoder's reading of these tokens. Returns a row for each."""
        self.truncate(0)
        self._compute(self._api.llama_encode, tokens, all_outputs=True)
        return self._embeddings(len(tokens))

    def truncate(self, position: int) -> None:
        """Forgets the tokens from there on. A recurrent state can only forget all of them."""
        memory = self._api.llama_get_memory(self.handle)
        if position and self._api.llama_memory_seq_rm(memory, 0, position, -1):
            self.position = position
        else:
            self._api.llama_memory_seq_rm(memory, 0, -1, -1)
            self.position = 0

    def _embeddings(self, tokens: int) -> Floats:
        api, pooling = self._api, self._api.llama_pooling_type(self.handle)
        width = api.llama_model_n_embd_out(self._model)
        if pooling == api.LLAMA_POOLING_TYPE_NONE:
            rows = api.llama_get_embeddings(self.handle)
            return np.ctypeslib.as_array(rows, (tokens, width)).copy()
        row = api.llama_get_embeddings_seq(self.handle, 0)
        if pooling == api.LLAMA_POOLING_TYPE_RANK:  # the 1 is a scale for scores that are near 0
            return np.array([[*row[: api.llama_model_n_cls_out(self._model)], 1]], np.float32)
        return np.array([row[:width]], np.float32)

    def _compute(self, function: Any, tokens: Sequence[int], all_outputs: bool) -> None:
        batch = self._api.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i] = token, self.position + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = all_outputs or i == len(tokens) - 1
        try:
            self.watch.compute(lambda: int(function(self.handle, batch)))
        finally:
            self._api.llama_batch_free(batch)

    def save(self) -> State:
        data = (c.c_uint8 * self._api.llama_state_get_size(self.handle))()
        if not self._api.llama_state_get_data(self.handle, data, len(data)):
            raise NpuError(f"llama.cpp cannot save its cache: {llama.reason('it gave no reason')}.")
        return State(self.position, data)

    def restore(self, state: State) -> None:
        if not self._api.llama_state_set_data(self.handle, state.data, len(state.data)):
            why = llama.reason("it gave no reason")
            raise NpuError(f"llama.cpp cannot restore its cache: {why}.")
        self.position = state.position


class Watch:
    """ggml's callback. It cannot end a graph, so after an exception it skips every node."""

    def __init__(self, ggml: Ggml, visitor: Visitor | None, poll: Callable[[], None]) -> None:
        self._ggml, self.visitor, self._poll = ggml, visitor, poll
        self._after: Callable[[], None] | None = None
        self._numbers = itertools.count()
        self._raised: BaseException | None = None

    def compute(self, call: Callable[[], int]) -> None:
        """`call` has llama.cpp compute a graph, and returns its status."""
        self._poll()
        self._numbers, self._raised = itertools.count(), None
        with llama.failures():
            status = call()
            if self._raised:
                raise self._raised
            if status:
                raise RuntimeError(f"llama.cpp failed with status {status}")

    def __call__(self, address: int, asks: bool, _user: int) -> bool:
        node = Tensor.from_address(address)
        try:
            if self._raised:
                node.skip()
            elif not asks and self._after:
                self._after()
            elif self.visitor and self._ggml.computes(node):
                self._poll()
                self._after = self.visitor(next(self._numbers), node)
                return self._after is not None
        except BaseException as error:
            self._raised = error
            node.skip()
        return not asks
