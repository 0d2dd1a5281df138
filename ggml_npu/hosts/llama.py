"""Loads a GGUF file in llama-cpp-python with every layer on QNN, and generates text."""

import codecs
import contextlib
import ctypes as c
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.hosts.bindings import load_into

_LOG_ERROR = 4
_LogCallback = c.CFUNCTYPE(None, c.c_int, c.c_char_p, c.c_void_p)
_logged_errors: list[str] = []


@_LogCallback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _user: int) -> None:
    if level == _LOG_ERROR:
        _logged_errors.append(text.decode(errors="replace").strip())


def check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise NpuError(
            f"cannot read {path}: {error.strerror}. Give the path of a GGUF file."
        ) from None
    if magic != b"GGUF":
        raise NpuError(f"{path} is not a GGUF file. Download the model as GGUF, or convert it.")


def _import_llama() -> Any:
    try:
        import llama_cpp
    except ImportError:
        raise NpuError(
            'this needs llama-cpp-python. Install the "llama" extra, or use your own llama.cpp '
            'through "ggml-npu exec".'
        ) from None
    llama_cpp.llama_log_set(c.cast(_log, llama_cpp.llama_log_callback), None)
    return llama_cpp


def _llama_reason(fallback: object) -> str:
    return (
        _logged_errors[0].rpartition("error loading model: ")[2]
        if _logged_errors
        else str(fallback)
    )


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    """Turns llama.cpp's bare status into the plugin's message."""
    with runtime.collect_errors() as errors:
        try:
            yield
        except RuntimeError as error:
            raise NpuError(errors[0] if errors else _llama_reason(error)) from None


class Chat:
    """A model with room for `context` tokens. Failures are raised as `NpuError`."""

    def __init__(self, path: Path, context: int, seed: int | None = None) -> None:
        check_gguf(path)
        self._llama_cpp = _import_llama()
        load_into(self._llama_cpp.llama_cpp._lib)
        _logged_errors.clear()
        try:
            self._model = self._llama_cpp.Llama(
                os.fspath(path),
                n_gpu_layers=-1,
                n_ctx=context,
                flash_attn=True,
                seed=self._llama_cpp.LLAMA_DEFAULT_SEED if seed is None else seed,
                verbose=False,
            )
        except ValueError as error:
            raise NpuError(
                f"llama.cpp cannot load {path}: {_llama_reason(error)}. If the file is damaged or "
                "incomplete, download it again."
            ) from None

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
        with _failures():
            self._model.eval([0] * count)

    def tokenize(self, prompt: str, as_chat: bool) -> list[int]:
        """With `as_chat`, the prompt becomes a user's turn if the model has a chat template."""
        model = self._model
        template = model.metadata.get("tokenizer.chat_template") if as_chat else None
        if template:
            bos, eos = (
                model.detokenize([token], special=True).decode(errors="replace")
                if token >= 0
                else ""
                for token in (model.token_bos(), model.token_eos())
            )
            formatter = self._llama_cpp.llama_chat_format.Jinja2ChatFormatter(template, eos, bos)
            prompt = formatter(messages=[{"role": "user", "content": prompt}]).prompt
        return list(model.tokenize(os.fsencode(prompt), add_bos=not template, special=True))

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
        with _failures():
            for token in model.generate(prompt, temp=temperature):
                if self._llama_cpp.llama_vocab_is_eog(vocabulary, token):
                    return
                yield decoder.decode(model.detokenize([token]))
                if model.n_tokens >= model.n_ctx():
                    return
