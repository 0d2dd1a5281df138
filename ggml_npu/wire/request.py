"""Reads what the plugin sends: a snapshot, and which of its graphs to plan."""

from dataclasses import dataclass, replace

from ggml_npu.errors import Unsupported
from ggml_npu.ir.snapshot import Seen, Stored, Tensor, Type
from ggml_npu.wire import schema
from ggml_npu.wire.records import Bytes, read_sections, text_of
from ggml_npu.wire.schema import Section, TensorFlag
from ggml_npu.wire.signature import Signature


@dataclass(frozen=True)
class Scope:
    signature: Signature | None  # None to compile the snapshot for its own shapes
    many_outputs: bool  # more than one token of a chunk may be an output
    windows: tuple[int, ...]  # the cells that each group of caches shows
    for_hardware: bool  # the simulator cannot load graphs that share their weights
    is_whole: bool  # every window, with few outputs and with many


def read_scope(request: Bytes) -> Scope:
    sections = dict(read_sections(request))
    it = schema.SCOPE.unpack(sections[Section.SCOPE])
    signature = Signature.read(sections[Section.SIGNATURE]) if it.signature_size else None
    return Scope(
        signature, bool(it.many_outputs), it.windows, bool(it.for_hardware), bool(it.is_whole)
    )


def read_snapshot(request: Bytes) -> list[Tensor]:
    """A dry run lists no constants."""
    sections = dict(read_sections(request))
    constants = iter(schema.CONSTANT.unpack_all(sections.get(Section.CONSTANTS, b"")))
    seen = [Seen(**vars(each)) for each in schema.SEEN.unpack_all(sections.get(Section.SEEN, b""))]
    tensors: list[Tensor] = []
    for index, it in enumerate(schema.TENSOR.unpack_all(sections[Section.TENSORS])):
        try:
            type = Type(it.type)
        except ValueError:
            raise Unsupported.not_written(f"ggml's type {it.type}") from None
        tensor = Tensor(
            index=index,
            type=type,
            shape=it.ne[::-1],
            strides=it.nb[::-1],
            offset=it.offset,
            view_of=tensors[it.root] if it.root != index else None,
            op=text_of(it.op),
            sources=tuple(tensors[i] if i >= 0 else None for i in it.sources),
            params=it.params,
            seen=seen[index] if seen else Seen(),
            constant=bool(it.flags & TensorFlag.CONSTANT),
            kept=bool(it.flags & TensorFlag.KEPT),
            persistent=bool(it.flags & TensorFlag.PERSISTENT),
        )
        if tensor.constant and tensor.extent and (constant := next(constants, None)):
            tensor = replace(tensor, stored=Stored(constant.digest, 0, constant.size))
        tensors.append(tensor)
    return tensors
