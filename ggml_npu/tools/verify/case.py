"""One node with its inputs, which any backend can run and a file can hold.

The file is NumPy's .npz. `case` holds the fields of `Case` and a version as JSON, and `data<i>`
holds the bytes of tensor i, if that owns its memory and the node reads it.
"""

import contextlib
import ctypes as c
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.tensors import F32, PRODUCTS, Bytes, Floats, Ggml, InitParams, Tensor, Usage
from ggml_npu.ir.snapshot import Type

VERSION = 1


@dataclass(frozen=True)
class Operand:
    """In ggml's terms: axes run from the innermost, and strides are in bytes."""

    type: int
    ne: list[int]
    nb: list[int]
    usage: int
    root: int  # the tensor that owns its memory, which comes no later
    offset: int


@dataclass(frozen=True)
class Case:
    name: str
    layer: int | None
    op: str  # such as SILU
    family: str  # such as UNARY
    params: list[int]
    tensors: list[Operand]
    node: int
    sources: list[int | None]
    data: dict[int, Bytes]

    @classmethod
    def capture(cls, ggml: Ggml, node: Tensor, layer: int | None) -> Self:
        """Call it before the node is computed, since its result may take an input's place."""
        tensors: list[Operand] = []
        numbers: dict[int, int] = {}
        data = {}

        def add(tensor: Tensor) -> int:
            if tensor.address not in numbers:
                root = add(tensor.root) if tensor.view_src else len(tensors)
                if not tensor.view_src and tensor.address != node.address:
                    data[root] = ggml.read(tensor)
                numbers[tensor.address] = len(tensors)
                layout = tensor.type, list(tensor.ne), list(tensor.nb), int(ggml.usage(tensor))
                tensors.append(Operand(*layout, root, tensor.offset))
            return numbers[tensor.address]

        sources = [add(Tensor.from_address(source)) if source else None for source in node.src]
        op, family, params = ggml.op(node), ggml.text("op_name", node.op), list(node.params)
        return cls(node.name, layer, op, family, params, tensors, add(node), sources, data)

    def inputs(self, ggml: Ggml) -> list[Floats]:
        """Its numbers, without indices."""
        sources = [i for i in self.sources if i is not None and i != self.node]
        return [self._values(ggml, i) for i in sources if not ggml.is_integer(self.tensors[i].type)]

    def _values(self, ggml: Ggml, number: int) -> Floats:
        it = self.tensors[number]
        return ggml.decode(self.data[it.root], it.type, it.ne, it.nb, it.offset)

    def expected(self, ggml: Ggml) -> Floats:
        """What ggml's CPU makes of it, with a product's weights expanded to F32."""
        first, count = self.sources[0], len(self.tensors)
        if self.op not in PRODUCTS or first is None or self.tensors[first].type == F32:
            return self.run(ggml, "CPU")
        ne = self.tensors[first].ne
        expanded = replace(
            self,
            tensors=[
                *self.tensors,
                Operand(F32, ne, ggml.strides(F32, ne), Usage.WEIGHTS, count, 0),
            ],
            sources=[count, *self.sources[1:]],
            data=self.data | {count: self._values(ggml, first).reshape(-1).view(np.uint8)},
        )
        return expanded.run(ggml, "CPU")

    def run(self, ggml: Ggml, device: str) -> Floats:
        with self._built(ggml, device) as (backend, graph, node):
            refusals: list[str] = []
            if device != "CPU":
                with runtime.watch_placement(lambda _, why: refusals.append(why), lambda _: None):
                    ggml.call("backend_supports_op", backend, node, result=c.c_bool)
            if refusals:
                raise NpuError(f"{device} does not run this {self.op}: {refusals[0]}.")
            with runtime.collect_errors() as errors:
                if ggml.call("backend_graph_compute", backend, graph, result=c.c_int):
                    raise NpuError(errors[0] if errors else f"{device} cannot run this {self.op}.")
            return ggml.values(node)

    @contextlib.contextmanager
    def _built(self, ggml: Ggml, device: str) -> Iterator[tuple[int, int, Tensor]]:
        with contextlib.ExitStack() as stack:

            def own(made: int, free: str) -> int:
                stack.callback(ggml.call, free, made)
                return made

            def context() -> int:
                return own(ggml.call("init", InitParams(1 << 20, None, True)), "free")

            backend = own(ggml.call("backend_init_by_name", device, 0), "backend_free")
            views, tensors = context(), list[Tensor]()
            for number, it in enumerate(self.tensors):
                home = context() if it.root == number else views
                tensor = Tensor.from_address(ggml.call("new_tensor_4d", home, it.type, *it.ne))
                tensor.nb[:] = it.nb
                tensors.append(tensor)
                if it.root != number:
                    root = tensors[it.root]
                    tensor.view_src, tensor.view_offs = root.address, it.offset
                    tensor.buffer, tensor.data = root.buffer, (root.data or 0) + it.offset
                elif buffer := ggml.call("backend_alloc_ctx_tensors", home, backend):
                    ggml.call(
                        "backend_buffer_set_usage", own(buffer, "backend_buffer_free"), it.usage
                    )
                    if (data := self.data.get(number)) is not None:
                        ggml.call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)
                elif all(it.ne):
                    raise NpuError(f"{device} has no memory for this {self.op}. Free some.")

            node = tensors[self.node]
            node.op, node.params[:] = _family_number(ggml, self.family), self.params
            node.src[:] = [None if i is None else tensors[i].address for i in self.sources]
            if ggml.op(node) != self.op:
                raise _other_ggml(self.op)
            graph = ggml.call("new_graph", views)
            ggml.call("build_forward_expand", graph, node)
            yield backend, graph, node

    def save(self, path: Path) -> None:
        fields = asdict(replace(self, data={})) | {"version": VERSION}
        del fields["data"]
        arrays: dict[str, Any] = {f"data{number}": data for number, data in self.data.items()}
        content = io.BytesIO()
        np.savez_compressed(content, case=json.dumps(fields), **arrays)
        path.write_bytes(content.getbuffer())

    @classmethod
    def load(cls, ggml: Ggml, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                fields = json.loads(str(arrays["case"]))
                if (version := fields.pop("version")) != VERSION:
                    raise NpuError(
                        f"{path} is a case of version {version}, and this ggml-npu reads version "
                        f"{VERSION}. Update ggml-npu, or save the case again."
                    )
                fields["tensors"] = [Operand(**each) for each in fields["tensors"]]
                data = {int(name[4:]): arrays[name] for name in arrays.files if name != "case"}
            case = cls(**fields, data=data)
            case._check(ggml)
        except OSError as error:
            raise NpuError(
                f"cannot read {path}: {error.strerror}. Give the path of a case that verify saved."
            ) from None
        except (LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise NpuError(
                f"{path} is not a case that verify saved, or it is damaged. Save it again with "
                '"ggml-npu verify MODEL".'
            ) from None
        return case

    def _check(self, ggml: Ggml) -> None:
        """ggml trusts its tensors, so each must lie within its memory."""
        if (len(self.params), len(self.sources)) != (16, 10):
            raise ValueError
        sizes = []
        for number, it in enumerate(self.tensors):
            traits = ggml.traits(Type(it.type))
            counts = it.ne[0] // traits.block_length, *it.ne[1:]
            steps = zip(counts, it.nb, strict=True)
            sizes.append(all(it.ne) * (traits.block_size + sum((n - 1) * nb for n, nb in steps)))
            if len(counts) != 4 or min(*it.ne, *it.nb, it.offset) < 0:
                raise ValueError
            if it.offset + sizes[-1] > sizes[it.root] or it.usage not in list(Usage):
                raise ValueError
            if it.root == number != self.node and self.data[number].nbytes != sizes[-1]:
                raise ValueError
        if not {self.node, *self.sources} <= {None, *range(len(self.tensors))}:
            raise ValueError


def _family_number(ggml: Ggml, family: str) -> int:
    """Ops are numbered differently in each ggml. GLU is the last, and there is no count."""
    for number in itertools.count():
        if (name := ggml.text("op_name", number)) == family:
            return number
        if name == "GLU":
            break
    raise _other_ggml(family)


def _other_ggml(op: str) -> NpuError:
    return NpuError(
        f"this case's {op} comes from another version of ggml. Replay it with the "
        "llama-cpp-python that saved it, or save it again."
    )
