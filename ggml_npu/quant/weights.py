"""Turns weights into the codes that HTP multiplies 16-bit activations by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ggml_npu.ir.graph import Array, Channels, Deferred, Load, Value

BLOCK = 32
RUN = 32 * BLOCK  # the inputs whose blocks' sums make one more block
_MOST = 16  # the largest multiple of a channel's scale
_TRIED = np.linspace(16.75, 11, 32, dtype=np.float32)  # for a channel's largest block
_ROWS = 1024  # are worked on together, which bounds the memory


@dataclass(frozen=True)
class _Part(Deferred):
    """One of the arrays that a function makes of a weight."""

    function: Callable[..., tuple[Array, ...]]
    loads: tuple[Load, ...]
    shape: tuple[int, ...]
    part: int
    more: tuple[object, ...] = ()  # the function's other arguments

    def __call__(self) -> Array:
        return _parts(self.function, self.loads, self.shape, self.more)[self.part]

    def __str__(self) -> str:
        return f"{self.function.__name__}({self.loads[0]}, {self.shape})[{self.part}]"


@lru_cache(1)  # the parts are loaded one after the other
def _parts(
    function: Callable[..., tuple[Array, ...]],
    loads: tuple[Load, ...],
    shape: tuple[int, ...],
    more: tuple[object, ...],
) -> tuple[Array, ...]:
    """`function` takes a run of rows. Its codes become the columns of a filter."""
    arrays = [load().reshape(shape[0], -1) for load in loads]
    starts = range(0, shape[0], _ROWS)
    runs = [function(*(a[at : at + _ROWS] for a in arrays), *more) for at in starts]
    codes, *others = map(np.concatenate, zip(*runs, strict=True))
    return np.ascontiguousarray(codes.T), *others


def has_four_bits(weight: Value) -> bool:
    """No weight gets fewer bits than its file gave it."""
    return bool(weight.blocks and weight.blocks.bits <= 4 and weight.blocks.size == BLOCK)


def filter_of(weight: Value, in_four_bits: bool) -> Value:
    """A matrix [rows, length] as a 1x1 convolution's filter. For four bits, see `keep_codes`."""
    assert weight.load
    rows, length = weight.shape
    loads = (weight.load, weight.blocks.load_pairs) if weight.blocks else (weight.load,)
    function = keep_codes if in_four_bits else by_channel
    more = (weight.blocks.energies,) if weight.blocks and in_four_bits else ()
    codes, scales, multiples = (_Part(function, loads, weight.shape, n, more) for n in range(3))
    channels = Channels(scales, multiples, BLOCK) if in_four_bits else Channels(scales)
    length += 2 * BLOCK * -(-length // RUN) * in_four_bits
    return Value((1, 1, length, rows), np.dtype(np.int8), codes, channels=channels)


def by_channel(rows: Array, pairs: Array | None = None) -> tuple[Array, Array]:
    """Eight-bit codes, and a scale for each row. With `pairs`, the rows are codes in blocks."""
    values = rows.astype(np.float32)
    if pairs is not None:
        blocks = values.reshape(len(rows), pairs.shape[1] // 2, -1)
        values = ((blocks + pairs[:, 1::2, None]) * pairs[:, ::2, None]).reshape(rows.shape)
    scales = _positive(abs(values).max(1) / 127)
    return np.rint(values / scales[:, None]).astype(np.int8), scales


def keep_codes(
    rows: Array, pairs: Array, energies: Sequence[float] = ()
) -> tuple[Array, Array, Array]:
    """ggml's own four-bit codes, a scale for each row, and a multiple of it for each block.

    A multiple is positive and a block has no offset. So a block with a negative scale gets the
    codes -1 - code, and what each block then lacks is added by more columns, which multiply the sum
    of its inputs. That takes eight bits: a column of sixteens, and one of ones.

    A row's scale is the one whose multiples best fit the blocks that meet the largest inputs.
    """
    codes, scale = rows.reshape(len(rows), -1, BLOCK), pairs[:, ::2]
    is_negative, size = scale < 0, abs(scale)
    codes = np.where(is_negative[..., None], ~codes, codes)
    offset = np.where(is_negative, 1 - pairs[:, 1::2], pairs[:, 1::2])
    mean, variance = codes.mean(2, dtype=np.float32), codes.var(2, dtype=np.float32)

    least = abs(size * offset).max(1) / 111  # or the offsets would not fit their columns
    tried = _positive(np.maximum(size.max(1) / _TRIED[:, None], least))[..., None]
    cost = variance * np.array(energies or 1, np.float32)
    errors = [((np.clip(np.rint(size / s), 1, _MOST) * s - size) ** 2 * cost).sum(1) for s in tried]
    scales = tried[np.argmin(errors, 0), np.arange(len(rows))]
    multiples = np.clip(np.rint(size / scales), 1, _MOST)

    # A block that is far below one multiple loses less with coarser codes.
    ratio = size / scales
    small = ratio < 0.75
    codes[small] = np.rint(codes[small] * ratio[small][:, None])
    lacking = np.rint(ratio * (mean + offset) - multiples * codes.mean(2, dtype=np.float32))
    lacking = np.pad(np.clip(lacking, -136, 119), ((0, 0), (0, -size.shape[1] % BLOCK)))
    sixteens, ones = np.divmod(lacking.astype(np.int16) + 8, 16)
    more = np.ones((len(rows), lacking.shape[1] // BLOCK))
    return (
        np.hstack([codes.reshape(rows.shape), sixteens, ones - 8]).astype(np.int8),
        scales[:, 0],
        np.hstack([multiples, 16 * more, more]).astype(np.uint8),
    )


def _positive(scales: Array) -> Array:
    return np.where(scales > 0, scales, 1e-8).astype(np.float32)
