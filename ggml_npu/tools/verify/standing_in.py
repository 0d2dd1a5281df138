"""Tells the device's own results from those of ggml's CPU, which stands in where it fails."""

from collections.abc import Callable
from typing import TypeVar

from ggml_npu import runtime

T = TypeVar("T")

_TRIES = 3  # the plugin learns from an overflow, so the next try may be the device's own


def cpu_splits() -> int:
    return runtime.stats()["cpu_splits"]


class Attempts:
    """Repeats a computation for as long as there is hope that the device will do it alone."""

    def __init__(self) -> None:
        self._tries = _TRIES

    def on_device(
        self, compute: Callable[[], T], undo: Callable[[], None] = lambda: None
    ) -> tuple[T, bool]:
        """The last result, and whether the device computed all of it."""
        for attempt in range(self._tries):
            if attempt:
                undo()
            before = cpu_splits()
            result = compute()
            if cpu_splits() == before:
                return result, True
        self._tries = 1
        return result, False
