"""Records how large a model's values get, while ggml's CPU runs it on a text or its own samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.session import Session
from ggml_npu.host.tensors import Floats, Ggml, Tensor, Usage
from ggml_npu.ir import snapshot
from ggml_npu.quant.keys import digest_of, find_keys, key
from ggml_npu.quant.weights import BLOCK
from ggml_npu.wire.ranges import Range, Ranges

_PASSAGE = 128  # tokens that start from an empty cache. The first of them has the largest values.
_OPENINGS = ("The", "Tell me a long story.", "def", "What is 17 * 23? Explain.", "\n", "Bonjour !")
_LARGEST_VECTOR = 1 << 20
_ADJACENT = 0  # RoPE's mode

Progress = Callable[[str], None]


def calibrate(
    path: Path,
    tokens: int,
    text: str | None = None,
    progress: Progress = lambda _: None,
    poll: Callable[[], None] = lambda: None,
) -> Ranges:
    # Only without flash attention are the scores a node.
    with Session(path, None, _PASSAGE, "off", poll) as session:
        passages = _cut(session, text, tokens) if text else _sample(session, tokens)
        recorder = Recorder(session.ggml)
        progress(f"calibrating on up to {tokens:,} tokens")
        for passage in passages:
            recorder.run(session, passage)
            progress(f"calibrating: {recorder.tokens:,} tokens done")
        return recorder.ranges(session.name)


def _cut(session: Session, text: str, most: int) -> Iterator[list[int]]:
    """Each passage begins as a prompt would."""
    start, tokens = session.tokenize("", 1), session.tokenize(text, most)
    tokens = tokens[len(start) :]
    if not tokens:
        raise NpuError("the text has no tokens. Give --text a few paragraphs.")
    step = _PASSAGE - len(start)
    return (start + tokens[at : at + step] for at in range(0, len(tokens), step))


def _sample(session: Session, count: int) -> Iterator[list[int]]:
    """What the model writes after some openings, every other one in its chat template."""
    random = np.random.default_rng(0)
    for number, done in enumerate(range(0, count, _PASSAGE)):
        length = min(_PASSAGE, count - done)
        tokens = session.opening(_OPENINGS[number % len(_OPENINGS)], as_chat=number % 2 == 1)
        tokens = tokens[:length]
        with session.start() as context:
            while tokens and len(tokens) < length and not session.embeds:
                logits = context.decode(tokens[context.position :], all_outputs=False)
                tokens.append(int(np.argmax(logits[0] + random.gumbel(size=logits.shape[1]))))
        yield tokens + random.integers(session.words, size=length - len(tokens)).tolist()


class Recorder:
    """Sees each node of some runs. `nodes` has those of the last, with their keys and ranges."""

    def __init__(self, ggml: Ggml) -> None:
        self._ggml = ggml
        self.tokens = 0
        self._found = Ranges()
        self._weights: dict[int, snapshot.Tensor] = {}
        self._tensors: dict[int, snapshot.Tensor] = {}
        self._seen: dict[snapshot.Tensor, tuple[Range, Range]] = {}  # and of its blocks' sums
        self._heads: dict[snapshot.Tensor, Floats] = {}  # of the cache that a product reads
        self._energies: dict[str, Floats] = {}  # by the digest of a product's weight
        self._rope: Sequence[int] = ()  # the parameters of the last
        self._names: dict[snapshot.Tensor, str] = {}
        self.names: dict[str, str] = {}  # ggml's for each key, for reports alone

    def run(self, session: Session, tokens: Sequence[int]) -> None:
        self._tensors, self._seen, self._heads, self._names = {}, {}, {}, {}
        with session.start(self._visit, "off") as context:
            context.decode(tokens, all_outputs=True)
        self.tokens += len(tokens)
        keys, found = find_keys(list(self._names)), self._found
        found.matrices[:] = sorted({*found.matrices, *keys.matrices})
        for node, (seen, sums) in self._seen.items():
            for name in keys.of.get(node, ()):
                own = seen | sums if name in keys.operands else seen
                found.values[name] = found.values.get(name, own) | own
                self.names[name] = self._names[node]
        for node, name in keys.scores.items():
            # A product with values comes after the one with keys, and is filed under it.
            weights = node.src(1).root
            which = int(weights.op == "SOFT_MAX")
            name = _scores_before(weights, keys.scores) if which else name
            if name and node in self._heads:
                peaks = np.maximum(self._heads[node], found.caches.get(key(name, which), 0))
                found.caches[key(name, which)] = peaks.tolist()
                self.names[key(name, which)] = f"{('keys', 'values')[which]} of {self._names[node]}"

    def ranges(self, model: str) -> Ranges:
        found = self._found
        return replace(
            found,
            model=model,
            tokens=self.tokens,
            values={name: Range(*map(_short, each)) for name, each in found.values.items()},
            caches={name: list(map(_short, peaks)) for name, peaks in found.caches.items()},
            energies={
                name: np.ceil(each / each.max() * 1000).astype(int).tolist()
                for name, each in self._energies.items()
                if each.max() > 0
            },
        )

    def _visit(self, _number: int, node: Tensor) -> Callable[[], None] | None:
        mirror = self._mirror(node, self._ggml.op(node))
        self._names[mirror] = node.name
        if mirror.op == "SET_ROWS" or self._ggml.is_integer(node.type):
            return None
        return lambda: self._measure(node, mirror)

    def _measure(self, node: Tensor, mirror: snapshot.Tensor) -> None:
        values = self._ggml.values(node)
        seen = _range_of(values)
        if not np.isfinite(seen).all():  # such as a mask, which stays in floating point
            return
        if mirror.op == "ROPE":
            self._rope = list(node.params)
            peak = float(_turned(values, self._rope).max())
            seen |= Range(-peak, peak)
        elif mirror.op == "MUL_MAT" and mirror.src(0).root.persistent:
            cache = self._ggml.values(node.sources[0])
            is_keys = mirror.src(1).root.op != "SOFT_MAX"
            sizes = _turned(cache, self._rope if is_keys else ())
            self._heads[mirror] = np.asarray(sizes.max((0, 2, 3)))
        elif mirror.op == "MUL_MAT" and mirror.src(0).is_quantized and mirror.src(0).root.constant:
            name, shares = digest_of(mirror.src(0)), _shares(self._ggml.values(node.sources[1]))
            self._energies[name] = shares + self._energies.get(name, 0)
        blocks = values.reshape(-1, BLOCK) if values.size % BLOCK == 0 else np.zeros((1, BLOCK))
        sums = blocks @ np.ones(BLOCK, np.float32)
        self._seen[mirror] = seen, Range(float(np.min(sums)), float(np.max(sums)))

    def _mirror(self, tensor: Tensor, op: str = "") -> snapshot.Tensor:
        """As the compiler will see it."""
        if not op and (known := self._tensors.get(tensor.address)):
            return known
        usage, root = self._ggml.usage(tensor), tensor.root
        if usage == Usage.WEIGHTS and not tensor.view_src:
            return self._weight(tensor)
        self._tensors[tensor.address] = snapshot.Tensor(
            *(0, snapshot.Type(tensor.type), tuple(tensor.ne[::-1]), tuple(tensor.nb[::-1])),
            offset=tensor.offset,
            view_of=self._mirror(root) if tensor.view_src else None,
            op=op,
            sources=tuple(map(self._mirror, tensor.sources)) if op else (),
            persistent=usage == Usage.STATE,
        )
        return self._tensors[tensor.address]

    def _weight(self, tensor: Tensor) -> snapshot.Tensor:
        if tensor.address not in self._weights:
            size = self._ggml.size(tensor)
            self._weights[tensor.address] = weight = snapshot.Tensor(
                *(0, snapshot.Type(tensor.type), tuple(tensor.ne[::-1]), tuple(tensor.nb[::-1])),
                constant=True,
                stored=snapshot.Stored(runtime.digest(tensor.data, size), 0, size),
            )
            if weight.shape[1] > 1:  # a stack of experts
                self._found.vectors[digest_of(weight)] = _range_of(self._ggml.values(tensor))
            elif weight.size <= _LARGEST_VECTOR and not weight.is_quantized:
                low, high, _ = _range_of(self._ggml.values(tensor))
                self._found.vectors[digest_of(weight)] = Range(low, high)
        return self._weights[tensor.address]


def _scores_before(node: snapshot.Tensor, scores: dict[snapshot.Tensor, str]) -> str:
    while node not in scores and node.sources:
        node = node.src(0).root
    return scores.get(node, "")


def _range_of(values: Floats) -> Range:
    with np.errstate(all="ignore"):
        squares = np.einsum("...i,...i", values, values) / values.shape[-1]
        return Range(float(values.min()), float(values.max()), float(np.median(squares) ** 0.5))


def _shares(rows: Floats) -> Floats:
    """Each block's share of its row's squares, summed. So a first token counts as any other."""
    squares = np.square(rows.reshape(-1, rows.shape[-1] // BLOCK, BLOCK), dtype=float).sum(2)
    return np.asarray((squares / (squares.sum(1, keepdims=True) + 1e-30)).sum(0), np.float32)


def _turned(values: Floats, rope: Sequence[int]) -> Floats:
    """The largest that the channels get at any position, since RoPE keeps a pair's length."""
    sizes = np.abs(values)
    if rope and 0 < (dims := rope[1]) <= values.shape[-1]:
        first, second = slice(0, dims // 2, 1), slice(dims // 2, dims, 1)
        if rope[2] == _ADJACENT:
            first, second = slice(0, dims, 2), slice(1, dims, 2)
        sizes[..., first] = np.hypot(values[..., first], values[..., second])
    return sizes


def _short(number: float) -> float:
    return float(f"{number:.4g}")
