"""Run GGUF models on Qualcomm's NPU through QNN, in an unmodified llama.cpp."""

from ggml_npu.errors import NpuError
from ggml_npu.hosts.bindings import register
from ggml_npu.runtime import plugin_path, stats

__all__ = ["NpuError", "plugin_path", "register", "stats"]
