"""Loads a GGUF file in llama-cpp-python with its layers on QNN, and generates text."""

import codecs
import contextlib
import ctypes as c
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host import gguf_file
from ggml_npu.host.bindings import load_into

if TYPE_CHECKING:
    from ggml_npu.host.tensors import Ggml

_LOG_ERROR = 4
_LogCallback = c.CFUNCTYPE(None, c.c_int, c.c_char_p, c.c_void_p)
_logged_errors: list[str] = []


@_LogCallback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _user: int) -> None:
    if level == _LOG_ERROR:
        _logged_errors.append(text.decode(errors="replace").strip())


def log_callback() -> Any:
    """For llama.cpp's libraries. It keeps their errors for `reason`."""
    from llama_cpp import llama_log_callback

    return c.cast(_log, llama_log_callback)


def check_gguf(path: Path) -> None:
    """Before llama.cpp reads it, since that allocates whatever a damaged length asks for."""
    gguf_file.check(path)


def bindings(with_plugin: bool = True) -> Any:
    """llama-cpp-python, with the plugin loaded and its log kept for `reason`."""
    try:
        import llama_cpp
    except ImportError:
        raise NpuError(
            'this needs llama-cpp-python. Install the "llama" extra, or use your own llama.cpp '
            'through "ggml-npu exec".'
        ) from None
    llama_cpp.llama_log_set(log_callback(), None)
    if with_plugin:
        load_into(llama_cpp.llama_cpp._lib)
    _logged_errors.clear()
    return llama_cpp


def ggml(with_plugin: bool = True) -> "Ggml":
    from ggml_npu.host.tensors import Ggml  # slow to import

    return Ggml(bindings(with_plugin).llama_cpp._lib)


def reason(fallback: object) -> str:
    return (
        _logged_errors[0].rpartition("error loading model: ")[2].partition("\n")[0]
        if _logged_errors
        else str(fallback)
    )


def model_name(model: Any, path: Path) -> str:
    text = c.create_string_buffer(200)
    bindings(with_plugin=False).llama_model_meta_val_str(model, b"general.name", text, len(text))
    return (text.value or os.fsencode(path.name)).decode(errors="replace")


def cannot_load(path: Path, fallback: object) -> NpuError:
    return NpuError(
        f"llama.cpp cannot load {path}: {reason(fallback)}. If the file is damaged or "
        "incomplete, download it again."
    )


@dataclass(frozen=True)
class Offload:
    """llama.cpp's -ngl, and the patterns of its -ot PATTERN=CPU."""

    layers: int = -1
    cpu_tensors: tuple[str, ...] = ()

    @cached_property
    def _overrides(self) -> Any:
        class Override(c.Structure):
            _fields_ = (("pattern", c.c_char_p), ("buffer_type", c.c_void_p))

        cpu = ggml().call("backend_cpu_buffer_type")
        overrides = [Override(os.fsencode(pattern), cpu) for pattern in self.cpu_tensors]
        return (Override * (len(overrides) + 1))(*overrides)

    def apply(self, model_params: Any) -> Any:
        model_params.n_gpu_layers = self.layers
        if self.cpu_tensors:
            model_params.tensor_buft_overrides = c.addressof(self._overrides)
        return model_params


@contextlib.contextmanager
def _defaulting_to(offload: Offload, api: Any) -> Iterator[None]:
    """`Llama` has no argument for -ot, but it starts from llama.cpp's defaults."""
    defaults = api.llama_model_default_params
    api.llama_model_default_params = lambda: offload.apply(defaults())
    try:
        yield
    finally:
        api.llama_model_default_params = defaults


@contextlib.contextmanager
def failures() -> Iterator[None]:
    """Turns llama.cpp's bare status into the plugin's message."""
    with runtime.collect_errors() as errors:
        try:
            yield
        except NpuError:
            raise
        except RuntimeError as error:
            raise NpuError(errors[0] if errors else reason(error)) from None


