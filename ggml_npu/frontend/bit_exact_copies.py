"""Keeps copies exact on a device that rounds every float32 to fp16, even to move it."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from ggml_npu.ir.snapshot import Node, Tensor, Type
from ggml_npu.qnn.choices import host_widens
from ggml_npu.qnn.target import Target

_INTEGERS = (Type.I32, Type.I64)
_COARSE = (Type.BF16, Type.F8_E4M3)


def retype(nodes: Sequence[Node], moves: Container[str], target: Target) -> list[Node]:
    """The nodes, with those that only move floats from memory to memory set to move their bits."""
    if target.compute_type == np.float32:
        return list(nodes)
    exact = {node for node in nodes if node.op in moves and _can_move_bits(node)}
    neighbours = _neighbours(nodes) if exact else {}
    rounding = [node for node in neighbours if node not in exact]
    while rounding:
        reached = exact & neighbours[rounding.pop()]
        exact -= reached
        rounding += reached
    return [_with_bits(node) if node in exact else node for node in nodes]


def _floats(node: Node) -> list[Tensor]:
    return [source for source in node.sources if source and source.type not in _INTEGERS]


def _can_move_bits(node: Node) -> bool:
    if node.type in _INTEGERS or node.src(0).type in _INTEGERS:
        return False
    # A quantised table would take twice the memory, and has no float32 values to preserve.
    if node.src(0).root.constant and node.src(0).is_quantized:
        return False
    is_coarse = node.is_quantized or node.type in _COARSE
    if host_widens(is_coarse) and not node.src(0).root.constant:
        return True
    return all(tensor.type != Type.F16 for tensor in (node, *_floats(node)))


def _neighbours(nodes: Sequence[Node]) -> dict[Node, set[Node]]:
    """For each node, those whose floats it reads and those that read its own."""
    neighbours: defaultdict[Node, set[Node]] = defaultdict(set)
    writers: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in _floats(node):
            for writer in writers[source.root]:
                if -source.extent < source.offset - writer.offset < writer.extent:
                    neighbours[node].add(writer)
                    neighbours[writer].add(node)
        writers[node.root].append(node)
    return neighbours


def _with_bits(node: Node) -> Node:
    floats = _floats(node)
    sources = tuple(_bits(source) if source in floats else source for source in node.sources)
    return replace(_bits(node), sources=sources)


def _bits(tensor: Tensor) -> Tensor:
    return replace(tensor, as_bits=True, view_of=tensor.root)
