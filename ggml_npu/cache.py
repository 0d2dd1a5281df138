"""Lists, bounds and clears the cache folder. native/cache reads and writes its files."""

import contextlib
import mmap
import os
import re
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ggml_npu.errors import NpuError
from ggml_npu.wire import schema
from ggml_npu.wire.records import read_sections, text_of
from ggml_npu.wire.schema import Section

BUNDLE_LABEL = schema.LABEL_FILE
_OURS = re.compile(rf"[0-9a-f]{{32}}\.({'|'.join(schema.SUFFIXES.values())})(\.\w{{6}}\.partial)?")
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class About:
    """Whom a plan or a graph was made for."""

    device: str
    description: str
    model: str = ""  # its file, if the host had mapped one
    shapes: str = ""
    weight: tuple[bytes, int] = (b"", 0)  # the digest and the size of the model's largest
    why_static: str = ""


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float

    def holds(self, kind: str) -> bool:
        """`kind` is a key of `schema.SUFFIXES`."""
        return self.path.suffix == f".{schema.SUFFIXES[kind]}"

    @property
    def is_graph(self) -> bool:
        return self.holds("SHARD")

    def about(self) -> About:
        with (
            contextlib.suppress(OSError, ValueError, struct.error),
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            header = schema.FILE.unpack(data[: schema.FILE.size])
            sections = _small_sections(data)
            model = schema.MODEL.unpack(sections.get(Section.MODEL, bytes(schema.MODEL.size)))
            if header.magic == schema.MAGIC.encode():
                return About(
                    text_of(header.device),
                    text_of(header.description),
                    os.fsdecode(model.path.partition(b"\0")[0]),
                    text_of(sections.get(Section.TITLE, b"")),
                    (model.digest, model.size),
                    text_of(sections.get(Section.WHY_STATIC, b"")),
                )
        return About("?", "damaged")


def _small_sections(data: mmap.mmap) -> dict[int, bytes]:
    sections = read_sections(memoryview(data)[schema.FILE.size :])
    wanted = (Section.MODEL, Section.TITLE, Section.WHY_STATIC)
    return {tag: bytes(part) for tag, part in sections if tag in wanted}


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


def clear(folder: Path, is_chosen: Callable[[Entry], bool] = lambda _: True) -> list[Entry]:
    if is_bundle(folder):
        raise NpuError(f"{folder} is a bundle, not a cache. To be rid of it, delete the folder.")
    removed = list(filter(is_chosen, entries(folder)))
    for entry in removed:
        entry.path.unlink(missing_ok=True)
    return removed


def trim(folder: Path, most_bytes: int) -> None:
    """Removes what killed writers left, then the longest unused files until the rest fit."""
    present = entries(folder)
    total = sum(entry.size for entry in present)
    for entry in present:
        abandoned = time.time() - entry.last_used > _ABANDONED_AFTER_SECONDS
        too_much = total > most_bytes and not entry.holds("LOCK") and not is_bundle(folder)
        if abandoned if entry.path.suffix == ".partial" else too_much:
            entry.path.unlink(missing_ok=True)
            total -= entry.size
