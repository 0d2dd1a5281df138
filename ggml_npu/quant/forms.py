"""The forms that the user's mode, and any calibration, give to weights, tables and caches."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ggml_npu.frontend import constants
from ggml_npu.frontend.forms import Forms
from ggml_npu.frontend.layout import Layout
from ggml_npu.ir.graph import Array, Blocks, Deferred, Load, Value, derive
from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Node, Tensor, Type, block_of
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.attention import Coding
from ggml_npu.quant.calibration import Calibration, codes_for
from ggml_npu.quant.expert_forms import Form, Stack
from ggml_npu.quant.packing import PACKINGS
from ggml_npu.shapes.attention import Attention
from ggml_npu.wire.ranges import Range


@dataclass(frozen=True)
class _Unpacked(Deferred):
    """A weight's codes (0), or its scales and offsets (1)."""

    blocks: Load
    type: Type
    part: int

    def __call__(self) -> Array:
        return _unpack(self.blocks, self.type)[self.part]

    def __str__(self) -> str:
        return f"unpack({self.blocks}, {self.type.name})[{self.part}]"


@lru_cache(1)  # the two parts are loaded one after the other
def _unpack(blocks: Load, type: Type) -> tuple[Array, Array]:
    return PACKINGS[type].unpack(blocks())


@dataclass(frozen=True)
class ChosenForms(Forms):
    target: Target
    numerics: Numerics
    calibration: Calibration | None = None

    def range_of(self, tensor: Tensor) -> Range | None:
        return self.calibration.of(tensor) if self.calibration else None

    def is_packed(self, tensor: Tensor) -> bool:
        packs = self.numerics.packs_on(self.target)
        return packs and tensor.root.constant and tensor.type in PACKINGS

    def packed(self, g: Builder, matrix: Tensor) -> Value:
        shape = (matrix.size // matrix.shape[3], matrix.shape[3])
        packing, source = PACKINGS[matrix.type], constants.blocks(matrix)
        codes = derive(np.reshape, [_Unpacked(source, matrix.type, 0)], shape)
        offsets = packing.split(np.zeros((1, block_of(matrix.type)[1]), np.uint8))[2]
        pairs = _Unpacked(source, matrix.type, 1)
        blocks = Blocks(packing.bits, packing.group, pairs, has_offsets=offsets is not None)
        if self.calibration:
            blocks = replace(blocks, energies=self.calibration.energies(matrix))
        value = g.static(shape, np.int8, codes, blocks)
        return g.shared(("packed", matrix.root, Layout.of(matrix)), value)

    def multiplies_all_experts(self, node: Node) -> bool:
        return Stack.of(node).form_on_device(self.target, self.numerics) == Form.ALL

    @property
    def expert_size(self) -> int:
        return 1 if self.numerics.bits else 2

    def table_quantization(self, node: Node, peak: float) -> Quantization | None:
        return codes_for(Range(-peak, peak)) if self.range_of(node) else None

    def attention(self, attention: Attention, scale: float) -> Coding | None:
        return Coding.of(self.calibration, attention, scale) if self.calibration else None
