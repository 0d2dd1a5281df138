"""The file that `ggml-npu calibrate` writes: how large a model's values get."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ggml_npu.errors import NpuError

_FORMAT, _VERSION = "ggml-npu ranges", 1
_LARGEST_FILE = 64 << 20
AGAIN = 'Make one with "ggml-npu calibrate MODEL.gguf -o FILE".'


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

    def misfit(self) -> NpuError:
        return NpuError(f"the ranges are for other weights, those of {self.model}. {AGAIN}")

    def write(self, path: Path) -> None:
        """A reader sees the whole file or none of it."""
        body = json.loads(json.dumps(vars(self)))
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
        if _FORMAT.encode() not in data[:256].replace(b"\0", b""):
            raise NpuError(f"{path} is not a file of ranges. {AGAIN}")
        try:
            body = json.loads(data)
            _, version, checksum = (body.pop(key) for key in ("format", "version", "checksum"))
            if version > _VERSION:
                raise NpuError(
                    f"the ranges {path} have version {version}, and this ggml-npu reads up to "
                    f"{_VERSION}. Update it, or calibrate again."
                )
            if checksum != _checksum(body):
                raise ValueError(checksum)
            for part in ("values", "vectors"):
                body[part] = {key: Range(*numbers) for key, numbers in body[part].items()}
            return Ranges(**body)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise NpuError(f"the ranges {path} are damaged. {AGAIN}") from None


def _checksum(body: dict[str, Any]) -> str:
    """Of the content, so that an editor may indent the file or change its line ends."""
    return hashlib.blake2b(json.dumps(body, sort_keys=True).encode(), digest_size=8).hexdigest()
