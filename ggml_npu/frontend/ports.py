"""The edge of a graph: how ggml's memory becomes QNN inputs, and QNN outputs become memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.layout import Layout, extract, from_memory_order, sliceable
from ggml_npu.ir.graph import Array, DType, Shape, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Tensor, Type, block_of
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.choices import host_gathers, port_shape
from ggml_npu.wire.plan import Port, PortKind
from ggml_npu.wire.schema import WATCH_LIMIT

_NATIVE = {Type.F32: np.float32, Type.F16: np.float16, Type.I32: np.int32}
_NO_FLOAT_FORM = {Type.I8, Type.I16, Type.I64, Type.F64, Type.Q8_1, Type.Q8_K}
# ggml's encoders for these need an importance matrix, or tables without which they abort.
_READ_ONLY = {type for type in Type if type.name.startswith(("IQ1", "IQ2", "IQ3"))}
_MOST_BYTES = 2**32 - 1


@dataclass(frozen=True)
class Window:
    """`count` stretches of `width` rows, `period` apart from `first`, out of `limit` rows."""

    limit: int
    first: int
    period: int
    width: int
    count: int

    @staticmethod
    def whole(rows: int) -> "Window":
        return Window(rows, 0, rows, rows, 1)

    @staticmethod
    def skipping(rows: int) -> "Window":
        """All rows, after one more that has the number -1."""
        return Window(rows, 0, rows + 1, rows + 1, 1)

    @property
    def rows(self) -> int:
        return self.count * self.width


def stored_type(tensor: Tensor) -> DType:
    """The type of a tensor's port. C converts the types that QNN lacks to and from float32."""
    if tensor.type in _NO_FLOAT_FORM:
        raise Unsupported.not_written(f"{tensor.type.name} values")
    dtype = np.dtype(np.int32 if tensor.as_bits else _NATIVE.get(tensor.type, np.float32))
    if tensor.size * dtype.itemsize > _MOST_BYTES:
        raise Unsupported.hardware("a tensor of 4 GB or more")
    return dtype


def working_type(g: Builder, tensor: Tensor) -> DType:
    stored = stored_type(tensor)
    return g.target.compute_type if stored.kind == "f" else stored


