"""A recurrent state while a run's tokens change it."""

from typing import NamedTuple

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.frontend.marks import Change
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.qnn.ops import above, exp, where
from ggml_npu.wire.schema import WATCH_LIMIT

TURN = (0, 1, 3, 2)
_LIFT = 6  # a slow change of a small state would otherwise be among fp16's subnormal numbers
_NEAR_ZERO = 1 / 16


class Decay(NamedTuple):
    kept: Value
    lost: Value  # `kept` less 1, with the digits that fp16 lacks so near to 1

    @staticmethod
    def of_gate(g: Dataflow, gate: Value) -> "Decay":
        """A gate is the logarithm of a decay."""
        kept = exp(g, gate)
        series = g.mul(gate, g.add(g.mul(gate, 0.5), 1.0))
        is_far = above(g, g.op("ElementWiseAbs", [gate]), _NEAR_ZERO)
        return Decay(kept, where(g, is_far, g.sub(kept, 1.0), series))

    @staticmethod
    def of_factor(g: Dataflow, kept: Value) -> "Decay":
        return Decay(kept, g.sub(kept, 1.0))


class Memory:
    """In fp16 it adds up the changes apart from the old state, so that small ones are not lost.

    A recurrence is linear in its state and its values. They go in `lifted`, and so do its outputs.
    """

    def __init__(self, g: Dataflow, node: Node, old: Value) -> None:
        self._g, self._node, self._old = g, node, old
        self._keeps_changes = g.target.compute_type == np.float16
        has_room = max(node.seen.peak, node.seen.inner) * 2**_LIFT < WATCH_LIMIT / 4
        self._lift = _LIFT if self._keeps_changes and has_room else 0
        self._is_turned = False
        self._change: Value | None = None
        self._start = self.state = self.lifted(old)

    def lifted(self, x: Value) -> Value:
        return self._g.mul(x, 2.0**self._lift)

    def lowered(self, x: Value) -> Value:
        watched = self._g.watch_inside(x, self._node, WATCH_LIMIT, 2.0**-self._lift)
        return self._g.mul(watched, 2.0**-self._lift)

    def turn(self, is_turned: bool) -> None:
        """Swaps the state's last two axes, or swaps them back."""
        if is_turned != self._is_turned:
            g = self._g
            self._start, self.state = g.permute(self._start, TURN), g.permute(self.state, TURN)
            self._change = self._change and g.permute(self._change, TURN)
            self._is_turned = is_turned

    def advance(self, decay: Decay, added: Value) -> None:
        g = self._g
        if not self._keeps_changes:
            self.state = g.add(g.mul(self.state, decay.kept), added)
            return
        step = g.add(g.mul(self.state, decay.lost), added)
        self._change = g.add(self._change, step) if self._change else step
        self.state = g.add(self._start, self._change)

    def snapshot(self) -> Value:
        """The state as ggml has it."""
        g, order = self._g, TURN if self._is_turned else (0, 1, 2, 3)
        state = g.permute(self.lowered(self.state), order)
        if self._change:
            change = Change(self._old, g.permute(self._change, order), self._lift)
            g.marks.changes[g.unreshaped(state)] = change
        return state
