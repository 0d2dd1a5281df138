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
    shares_by_context: bool = False  # graphs share a weight only if it is the context's tensor
    merges_products: bool = False  # starting a product costs it more than copying its operands
    attends_in_layers: bool = False  # it is quickest with the cache as a linear layer's weights
    is_htp: bool = False
    soc: int = 0
    vtcm_mb: int = 8
    context_mb: int = 2048  # an NPU maps about 3.5 GB for a process, so larger models are sharded

    @staticmethod
    def of(name: str, soc: int = 0, packed: bool = True) -> "Target":
        target = _TARGETS[name]
        return replace(target, soc=soc, packs_weights=target.packs_weights and packed)

    def fills_vtcm(self, nbytes: int) -> bool:
        return self.is_htp and nbytes >= self.vtcm_mb << 20


_TARGETS = {
    target.name: target
    for target in (
        Target(
            "QNN-HTP", np.dtype(np.float16), packs_weights=True, slices_in_place=True, is_htp=True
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
