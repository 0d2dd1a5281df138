"""Finds KV caches and masks from dataflow, and which of them number their cells alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ggml_npu.ir.snapshot import Node, Tensor, Type, block_of
from ggml_npu.shapes.axes import Axis, Run, Segment, axis, require
from ggml_npu.wire.signature import FIRST_STREAM, STREAMS, Number, Size

# Which source is the mask, of the ops that take one, and of those that pass one on.
_TAKES_MASK = {"FLASH_ATTN_EXT": 3, "SOFT_MAX": 1, "LIGHTNING_INDEXER": 3}
_PASSES_MASK = {"CPY": (0,), "CONT": (0,), "TOP_K_MASK": (0,), "ADD": (0, 1)}
_CELL_PADDING = 256  # hosts round the cells of a cache up to a multiple of this
_FARTHEST_MASK = 4  # ops between an input and the attention that it masks


@dataclass(frozen=True)
class Cache:
    """New rows are written to a stretch of a persistent tensor, and then views of it are read."""

    write: Node
    views: Sequence[Tensor]  # the first stands for the window
    start: int  # in bytes
    cells: int  # how many one stream can hold
    row: int  # elements of a cell
    transposed: bool
    heads: int = 1

    @property
    def view(self) -> Tensor:
        return self.views[0]

    @property
    def channels(self) -> int:
        return self.row // self.heads

    @property
    def is_listed(self) -> bool:
        """If not, its new cells are a run, which starts where the write does."""
        return self.write.op == "SET_ROWS"

    @property
    def indices(self) -> Tensor:
        """Where C puts the numbers of a chunk's cells."""
        return self.write.src(1) if self.is_listed else self.write

    @property
    def streams(self) -> int:
        return self.write.root.shape[1]

    @property
    def cell_size(self) -> int:
        block, size = block_of(self.view.type)
        return self.row // block * size

    def segment(self, cells: Number, streams: Axis) -> Segment:
        block, size = block_of(self.view.type)
        runs = [Run(self.row // block, size), Run(cells, self.cell_size)]
        if self.transposed:
            runs = [Run(cells, size), Run(self.row, self.cells * size)]
        start: Size = self.start
        if self.streams > 1:
            start += FIRST_STREAM * (self.cells * self.cell_size)
            runs += [Run(STREAMS, self.cells * self.cell_size)] * (streams == axis(STREAMS))
        return Segment(start, runs)


@dataclass
class Group:
    """With no cache, its masks go with keys and values that are inputs, or are made of one."""

    masks: list[Tensor] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    unmasked: tuple[int, int] | None = None  # with no mask either: its cells, and the most of them


def _operands(node: Node) -> list[Tensor]:
    """Without the one that it writes to."""
    return [
        s
        for s in node.sources[: 1 if node.op == "CPY" else 2 if node.op == "SET_ROWS" else None]
        if s
    ]


def find_caches(nodes: Sequence[Node], states: set[Tensor]) -> list[Cache]:
    """A tensor that is written and not read again is none."""
    uses: defaultdict[Tensor, list[tuple[Node, list[Tensor]]]] = defaultdict(list)
    read_early = set()
    for node in nodes:
        for source in _operands(node):
            if source.root in uses:
                uses[source.root][-1][1].append(source)
            else:
                read_early.add(source.root)
        if node.root.persistent and not node.root.op and node.root not in states:
            uses[node.root].append((node, []))
    caches: list[Cache] = []
    for root, writes in uses.items():
        require(root not in read_early, "a cache is read before it is written")
        if any(views for _, views in writes):
            require(all(views for _, views in writes), "a cache is written twice")
            caches += (
                _listed(root, writes) if writes[0][0].op == "SET_ROWS" else _runs(root, writes)
            )
    return sorted(caches, key=lambda cache: cache.write.index)


def _listed(root: Tensor, writes: Sequence[tuple[Node, list[Tensor]]]) -> Iterator[Cache]:
    require(len(writes) == 1, "a cache is written twice")
    (write, views), (_, _, cells, row) = writes[0], root.shape
    require(not write.src(1).op and not write.src(1).view_of, "a cache's cells are computed")
    transposed = write.shape[3] != row
    shape = (1, 1, root.size, 1) if transposed else (1, 1, root.size // row, row)
    require((write.shape, write.offset, write.extent) == (shape, 0, root.extent), "a partial write")
    cache = Cache(write, list(dict.fromkeys(views)), 0, cells, row, transposed)
    require(root.extent == cache.streams * cells * cache.cell_size, "a cache has gaps")
    yield cache


def _runs(root: Tensor, writes: Sequence[tuple[Node, list[Tensor]]]) -> Iterator[Cache]:
    """Several layers' caches lie one after another, as in whisper.cpp."""
    starts = [views[0].offset for _, views in writes]
    for (write, views), start, end in zip(writes, starts, [*starts[1:], root.extent], strict=True):
        require(write.op == "CPY" and root.size == root.shape[3], "it writes to memory in place")
        block, size = block_of(root.type)
        transposed = write.shape[2] > 1
        row = write.shape[2] if transposed else write.src(0).shape[3]
        cells, rest = divmod(end - start, row // block * size)
        require(cells > 0 and not rest, "a cache has gaps")
        yield Cache(write, list(dict.fromkeys(views)), start, cells, row, transposed)


def masks_of(node: Node) -> Iterator[Tensor]:
    """The inputs that hide cells from this node."""

    def follow(mask: Tensor, depth: int) -> Iterator[Tensor]:
        root = mask.root
        if not (root.op or root.constant or root.persistent):
            yield from [root] * (root.type in (Type.F16, Type.F32) and root.shape[1] == 1)
        for position in _PASSES_MASK.get(root.op, ()) if depth else ():
            yield from follow(root.src(position), depth - 1)

    if node.op in _TAKES_MASK and (mask := node.sources[_TAKES_MASK[node.op]]):
        yield from follow(mask, _FARTHEST_MASK)


def find_groups(nodes: Sequence[Node], caches: Sequence[Cache]) -> list[Group]:
    """Whatever meets on the way from a cache or a mask to a sum over cells is of one group."""
    masks = list(dict.fromkeys(mask for node in nodes for mask in masks_of(node)))
    leaders: dict[Tensor, Tensor] = {}

    def leader(member: Tensor) -> Tensor:
        while member in leaders:
            member = leaders[member]
        return member

    carried = {mask: mask for mask in masks}
    carried |= {view: cache.indices for cache in caches for view in cache.views}
    for node in nodes:
        met = [
            it
            for source in _operands(node)
            if (it := carried.get(source) or carried.get(source.root))
        ]
        for other in met[1:]:
            if leader(other) is not leader(met[0]):
                leaders[leader(other)] = leader(met[0])
        if met and node.op != "FLASH_ATTN_EXT" and not (node.op == "MUL_MAT" and len(met) == 2):
            carried[node.root] = met[0]

    groups: defaultdict[Tensor, Group] = defaultdict(Group)
    for mask in masks:
        groups[leader(mask)].masks.append(mask)
    for cache in caches:
        require(leader(cache.indices) in groups, "a cache is read with no mask")
        groups[leader(cache.indices)].caches.append(cache)
    return list(groups.values())


def find_unmasked_group(nodes: Sequence[Node]) -> Group | None:
    """Keys that an encoder has stored, as in whisper.cpp, if they leave room for more.

    Keys that fill their tensor are read faster as they are, with no mask and no padding.
    """
    keys = {
        key
        for node in nodes
        if (key := _unmasked_keys(node)) and key.root.persistent and not key.root.kept
    }
    if len({(key.root, key.shape[2]) for key in keys}) != 1 or not all(key.size for key in keys):
        return None
    first = next(iter(keys))
    cells = first.shape[2]
    most = first.root.size * cells // sum(key.size for key in keys)
    return Group(unmasked=(cells, most)) if most - cells >= _CELL_PADDING else None


def _unmasked_keys(node: Node) -> Tensor | None:
    if node.op == "FLASH_ATTN_EXT" and not node.sources[3]:
        return node.src(1)
    if node.op == "SOFT_MAX" and not node.sources[1] and node.src(0).op == "MUL_MAT":
        return node.src(0).src(0)
    return None
