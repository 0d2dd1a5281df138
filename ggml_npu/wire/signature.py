"""A signature, which C matches graphs against. See shapes/signature.py."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import cast

from ggml_npu.wire import schema
from ggml_npu.wire.records import Bytes, read_sections, write_sections
from ggml_npu.wire.schema import RoleKind, Section, Slot, Variable

# Of a window's axes [1, heads, cells, channels], from the outermost.
Order = tuple[int, int, int, int]
_Term = tuple[int, int]  # a bit for each variable, and a factor


@dataclass(frozen=True)
class Number:
    """A sum of products of variables. What has no variable is an `int`."""

    terms: tuple[_Term, ...]

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms, *terms_of(other)])

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    def __mul__(self, other: "Size") -> "Size":
        return _sum((_both(a, b), x * y) for a, x in self.terms for b, y in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__


Size = Number | int
Values = Mapping[Number, int]
_VARIABLES = [Number(((1 << bit, 1),)) for bit in range(Variable.COUNT)]
TOKENS, STREAMS, FIRST_STREAM, OUTPUTS = _VARIABLES[: Variable.CELLS]
CELLS = _VARIABLES[Variable.CELLS : Variable.FIRST_CELL]
FIRST_CELL, PICKS, SLOTS, FIRST_SLOT, MOVED, CLEARED, CLEARED_SLOT = _VARIABLES[
    Variable.FIRST_CELL : Variable.TOKENS_AGAIN
]
SAVES, SAVED = _VARIABLES[Variable.SAVES :]
_FACTORS = [*_VARIABLES[: Variable.TOKENS_AGAIN], TOKENS, SAVES, SAVED]


def terms_of(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Number) else ((0, size),)


def value_of(size: Size, values: Values) -> int:
    if isinstance(size, int):
        return size
    return sum(
        factor * math.prod(values[_FACTORS[i]] for i in range(bits.bit_length()) if bits >> i & 1)
        for bits, factor in size.terms
    )


def _both(a: int, b: int) -> int:
    if a & b == 1 << Variable.TOKENS and not (a | b) & 1 << Variable.TOKENS_AGAIN:
        return a | b | 1 << Variable.TOKENS_AGAIN
    if a & b:
        raise OverflowError("a length is a power of another")
    return a | b


def _sum(terms: Iterable[_Term]) -> Size:
    factors: Counter[int] = Counter()
    for bits, factor in terms:
        factors[bits] += factor
    kept = tuple(sorted(term for term in factors.items() if term[1]))
    return Number(kept) if kept and kept[-1][0] else factors[0]


@dataclass(frozen=True)
class Geometry:
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    params: Mapping[int, Size] = field(default_factory=dict)
    # C reads such a tensor through its real strides, so the compiler may take it for a dense root.
    is_opaque: bool = False

    def slots(self) -> Iterator[tuple[int, Size, bool]]:
        """Each number, and whether it is ignored."""
        yield Slot.OFFSET, self.offset, self.is_opaque
        yield from ((Slot.NE + i, n, False) for i, n in enumerate(reversed(self.shape)))
        for i in range(4):
            is_idle = self.shape[3 - i] == 1 or 0 in self.shape
            yield Slot.NB + i, self.strides[3 - i], self.is_opaque or is_idle
        yield from ((Slot.PARAMS + i, n, False) for i, n in self.params.items())


@dataclass(frozen=True)
class Group:
    cells: int
    windows: tuple[int, ...]


@dataclass(frozen=True)
class Role:
    tensor: int
    kind: RoleKind
    group: int = 0
    transposed: bool = False
    order: Order = (0, 1, 2, 3)
    heads: int = 0
    channels: int = 0
    start: int = 0


@dataclass(frozen=True)
class Signature:
    """schema.py describes its parts."""

    tensor_count: int
    geometry: Mapping[int, Geometry] = field(default_factory=dict)  # the topology fixes the rest
    groups: Sequence[Group] = ()
    roles: Sequence[Role] = ()
    lanes: int = 0
    fuses: bool = False
    shortest: int = 0
    lengths: Sequence[int] = ()
    cut: int = 0

    def having(self, *kinds: RoleKind) -> list[Role]:
        return [role for role in self.roles if role.kind in kinds]

    def write(self) -> list[Bytes]:
        header = {field.name: getattr(self, field.name) for field in schema.SIGNATURE.fields}
        roles = (asdict(role) | {"order": _mirror(role.order[1:])} for role in self.roles)
        terms = [
            schema.TERM.pack(
                tensor=index, slot=slot, variables=bits, ignored=ignored, factor=factor
            )
            for index, geometry in sorted(self.geometry.items())
            for slot, size, ignored in geometry.slots()
            for bits, factor in terms_of(size)
        ]
        return write_sections(
            (Section.SIGNATURE, schema.SIGNATURE.pack(**header)),
            (Section.GROUPS, [schema.GROUP.pack(**asdict(group)) for group in self.groups]),
            (Section.ROLES, [schema.ROLE.pack(**role) for role in roles]),
            (Section.TERMS, terms),
        )

    @staticmethod
    def read(data: Bytes) -> "Signature":
        sections = dict(read_sections(data))
        header = vars(schema.SIGNATURE.unpack(sections[Section.SIGNATURE]))
        groups = [Group(**vars(it)) for it in schema.GROUP.unpack_all(sections[Section.GROUPS])]
        roles = [
            Role(**vars(it) | {"order": cast(Order, (0, *_mirror(it.order)))})
            for it in schema.ROLE.unpack_all(sections[Section.ROLES])
        ]
        header["lengths"] = tuple(filter(None, header["lengths"]))
        return Signature(**header, geometry=_read_terms(sections), groups=groups, roles=roles)


def _mirror(axes: Sequence[int]) -> list[int]:
    """Between NumPy's numbering and order of axes, and ggml's."""
    return [3 - axis for axis in reversed(axes)]


def _read_terms(sections: Mapping[int, Bytes]) -> dict[int, Geometry]:
    tensors: defaultdict[int, dict[int, Size]] = defaultdict(dict)
    opaque = set()
    for it in schema.TERM.unpack_all(sections[Section.TERMS]):
        size = Number(((it.variables, it.factor),)) if it.variables else it.factor
        tensors[it.tensor][it.slot] = tensors[it.tensor].get(it.slot, 0) + size
        if it.ignored and it.slot == Slot.OFFSET:
            opaque.add(it.tensor)
    return {
        index: Geometry(
            slots[Slot.OFFSET],
            tuple(slots[Slot.NE + i] for i in (3, 2, 1, 0)),
            tuple(slots[Slot.NB + i] for i in (3, 2, 1, 0)),
            {slot - Slot.PARAMS: size for slot, size in slots.items() if slot >= Slot.PARAMS},
            index in opaque,
        )
        for index, slots in tensors.items()
    }
