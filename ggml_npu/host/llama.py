"""llama-cpp-python with the plugin loaded: its log, its failures, and which layers it offloads."""

import contextlib
import ctypes as c
import os
from collections.abc import Iterator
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
def failures() -> Iterator[None]:
    """Turns llama.cpp's bare status into the plugin's message."""
    with runtime.collect_errors() as errors:
        try:
            yield
        except NpuError:
            raise
        except RuntimeError as error:
            raise NpuError(errors[0] if errors else reason(error)) from None
