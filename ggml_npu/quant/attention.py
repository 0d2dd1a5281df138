"""What calibration says of an attention, which then reads its cache as 8-bit codes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.frontend.forms import Cells
from ggml_npu.ir.graph import Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Type
from ggml_npu.lower.attention.heads import head_of
from ggml_npu.lower.attention.kv_attention import BY_HEAD
from ggml_npu.lower.attention.kv_windows import new_rows
from ggml_npu.quant.calibration import SILENCE, Calibration, Heads, codes_for
from ggml_npu.shapes.attention import Attention
from ggml_npu.wire.ranges import Range

_HARMLESS = 2  # times its range, to which a rare key or value may be clipped unseen
_MOST_HEADS = 128  # as in native/runtime/kv_layout.h


@dataclass(frozen=True)
class Coding:
    heads: tuple[Heads, Heads]  # of the keys, and of the values
    scores: Range  # after their scale, and before any cap
    mask: Quantization
    cap: float

    @staticmethod
    def of(calibration: Calibration, attention: Attention, scale: float) -> "Coding | None":
        """A quantised or BF16 cache keeps its type, and its attention stays in fp16."""
        if attention.keys.heads > _MOST_HEADS:
            return None
        product = attention.inner[0] if attention.inner else attention.result
        scores = calibration.scores(product)
        heads = calibration.heads(product, attention.scale, attention.masks[0].shape[3])
        is_plain = all(cache.view.type in (Type.F16, Type.F32) for cache in attention.caches)
        if not (scores and heads and is_plain):
            return None
        peak = max(scores.times(scale).peak, 0 if attention.cap else calibration.least_scores)
        scores = Range(-peak, peak)
        return Coding(heads, scores, calibration.mask, attention.cap)

    def cells(self, g: Dataflow, attention: Attention, which: int) -> Cells:
        """A QNN tensor has one scale, so each head has ports of its own."""
        cache, old, new = attention.caches[which], [], []
        shape = (1, 1, attention.masks[0].shape[3], cache.channels)
        shape_in_memory = tuple(shape[axis] for axis in BY_HEAD[which])
        heads = self.heads[which]
        for head, within in enumerate(heads.ranges):
            codes, rows = codes_for(within, 8), head_of(g, new_rows(g, cache), head)
            if heads.rows and within.peak:
                g.watch_inside(rows, heads.rows, _HARMLESS * within.peak, 1 / heads.peaks[head])
            old.append(g.ports.coded_head(cache.view, shape_in_memory, head, codes))
            new.append(g.op("Quantize", [rows], None, np.uint8, codes))
            if attention.stores:
                g.ports.coded_rows(cache.view, attention.keys.indices, head, new[-1])
        return old, new

    def expect(
        self,
        g: Dataflow,
        head: int,
        products: Sequence[Value],
        scores: Value,
        terms: Sequence[Value],
    ) -> None:
        # A hidden cell's score stops at the low end, which silences it.
        peak = self.cap or self.scores.peak
        with_hidden = Range(-peak - SILENCE, peak)
        g.expected |= dict.fromkeys(products, self.scores if self.cap else with_hidden)
        g.expected |= dict.fromkeys(terms, self.heads[1].ranges[head])
        g.expect(scores, with_hidden)
