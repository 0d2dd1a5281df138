"""The geometry of views, and how to cut a view out of a QNN value."""

import math
from dataclasses import dataclass

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.ir.graph import Array, Shape, Value
from ggml_npu.ir.snapshot import Tensor, block_of
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.choices import slices_by_rows

MOST_AXES = 5  # in a QNN tensor on HTP

Box = tuple[Shape, list[tuple[int, int, int]]]


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its root, counted in elements."""

    offset: int
    shape: Shape
    strides: Shape  # 0 on an axis of length 1

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        length, size = block_of(tensor.type)
        steps = [step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.strides, strict=True)]
        if any(count % size for count in (tensor.offset, *steps)):
            raise Unsupported.not_written("a view that starts or steps inside an element")
        strides = [step // size * length for step in steps]
        if length > 1:
            if steps[3] != size:
                raise Unsupported.not_written(f"a transposed {tensor.type.name} tensor")
            strides[3] = 1
        return Layout(tensor.offset // size * length, tensor.shape, tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((n - 1) * stride for n, stride in steps)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. Those of length 1 stay where they are."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1]
        by_stride = iter(sorted(moving, key=lambda axis: -self.strides[axis]))
        return [next(by_stride) if axis in moving else axis for axis in range(len(self.shape))]

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Length and stride of each axis in memory order, with neighbours that touch merged."""
        runs = [(1, 1)]
        for axis in reversed(self.order):
            length, stride = runs[-1]
            if self.strides[axis] == length * stride:
                runs[-1] = (length * self.shape[axis], stride)
            elif self.shape[axis] > 1:
                runs.append((self.shape[axis], self.strides[axis]))
        return runs[::-1]

    @property
    def is_dense(self) -> bool:
        """It fills a stretch of memory, in some order of its axes."""
        return len(self.runs) == 1

    def overlaps(self, other: "Layout") -> bool:
        return self.offset < other.end and other.offset < self.end

    def covers(self, other: "Layout") -> bool:
        return self.is_dense and self.offset <= other.offset and other.end <= self.end

    def positions(self) -> Array:
        """Each element's place in the root."""
        grids = np.ix_(*(np.arange(n) * s for n, s in zip(self.shape, self.strides, strict=True)))
        return np.asarray(self.offset + sum(grids))

    def box_in(self, start: int, size: int) -> Box | None:
        """A shape for `size` elements from `start`, and the slice of it that is this view."""
        shape, ranges, rest = [], [], self.offset - start
        for length, stride in self.runs:
            if not stride or size % stride or rest // stride + length > size // stride:
                return None
            shape.append(size // stride)
            ranges.append((rest // stride, rest // stride + length, 1))
            size, rest = stride, rest % stride
        return (tuple(shape), ranges) if len(shape) <= MOST_AXES else None


def to_memory_order(g: Builder, x: Value, layout: Layout) -> Value:
    return g.permute(x, layout.order)


def from_memory_order(g: Builder, x: Value, layout: Layout) -> Value:
    stored = g.reshape(x, [layout.shape[axis] for axis in layout.order])
    return g.permute(stored, np.argsort(layout.order).tolist())


def sliceable(g: Builder, box: Box, view: Layout, itemsize: int) -> Box:
    """The same box, with an axis for its rows where the device needs one."""
    (*outer, length), (*ranges, (start, stop, _)) = box
    row = view.shape[view.order[-1]]
    is_of_rows = 1 < row < stop - start and math.gcd(length, start, stop) % row == 0
    is_large = slices_by_rows(g.target, math.prod(box[0]) * itemsize)
    if not (is_large and is_of_rows and len(outer) + 2 <= MOST_AXES):
        return box
    return (*outer, length // row, row), [*ranges, (start // row, stop // row, 1), (0, row, 1)]


def extract(g: Builder, memory: Value, start: int, view: Layout) -> Value:
    """The view, from a value that holds the root's elements from `start` on."""
    if box := view.box_in(start, memory.size):
        if (view.size, len(box[0])) == (memory.size, 1):
            return from_memory_order(g, memory, view)
        shape, ranges = sliceable(g, box, view, memory.dtype.itemsize)
        return from_memory_order(g, g.box(g.reshape(memory, shape), ranges), view)
    places = g.static([view.size], np.int32, lambda: (view.positions() - start).ravel())
    return g.reshape(g.gather(g.reshape(memory, [-1, 1]), places), view.shape)


def _inset(g: Builder, whole: Value, part: Value, corner: list[int], axis: int = 0) -> Value:
    if axis == len(corner):
        return part
    start, stop, length = corner[axis], corner[axis] + part.shape[axis], whole.shape[axis]
    middle = _inset(g, g.slice(whole, axis, start, stop), part, corner, axis + 1)
    before = [g.slice(whole, axis, 0, start)] if start else []
    after = [g.slice(whole, axis, stop, length)] if stop < length else []
    return g.concat([*before, middle, *after], axis)


def overlay(g: Builder, old: Value, view: Layout, new: Value, written: Layout) -> Value:
    """The view, with those of its elements that lie in `written` taken from `new`."""
    if view.is_dense and written.is_dense:
        start, stop = max(view.offset, written.offset), min(view.end, written.end)
        flat = g.reshape(to_memory_order(g, new, written), [-1])
        new = g.slice(flat, 0, start - written.offset, stop - written.offset)
        written = Layout(start, new.shape, (1,))
    if view.covers(written) and (box := written.box_in(view.offset, view.size)):
        shape, ranges = box
        part = g.reshape(to_memory_order(g, new, written), [stop - at for at, stop, _ in ranges])
        memory = g.reshape(to_memory_order(g, old, view), shape)
        return from_memory_order(g, _inset(g, memory, part, [at for at, _, _ in ranges]), view)
    wanted, places = view.positions().ravel(), written.positions().ravel()
    by_place = np.argsort(places, kind="stable")
    found = by_place[np.searchsorted(places, wanted, side="right", sorter=by_place) - 1]
    hit = places[found] == wanted
    if not hit.any():
        return old
    choice = np.where(hit, view.size + found, np.arange(view.size))
    both = g.concat([g.reshape(old, [-1, 1]), g.reshape(new, [-1, 1])], 0)
    return g.reshape(g.gather(both, g.static([view.size], np.int32, lambda: choice)), view.shape)
