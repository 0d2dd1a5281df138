"""Defects that only a lowering or a port can avoid, since the graph no longer shows the choice."""

import math

from ggml_npu.htp.registry import avoids
from ggml_npu.ir.graph import Shape
from ggml_npu.qnn import choices
from ggml_npu.qnn.target import Target


@avoids(choices.keeps_batches, releases=("2.47", "2.51"))
def keep_lone_rows_apart(shape: Shape) -> bool:
    """A batched product is wrong, or crashes, if a reshape stacks lone rows or columns for it."""
    return 1 in shape[2:]


@avoids(choices.slices_by_rows, releases=("2.47", "2.51"))
def slice_large_inputs_by_rows(target: Target, nbytes: int) -> bool:
    """A run of rows cannot be cut from more than VTCM holds, unless they have their own axis."""
    return target.fills_vtcm(nbytes)


@avoids(choices.host_gathers, releases=("2.51",))
def gather_large_views_on_host(target: Target, shape: Shape, itemsize: int) -> bool:
    """Slicing several axes of an input that is larger than VTCM can crash."""
    return len(shape) > 2 and target.fills_vtcm(math.prod(shape) * itemsize)


@avoids(choices.sums_experts, releases=("2.47", "2.51"))
def sum_large_experts(experts_in_a_gather: int) -> bool:
    """The time to compile large Gathers grows with the square of their number."""
    return experts_in_a_gather < 5


@avoids(choices.host_widens, releases=("2.47", "2.51"))
def widen_halves_on_host(is_coarse: bool) -> bool:
    """Widening fp16 sets the last bit, which can tip the rounding into a coarser type."""
    return is_coarse


@avoids(choices.masks_in_parts, releases=("2.47", "2.51"))
def mask_long_rows_in_parts(target: Target, rows: int, length: int) -> bool:
    """A sum that a softmax reads becomes one op with it, which fetches 64 whole rows of the mask.

    Those may not fit VTCM, and the time to compile that op grows with the square of their length.
    """
    return target.is_htp and length > (6144 if rows > 1 else 24576)


@avoids(choices.attends_in_blocks, releases=("2.47", "2.51"))
def attend_long_windows_in_blocks(target: Target, window: int) -> bool:
    """The time to compile one softmax's chain grows faster than the square of its cells."""
    return target.is_htp and window > 32768
