"""The builder that lowerings use, with names, checks of its arguments, and a compiler."""

import operator
import os
import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ggml_npu.compiler.passes import run_passes
from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.htp.layouts import check_declared_ports
from ggml_npu.htp.products import check_declared_products
from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.library import native
from ggml_npu.library.model import Model
from ggml_npu.qnn import abi, builder

Outputs = Value | Mapping[str, Value]


class Builder(builder.Builder):
    """Builds a graph for "htp", "cpu", "gpu", or the device that the settings choose.

    QNN validates each node as it is added. A refusal raises `Unsupported` and adds nothing.
    """

    def __init__(self, device: str | None = None) -> None:
        self._device = native.start(device)
        self._inputs: dict[str, Value] = {}
        super().__init__(self._device.target, self._device.validate)

    # Tensors

    def input(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        name: str | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        name = self._unused(f"input{len(self._inputs)}" if name is None else name)
        self._inputs[name] = replace(self.tensor(shape, dtype, quantization), name=name)
        return self._inputs[name]

    def weight(self, array: ArrayLike, quantization: Quantization | None = None) -> Value:
        """A static tensor with a copy of `array`, which holds codes if it is quantised."""
        data = np.array(array, ndmin=1)
        return replace(self.tensor(data.shape, data.dtype, quantization), load=lambda: data)

    def tensor(
        self, shape: Sequence[int], dtype: DTypeLike, quantization: Quantization | None = None
    ) -> Value:
        """An intermediate tensor, to be one of the outputs of a `multi_op`."""
        lengths = tuple(map(operator.index, shape))
        return _checked(Value(lengths, np.dtype(dtype), quantization=quantization))

    # Finishing

    def compile(self, outputs: Outputs) -> bytes:
        """A context binary. Its inputs are those that `outputs` need, in the order made."""
        named = {"output": outputs} if isinstance(outputs, Value) else outputs
        if not isinstance(named, Mapping) or not named:
            raise ValueError("give one value, or a mapping from names to values, as the outputs")
        # An output is a copy: one value may have two names, or be an input, or feed other ops.
        copies = []
        for name, value in named.items():
            self._check_known(value)
            result = Value(value.shape, value.dtype, quantization=value.quantization)
            copies.append(Op("Reshape", (value,), (replace(result, name=self._unused(name)),), {}))
        graph = Graph.reaching([op.outputs[0] for op in copies], [*self._ops.values(), *copies])
        if not graph.inputs:
            raise Unsupported.hardware("run a graph whose outputs depend on no input")
        inputs = tuple(value for value in self._inputs.values() if value in graph.inputs)
        if self.target.is_htp:
            check_declared_ports(inputs, graph.outputs, self._device.description)
            check_declared_products(graph)
        graph = run_passes(builder.Builder(self.target), graph)
        return self._device.compile({"graph": replace(graph, inputs=inputs)})

    def build(self, outputs: Outputs) -> Model:
        return Model.load(self.compile(outputs))

    def save(self, path: str | os.PathLike[str], outputs: Outputs) -> None:
        """Writes the context binary. A failure leaves an earlier file as it was."""
        binary, final = self.compile(outputs), Path(path).expanduser()
        partial = final.parent / f".{secrets.token_hex(8)}.partial"
        try:
            partial.write_bytes(binary)
            partial.replace(final)
        except OSError as error:
            if partial.exists():
                partial.unlink()
            raise NpuError(f"cannot write {final}: {error.strerror}.") from None

    # Checks. Lowerings need none of these, since their arguments come from a sound ggml graph.

    def op(
        self,
        type: str,
        inputs: Sequence[Value],
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        quantization: Quantization | None = None,
        **params: builder.ParamLike,
    ) -> Value:
        if not isinstance(inputs, Sequence) or not inputs:
            raise TypeError(f"{type} needs a list of inputs")
        for value in inputs:
            self._check_known(value)
        return super().op(type, inputs, shape, dtype, quantization, **params)

    def box(self, x: Value, ranges: Sequence[tuple[int, int, int]]) -> Value:
        if len(ranges) != len(x.shape) or not all(
            0 <= start < stop <= length and step > 0
            for (start, stop, step), length in zip(ranges, x.shape, strict=True)
        ):
            raise ValueError(f"the ranges {list(ranges)} do not run forwards within {x.shape}")
        return super().box(x, ranges)

    def _add(self, key: Hashable, op: Op) -> None:
        for value in op.inputs:
            self._check_known(value)
        for value in op.outputs:
            if _checked(value).is_static or value.name or value in self._producers:
                raise ValueError(f"{op.type} needs a new tensor for each output. Use `tensor`.")
        for name, param in op.params.items():
            if param.dtype.name not in abi.DATA_TYPES:
                raise Unsupported.not_written(f"the parameter {name!r}, of type {param.dtype}")
        super()._add(key, op)

    def _check_known(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise TypeError(f"expected a builder's value, not a {type(value).__name__}")
        is_input = self._inputs.get(value.name) is value
        if not (is_input or value.is_static or value in self._producers):
            raise ValueError("this value is not an input, a weight or a result of this builder")

    def _unused(self, name: str) -> str:
        if not isinstance(name, str) or not name.isprintable() or name[:1] in ("", "_"):
            raise ValueError(f"a name is text that does not start with '_', unlike {name!r}")
        if name in self._inputs:
            raise ValueError(f"an input has the name {name!r} already")
        return name


def _checked(value: Value) -> Value:
    if value.dtype.name not in abi.DATA_TYPES or not value.dtype.isnative:
        raise Unsupported.not_written(f"QNN tensors of type {value.dtype}")
    if min(value.shape, default=0) < 1:
        raise ValueError(f"a shape has at least one axis, and no empty one, unlike {value.shape}")
    if value.nbytes >= 1 << 32:
        raise Unsupported.hardware(f"hold a tensor of {value.nbytes} bytes")
    if value.quantization:
        value.quantization.check(value.shape, value.dtype)
    return value
