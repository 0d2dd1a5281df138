"""Checks a GGUF file's header, and finds its tensors.

The readers in `gguf` and in ggml allocate whatever a damaged length asks for, and the first
knows only the types of its own release. This one keeps no value but the alignment.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from ggml_npu.errors import NpuError

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_UINT32, _STRING, _ARRAY = 4, 8, 9
_NUMBER_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MOST_ENTRIES = 1 << 17  # keys, or tensors
_MOST_STRINGS = 1 << 21  # the largest vocabularies have under a million, merges included
_LONGEST_KEY, _LONGEST_NAME = 65535, 63
_MOST_AXES, _MOST_TYPES = 4, 256


@dataclass(frozen=True)
class StoredTensor:
    name: bytes
    offset: int  # in the file
    size: int


@dataclass(frozen=True)
class _Description:
    name: bytes
    shape: list[int]  # from the innermost axis
    type: int
    offset: int  # from the start of the tensors' data


class _Damaged(Exception):
    pass


def files_of(model: Path) -> list[Path]:
    """All the parts of a split model."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", model.name)):
        return [model]
    stem, count = split.groups()
    return [model.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def check(model: Path) -> None:
    """Raises `NpuError` unless each of the model's files is a whole GGUF file."""
    for path in dict.fromkeys([model, *files_of(model)]):
        tensors_of(path)


def tensors_of(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise NpuError(
                    f"{path} is not a GGUF file. Download the model as GGUF, or convert it."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(data).read()
    except OSError as error:
        raise NpuError(
            f"cannot read {path}: {error.strerror}. Give the path of a GGUF file."
        ) from None
    except _Damaged as error:
        raise NpuError(f"cannot load {path}: {error}. Download it again.") from None


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._position = data, len(b"GGUF")
        self._strings_left = _MOST_STRINGS

    def read(self) -> list[StoredTensor]:
        if (version := self._number(_U32)) not in (2, 3):
            raise _Damaged(f"it has version {version}, and llama.cpp reads 2 and 3")
        tensor_count, key_count = self._number(_U64), self._number(_U64)
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise _Damaged(f"its header claims {key_count} keys and {tensor_count} tensors")
        alignment = self._read_keys(key_count)
        described = [self._read_description() for _ in range(tensor_count)]
        return _place(described, _round_up(self._position, alignment), alignment, len(self._data))

    def _read_keys(self, count: int) -> int:
        """Returns the alignment of the tensors."""
        alignment = 32
        for _ in range(count):
            key, type = self._name(_LONGEST_KEY), self._number(_U32)
            if key == b"general.alignment":
                alignment = self._number(_U32)
                if type != _UINT32 or alignment.bit_count() != 1:
                    raise _Damaged("its alignment is no power of two")
            elif type == _ARRAY:
                self._skip_values(key, self._number(_U32), self._number(_U64))
            else:
                self._skip_values(key, type, 1)
        return alignment

    def _skip_values(self, key: bytes, type: int, count: int) -> None:
        if type in _NUMBER_SIZES:
            self._skip(count * _NUMBER_SIZES[type])
            return
        if type != _STRING or count > self._strings_left:
            raise _Damaged(f"the value of {_quoted(key)} is damaged")
        self._strings_left -= count
        position, data, unpack = self._position, self._data, _U64.unpack_from
        try:
            for _ in range(count):  # without calls of our own, since a vocabulary is long
                position += _U64.size + unpack(data, position)[0]
        except (struct.error, OverflowError):
            raise _Damaged(f"the value of {_quoted(key)} runs past the end of the file") from None
        self._skip(position - self._position)

    def _read_description(self) -> _Description:
        name, axes = self._name(_LONGEST_NAME), self._number(_U32)
        if axes > _MOST_AXES:
            raise _Damaged(f"the tensor {_quoted(name)} has {axes} axes")
        shape = [self._number(_U64) for _ in range(axes)]
        return _Description(name, shape or [1], self._number(_U32), self._number(_U64))

    def _name(self, longest: int) -> bytes:
        if not 0 < (length := self._number(_U64)) <= longest:
            raise _Damaged(f"its header is damaged before byte {self._position}")
        start = self._skip(length)
        return self._data[start : start + length]

    def _number(self, form: struct.Struct) -> int:
        return int(form.unpack_from(self._data, self._skip(form.size))[0])

    def _skip(self, size: int) -> int:
        """Returns the position from before."""
        if size > len(self._data) - self._position:
            raise _Damaged("its header runs past the end of the file")
        self._position += size
        return self._position - size


def _place(
    described: list[_Description], start: int, alignment: int, file_size: int
) -> list[StoredTensor]:
    """The tensors follow each other, with only the padding that aligns them."""
    tensors, expected = [], 0
    ends = [*(each.offset for each in described[1:]), file_size - start]
    for each, end in zip(described, ends, strict=False):
        size = _size(each, room=end - each.offset)
        if each.offset != expected or size < 0:
            raise _Damaged(f"the tensor {_quoted(each.name)} is not where the others leave room")
        if start + each.offset + size > file_size:
            raise _Damaged(f"the file ends before the tensor {_quoted(each.name)} does")
        tensors.append(StoredTensor(each.name, start + each.offset, size))
        expected += _round_up(size, alignment)
    return tensors


def _size(tensor: _Description, room: int) -> int:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # slow to import

    rows = math.prod(tensor.shape[1:])
    if max(GGML_QUANT_SIZES) < tensor.type < _MOST_TYPES:
        # A newer type. Its rows are equal, and a matrix has more of them than bytes of padding.
        return room - room % rows if rows else 0
    if tensor.type not in GGML_QUANT_SIZES:
        raise _Damaged(f"the tensor {_quoted(tensor.name)} has the unknown type {tensor.type}")
    block_length, block_size = GGML_QUANT_SIZES[GGMLQuantizationType(tensor.type)]
    if tensor.shape[0] % block_length:
        raise _Damaged(f"the rows of the tensor {_quoted(tensor.name)} are not whole blocks")
    return rows * tensor.shape[0] // block_length * block_size


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def _quoted(name: bytes) -> str:
    """Safe for a terminal."""
    return ascii(name[:80].decode(errors="replace"))
