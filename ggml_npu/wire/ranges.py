"""The file that `ggml-npu calibrate` writes: how large a model's values get."""

import hashlib
import json
import os
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ggml_npu.errors import NpuError

_FORMAT, _VERSION = "ggml-npu ranges", 2
_LARGEST_FILE = 64 << 20
AGAIN = 'Make one with "ggml-npu calibrate MODEL.gguf -o FILE".'
FOLDER = "ranges"  # in the cache folder, for those that nobody named


class Range(NamedTuple):
    low: float
    high: float
    typical: float = 0.0  # the root mean square of the median row, or 0 if that is unknown

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def __or__(self, other: "Range") -> "Range":
        known = [each.typical for each in (self, other) if each.typical]
        return Range(min(self.low, other.low), max(self.high, other.high), min(known, default=0))

    def times(self, factor: float) -> "Range":
        low, high = sorted((self.low * factor, self.high * factor))
        return Range(low, high, self.typical * abs(factor))


@dataclass(frozen=True)
class Ranges:
    """As they were seen, with no headroom. quant/keys.py makes the keys."""

    model: str = ""
    tokens: int = 0
    values: dict[str, Range] = field(default_factory=dict)
    caches: dict[str, list[float]] = field(default_factory=dict)  # the peak of each head
    vectors: dict[str, Range] = field(default_factory=dict)  # small weights, by their digests
    matrices: list[str] = field(default_factory=list)  # the digests of the weights of products
    # For some of those, the mean square of each 32 inputs, in thousandths of the largest.
    energies: dict[str, list[float]] = field(default_factory=dict)
    # Version 1 lacks the rest.
    weights: list[str] = field(default_factory=list)  # the digests of all of the file's, sorted
    bounds: dict[str, float] = field(default_factory=dict)  # peaks that no input can exceed
    queries: dict[str, list[float]] = field(default_factory=dict)  # their usual length, by KV head
    # For each matrix, the root mean square of its rows' peaks.
    row_peaks: dict[str, float] = field(default_factory=dict)
    # For each attention, the share of its result that 16-bit weights lose for each cell.
    losses: dict[str, float] = field(default_factory=dict)

    def knows(self, digests: Set[str]) -> bool:
        """Whether the model had all these weights."""
        return digests <= {*self.weights, *self.matrices, *self.vectors}

    def misfit(self) -> NpuError:
        if not self.model:
            return NpuError(
                'this model has no ranges, which int8 and int4 need. Run "ggml-npu calibrate '
                'MODEL.gguf" once, or name a file in GGML_NPU_RANGES.'
            )
        return NpuError(f"the ranges are for other weights, those of {self.model}. {AGAIN}")

    def write(self, path: Path) -> None:
        """A reader sees the whole file or none of it."""
        body = _typed(vars(self), _VERSION)
        head = {"format": _FORMAT, "version": _VERSION, "checksum": _checksum(body)}
        text = json.dumps(head | body, separators=(",", ":")) + "\n"
        if path.exists() and not path.is_file():  # such as a pipe
            path.write_text(text)
            return
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            partial.write_text(text)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @staticmethod
    def read(path: Path) -> "Ranges":
        try:
            with path.open("rb") as file:
                data = file.read(_LARGEST_FILE)
        except OSError as error:
            raise NpuError(f"cannot read the ranges {path}: {error.strerror}. {AGAIN}") from None
        if _FORMAT.encode() not in data.replace(b"\0", b""):
            raise NpuError(f"{path} is not a file of ranges. {AGAIN}")
        try:
            body = json.loads(data, parse_int=float)  # which keeps the sign of a zero
            _, version, checksum = (body.pop(key) for key in ("format", "version", "checksum"))
            if version > _VERSION:
                raise NpuError(
                    f"the ranges {path} have version {version:g}, and this ggml-npu reads up to "
                    f"{_VERSION}. Update it, or calibrate again."
                )
            body = _typed(body, version)
            if checksum != _checksum(body):
                raise ValueError(checksum)
            for part in ("values", "vectors"):
                body[part] = {key: Range(*numbers) for key, numbers in body[part].items()}
            return Ranges(**body)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            raise NpuError(f"the ranges {path} are damaged. {AGAIN}") from None


def _typed(body: dict[str, Any], version: float) -> dict[str, Any]:
    """With each number in the form that the checksum takes, since JSON's tools write 1.0 as 1."""

    def typed(item: Any, kind: type) -> Any:
        if isinstance(item, dict):
            return {key: typed(each, kind) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [typed(each, kind) for each in item]
        if isinstance(item, str):
            return item
        return kind(item if version == 1 else item + 0)  # the sum makes -0.0 into 0.0

    whole = ("tokens", "energies") if version == 1 else ("tokens",)
    return {part: typed(item, int if part in whole else float) for part, item in body.items()}


def _checksum(body: dict[str, Any]) -> str:
    """Of the content, so that an editor may indent the file or change its line ends."""
    return hashlib.blake2b(json.dumps(body, sort_keys=True).encode(), digest_size=8).hexdigest()
