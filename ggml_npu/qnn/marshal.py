"""Turns values and ops into QNN's structures, and keeps alive the memory that they point at."""

import ctypes as c
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.ir.graph import Array, DType, Graph, Op, Param, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.qnn import abi

_T = TypeVar("_T")
# A constant's data; its scales and offsets; and room for QNN's copy of those, or their multiples.
Loaded = tuple[Array, Array, Array]


class Marshal:
    """With no `create`, makes structures for the validator, which gets no real data."""

    def __init__(
        self,
        graph: Graph,
        create: Callable[[abi.Tensor], None] | None = None,
        existing: Mapping[Value, abi.Tensor] | None = None,
        prefix: str = "_t",
        loaded: dict[Value, Loaded] | None = None,
    ) -> None:
        """Marshals that have the same `loaded` load each constant once."""
        self._loaded = {} if loaded is None else loaded
        self._prefix = prefix
        self._roles = dict.fromkeys(graph.inputs, abi.TENSOR_INPUT)
        self._roles.update(dict.fromkeys(graph.outputs, abi.TENSOR_OUTPUT))
        self._create = create
        self._tensors: dict[Value, abi.Tensor] = dict(existing or {})
        self._alive: list[object] = []

    def tensor(self, value: Value) -> abi.Tensor:
        if value not in self._tensors:
            tensor = self._describe(value, value.name or f"{self._prefix}{len(self._tensors)}")
            if self._create:
                self._create(tensor)
            self._tensors[value] = tensor
        return self._tensors[value]

    def op(self, op: Op, index: int) -> abi.OpConfig:
        params = [self._param(name, value) for name, value in op.params.items()]
        inputs = [self.tensor(value) for value in op.inputs]
        outputs = [self.tensor(value) for value in op.outputs]
        return abi.OpConfig(
            version=1,
            name=f"{op.type}_{index}".encode(),
            package=b"qti.aisw",
            type=op.type.encode(),
            param_count=len(params),
            params=self._array(abi.Param, params) if params else None,
            input_count=len(inputs),
            inputs=self._array(abi.Tensor, inputs),
            output_count=len(outputs),
            outputs=self._array(abi.Tensor, outputs),
        )

    def _describe(self, value: Value, name: str) -> abi.Tensor:
        if value.nbytes >> 32:  # a weight can reach this by being expanded
            raise Unsupported.hardware("a tensor of 4 GiB or more")
        tensor = abi.Tensor(
            version=2,
            name=self._keep(name.encode()),
            role=self._roles.get(value, abi.TENSOR_INTERNAL),
            data_type=data_type(value),
            quantization=abi.Quantization(abi.UNDEFINED, abi.UNDEFINED),
            rank=len(value.shape),
            dimensions=self._array(c.c_uint32, value.shape),
        )
        if value.load:
            tensor.role = abi.TENSOR_STATIC
            tensor.data = self._address(self._load(value)[0])
            tensor.data_size = value.nbytes
        if blocks := value.blocks:
            _, pairs, lent = self._load(value)
            np.copyto(lent, pairs)  # afresh for each graph: some QNN builds negate offsets in place
            tensor.quantization = abi.Quantization(abi.ENCODING_DEFINED, abi.ENCODING_FLOAT_BLOCK)
            tensor.quantization.value.float_block = abi.FloatBlock(
                bits=blocks.bits,
                block_shape=self._array(c.c_uint32, [1] * (len(value.shape) - 1) + [blocks.size]),
                scale_offset_pairs=self._address(lent),
            )
        elif value.channels:
            tensor.quantization = self._by_channel(value)
        elif value.quantization:
            tensor.quantization = self._linear(value.quantization)
        return tensor

    def _load(self, value: Value) -> Loaded:
        if value.load and value not in self._loaded:
            # The validator reads small tensors such as axes and permutations.
            real = self._create or value.size <= 64
            data, pairs = value.load() if real else np.zeros(value.shape, value.dtype), np.zeros(0)
            if blocks := value.blocks:
                count = value.size // blocks.size
                pairs = blocks.load_pairs() if self._create else np.broadcast_to(1, (count, 2))
            third: Array = np.empty(pairs.shape, np.float32)
            if channels := value.channels:
                pairs = np.zeros((value.shape[-1], 2), np.float32)  # zero is an int32 offset too
                pairs[:, 0] = channels.load_scales() if self._create else 1
                if load := channels.load_multiples:
                    third = load() if self._create else np.ones(value.size // channels.block)
                    third = np.ascontiguousarray(third, np.uint8)
            self._loaded[value] = (np.ascontiguousarray(data, value.dtype), pairs, third)
        return self._loaded[value]

    def _by_channel(self, value: Value) -> abi.Quantization:
        _, pairs, multiples = self._load(value)
        axis, count, scales = len(value.shape) - 1, len(pairs), self._address(pairs)
        if not multiples.size:
            along = abi.AxisScale(axis, count, c.cast(scales, c.POINTER(abi.Scale)))
            encoding = abi.Encoding(axis_scale=along)
            return abi.Quantization(abi.ENCODING_DEFINED, abi.ENCODING_AXIS_SCALE, encoding)
        blocks = multiples.size // count
        about = abi.BlockMultiples(axis, scales, blocks, 4, 0, self._address(multiples))
        encoding = abi.Encoding(block_multiples=self._array(abi.BlockMultiples, [about]))
        return abi.Quantization(abi.ENCODING_DEFINED, abi.ENCODING_BLOCK_MULTIPLES, encoding)

    def _linear(self, linear: Quantization) -> abi.Quantization:
        scales = list(map(abi.Scale, np.ravel(linear.scale), np.ravel(linear.offset)))
        if linear.axis is None:
            encoding = abi.Encoding(scale=scales[0])
            return abi.Quantization(abi.ENCODING_DEFINED, abi.ENCODING_SCALE, encoding)
        along = abi.AxisScale(linear.axis, len(scales), self._array(abi.Scale, scales))
        encoding = abi.Encoding(axis_scale=along)
        return abi.Quantization(abi.ENCODING_DEFINED, abi.ENCODING_AXIS_SCALE, encoding)

    def _param(self, name: str, value: Param) -> abi.Param:
        param = abi.Param(name=self._keep(name.encode()))
        if isinstance(value, np.ndarray):
            param.kind = abi.PARAM_TENSOR
            param.value.tensor = self.tensor(Value(value.shape, value.dtype, lambda: value))
        else:
            bits = int.from_bytes(value.tobytes(), "little")
            param.value.scalar = abi.Scalar(_data_type(value.dtype), bits)
        return param

    def _array(self, element: Any, items: Sequence[Any]) -> Any:
        return self._keep((element * len(items))(*items))

    def _address(self, array: Array) -> int:
        return self._keep(array).ctypes.data

    def _keep(self, item: _T) -> _T:
        self._alive.append(item)
        return item


def data_type(value: Value) -> int:
    return _data_type(value.dtype) + abi.FIXED_POINT * value.is_coded


def _data_type(dtype: DType) -> int:
    if dtype.name not in abi.DATA_TYPES or not dtype.isnative:
        raise Unsupported.not_written(f"QNN tensors and parameters of type {dtype}")
    return abi.DATA_TYPES[dtype.name]
