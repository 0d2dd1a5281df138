"""What differs between QNN's devices, as data, and apart from it what the user chose."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips
from ggml_npu.wire.ranges import Ranges

EMULATOR = "NPU-Emulator"


@dataclass(frozen=True)
class Numerics:
    """GGML_NPU_WEIGHTS, and the file that GGML_NPU_RANGES names."""

    weights: str = "packed"
    ranges: Ranges | None = None
    signed_scales: bool = True  # a block's scale may be negative: see compiler/numerics.py

    @property
    def bits(self) -> int:
        """The fewest of a weight in integer arithmetic, or 0 in floating point."""
        return {"int8": 8, "int4": 4}.get(self.weights, 0)

    def packs_on(self, target: "Target") -> bool:
        """Whether lowerings give a weight as its codes and scales."""
        return self.weights in ("packed", "int4") and (target.takes_blocks or self.bits == 4)

    @staticmethod
    def chosen() -> "Numerics":
        """By this process's variable, and with no ranges."""
        return Numerics(os.environ.get("GGML_NPU_WEIGHTS", "").lower() or "packed")

    @staticmethod
    def read(weights: str, path: str, target: "Target") -> "Numerics":
        """With the ranges in this file, if the mode needs any. With no file they are empty."""
        (numerics := Numerics(weights)).check(target)
        if not numerics.bits:
            return numerics
        return Numerics(weights, Ranges.read(Path(path)) if path else Ranges())

    def check(self, target: "Target") -> None:
        """Raises `NpuError` if the target lacks this mode."""
        chip = chips.find(target.soc)
        if self.bits and not target.is_htp:
            raise NpuError(
                f"{target.name} has no {self.weights} mode. Choose the device htp or emulator, or "
                "unset GGML_NPU_WEIGHTS."
            )
        if self.bits == 4 and chip and not chip.has_four_bits:
            raise NpuError(f"{chip.name} cannot multiply 4-bit blocks. Use int8 in place of int4.")


@dataclass(frozen=True)
class Target:
    name: str
    compute_type: np.dtype[Any]
    takes_blocks: bool = False  # it multiplies by block-quantised weights as codes and scales
    has_fp16: bool = True
    has_rms_norm: bool = True
    slices_in_place: bool = False  # slicing a cache costs it less than a copy costs the host
    shares_by_context: bool = False  # graphs share a weight only if it is the context's tensor
    merges_products: bool = False  # starting a product costs it more than copying its operands
    attends_in_layers: bool = False  # it is quickest with the cache as a linear layer's weights
    is_htp: bool = False
    is_emulated: bool = False  # what is lowered for it is computed by NumPy, and not by QNN
    soc: int = 0
    vtcm_mb: int = 8

    @staticmethod
    def of(name: str, soc: int = 0, vtcm_mb: int = 8) -> "Target":
        target, chip = _TARGETS[name], chips.find(soc)
        takes_blocks = target.takes_blocks and (not chip or chip.packs_weights)
        has_fp16 = chip.has_fp16 if chip and target.is_htp else True
        return replace(
            target, soc=soc, vtcm_mb=vtcm_mb, takes_blocks=takes_blocks, has_fp16=has_fp16
        )

    def fills_vtcm(self, nbytes: int) -> bool:
        return self.is_htp and nbytes >= self.vtcm_mb << 20


_TARGETS = {
    target.name: target
    for target in (
        Target(
            "QNN-HTP", np.dtype(np.float16), takes_blocks=True, slices_in_place=True, is_htp=True
        ),
        # QNN's CPU RmsNorm adds epsilon outside the square root.
        # Its Conv2d starts sooner than its products, but keeps a copy of its filters in each graph.
        Target(
            "QNN-CPU",
            np.dtype(np.float32),
            has_rms_norm=False,
            shares_by_context=True,
            merges_products=True,
            attends_in_layers=True,
        ),
        Target("QNN-GPU", np.dtype(np.float32), has_rms_norm=False),
    )
}
_TARGETS[EMULATOR] = replace(_TARGETS["QNN-HTP"], name=EMULATOR, is_emulated=True)
