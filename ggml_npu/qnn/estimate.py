"""What Qualcomm's compiler expects a graph to cost. It says so only for some SoCs."""

from collections.abc import Mapping
from dataclasses import dataclass

# The clocks behind QAIRT 2.51's microseconds, for earlier releases that give only cycles.
MEGAHERTZ = {72: 1710, 52: 1500}
_CYCLES, _INPUT, _SPILL, _OUTPUT, _UNCOSTED, _MICROSECONDS = 2006, 2011, 2013, 2016, 2017, 2019


@dataclass(frozen=True)
class Estimate:
    us: int = 0
    cycles: int = 0
    bytes_read: int = 0
    bytes_spilled: int = 0
    bytes_written: int = 0
    uncosted_ops: int = 0  # these add nothing to the cycles, which are therefore a lower bound

    @staticmethod
    def of(events: Mapping[int, int], soc: int) -> "Estimate":
        """From the profile of a graph's finalisation."""
        counts = [events.get(kind, 0) for kind in (_CYCLES, _INPUT, _SPILL, _OUTPUT, _UNCOSTED)]
        return Estimate(events.get(_MICROSECONDS) or round(counts[0] / MEGAHERTZ[soc]), *counts)
