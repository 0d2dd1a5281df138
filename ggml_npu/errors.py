"""The two ways in which ggml-npu says no."""

from typing import Self


class NpuError(RuntimeError):
    """A job failed. The message names the cause and the next step."""


class Unsupported(NpuError):
    """An op cannot be offloaded. The message is a reason that a user can read."""

    @classmethod
    def not_written(cls, what: str) -> Self:
        return cls(f"not written: {what}")

    @classmethod
    def hardware(cls, what: str) -> Self:
        return cls(f"the hardware cannot: {what}")
