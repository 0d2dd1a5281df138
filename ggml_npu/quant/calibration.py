"""What a file of ranges says of one graph, with room for text that it has not seen."""

from collections.abc import Sequence

from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.quant.keys import digest_of, find_keys, key
from ggml_npu.quant.weights import BLOCK
from ggml_npu.wire.ranges import Range, Ranges

HEADROOM, CACHE_HEADROOM = 1.5, 1.15
# Steps of 16-bit codes, as shares of a typical value. Beyond the first, a range is fitted closely
# and a sum is carried in two parts. Beyond the next a sum stays in fp16, and beyond the last all.
COARSE, TOO_COARSE_FOR_SUMS, TOO_COARSE = 1 / 64, 1 / 4, 1
_LESSER_SIDE = 1 / 8  # the least room on either side of zero, as a share of the peak
_SMALLEST = 1e-12
SILENCE = 24  # so far below another score, a cell has no weight that 16 bits can show
_FEWEST_NODES_OF_A_MODEL = 12


def covered(within: Range) -> Range:
    """What its codes reach. A model's few huge values have one sign, which halves a coarse step."""
    peak = max(within.peak, _SMALLEST)
    least = peak * _LESSER_SIDE if peak / 2**15 > within.typical * COARSE > 0 else peak
    return Range(min(within.low, -least), max(within.high, least), within.typical)


def codes_for(within: Range, bits: int = 16) -> Quantization:
    """Unsigned codes. For a range that is even about zero, zero is the middle one."""
    low, high, _ = covered(within)
    step = (high - low) / (2**bits - 2)
    return Quantization(step, round(low / step) - 1)


def coarseness(within: Range) -> float:
    """A step of its codes, as a share of a typical value."""
    low, high, typical = covered(within)
    return (high - low) / 2**16 / typical if typical else 0


def with_headroom(seen: Range) -> Range:
    return seen.times(HEADROOM)._replace(typical=seen.typical)


class Calibration:
    def __init__(self, ranges: Ranges, nodes: Sequence[Node]) -> None:
        self.ranges, self._keys = ranges, find_keys(nodes)
        if len(nodes) >= _FEWEST_NODES_OF_A_MODEL and self._keys.matrices - set(ranges.matrices):
            raise ranges.misfit()
        known = (ranges.values.get(each) for each in self._keys.scores.values())
        peak = max((each.peak for each in known if each), default=0) * HEADROOM
        # One mask serves every layer. It takes the highest score to below the lowest.
        self.mask = Quantization(2 * (peak + SILENCE) / 65535, -65535)

    @staticmethod
    def of_split(ranges: Ranges, nodes: Sequence[Node]) -> "Calibration | None":
        """None for what runs beside a model, as a projector does. It stays in floating point."""
        matrices = find_keys(nodes).matrices
        has_cache = any(node.root.persistent for node in nodes)
        is_beside = matrices and not has_cache and matrices.isdisjoint(ranges.matrices)
        return None if is_beside else Calibration(ranges, nodes)

    def of(self, tensor: Tensor) -> Range | None:
        return next(filter(None, map(self._roomy, self._keys.of.get(tensor, ()))), None)

    def scores(self, product: Node) -> Range | None:
        """Of queries times keys, before any scale."""
        return self._roomy(self._keys.scores.get(product, ""))

    def heads(self, product: Node, which: int) -> list[Range]:
        """The range of each head in that attention's keys (0) or values (1)."""
        peaks = self.ranges.caches.get(key(self._keys.scores.get(product), which), ())
        return [Range(-peak, peak).times(CACHE_HEADROOM) for peak in peaks]

    def energies(self, matrix: Tensor) -> tuple[float, ...]:
        found = self.ranges.energies.get(digest_of(matrix), ())
        return tuple(found) if len(found) * BLOCK == matrix.shape[3] else ()

    def _roomy(self, name: str) -> Range | None:
        seen = self.ranges.values.get(name)
        return seen and with_headroom(seen)
