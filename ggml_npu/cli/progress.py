"""Shows that a graph is compiling, and lets Ctrl-C stop it."""

import contextlib
import signal
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ggml_npu import runtime
from ggml_npu.errors import NpuError


class _Display:
    def __init__(self) -> None:
        self.interrupted = False
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bar: Progress | None = None

    def update(self, stage: str | None, _seconds: float) -> bool:
        if stage and not self._bar:
            columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
            terminal = self._console.is_terminal
            self._bar = Progress(
                *columns, console=self._console, transient=True, disable=not terminal
            )
            self._bar.add_task(stage, total=None)
            if terminal and runtime.stats()["dispatches"]:
                self._console.line()  # or the bar would erase a line of text
            self._bar.start()
            if not terminal:
                self._console.print(f"ggml-npu: {stage}")
        elif not stage and self._bar:
            self._bar.stop()
            self._bar = None
        return self.interrupted

    def interrupt(self, *_: object) -> None:
        # An exception raised here during a compilation would be lost in a ctypes callback.
        self.interrupted = True
        if not self._bar:
            raise KeyboardInterrupt


@contextlib.contextmanager
def compile_progress() -> Iterator[None]:
    display = _Display()
    previous = signal.signal(signal.SIGINT, display.interrupt)
    try:
        with runtime.watch_compiler(display.update):
            yield
    except NpuError:
        if display.interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
