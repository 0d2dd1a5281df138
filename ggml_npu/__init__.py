"""Run GGUF models on Qualcomm's NPU through QNN, in an unmodified llama.cpp."""

from importlib import import_module
from typing import TYPE_CHECKING

from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.host.bindings import register
from ggml_npu.runtime import plugin_path, stats

if TYPE_CHECKING:
    from ggml_npu.frontend.dataflow import Dataflow
    from ggml_npu.ir.graph import Value
    from ggml_npu.ir.quantization import Quantization
    from ggml_npu.ir.snapshot import Node
    from ggml_npu.library.builder import Builder
    from ggml_npu.library.model import Model
    from ggml_npu.library.spec import TensorSpec
    from ggml_npu.library.stream import Stream
    from ggml_npu.library.tensors.tensor import Tensor
    from ggml_npu.lower.table import lowers

__all__ = [
    "Builder",
    "Dataflow",
    "Model",
    "Node",
    "NpuError",
    "Quantization",
    "Stream",
    "Tensor",
    "TensorSpec",
    "Unsupported",
    "Value",
    "lowers",
    "plugin_path",
    "register",
    "stats",
]

# These need NumPy, which takes longer to import than most commands take to run.
_LAZY = {
    "Builder": "library.builder",
    "Dataflow": "frontend.dataflow",
    "Model": "library.model",
    "Node": "ir.snapshot",
    "Quantization": "ir.quantization",
    "Stream": "library.stream",
    "Tensor": "library.tensors.tensor",
    "TensorSpec": "library.spec",
    "Value": "ir.graph",
    "lowers": "lower.table",
}

if not TYPE_CHECKING:  # a type checker would take any name for one of ours

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'ggml_npu' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"ggml_npu.{_LAZY[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
