"""What integer arithmetic keeps wider than was asked, and which values outgrow their ranges."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.host.session import Session
from ggml_npu.host.tensors import Ggml, Tensor, Usage
from ggml_npu.quant.calibration import CACHE_HEADROOM, covered, with_headroom
from ggml_npu.tools.calibrate import Recorder
from ggml_npu.tools.survey import layer_in
from ggml_npu.wire.ranges import Ranges
from ggml_npu.wire.schema import Width

_OF_NODES = {
    Width.SCALED_ROWS: ("16 bits, scaled by token", "a few tokens are far louder than the rest"),
    Width.SENSITIVE: ("fp16", "a few huge values would leave the others only some 16-bit steps"),
    Width.NO_INTEGER_FORM: ("fp16", "it has no integer form, or its operands are in fp16"),
}


@dataclass(frozen=True)
class Wider:
    """Matrices of one of ggml's types, or nodes of one op."""

    kind: str
    width: str
    reason: str
    names: list[str]


class Widths:
    """Hears what the compiler makes of each tensor."""

    def __init__(self, ggml: Ggml, bits: int) -> None:
        self._ggml, self._bits = ggml, bits
        self._wider: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        self.of_weights: dict[int, Width] = {}  # by address

    @contextmanager
    def listening(self) -> Iterator[None]:
        with runtime.watch_widths(self._hear):
            yield

    @property
    def wider(self) -> list[Wider]:
        return [Wider(*about, names) for about, names in self._wider.items()]

    def _hear(self, address: int, width: Width) -> None:
        ggml, tensor = self._ggml, Tensor.from_address(address)
        if width in _OF_NODES:
            self._wider[ggml.op(tensor), *_OF_NODES[width]].append(tensor.name)
        elif ggml.usage(tensor) == Usage.WEIGHTS:
            self.of_weights[address] = width
            if width == Width.EIGHT_BITS and self._bits == 4:
                kind = ggml.traits(tensor.type).name.decode().upper()
                reason = "only a plain matrix in 4-bit blocks of 32 keeps its codes"
                self._wider[kind, "int8", reason].append(tensor.name)


@dataclass(frozen=True)
class Stray:
    """Of the `count` values of a layer that left their ranges, the one that went furthest."""

    layer: int | None
    count: int
    name: str
    peak: float
    limit: float  # that end of its range, with the headroom that the compiler adds


def find_strays(on_cpu: Session, tokens: Sequence[int]) -> list[Stray]:
    """The session's weights must not have been expanded, since they are known by their bytes."""
    if not (path := os.environ.get("GGML_NPU_RANGES")):
        return []
    ranges, recorder = Ranges.read(Path(path)), Recorder(on_cpu.ggml)
    recorder.run(on_cpu, tokens)
    seen, layer = recorder.ranges(on_cpu.name), None
    pairs = {
        key: list(zip(each[:2], covered(with_headroom(ranges.values[key]))[:2], strict=True))
        for key, each in seen.values.items()
        if key in ranges.values and key not in ranges.bounds
    } | {
        key: list(zip(peaks, (CACHE_HEADROOM * n or 1 for n in ranges.caches[key]), strict=True))
        for key, peaks in seen.caches.items()
        if key in ranges.caches
    }
    found: defaultdict[int | None, list[tuple[str, float, float]]] = defaultdict(list)
    for key, each in pairs.items():
        name = recorder.names[key]
        if name.startswith("result_") or layer_in(name) is not None:
            layer = layer_in(name)  # a node with no name of its own is in the last one's layer
        found[layer] += [(name, peak, limit) for peak, limit in each if peak / limit > 1]
    return [
        Stray(layer, len(strays), *max(strays, key=lambda each: each[1] / each[2]))
        for layer, strays in found.items()
        if strays
    ]
