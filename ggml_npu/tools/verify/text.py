"""Runs a text of any length on the device and on ggml's CPU in step, and then decodes on.

Each side keeps its own cache or state throughout, so errors add up as they do in use. Only one
batch of logits is held at a time.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggml_npu import runtime
from ggml_npu.host.session import BATCH, Context, Session
from ggml_npu.host.tensors import Floats
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.graphs import Phase
from ggml_npu.tools.verify.standing_in import Attempts

_ONE_AT_A_TIME = 4  # of the text's last tokens
_SHORTEST_STRETCH, _MOST_STRETCHES = 256, 16


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens. Its figures leave out those for which ggml's CPU stood in."""

    position: int
    tokens: int
    decoded: bool  # they came after the text, one at a time
    mean_kld: float
    max_kld: float


@dataclass(frozen=True)
class Logits:
    mean_kld: float
    max_kld: float
    kld_limit: float
    top_token_agreement: float
    perplexity: float
    cpu_perplexity: float
    positions: list[Stretch]
    unchecked: int  # tokens for which ggml's CPU stood in at every try
    text: list[int] = field(repr=False)
    decoded: list[int] = field(repr=False)
    by_token: Floats = field(repr=False)  # the KLD of both, or NaN where it is unchecked

    @property
    def first_wrong(self) -> Stretch | None:
        """Each stretch counts alone, or a long text would hide a fault at its end."""
        return next((each for each in self.positions if each.mean_kld > self.kld_limit), None)

    @property
    def is_wrong(self) -> bool:
        return self.first_wrong is not None

    def batches_from(self, position: int) -> list[list[int]]:
        """A batch of the text, if any is left, and the one token after it."""
        tokens = self.text + self.decoded
        end = max(position, min(position + BATCH, _prompt_length(self.text)))
        return list(filter(None, [tokens[position:end], tokens[end : end + 1]]))


class _Score(NamedTuple):
    kld: float
    agrees: float
    loss: float  # on the text's next token
    cpu_loss: float


_UNCHECKED = _Score(math.nan, math.nan, math.nan, math.nan)


def batches_of(text: list[int]) -> list[list[int]]:
    prompt = text[: _prompt_length(text)]
    batches = [prompt[start : start + BATCH] for start in range(0, len(prompt), BATCH)]
    return batches + [[token] for token in text[len(prompt) :]]


def _prompt_length(text: Sequence[int]) -> int:
    return len(text) - min(_ONE_AT_A_TIME, len(text) // 2)


def compare_text(
    on_device: Session, on_cpu: Session, text: list[int], decode: int, phase: Phase
) -> Logits:
    """The `decode` tokens after the text are drawn from the CPU's logits, so that any device gets
    the same ones."""
    name, random = runtime.start().name, np.random.default_rng(0)
    with on_device.start() as device, on_cpu.start() as cpu:
        pair = _Pair(device, cpu, on_cpu)
        for batch in batches_of(text):
            start = cpu.position
            line = f"comparing on {name} from token {start + 1:,} of {len(text):,}"
            with phase(line) if start and len(batch) > 1 else contextlib.nullcontext():
                last = pair.step(batch, text[start + 1 : start + 1 + len(batch)])
        if decode:
            with phase(f"decoding {decode:,} more on {name}"):
                for _ in range(decode):
                    last = pair.step([int(np.argmax(last + random.gumbel(size=len(last))))], [])

    kld, agrees, loss, cpu_loss = np.array(pair.scores).T
    count = len(text)
    return Logits(
        mean_kld=_mean(kld[:count]),
        max_kld=_largest(kld[:count]),
        kld_limit=judge.kld_limit(name),
        top_token_agreement=_mean(agrees[:count]),
        perplexity=_exp(_mean(loss)),
        cpu_perplexity=_exp(_mean(cpu_loss)),
        positions=_stretches(kld, 0, count, False) + _stretches(kld, count, decode, True),
        unchecked=int(np.isnan(kld).sum()),
        text=text,
        decoded=pair.tokens[count:],
        by_token=kld,
    )


class _Pair:
    def __init__(self, device: Context, cpu: Context, on_cpu: Session) -> None:
        self._device, self._cpu, self._path = device, cpu, on_cpu.path
        self._attempts = Attempts()
        self.tokens: list[int] = []
        self.scores: list[_Score] = []

    def step(self, batch: list[int], following: Sequence[int]) -> Floats:
        """Returns the CPU's logits after the last token. `following` are the right answers."""
        expected = self._cpu.decode(batch, all_outputs=True)
        judge.check_reference(expected, self._path, "logits")
        actual, is_own = self._attempts.on_device(
            lambda: self._device.decode(batch, all_outputs=True), self._go_back
        )
        self.tokens += batch
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            answer = following[index] if index < len(following) else None
            self.scores.append(_score(ours, theirs, answer) if is_own else _UNCHECKED)
        return np.array(expected[-1])

    def _go_back(self) -> None:
        self._device.truncate(len(self.tokens))
        if forgotten := self.tokens[self._device.position :]:
            self._device.decode(forgotten, all_outputs=False)


def _score(actual: Floats, expected: Floats, answer: int | None) -> _Score:
    ours, theirs = judge.log_probabilities(actual), judge.log_probabilities(expected)
    kld, agrees = judge.divergence(ours, theirs), float(actual.argmax() == expected.argmax())
    if answer is None:
        return _Score(kld, agrees, math.nan, math.nan)
    loss = -float(ours[answer]) if math.isfinite(kld) else math.inf
    return _Score(kld, agrees, loss, -float(theirs[answer]))


def _stretches(kld: Floats, start: int, count: int, decoded: bool) -> list[Stretch]:
    pieces = min(max(count // _SHORTEST_STRETCH, 1), _MOST_STRETCHES)
    return [
        Stretch(int(places[0]), len(places), decoded, _mean(kld[places]), _largest(kld[places]))
        for places in np.array_split(np.arange(start, start + count), pieces)
        if len(places)
    ]


def _mean(values: Floats) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def _largest(values: Floats) -> float:
    return float(np.fmax.reduce(values))


def _exp(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
