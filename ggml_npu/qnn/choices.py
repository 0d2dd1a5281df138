"""Choices among equal forms that must be made while lowering, since no graph shows them later.

Each gives the plain form. A device that needs another overrules it: see `htp.registry.avoids`.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from ggml_npu.ir.graph import Shape, Value
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Choice(Generic[_P, _T]):
    def __init__(self, plain: Callable[_P, _T]) -> None:
        self._plain = plain
        self.overrule: Callable[_P, _T | None] = plain

    def __call__(self, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        other = self.overrule(*arguments, **keywords)
        return self._plain(*arguments, **keywords) if other is None else other


@Choice
def port_shape(target: Target, shape: Shape) -> Shape:
    """The shape in which a tensor enters or leaves a graph."""
    return shape


@Choice
def slices_by_rows(target: Target, nbytes: int) -> bool:
    """Whether the rows of an input of this size get an axis of their own before it is sliced."""
    return False


@Choice
def host_gathers(target: Target, shape: Shape, itemsize: int) -> bool:
    """Whether the host copies a view out of a cache of this shape, in place of the device."""
    return False


@Choice
def host_widens(is_coarse: bool) -> bool:
    """Whether the host turns fp16 into float32 for a copy, which may be into a coarser type."""
    return False


@Choice
def keeps_batches(shape: Shape) -> bool:
    """Whether the matrices of this batch are multiplied one by one, and not stacked."""
    return False


@Choice
def sums_experts(experts_in_a_gather: int) -> bool:
    """Whether experts' results are added up, and not gathered."""
    return False


@Choice
def masks_in_parts(target: Target, rows: int, length: int) -> bool:
    return False


@Choice
def attends_in_blocks(target: Target, window: int) -> bool:
    return False


@Choice
def lowest_score(target: Target, usual: float) -> float:
    """The lowest score to which a mask may be added."""
    return usual


@Choice
def bound_any(g: Builder, x: Value, low: float, high: float) -> Value:
    """`x` within the bounds, even where it is not a number."""
    return g.op("ReluMinMax", [x], min_value=low, max_value=high)
