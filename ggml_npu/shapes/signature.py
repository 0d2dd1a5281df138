"""Finds the form that all of a model's graphs share, whatever their token count or context.

llama.cpp builds a new graph for every prompt length and every 256 cells of context. They differ
only in a few variables. This writes each length, stride and offset in terms of those, and in doing
so proves that padding reaches no token, and that tokens meet only in a cache or a recurrent state.
C can then match any such graph with no Python, and run it in padded chunks on a few compiled
graphs. If tokens do meet, as in an encoder, the batch is padded and not divided.
"""

from collections.abc import Iterator, Sequence

from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.shapes import states
from ggml_npu.shapes.attention import attends
from ggml_npu.shapes.axes import NoSignature, require
from ggml_npu.shapes.buckets import PADDED_LENGTHS
from ggml_npu.shapes.caches import find_caches, find_groups, find_unmasked_group
from ggml_npu.shapes.proof import Contradiction, Labelling
from ggml_npu.shapes.search import Orders, Rules, Search
from ggml_npu.wire.signature import (
    STREAMS,
    TOKENS,
    Signature,
)

NO_TOKENS = "nothing in it shows a count of tokens"
_LIGHT = 0.1  # of the weights: an end that holds fewer may be cut off


def find_signature(tensors: Sequence[Tensor], rules: Rules, orders: Orders) -> Signature:
    """Raises `NoSignature` with the reason if the snapshot has none."""
    nodes = [tensor for tensor in tensors if tensor.op]
    failures: list[NoSignature] = []
    vague: list[NoSignature] = []  # why it cannot be padded whole, which names no op
    searches: list[tuple[int, Search]] = []
    for is_undivided in (True, False) if _is_light(nodes) else (False, True):
        try:
            searches += _searches(tensors, nodes, is_undivided)
        except NoSignature as failure:
            (vague if is_undivided else failures).append(failure)
    for _, search in sorted(searches, key=lambda each: each[0]):
        try:
            return search.run(rules, orders)
        except NoSignature as failure:
            failures.append(failure)
            if search.may_be_cut and (cut := _cut(nodes, failure)):
                return Signature(len(tensors), cut=cut)
    require(not _is_of_one_token(tensors, rules, orders), NO_TOKENS)
    raise [*failures, *vague, NoSignature(NO_TOKENS)][0]


def _is_of_one_token(tensors: Sequence[Tensor], rules: Rules, orders: Orders) -> bool:
    """As the end of a model is after its outputs are chosen, though it may have several experts."""
    inputs = [t for t in tensors if not (t.op or t.view_of or t.constant)]
    if any(t.persistent for t in inputs) or not any(t.size == t.shape[3] > 1 for t in inputs):
        return False
    try:
        return bool(
            Search(tensors, Labelling(tensors, {TOKENS: 1}, False), {}, ()).run(rules, orders)
        )
    except NoSignature:
        return False


def _is_light(nodes: Sequence[Node]) -> bool:
    """With no matrix to spare, a batch is better padded: its outputs may then come in any order."""
    has_matrix = any(
        source.root.constant and source.size > source.shape[3]
        for node in nodes
        for source in node.sources
        if source
    )
    return not has_matrix and not any(attends(node) or node.view_of for node in nodes)


def _weights(node: Node) -> int:
    return sum(source.extent for source in node.sources if source and source.root.constant)


def _cut(nodes: Sequence[Node], failure: NoSignature) -> int:
    """Where an end begins that mixes tokens and holds few weights, as pooling and sampling do."""
    if not isinstance(failure, Contradiction):
        return 0
    sizes = list(map(_weights, nodes))
    cut = max((i + 1 for i in range(failure.position) if sizes[i]), default=0)
    has_memory = any(s.root.persistent for node in nodes[cut:] for s in node.sources if s)
    return 0 if has_memory or sum(sizes[cut:]) > _LIGHT * sum(sizes) else cut


def _searches(
    tensors: Sequence[Tensor], nodes: Sequence[Node], is_undivided: bool
) -> Iterator[tuple[int, Search]]:
    """One for each way to read the counts of tokens and streams, and how unlikely that count is."""
    roots = states.find_roots(nodes)
    require(not (roots and is_undivided), "it has a recurrent state")
    caches = [] if is_undivided else find_caches(nodes, set(roots))
    groups = find_groups(nodes, caches)
    streams = states.count_streams(roots) or (groups[0].masks[0].shape[0] if groups else 1)
    if groups:
        totals = [groups[0].masks[0].shape[0] * groups[0].masks[0].shape[2]]
    else:
        inputs = [t for t in tensors if not (t.op or t.view_of or t.constant or t.persistent)]
        outermost = [next((n for n in t.shape[:3] if n > 1), 1) for t in inputs if t.size > 1]
        firsts = [t.shape[1] * t.shape[2] for t in inputs if streams > 1 and t.shape[1] == streams]
        firsts += [node.shape[1] * node.shape[2] for node in nodes if node.op == "SSM_CONV"]
        counts = [n for n in dict.fromkeys([*firsts, *outermost]) if n > (0 if roots else 1)]
        totals = sorted(counts, key=lambda n: n > PADDED_LENGTHS[-1] and not roots)[:3]
    unmasked = find_unmasked_group(nodes) if caches else None
    may_be_more = any(cache.streams > 1 for cache in caches) and not roots
    for rank, total in enumerate(totals):
        if total % streams or (is_undivided and (streams > 1 or total == 1)):
            continue
        for is_variable in [True] * (streams > 1 or may_be_more) + [False] * (streams == 1):
            values = {TOKENS: total // streams} | ({STREAMS: streams} if is_variable else {})
            for each in [[*groups, unmasked], groups] if unmasked else [groups]:
                yield (
                    rank,
                    Search(tensors, Labelling(tensors, dict(values), is_undivided), roots, each),
                )
