"""A GGUF file's weights, as the plugin knows them."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.llama import check_gguf

if TYPE_CHECKING:
    from ggml_npu.ir.graph import Array


def weights_of(model: Path) -> list["Array"]:
    """Mapped from each of the model's files."""
    from gguf import GGUFReader  # slow to import

    arrays = []
    for path in _files_of(model):
        check_gguf(path)
        try:
            arrays += [tensor.data for tensor in GGUFReader(path).tensors]
        except (ValueError, IndexError, KeyError) as error:
            raise NpuError(f"cannot read {path}: {error}. Download it again.") from None
    return arrays


def weight_finder(model: Path) -> Callable[[bytes, int], bool]:
    """Tells whether the model has a weight of this digest and size."""
    arrays = weights_of(model)

    @cache
    def digests(size: int) -> set[bytes]:
        return {runtime.digest(array.ctypes.data, size) for array in arrays if array.nbytes == size}

    return lambda digest, size: digest in digests(size)


def _files_of(model: Path) -> list[Path]:
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", model.name)):
        return [model]
    stem, count = split.groups()
    return [model.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
