"""Chooses how a stack of experts is multiplied, by the bytes that one token would read.

docs/performance.md has the estimates behind the numbers.
"""

from dataclasses import dataclass
from enum import Enum

from ggml_npu.errors import Unsupported
from ggml_npu.ir.snapshot import Node, Type, block_of
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.packing import PACKINGS

# Times, as the bytes that could be read meanwhile.
_PACKED_SLOWNESS = 1.5  # of one wide packed product, over its bytes
_GATHER = 70_000
_CROSSING = 4_500_000  # a third of 200 us, which a layer is assumed to lose by leaving the NPU
_LARGEST_EXPANDED = 32 << 20  # so that the stacks of some 30 layers fit the NPU's address space

BETTER_ON_CPU = "these experts suit the CPU better"


class Form(Enum):
    ALL = "all"  # HTP multiplies by packed weights only as constants, so it cannot pick among them
    CHOSEN = "chosen"
    CPU = "cpu"


@dataclass(frozen=True)
class Stack:
    type: Type
    count: int
    used: int  # by one token
    size: int  # of one expert, in elements

    @staticmethod
    def of(node: Node) -> "Stack":
        _, count, rows, columns = node.src(0).shape
        return Stack(node.src(0).type, count, node.shape[2], rows * columns)

    def form_on_device(self, target: Target, numerics: Numerics) -> Form:
        if not target.is_htp or numerics.bits:
            return Form.CHOSEN
        if self._expanded <= 2 * target.vtcm_mb << 20:  # HTP fetches so small an fp16 table whole
            return Form.ALL
        if not self._is_packed(target, numerics):
            return Form.CHOSEN
        chosen, all = (self._cost(form, target, numerics) for form in (Form.CHOSEN, Form.ALL))
        return Form.CHOSEN if chosen < all and self._may_expand else Form.ALL

    def check_worthwhile(self, target: Target, numerics: Numerics) -> None:
        """Refuses what the CPU does better, unless the user has named another form of weights."""
        if not target.is_htp or numerics != Numerics():
            return
        form = self.form_on_device(target, numerics)
        there, here = (self._cost(each, target, numerics) for each in (Form.CPU, form))
        if there < here or (form == Form.CHOSEN and not self._may_expand):
            raise Unsupported(
                f"{BETTER_ON_CPU}: it reads the chosen {self.used} of {self.count} as "
                f"{self.type.name}, and the NPU would read "
                + ("all of them" if form == Form.ALL else "them as fp16")
            )

    @property
    def _stored(self) -> float:
        length, size = block_of(self.type)
        return self.size * size / length

    @property
    def _expanded(self) -> int:
        return 2 * self.size * self.count

    @property
    def _may_expand(self) -> bool:
        return self._stored >= 2 * self.size or self._expanded <= _LARGEST_EXPANDED

    def _is_packed(self, target: Target, numerics: Numerics) -> bool:
        return numerics.packs_on(target) and self.type in PACKINGS

    def _cost(self, form: Form, target: Target, numerics: Numerics) -> float:
        if form == Form.CPU:
            return self.used * self._stored + _CROSSING
        if form == Form.CHOSEN:
            return self.used * (2 * self.size + _GATHER)
        if not self._is_packed(target, numerics):
            return self._expanded
        packing = PACKINGS[self.type]
        return _PACKED_SLOWNESS * self.count * self.size * (packing.bits / 8 + 2 / packing.group)
