"""The list of a bundle's files, by which `doctor` finds one that is damaged or missing.

Most of them carry a checksum. The support cache has none, so its digest is kept here. A run
never reads this list, and bundles from before it have none.
"""

import hashlib
import json
import os
from pathlib import Path

from ggml_npu import cache, runtime
from ggml_npu.errors import NpuError
from ggml_npu.wire.schema import SUFFIXES

NAME, _VERSION = "ggml-npu.files", 1
_WITH_CHECKSUM = tuple(
    f".{SUFFIXES[kind]}" for kind in ("SHARD", "PLAN", "SIGNATURE", "PACKAGES", "LEARNED")
)
_SUPPORT_CACHE, _SUPPORT_RECORD_SIZE = f".{SUFFIXES['SUPPORT']}", 16


def write(bundle: Path) -> None:
    files = {
        entry.path.name: {"size": entry.size, "sha256": _digest(entry.path, entry.size)}
        for entry in cache.entries(bundle)
        if entry.path.suffix in (*_WITH_CHECKSUM, _SUPPORT_CACHE)
    }
    (bundle / NAME).write_text(json.dumps({"version": _VERSION, "files": files}, indent=1) + "\n")


def check_checksums(folder: Path) -> None:
    """Of a bundle or a cache. Raises `NpuError` for the first file that is damaged."""
    label = folder.glob(cache.BUNDLE_LABEL)
    others = (entry.path for entry in cache.entries(folder) if entry.path.suffix in _WITH_CHECKSUM)
    for path in (*label, *others):
        runtime.check(runtime.library().npu_check_entry(os.fsencode(path)))


def check(bundle: Path) -> None:
    """Raises `NpuError` for the first file that is damaged or missing."""
    check_checksums(bundle)
    for entry in cache.entries(bundle):
        if entry.path.suffix == _SUPPORT_CACHE and entry.size % _SUPPORT_RECORD_SIZE:
            raise NpuError(f"{entry.path} is damaged")
    for name, (size, digest) in _read(bundle / NAME).items():
        if not (path := bundle / name).is_file():
            raise NpuError(f"{path} is missing")
        if _digest(path, size) != digest:
            raise NpuError(f"{path} is damaged")


def _read(path: Path) -> dict[str, tuple[int, str | None]]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != _VERSION:
            raise NpuError(f"{path} is damaged, or from a newer ggml-npu")
        return {name: (int(it["size"]), it["sha256"]) for name, it in content["files"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise NpuError(f"{path} is damaged") from None


def _digest(path: Path, size: int) -> str | None:
    """Of the support cache's first bytes: a `compile` that was interrupted may have added more."""
    if path.suffix != _SUPPORT_CACHE:
        return None
    try:
        return hashlib.sha256(path.read_bytes()[:size]).hexdigest()
    except OSError as error:
        raise NpuError(f"cannot read {path}: {error.strerror}") from None
