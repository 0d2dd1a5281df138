"""Takes out of a router's biases what all experts share, before fp16 rounds it.

Beside a bias of 34, fp16 cannot tell probabilities apart that differ by 0.03.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ggml_npu.frontend import constants
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, derive
from ggml_npu.ir.snapshot import Node, Tensor, Type

_Readers = Mapping[Tensor, list[Node]]
_IGNORE_OFFSETS = {"ARGMAX", "ARGSORT", "FILL", "TOP_K"}
_PASS_OFFSETS = {"CONT", "GET_ROWS", "SCALE", "SUM_ROWS"}


def centre_biases(g: Dataflow, nodes: Sequence[Node]) -> None:
    readers: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in filter(None, node.sources):
            readers[source.root].append(node)
    for node in nodes:
        if node.op != "ADD" or node.view_of or not (bias := node.src(1)).root.constant:
            continue
        is_own = readers[bias.root] == [node] and bias.type in (Type.F32, Type.F16)
        if is_own and _only_differences_matter(node, readers):
            load = derive(less_median, [constants.values(bias)])
            centred = g.static(bias.shape, g.target.compute_type, load)
            g.substitute(bias, g.shared((bias.root, "centred"), centred))


def less_median(biases: Array) -> Array:
    finite = biases[np.isfinite(biases)].astype(np.float32)
    return np.asarray(biases - np.median(finite)) if finite.size else biases


def _only_differences_matter(root: Tensor, readers: _Readers, after: int = -1) -> bool:
    """Whether nobody could tell if the same number were added to all its elements."""

    def ignores(node: Node) -> bool:
        if any(source and source.root is root for source in node.sources[1:]):
            return node.op == "SET_ROWS" and node.root is root and _is_all_masked(root)
        if node.op == "SOFT_MAX":
            return not node.sources[2]  # a sink is not moved with the rest
        if node.op == "SET_ROWS" and _is_all_masked(node.root):
            return _only_differences_matter(node.root, readers, node.index)
        if node.op in _PASS_OFFSETS and not node.view_of:
            return _only_differences_matter(node, readers)
        return node.op in _IGNORE_OFFSETS

    return not root.kept and all(ignores(node) for node in readers[root] if node.index > after)


def _is_all_masked(tensor: Tensor) -> bool:
    """As the experts are whose group was not chosen."""
    place = {"FILL": 0, "SCALE": 4}.get(tensor.op)
    return place is not None and struct.unpack_from("<f", tensor.params, place)[0] == -math.inf
