"""Lists, bounds and clears the cache folder. native/entry.c reads and writes its files."""

import contextlib
import re
import struct
import time
from dataclasses import dataclass
from pathlib import Path

from ggml_npu.errors import NpuError

BUNDLE_LABEL = "ggml-npu.bundle"
_HEADER = struct.Struct("<8sII16s16s16s128s")
_OURS = re.compile(r"[0-9a-f]{32}\.(graph|step|ops|lock|request)(\.\w{6}\.partial)?")
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float

    @property
    def is_graph(self) -> bool:
        return self.path.suffix == ".graph"

    def target(self) -> tuple[str, str]:
        """The name and the description of the device that a graph was compiled for."""
        with contextlib.suppress(OSError, struct.error), self.path.open("rb") as file:
            magic, *_, name, description = _HEADER.unpack(file.read(_HEADER.size))
            if magic == b"ggml-npu":
                return _text(name), _text(description)
        return "?", "damaged"


def entries(folder: Path) -> list[Entry]:
    """Our files and no others, from the longest unused."""
    found = []
    for path in folder.glob("*"):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # other processes share the folder
                about = path.stat()
                found.append(Entry(path, about.st_size, about.st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def is_bundle(folder: Path) -> bool:
    return (folder / BUNDLE_LABEL).exists()


def clear(folder: Path) -> list[Entry]:
    if is_bundle(folder):
        raise NpuError(f"{folder} is a bundle, not a cache. To be rid of it, delete the folder.")
    removed = entries(folder)
    for entry in removed:
        entry.path.unlink(missing_ok=True)
    return removed


def trim(folder: Path, most_bytes: int) -> None:
    """Removes what killed writers left, then the longest unused files until the rest fit."""
    present = entries(folder)
    total = sum(entry.size for entry in present)
    for entry in present:
        abandoned = time.time() - entry.last_used > _ABANDONED_AFTER_SECONDS
        too_much = total > most_bytes and entry.path.suffix != ".lock" and not is_bundle(folder)
        if abandoned if entry.path.suffix == ".partial" else too_much:
            entry.path.unlink(missing_ok=True)
            total -= entry.size


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