class Ports:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._inputs: dict[Hashable, Port] = {}
        self.outputs: list[Port] = []

    def inputs(self) -> dict[Value, Port]:
        return {port.value: port for port in self._inputs.values()}

    def update_inputs(self, changed: Mapping[Value, Port]) -> None:
        self._inputs = {key: changed.get(port.value, port) for key, port in self._inputs.items()}

    def read(self, tensor: Tensor) -> Value:
        """What memory holds before the graph runs."""
        g, layout, dtype = self._g, Layout.of(tensor), stored_type(tensor)
        converts = tensor.type not in _NATIVE or (tensor.as_bits and tensor.type == Type.F16)
        if not converts and not layout.is_dense and (cover := self._cover(tensor, layout)):
            start, value = cover
            return extract(g, g.cast(value, working_type(g, tensor)), start, layout)
        # A dense view is read where it lies. C gathers any other, keeping the order of memory.
        order = layout.order
        if converts and order[3] != 3:
            order = [0, 1, 2, 3]
        value = g.input([tensor.shape[axis] for axis in order], dtype)
        port = Port(value, PortKind.VIEW, tensor, tensor.shape, order, converts=converts)
        value = g.cast(self._add((tensor.root, dtype, layout), port), working_type(g, tensor))
        return from_memory_order(g, value, layout) if order == layout.order else value

    def _cover(self, tensor: Tensor, layout: Layout) -> tuple[int, Value] | None:
        """A stretch of a KV cache or the like, for the device to slice in place of a host copy."""
        if not (tensor.root.persistent and self._g.target.slices_in_place):
            return None
        if tensor.root.seen.peak > WATCH_LIMIT / 2:  # the host must copy it to scale it
            return None
        (count, stride), size = layout.runs[0], block_of(tensor.type)[1]
        start = layout.offset // stride * stride if stride else 0
        box = layout.box_in(start, count * stride)
        if not box or (start + count * stride) * size > min(tensor.root.extent, _MOST_BYTES):
            return None
        if host_gathers(self._g.target, box[0], size):
            return None
        value = self._g.input(sliceable(self._g, box, layout, size)[0], stored_type(tensor))
        port = Port(value, PortKind.RANGE, tensor.root, (1, 1, 1, value.size), args=[start * size])
        return start, self._add((tensor.root, value.dtype, start, value.shape), port)

    def indices(self, tensor: Tensor, window: Window, padding: int = 0) -> Value:
        """Row numbers within a window. A row outside it gets the number after its last."""
        if tensor.type not in (Type.I32, Type.I64):
            raise Unsupported.not_written(f"{tensor.type.name} indices")
        value = self._g.input(tensor.shape, np.int32)
        port = Port(value, PortKind.INDEX, tensor, tensor.shape, fill=padding, args=astuple(window))
        return self._add((tensor.root, Layout.of(tensor), window, padding), port)

    def rotary(
        self,
        positions: Tensor,
        factors: Tensor | None,
        tokens: int,
        table: Array,
        codes: Quantization | None = None,
    ) -> Value:
        """Cosines, then sines: [2, tokens, 1, rotations]. `table` holds `wire.ROTATION`s."""
        value = self._g.input((2, tokens, 1, len(table)), np.float32)
        shape = (1, 2, tokens, len(table))
        port = Port(value, PortKind.ROTARY, positions, shape, other=factors, table=table.tobytes())
        return self._as_reals((positions, factors, tokens, port.table), port, codes)

    # In a chunk, C stands these spans in for the mask, the cache's view and its row numbers.

    def step_mask(
        self, mask: Tensor, width: int, masked: float, codes: Quantization | None = None
    ) -> Value:
        value = self._g.input((1, 1, mask.shape[0] * mask.shape[2], width), stored_type(mask))
        hidden = int.from_bytes(np.array(masked, value.dtype).tobytes(), "little")
        port = Port(value, PortKind.VIEW, mask, value.shape, fill=hidden)
        return self._as_reals(mask, port, codes)

    def _as_reals(self, key: Hashable, port: Port, codes: Quantization | None) -> Value:
        """Of a port that C writes element by element anyway, and so can write as 16-bit codes."""
        g = self._g
        if not codes:
            return g.cast(self._add(key, port), g.target.compute_type)
        value = replace(port.value, dtype=np.dtype(np.uint16), quantization=codes)
        coded = self._add((key, codes), replace(port, value=value, fill=0))
        return g.op("Dequantize", [coded], None, g.target.compute_type)

    def cache_window(self, view: Tensor, shape: Shape, order: Sequence[int]) -> Value:
        """`shape` is [1, heads, cells, channels]. The value has those axes in `order`."""
        value = self._g.input([shape[axis] for axis in order], stored_type(view))
        if view.type in _NATIVE:
            port = Port(value, PortKind.RANGE, view, (1, 1, 1, value.size))
        else:
            port = Port(value, PortKind.VIEW, view, shape, order, converts=True)
        return self._g.cast(self._add(view.index, port), self._g.target.compute_type)

    def coded_head(self, view: Tensor, shape: Shape, head: int, codes: Quantization) -> Value:
        """One head's matrix of a window of 8-bit codes."""
        value = Value(shape, np.dtype(np.uint8), quantization=codes)
        port = Port(value, PortKind.RANGE, view, (1, 1, 1, value.size), args=[head * value.nbytes])
        return self._add((view.index, head), port)

    def coded_rows(self, view: Tensor, cells: Tensor, head: int, rows: Value) -> None:
        """One head's new rows, [1, 1, tokens, channels] in 8-bit codes."""
        port = Port(self._g.output(rows), PortKind.ROWS, view, rows.shape, other=cells, args=[head])
        self.outputs.append(port)

    def cache_head(self, view: Tensor, shape: Shape, head: int) -> Value:
        """One matrix of a window of F16 or F32 that lies head by head."""
        value = self._g.input(shape, stored_type(view))
        port = Port(value, PortKind.RANGE, view, (1, 1, 1, value.size), args=[head * value.nbytes])
        return self._g.cast(self._add((view.index, head), port), self._g.target.compute_type)

    def cache_rows(self, view: Tensor, cells: Tensor, rows: Value, order: Sequence[int]) -> None:
        """`rows` has the axes [1, heads, tokens, channels] in `order`."""
        self.write(view, rows, cells)
        shape = tuple(rows.shape[order.index(axis)] for axis in range(4))
        self.outputs[-1] = replace(self.outputs[-1], shape=shape, order=order)

    def zero(self, dtype: DType) -> Value:
        port = Port(self._g.input([1], dtype), PortKind.BLANK, None, (1, 1, 1, 1))
        return self._add(dtype, port)

    def write(self, tensor: Tensor, value: Value, indices: Tensor | None) -> None:
        """Outputs are committed in the order of these calls."""
        if tensor.type in _READ_ONLY:
            raise Unsupported.not_written(f"{tensor.type.name} results")
        kind = PortKind.ROWS if indices else PortKind.VIEW
        at_edge = self._g.reshape(value, port_shape(self._g.target, value.shape))
        result = self._g.output(at_edge, stored_type(tensor))
        converts = tensor.type not in _NATIVE
        self.outputs.append(
            Port(result, kind, tensor, value.shape, other=indices, converts=converts)
        )

    def _add(self, key: Hashable, port: Port) -> Value:
        shape = port.value.shape
        at_edge = replace(port.value, shape=port_shape(self._g.target, shape))
        first = self._inputs.setdefault(key, replace(port, value=at_edge)).value
        return self._g.reshape(first, shape)
