"""A GGUF file's weights, as the plugin knows them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ggml_npu import runtime
from ggml_npu.host import gguf_file

if TYPE_CHECKING:
    from ggml_npu.ir.graph import Array


def weights_of(model: Path) -> list["Array"]:
    """The bytes of each, mapped from the model's files."""
    import numpy as np  # slow to import

    arrays: list[Array] = []
    for path in gguf_file.files_of(model):
        tensors = gguf_file.tensors_of(path)
        data = np.memmap(path, np.uint8, "r")
        arrays += [data[tensor.offset : tensor.offset + tensor.size] for tensor in tensors]
    return arrays


def weight_finder(model: Path) -> Callable[[bytes, int], bool]:
    """Tells whether the model has a weight of this digest and size."""
    arrays = weights_of(model)

    @cache
    def digests(size: int) -> set[bytes]:
        return {runtime.digest(array.ctypes.data, size) for array in arrays if array.nbytes == size}

    return lambda digest, size: digest in digests(size)
