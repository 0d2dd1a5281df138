"""Names a value by the weights around it, for both calibration and the compiler.

A product is known by the digest of its weight, and any other node by its op and the nearest product
before it. So a key holds no name, length or position, and survives the cutting of a graph. Nodes
that share a key share the union of their ranges.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ggml_npu.ir.snapshot import Node, Tensor

_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_COPIES = ("CONT", "CPY", "DUP", "GET_ROWS")
_BEFORE_PRODUCTS = ("MUL", "ADD", "RMS_NORM", "NORM")


@dataclass
class Keys:
    of: dict[Tensor, list[str]] = field(default_factory=dict)  # of nodes and inputs, best first
    scores: dict[Node, str] = field(default_factory=dict)  # of each product with cached keys
    operands: set[str] = field(default_factory=set)  # the keys of what products multiply
    matrices: set[str] = field(default_factory=set)
    gains: set[str] = field(default_factory=set)  # the digests of gains and biases

    def attentions(self) -> Iterator[tuple[Node, Node]]:
        """Of each, the product with its keys and that with its values. They may be one node."""
        for node in self.scores:
            first = node.src(1).root
            if node.op == "FLASH_ATTN_EXT":
                yield node, node
            elif first.op == "SOFT_MAX":
                while first not in self.scores and first.sources and first.sources[0]:
                    first = first.src(0).root
                if first in self.scores:
                    yield first, node


def key(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def digest_of(weight: Tensor) -> str:
    return weight.root.stored.digest[:8].hex() if weight.root.stored else ""


def find_keys(nodes: Sequence[Node]) -> Keys:
    keys = Keys()
    writers: dict[Tensor, Node] = {}
    named: dict[Tensor, tuple[int, str]] = {}  # how many products deep a node is, and its key
    operands: dict[Node, list[Tensor]] = {}

    def name(tensor: Tensor) -> tuple[int, str] | None:
        writer = writers.get(tensor.root, tensor)
        if (found := named.get(writer)) and tensor.offset != writer.offset:
            return found[0], key(found[1], tensor.offset)  # such as one part of a fused product
        return found

    def upstream(tensor: Tensor, last: str) -> Iterator[tuple[Tensor, str]]:
        """A product's operand, and what its norm reads. A split may begin with any of them."""
        yield tensor, last
        if tensor.op in _BEFORE_PRODUCTS and len(operands[tensor]) == 1:
            yield from upstream(operands[tensor][0], key("before", tensor.op, last))

    for node in nodes:
        sources = [each for each in node.sources if each and not each.root.constant]
        operands[node] = [writers.get(each.root, each.root) for each in sources]
        first = node.sources[0] if node.sources else None
        known = [found for each in sources if (found := name(each))]
        depth, nearest = max(known, key=lambda found: found[0], default=(0, ""))
        if (
            node.op in ("MUL", "ADD")
            and (row := node.src(1).root).stored
            and row.size == row.shape[3]
        ):
            keys.gains.add(digest_of(row))
        if first and node.op in _PRODUCTS and first.root.constant and sources:
            keys.matrices.add(digest_of(first))
            named[node] = depth + 1, key(digest_of(first), first.offset)
            keys.operands.add(last := key("before", named[node][1]))
            for tensor, each in upstream(operands[node][0], last):
                keys.of.setdefault(tensor, []).insert(0, each)
        elif node.op == "FLASH_ATTN_EXT" or (node.op == "MUL_MAT" and node.src(0).root.persistent):
            if queries := name(node.src(node.op == "MUL_MAT")):
                keys.scores[node] = result = key("cache", queries[1])
                if node.op == "FLASH_ATTN_EXT":  # named as the nodes that it stands for
                    result = key("cache", key("SOFT_MAX", result))
                named[node] = queries[0] + 1, result
        elif known and node.op != "SET_ROWS":
            named[node] = depth, nearest if node.op in _COPIES else key(node.op, nearest)
        if node in named and node.op == "MUL" and node.src(0).op in ("MUL_MAT_ID", "ADD_ID"):
            # A split may begin with a block of experts, and have their routing weights as an input.
            keys.of.setdefault(node.src(1).root, []).append(key("routing", nearest))
        if node in named:
            keys.of[node] = [named[node][1]]
        if node.op != "SET_ROWS":
            writers[node.root] = node
    return keys
