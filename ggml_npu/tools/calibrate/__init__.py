"""Records how large a model's values get, while ggml's CPU runs it on a text or on our samples."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.projector import Projector
from ggml_npu.host.session import Session
from ggml_npu.host.weights import weights_of
from ggml_npu.tools.calibrate import passages
from ggml_npu.tools.calibrate.recorder import Recorder
from ggml_npu.wire.ranges import FOLDER, Ranges

__all__ = ["Recorder", "calibrate", "calibrate_projector", "digests_of", "kept_path"]

Progress = Callable[[str], None]


def digests_of(model: Path) -> list[str]:
    """Of all its weights, as `Ranges.weights` has them."""
    arrays = weights_of(model)
    return sorted(runtime.digest(each.ctypes.data, each.nbytes)[:8].hex() for each in arrays)


def kept_path(*about: object) -> Path:
    """Where the cache folder keeps the ranges that this release makes of these things."""
    digest = hashlib.blake2b(repr((version("ggml-npu"), about)).encode(), digest_size=16)
    return runtime.cache_folder() / FOLDER / f"{digest.hexdigest()}.json"


def calibrate(
    path: Path,
    tokens: int,
    text: str | None = None,
    progress: Progress = lambda _: None,
    poll: Callable[[], None] = lambda: None,
    resumes: bool = False,
) -> Ranges:
    """If it `resumes`, the cache folder holds what is done so far, until all is."""
    with Session(path, None, min(tokens, passages.LONGEST), "off", poll) as session:
        longest = min(_longest(session), passages.LONGEST)
        if text:
            parts = passages.of_text(session, text, tokens, longest)
        else:
            parts = passages.of_samples(session, tokens, longest)
        weights, total = digests_of(path), sum(map(len, parts))
        unfinished = _Unfinished(weights, parts) if resumes else None
        recorder = Recorder(session.ggml, unfinished.read() if unfinished else None)
        before, start = recorder.found.tokens, time.monotonic()
        progress(f"calibrating on {total:,} tokens" + f", from token {before:,} on" * bool(before))
        for _ in _read(recorder, session, parts):
            if unfinished:
                unfinished.write(recorder.found)
            done = recorder.found.tokens
            left = (time.monotonic() - start) * (total - done) / (done - before)
            progress(f"calibrating: {done:,} tokens done, {_in_words(left)} left")
        if unfinished:
            unfinished.remove()
        return replace(recorder.ranges(session.name), weights=weights)


def calibrate_projector(path: Path, model: Path, poll: Callable[[], None] = lambda: None) -> Ranges:
    """On a made-up picture or sound. The watch widens what real ones exceed."""
    with (
        Session(model, None, 1, "off", poll) as session,
        Projector(path, session.handle, False, "off", poll) as projector,
    ):
        recorder = Recorder(projector.ggml)
        for sample in projector.samples:
            with recorder.graph(1):
                projector.run([sample], recorder.visit)
        return replace(recorder.ranges(path.name), weights=digests_of(path))


def _longest(session: Session) -> int:
    with session.open() as context:
        return context.cells if context.cells and not session.embeds else session.longest_text


def _read(recorder: Recorder, session: Session, parts: passages.Passages) -> Iterator[None]:
    known = recorder.found.tokens
    for part in parts:
        if known < len(part):
            yield from recorder.read(session, part, known)
        known = max(known - len(part), 0)


def _in_words(seconds: float) -> str:
    return f"about {seconds / 60:.0f} minutes" if seconds >= 90 else f"about {seconds:.0f} s"


class _Unfinished:
    """It only saves time, so a cache folder that cannot hold it is no error."""

    def __init__(self, *about: object) -> None:
        self._path: Path | None = None
        with contextlib.suppress(NpuError):
            self._path = kept_path(*about).with_suffix(".unfinished")

    def read(self) -> Ranges | None:
        with contextlib.suppress(NpuError):
            return Ranges.read(self._path) if self._path else None
        return None

    def write(self, found: Ranges) -> None:
        with contextlib.suppress(OSError):
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                found.write(self._path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._path:
                self._path.unlink()
