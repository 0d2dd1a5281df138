"""The chips that we know. `python -m ggml_npu.qnn.chips` prints native/base/chip_table.h."""

import re
from dataclasses import dataclass

from ggml_npu.qnn.estimate import MEGAHERTZ


@dataclass(frozen=True)
class Chip:
    id: int  # QNN's number for it
    names: tuple[str, ...]  # part numbers, of which messages use the first
    products: tuple[str, ...]  # what follows "Snapdragon"
    architecture: int
    vtcm_mb: int
    has_fp16: bool = True
    packs_weights: bool = True  # it takes blocks of codes with float scales
    domains: int = 4  # the protection domains that FastRPC opens for one process

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def has_four_bits(self) -> bool:
        """It takes integer blocks of four bits."""
        return self.architecture >= 73

    @property
    def domain_mb(self) -> int:
        """What graphs and caches may take of one protection domain. A device is reported to map
        3,506 MB, which leaves room for the tensors that pass between graphs."""
        return 3200 if self.architecture >= 75 else 3000

    @property
    def maps_far(self) -> bool:
        """It can map weights and spill-fill buffers outside a domain's 32 bits of addresses."""
        return self.architecture >= 81

    @property
    def encodings(self) -> tuple[str, ...]:
        """The kinds of weight that QNN takes for it."""
        return ("integer",) + ("fp16",) * self.has_fp16 + ("packed",) * self.packs_weights

    @property
    def costed(self) -> "Chip":
        """The chip of the nearest architecture for which Qualcomm's compiler has estimates."""
        candidates = (chip for chip in CHIPS if chip.id in MEGAHERTZ)
        return min(candidates, key=lambda chip: abs(chip.architecture - self.architecture))


_INTEGERS_ONLY = {"has_fp16": False, "packs_weights": False}

CHIPS = (
    Chip(88, ("SC8480XP", "X2E94100"), ("X2 Elite", "X2 Elite Extreme"), 81, 8),
    Chip(60, ("SC8380XP", "X1E80100"), ("X Elite", "X Plus"), 73, 8),
    Chip(37, ("SC8280X", "SC8280XP"), ("8cx Gen 3",), 68, 4, **_INTEGERS_ONLY),
    Chip(87, ("SM8850",), ("8 Elite Gen 5",), 81, 8),
    Chip(97, ("SM8845",), ("8 Gen 5",), 81, 8),
    Chip(69, ("SM8750",), ("8 Elite",), 79, 8),
    Chip(57, ("SM8650",), ("8 Gen 3",), 75, 8),
    Chip(43, ("SM8550",), ("8 Gen 2",), 73, 8),
    Chip(42, ("SM8475",), ("8+ Gen 1",), 69, 8),
    Chip(36, ("SM8450",), ("8 Gen 1",), 69, 8),
    Chip(30, ("SM8350",), ("888",), 68, 4, packs_weights=False),
    Chip(85, ("SM8735",), ("8s Gen 4",), 73, 8, **_INTEGERS_ONLY),
    Chip(68, ("SM8635",), ("8s Gen 3",), 73, 4, **_INTEGERS_ONLY),
    Chip(86, ("SM7750",), ("7 Gen 4",), 73, 4, **_INTEGERS_ONLY),
    Chip(70, ("SM7675",), ("7+ Gen 3",), 73, 4, **_INTEGERS_ONLY),
    Chip(73, ("SM7635",), ("7s Gen 3",), 73, 2, **_INTEGERS_ONLY),
    Chip(35, ("SM7325",), ("778G",), 68, 2, **_INTEGERS_ONLY),
    Chip(77, ("QCS9100", "QCS9075"), (), 73, 8),
    Chip(66, ("QCS8550",), (), 73, 8),
    Chip(82, ("QCS8300", "QCS8275"), (), 75, 8),
    Chip(93, ("QCS6490", "QCM6490"), (), 68, 2, **_INTEGERS_ONLY),
    Chip(72, ("SA8797",), (), 81, 16),
    Chip(52, ("SA8650", "SA8775P", "SA8255"), (), 73, 8),
    Chip(39, ("SA8295",), (), 68, 8, packs_weights=False),
)


def _key(name: str) -> str:
    """native/base/chips.c reduces a name in the same way."""
    return re.sub(r"[ _-]", "", name.lower()).removeprefix("snapdragon")


def _keys(chip: Chip) -> list[str]:
    return [_key(name) for name in chip.names + chip.products]


def find(name: str | int) -> Chip | None:
    """By part number, product or QNN's number, whatever the case and spacing."""
    key = _key(str(name))
    return next((chip for chip in CHIPS if key in (*_keys(chip), str(chip.id))), None)


def table() -> list[tuple[str, ...]]:
    """A heading and a row for each chip, as `devices` and docs/devices.md show them."""
    heading: tuple[str, ...] = ("Chip", "Snapdragon", "QNN id", "Architecture", "VTCM", "Weights")
    return [heading] + [
        (
            *(", ".join(chip.names), ", ".join(chip.products), str(chip.id)),
            *(f"V{chip.architecture}", f"{chip.vtcm_mb} MB", ", ".join(chip.encodings)),
        )
        for chip in CHIPS
    ]


def c_table() -> str:
    lines = ["// Written by `python -m ggml_npu.qnn.chips`. Each row is an npu_soc."]
    for chip in CHIPS:
        numbers = chip.id, chip.vtcm_mb, chip.domain_mb, chip.domains
        flags = chip.has_fp16, chip.packs_weights, chip.maps_far
        facts = ", ".join(map(str, numbers + flags)).lower()
        lines.append(f'{{"{chip.name}", " {" ".join(_keys(chip))} ", {facts}}},')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(c_table(), end="")
