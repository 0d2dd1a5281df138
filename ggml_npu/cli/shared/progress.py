"""Shows that a graph is compiling, and lets Ctrl-C stop it."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ggml_npu import runtime
from ggml_npu.cli.shared.terminal import plain, unguarded
from ggml_npu.errors import NpuError


class Display:
    def __init__(self, is_polled: bool) -> None:
        self._is_polled = is_polled
        self.interrupted = False
        self._console = Console(
            file=unguarded(sys.stderr), highlight=False, markup=False, soft_wrap=True
        )
        self._bar: Progress | None = None
        self._stage: str | None = None
        self._in_phase = False

    def update(self, stage: str | None, _seconds: float) -> bool:
        if not self._in_phase:
            self.tell(stage)
        return self.interrupted

    @contextlib.contextmanager
    def phase(self, text: str) -> Iterator[None]:
        """One line for a part of a job, however many graphs that compiles."""
        self.tell(text)
        self._in_phase = True
        runtime.library().npu_set_quiet(True)
        try:
            yield
        finally:
            runtime.library().npu_set_quiet(False)
            self._in_phase = False
            self.tell(None)

    def tell(self, stage: str | None) -> None:
        stage = stage and plain(stage)
        is_new, self._stage = stage != self._stage, stage
        if stage and not self._bar:
            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TimeElapsedColumn(),
            )
            terminal = self._console.is_terminal
            self._bar = Progress(
                *columns,
                console=self._console,
                transient=True,
                disable=not terminal,
                redirect_stdout=False,  # rich would pass on the styles in what is printed
                redirect_stderr=False,
            )
            self._bar.add_task(stage, total=None)
            if terminal and runtime.stats()["dispatches"] and not self._is_polled:
                self._console.line()  # or the bar would erase a line of text
            self._bar.start()
        if stage and is_new and self._bar:
            self._bar.update(self._bar.task_ids[0], description=stage)
            if not self._console.is_terminal:
                self._console.print(f"ggml-npu: {stage}")
        elif not stage and self._bar:
            self._bar.stop()
            self._bar = None

    def poll(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt

    def interrupt(self, *_: object) -> None:
        # An exception raised here during a compilation would be lost in a ctypes callback.
        self.interrupted = True
        if not self._bar and not self._is_polled:
            raise KeyboardInterrupt


@contextlib.contextmanager
def compile_progress(is_polled: bool = False) -> Iterator[Display]:
    """A job that ggml keeps calling back `is_polled`: only `poll` raises for a Ctrl-C."""
    display = Display(is_polled)
    previous = signal.signal(signal.SIGINT, display.interrupt)
    try:
        with runtime.watch_compiler(display.update):
            yield display
        display.poll()
    except NpuError:
        if display.interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
