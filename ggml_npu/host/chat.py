"""Generates text with a session's model."""

import codecs
import contextlib
import ctypes as c
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ggml_npu.errors import NpuError
from ggml_npu.host import llama
from ggml_npu.host.session import Session

_TOP_K, _TOP_P, _MIN_P = 40, 0.95, 0.05  # as in llama.cpp's programs


class Chat:
    """A model with room for `context` tokens. Failures are raised as `NpuError`."""

    def __init__(
        self,
        path: Path,
        context: int,
        seed: int | None = None,
        offload: llama.Offload | None = None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            session = Session(path, offload or llama.Offload(), context, "on", repacks=True)
            stack.enter_context(session)
            self._session = session
            self._context = stack.enter_context(session.open())
            self._api = llama.bindings(with_plugin=False)
            self._check_speaks()
            self._exit = stack.pop_all()
        self.name, self.context = session.name, self._context.cells
        self._seed = self._api.LLAMA_DEFAULT_SEED if seed is None else seed
        self._known: list[int] = []  # the tokens in the KV cache

    def _check_speaks(self) -> None:
        path = self._session.path
        if self._api.llama_model_is_diffusion(self._session.handle):
            raise NpuError(
                f"{path} is a diffusion model, with which this command cannot generate text. Use "
                '"ggml-npu exec -- llama-diffusion-cli -m MODEL".'
            )
        if not self._context.cells:
            raise NpuError(
                f"{path} gives embeddings, and cannot generate text. Serve it with "
                '"ggml-npu exec -- llama-server --embeddings -m MODEL".'
            )

    @property
    def handles(self) -> tuple[Any, Any]:
        """llama.cpp's model and context."""
        return self._session.handle, self._context.handle

    @property
    def library(self) -> c.CDLL:
        """llama.cpp, through which ggml's functions are found too."""
        library: c.CDLL = self._api.llama_cpp._lib
        return library

    def close(self) -> None:
        self._exit.close()

    def feed(self, position: int, count: int, all_outputs: bool = False) -> None:
        """Computes `count` arbitrary tokens after the first `position` of the context."""
        context, self._known = self._context, []
        context.truncate(position)
        if context.position != position:
            raise NpuError(f"{self._session.path} is recurrent, so it cannot repeat a step.")
        if self._session.has_encoder and not position:
            context.encode([0] * min(max(count, 1), context.batch))
        if count:
            context.decode([0] * count, all_outputs)

    def feed_text(self, text: str, count: int) -> None:
        """Computes the first `count` tokens of a text, which is repeated if it has fewer."""
        session, context, self._known = self._session, self._context, []
        tokens = list(itertools.islice(itertools.cycle(session.tokenize(text, count)), count))
        context.truncate(0)
        if session.has_encoder:
            context.encode(tokens[: context.batch])
            tokens[0] = session.decoder_start
        context.decode(tokens, all_outputs=False)

    def tokenize(self, prompt: str, as_chat: bool, history: Sequence[str] = ()) -> list[int]:
        """With `as_chat`, the prompt becomes a user's turn if the model has a chat template.

        `history` has the earlier turns, the user's and the model's in alternation. A model with an
        encoder answers each prompt alone.
        """
        session = self._session
        turns = [prompt] if session.has_encoder else [*history, prompt]
        template = self._api.llama_model_chat_template(session.handle, None) if as_chat else None
        if template:
            text = self._render(template, turns)
        else:
            text = "".join(turn + "\n" * (index % 2) for index, turn in enumerate(turns))
        data = text.encode(errors="surrogateescape")  # llama.cpp takes UTF-8 in any locale
        return session.tokens_of(data, adds_ends=not template, markers=True)

    def _render(self, template: bytes, turns: Sequence[str]) -> str:
        api, session = self._api, self._session
        vocabulary = api.llama_model_get_vocab(session.handle)
        eos, bos = (
            session.piece(token, markers=True).decode(errors="replace")
            for token in (api.llama_vocab_eos(vocabulary), api.llama_vocab_bos(vocabulary))
        )
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": turn} for turn in turns]
        try:
            formatter = api.llama_chat_format.Jinja2ChatFormatter(template.decode(), eos, bos)
            return str(formatter(messages=messages).prompt)
        except Exception as error:  # a template is a program, which can fail in any way
            raise NpuError(
                f"the chat template of {session.path} fails: {str(error)!r}. Use --raw to do "
                "without it."
            ) from None

    def generate(self, prompt: Sequence[int], temperature: float) -> Iterator[str]:
        """The text of each new token, until the model ends its answer or the context is full."""
        vocabulary = self._api.llama_model_get_vocab(self._session.handle)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        waiting = self._begin(prompt)
        with self._sampler(temperature) as sample:
            while True:
                self._context.decode(waiting, all_outputs=False)
                self._known += waiting
                token = sample()
                if self._api.llama_vocab_is_eog(vocabulary, token):
                    return
                yield decoder.decode(self._session.piece(token))
                if self._context.position >= self.context:
                    return
                waiting = [token]

    def _begin(self, prompt: Sequence[int]) -> list[int]:
        """Keeps what the KV cache has of the prompt. Returns the tokens to decode next."""
        session, context = self._session, self._context
        most, advice = self.context - 1, "Change the prompt, or raise --context."
        if session.has_encoder:
            most, advice = context.batch, "Change the prompt."
        if not 0 < len(prompt) <= most:
            raise NpuError(
                f"the prompt has {len(prompt)} tokens, and the context holds 1 to {most}. {advice}"
            )
        if session.has_encoder:
            context.encode(prompt)
            self._known = []
            return [session.decoder_start]
        pairs = zip(self._known, prompt[:-1], strict=False)
        context.truncate(len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))
        del self._known[context.position :]
        return list(prompt[context.position :])

    @contextlib.contextmanager
    def _sampler(self, temperature: float) -> Iterator[Callable[[], int]]:
        """Draws the token after the last that was decoded."""
        api = self._api
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        if temperature:
            stages = [
                api.llama_sampler_init_top_k(_TOP_K),
                api.llama_sampler_init_top_p(_TOP_P, 1),
                api.llama_sampler_init_min_p(_MIN_P, 1),
                api.llama_sampler_init_temp(temperature),
                api.llama_sampler_init_dist(self._seed),
            ]
        else:
            stages = [api.llama_sampler_init_greedy()]
        for stage in stages:
            api.llama_sampler_chain_add(chain, stage)
        try:
            yield lambda: int(api.llama_sampler_sample(chain, self._context.handle, -1))
        finally:
            api.llama_sampler_free(chain)
