"""What differs between QNN's devices, as data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Target:
    name: str
    compute_type: np.dtype[Any]
    packs_weights: bool = False  # block-quantised weights reach the device as codes and scales
    has_rms_norm: bool = True
    slices_in_place: bool = False  # slicing a cache costs it less than a copy costs the host
    is_htp: bool = False
    soc: int = 0
    vtcm_mb: int = 8

    @staticmethod
    def of(name: str, soc: int = 0, packed: bool = True) -> "Target":
        target = _TARGETS[name]
        return replace(target, soc=soc, packs_weights=target.packs_weights and packed)


_TARGETS = {
    target.name: target
    for target in (
        Target(
            "QNN-HTP", np.dtype(np.float16), packs_weights=True, slices_in_place=True, is_htp=True
        ),
        # QNN's CPU RmsNorm adds epsilon outside the square root.
        Target("QNN-CPU", np.dtype(np.float32), has_rms_norm=False),
        Target("QNN-GPU", np.dtype(np.float32), has_rms_norm=False),
    )
}
