"""The command's standard streams. Text from a file stays text on them, whoever prints it."""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from ggml_npu.errors import NpuError

FLAGS = "GGML_NPU_FLAGS"  # the settings that the user gave as flags. native/base/notes.c reads it.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROLS_BUT_REDRAWING = re.compile(rf"(?!\r|\x1b\[A){_CONTROLS.pattern}")


def plain(text: str, controls: re.Pattern[str] = _CONTROLS) -> str:
    """With the codes that a terminal would obey spelled out."""
    return controls.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _with_flags(text: str) -> str:
    def as_given(found: re.Match[str]) -> str:
        name = found[1].lower().replace("_", "-")
        return f"--{name}" if name in os.environ.get(FLAGS, "").split() else found[0]

    return re.sub(r"GGML_NPU_([A-Z_]+)", as_given, text)


class _Guarded(io.TextIOBase):
    """It has no `buffer`, through which click would go round it."""

    def __init__(self, stream: TextIO, is_log: bool, controls: re.Pattern[str] = _CONTROLS) -> None:
        self.stream, self._is_log, self._controls = stream, is_log, controls
        if isinstance(stream, io.TextIOWrapper):
            is_unset = stream.encoding.lower() in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding="utf-8" if is_unset else None, errors="replace")

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding

    def write(self, text: str) -> int:
        self.stream.write(plain(_with_flags(text) if self._is_log else text, self._controls))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()


def guard_output() -> None:
    sys.stdout = sys.stdout and _Guarded(sys.stdout, is_log=False)
    sys.stderr = sys.stderr and _Guarded(sys.stderr, is_log=True)


def unguarded(stream: TextIO) -> TextIO:
    return stream.stream if isinstance(stream, _Guarded) else stream


def redrawing() -> contextlib.AbstractContextManager[object]:
    """Lets a library's progress bar go back over its own lines."""
    guarded = _Guarded(unguarded(sys.stderr), True, _CONTROLS_BUT_REDRAWING)
    return contextlib.redirect_stderr(guarded)


def write_answer(text: str) -> None:
    """A file or a pipe gets exactly what the model wrote."""
    stream = sys.stdout if sys.stdout.isatty() else unguarded(sys.stdout)
    stream.write(text)
    stream.flush()


def input_lines() -> Iterator[str]:
    """Of a file or a pipe, in UTF-8, 16 or 32 whatever the locale, each as soon as it is there."""
    source = sys.stdin.buffer
    assert isinstance(source, io.BufferedReader)
    try:
        yield from io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]))
    except UnicodeError:
        raise NpuError("the input is not plain text in Unicode. Save it as UTF-8.") from None
    except OSError as error:
        raise NpuError(f"cannot read the input: {error.strerror}.") from None