class Chat:
    """A model with room for `context` tokens. Failures are raised as `NpuError`."""

    def __init__(
        self, path: Path, context: int, seed: int | None = None, offload: Offload | None = None
    ) -> None:
        check_gguf(path)
        self._llama_cpp = bindings()
        offload = offload or Offload()
        try:
            with _defaulting_to(offload, self._llama_cpp.llama_cpp):
                self._model = self._llama_cpp.Llama(
                    os.fspath(path),
                    n_gpu_layers=offload.layers,
                    n_ctx=context,
                    flash_attn=True,
                    seed=self._llama_cpp.LLAMA_DEFAULT_SEED if seed is None else seed,
                    verbose=False,
                )
        except ValueError as error:
            raise cannot_load(path, error) from None
        self.name = model_name(self._model.model, path)
        self.context: int = self._model.n_ctx()
        if reason := self._why_mute():
            self.close()
            raise NpuError(f"{path} {reason}")

    def _why_mute(self) -> str:
        api, model = self._llama_cpp, self._model.model
        if api.llama_model_is_diffusion(model):
            kind, program = "a diffusion model", "llama-diffusion-cli"
        elif api.llama_model_has_encoder(model) and api.llama_model_has_decoder(model):
            kind, program = "an encoder with a decoder", "llama-completion"
        elif not api.llama_get_memory(self._model.ctx):
            return (
                "gives embeddings, and cannot generate text. Serve it with "
                '"ggml-npu exec -- llama-server --embeddings -m MODEL".'
            )
        else:
            return ""
        return (
            f"is {kind}, with which this command cannot generate text. Use "
            f'"ggml-npu exec -- {program} -m MODEL".'
        )

    @property
    def handles(self) -> tuple[Any, Any]:
        """llama.cpp's model and context."""
        return self._model.model, self._model.ctx

    def close(self) -> None:
        self._model.close()

    @property
    def library(self) -> c.CDLL:
        """llama.cpp, through which ggml's functions are found too."""
        library: c.CDLL = self._llama_cpp.llama_cpp._lib
        return library

    def feed(self, position: int, count: int) -> None:
        """Computes `count` arbitrary tokens after the first `position` of the context."""
        self._model.n_tokens = position
        with failures():
            self._model.eval([0] * count)

    def tokenize(self, prompt: str, as_chat: bool, history: Sequence[str] = ()) -> list[int]:
        """With `as_chat`, the prompt becomes a user's turn if the model has a chat template.

        `history` has the earlier turns, the user's and the model's in alternation.
        """
        model, turns = self._model, [*history, prompt]
        text = "".join(turn + "\n" * (index % 2) for index, turn in enumerate(turns))
        template = model.metadata.get("tokenizer.chat_template") if as_chat else None
        if template:
            bos, eos = (
                model.detokenize([token], special=True).decode(errors="replace")
                if token >= 0
                else ""
                for token in (model.token_bos(), model.token_eos())
            )
            formatter = self._llama_cpp.llama_chat_format.Jinja2ChatFormatter(template, eos, bos)
            roles = itertools.cycle(("user", "assistant"))
            text = formatter(messages=[{"role": next(roles), "content": t} for t in turns]).prompt
        return list(model.tokenize(os.fsencode(text), add_bos=not template, special=True))

    def generate(self, prompt: Sequence[int], temperature: float) -> Iterator[str]:
        """The text of each new token, until the model ends its answer or the context is full."""
        model = self._model
        if not 0 < len(prompt) < model.n_ctx():
            raise NpuError(
                f"the prompt has {len(prompt)} tokens, and the context holds 1 to "
                f"{model.n_ctx() - 1}. Change the prompt, or raise --context."
            )
        vocabulary = self._llama_cpp.llama_model_get_vocab(model.model)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with failures():
            for token in model.generate(prompt, temp=temperature):
                if self._llama_cpp.llama_vocab_is_eog(vocabulary, token):
                    return
                yield decoder.decode(model.detokenize([token]))
                if model.n_tokens >= model.n_ctx():
                    return
