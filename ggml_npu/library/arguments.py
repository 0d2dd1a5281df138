"""Matches what a caller passes to a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggml_npu.library import dlpack
from ggml_npu.library.spec import TensorSpec
from ggml_npu.library.tensor import Tensor
from ggml_npu.qnn.graph import Array


def inputs(
    specs: Sequence[TensorSpec], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Array]:
    if len(positional) == 1 and isinstance(mapping := positional[0], Mapping):
        if twice := mapping.keys() & named.keys():
            raise ValueError(f"the input {min(twice)!r} is given twice")
        positional, named = (), {**mapping, **named}
    given = _in_order("input", specs, positional, named)
    if missing := [s for s, item in zip(specs, given, strict=True) if item is None]:
        raise ValueError(f"missing {_names(missing)}. The model's inputs are {_names(specs)}.")
    return [_checked("input", s, _array(s, item)) for s, item in zip(specs, given, strict=True)]


def outputs(specs: Sequence[TensorSpec], out: Any) -> list[Array | None]:
    if out is None:
        return [None] * len(specs)
    if isinstance(out, Mapping):
        given = _in_order("output", specs, (), out)
    else:
        given = _in_order("output", specs, out if isinstance(out, list | tuple) else [out], {})
    arrays = [None if g is None else _destination(s, g) for s, g in zip(specs, given, strict=True)]
    present = [array for array in arrays if array is not None]
    if len({array.ctypes.data for array in present}) < len(present):
        raise ValueError("two outputs are given the same memory")
    return arrays


def _in_order(
    role: str, specs: Sequence[TensorSpec], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    if len(positional) > len(specs):
        raise ValueError(f"got {len(positional)} {role}s, and the model has only {_names(specs)}")
    rest = [named.get(spec.name) for spec in specs[len(positional) :]]
    if named and sum(item is not None for item in rest) != len(named):
        names = [spec.name for spec in specs]
        for name in named:
            if name not in names:
                raise ValueError(f"the model has no {role} {name!r}. It has {_names(specs)}.")
            if names.index(name) < len(positional):
                raise ValueError(f"the {role} {name!r} is given twice")
    return [*positional, *rest]


def _array(spec: TensorSpec, item: Any) -> Array:
    if isinstance(item, np.ndarray):
        return item
    if isinstance(item, Tensor):
        return item.numpy()
    if hasattr(item, "__dlpack__"):
        return dlpack.view(item)
    if hasattr(item, "__array_interface__"):
        return np.asarray(item)
    raise TypeError(f"{spec.name!r} needs an array or a tensor, not a {type(item).__name__}")


def _destination(spec: TensorSpec, item: Any) -> Array:
    array = _checked("output", spec, _array(spec, item))
    if not array.flags.writeable or isinstance(item, np.generic):
        raise ValueError(f"the array for the output {spec.name!r} is read-only")
    return array


def _checked(role: str, spec: TensorSpec, array: Array) -> Array:
    if array.dtype != spec.dtype:
        advice = " Its `quantization` converts to and from floats." if spec.quantization else ""
        raise TypeError(f"the {role} {spec.name!r} is {spec.dtype}, not {array.dtype}.{advice}")
    if array.shape != spec.shape and (
        array.ndim != len(spec.shape)
        or any(n not in (-1, m) for n, m in zip(spec.shape, array.shape, strict=True))
    ):
        raise ValueError(f"the {role} {spec.name!r} has the shape {spec.shape}, not {array.shape}")
    return array


def _names(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs)
