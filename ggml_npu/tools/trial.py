"""Times a model's last layers in one mode, or on ggml's CPU. `tune` runs it as a child.

A process has one set of settings, and a driver may crash it.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.chat import Chat
from ggml_npu.host.llama import Offload, bindings
from ggml_npu.host.session import BATCH, Context, Session
from ggml_npu.qnn import chips
from ggml_npu.tools.estimate import compile_for, cost_of
from ggml_npu.tools.survey import Surveyor
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.compare import TEXT

PROMPT = 128
_COMPARED = 32  # tokens, which is what the simulator can afford
_RUNS = {1: 16, PROMPT: 3}  # by the tokens of a step. The first is not timed.
_HEAD = (r"^(output|token_embd)\.weight$",)


@dataclass(frozen=True)
class Job:
    model: str
    layers: int
    context: int
    reference: str  # a file for the logits that the modes are compared with
    chip: int  # to estimate for, or 0 to measure
    other_layers: int = 0


@dataclass(frozen=True)
class Result:
    token_us: int
    prompt_us: int
    kld: float
    uncosted_ops: int = 0
    splits: int = 0  # of a token. Between them, ggml's CPU works.


@dataclass(frozen=True)
class Baseline:
    name: str
    layers: int  # in the whole model
    has_experts: bool
    cpu_kld: float


class _AsStored(Offload):
    def apply(self, model_params: Any) -> Any:
        model_params.use_extra_bufts = False
        return super().apply(model_params)


def baseline(job: Job) -> Baseline:
    """Also writes the reference: the logits with the tried layers expanded to F32."""
    bindings()  # the survey asks the device about each node
    with Session(Path(job.model), None, job.context, "on", lambda: None) as session:
        if session.embeds:
            raise NpuError(f"{job.model} gives no logits, which tune compares. Use verify.")
        nodes, words = Surveyor().survey(session, [0]).nodes, _words(session)
        count = 1 + max((node.layer or 0 for node in nodes), default=0)
        plain = session.run([words])
        tried = [n for n in nodes if n.layer is not None and n.layer >= count - job.layers]
        session.expand({weight.address for node in tried for weight in node.weights})
        reference, name = session.run([words]), session.name
    np.save(job.reference, reference)
    kld = float(judge.divergences(plain, reference).mean())
    return Baseline(name, count, any(node.op == "MUL_MAT_ID" for node in nodes), kld)


def on_cpu(job: Job, repacks: bool) -> Result:
    """As many layers stay on the CPU, and the plugin takes the others and returns at once."""
    rest = (Offload if repacks else _AsStored)(job.other_layers + 1)
    times = []
    with runtime.in_mode(runtime.Mode.SKIP):
        for tokens, runs in _RUNS.items():
            with contextlib.closing(Chat(Path(job.model), 2 * job.context, offload=rest)) as chat:
                starts = range(job.context - runs * tokens, job.context, tokens)
                chat.feed(0, starts[0])
                times.append(_median([_elapsed(partial(chat.feed, at, tokens)) for at in starts]))
    return Result(times[0], times[1], kld=0)  # the baseline has that


def on_device(job: Job) -> Result:
    if chip := chips.find(job.chip):
        compile_for(chip)
    offload = Offload(job.layers + 1, _HEAD)  # llama.cpp counts the head as a layer
    with Session(Path(job.model), offload, 2 * job.context, "on", lambda: None) as session:
        token, prompt = (_step(session, job, tokens) for tokens in _RUNS)
        logits = session.run([_words(session)])
    kld = float(judge.divergences(logits, np.load(job.reference)).mean())
    uncosted = token["uncosted_ops"] + prompt["uncosted_ops"]
    return Result(token["us"], prompt["us"], kld, uncosted, token["splits"])


def _words(session: Session) -> list[int]:
    return session.tokenize(TEXT, _COMPARED)


def _step(session: Session, job: Job, tokens: int) -> dict[str, int]:
    """Every token is an output, or llama.cpp would cut the last layer's work short."""
    runs, text = 1 if job.chip else _RUNS[tokens], _words(session) * tokens
    with session.start() as context:
        _fill(session, context, job.context - runs * tokens)

        def run(index: int) -> dict[str, int]:
            words = np.roll(text, -index)[:tokens].tolist()
            return _cost(partial(context.decode, words, tokens > 1))

        with runtime.in_mode(runtime.Mode.COMPILE_ONLY if job.chip else runtime.Mode.RUN):
            costs = list(map(run, range(runs)))
    if not (last := costs[-1])["dispatches"]:
        raise NpuError('nothing of these layers is offloaded. "ggml-npu explain" says why.')
    if job.chip:
        return last | {"us": last["estimated_us"]}
    return last | {"us": _median([each["span_us"] for each in costs]), "uncosted_ops": 0}


def _fill(session: Session, context: Context, cells: int) -> None:
    """Takes up cells, without computing anything."""
    with runtime.in_mode(runtime.Mode.SKIP), session.start(lambda _, node: node.skip()) as other:
        for at in range(0, cells, BATCH):
            other.decode([0] * min(BATCH, cells - at), all_outputs=False)
        context.restore(other.save())


def _cost(work: Callable[[], object]) -> dict[str, int]:
    """With `span_us`, from the device's first split to the end of its last."""

    def spent() -> int:
        return runtime.stats()["host_us"] + runtime.stats()["execute_us"]

    starts: list[tuple[int, int]] = []
    with runtime.watch_placement(lambda *_: None, lambda _: starts.append((_now_us(), spent()))):
        cost = cost_of(work)
    span = starts[-1][0] - starts[0][0] + spent() - starts[-1][1] if starts else 0
    return cost | {"span_us": span}


def _now_us() -> int:
    return time.perf_counter_ns() // 1000


def _elapsed(work: Callable[[], object]) -> int:
    start = _now_us()
    work()
    return _now_us() - start


def _median(times: list[int]) -> int:
    return round(statistics.median(times[1:]))


_KINDS: dict[str, Callable[[Job], Baseline | Result]] = {
    "baseline": baseline,
    "cpu": partial(on_cpu, repacks=True),
    "plain cpu": partial(on_cpu, repacks=False),
    "device": on_device,
}

if __name__ == "__main__":
    try:
        print(json.dumps(asdict(_KINDS[sys.argv[1]](Job(**json.loads(sys.argv[2]))))))
    except NpuError as error:
        sys.exit(str(error))
