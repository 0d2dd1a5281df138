import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ggml_npu import runtime
from ggml_npu.cli.shared import terminal
from ggml_npu.cli.shared.models import (
    ModelName,
    NumberOption,
    context_option,
    offload_options,
)
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError

if TYPE_CHECKING:
    from ggml_npu.host.conversation import Conversation
    from ggml_npu.host.llama import Offload

_TOKENS, _CHAT_TOKENS = 128, 512


@dataclass
class _Answer:
    prompt: str
    pieces: list[str] = field(default_factory=list)
    marks: list[tuple[float, int]] = field(default_factory=list)  # one for each piece

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@click.command()
@click.argument("model", type=ModelName())
@click.option("-p", "--prompt", metavar="TEXT", help="What to ask. Without it, this is a chat.")
@click.option(
    "-n",
    "--tokens",
    cls=NumberOption,
    type=click.IntRange(1),
    metavar="N",
    help=f"The most tokens in an answer.  [default: {_TOKENS}, or {_CHAT_TOKENS} in a chat]",
)
@context_option
@click.option("--raw", is_flag=True, help="Continue the text, without the model's chat template.")
@click.option(
    "--temperature",
    cls=NumberOption,
    default=0.0,
    type=click.FloatRange(0),
    metavar="T",
    help="0, the default, is greedy.",
)
@click.option(
    "--seed",
    cls=NumberOption,
    type=click.IntRange(0, 2**32 - 2),
    metavar="N",
    help="For a temperature above 0.",
)
@offload_options
@json_flag
@settings()
def run(
    model: Path,
    prompt: str | None,
    tokens: int | None,
    context: int,
    raw: bool,
    temperature: float,
    seed: int | None,
    offload: "Offload",
    as_json: bool,
) -> None:
    """Chat with a GGUF model on QNN, or ask it once.

    MODEL is a file, or a name on Hugging Face such as owner/repo:Q4_0.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.host.chat import Chat
    from ggml_npu.host.conversation import Conversation

    runtime.library().npu_set_chat(prompt is None)
    with contextlib.ExitStack() as stack:
        with compile_progress():
            chat = stack.enter_context(contextlib.closing(Chat(model, context, seed, offload)))
        most = tokens or (_CHAT_TOKENS if prompt is None else _TOKENS)
        conversation = Conversation(chat, not raw, temperature, most)
        if prompt is None:
            answers = list(_chat(conversation, as_json))
        else:
            answers = [_Answer(prompt)]
            _ask(conversation, answers[0], as_json)
    _report(answers, as_json)


def _chat(conversation: "Conversation", as_json: bool) -> Iterator[_Answer]:
    """At a terminal, a turn that fails or is interrupted does not end the chat."""
    if not sys.stdin:
        raise NpuError("there is no input to read turns from. Give a prompt with -p.")
    is_terminal = sys.stdin.isatty()
    for line in filter(str.strip, _typed_lines() if is_terminal else terminal.input_lines()):
        answer = _Answer(line.rstrip("\r\n"))
        try:
            _ask(conversation, answer, as_json)
        except (KeyboardInterrupt, NpuError) as error:
            if not is_terminal:
                raise
            click.echo(f"ggml-npu: {error}" if isinstance(error, NpuError) else "", err=True)
        yield answer


def _typed_lines() -> Iterator[str]:
    click.echo("Ctrl-C stops an answer, and at the prompt it ends the chat.", err=True)
    while True:
        try:
            click.echo("> ", nl=False, err=True)
            line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
        except KeyboardInterrupt:
            line = ""
        if not line:
            click.echo(err=True)
            return
        yield line


def _ask(conversation: "Conversation", answer: _Answer, as_json: bool) -> None:
    from ggml_npu.cli.shared.progress import compile_progress

    if conversation.make_room(answer.prompt):
        click.echo(
            "ggml-npu: the context is full, so the oldest turns are forgotten. "
            "A larger --context keeps more.",
            err=True,
        )
    with compile_progress():
        for piece in conversation.answer(answer.prompt):
            answer.marks.append(_mark())
            answer.pieces.append(piece)
            if not as_json:
                terminal.write_answer(piece)
    if not as_json:
        click.echo()


def _mark() -> tuple[float, int]:
    """The time, less that spent on compiling and loading graphs, and the dispatches so far."""
    stats = runtime.stats()
    return time.perf_counter() - (stats["compile_us"] + stats["load_us"]) / 1e6, stats["dispatches"]


def _report(answers: list[_Answer], as_json: bool) -> None:
    device, stats = runtime.start(), runtime.stats()
    runs = [answer.marks for answer in answers if answer.marks]
    tokens = sum(map(len, runs))
    steps = tokens - len(runs)  # an answer's first token came from the prompt's pass
    speed = steps / sum(marks[-1][0] - marks[0][0] for marks in runs) if steps else None
    dispatches = sum(marks[-1][1] - marks[0][1] for marks in runs) / steps if steps else None
    if as_json:
        print_json(
            text="\n".join(answer.text for answer in answers),
            turns=[{"prompt": answer.prompt, "text": answer.text} for answer in answers],
            tokens=tokens,
            device=device.name,
            dispatches_per_token=dispatches,
            tokens_per_second=speed,
            compiles=stats["compiles"],
            cpu_splits=stats["cpu_splits"],
        )
        return
    summary = f"{tokens} tokens"
    if speed:
        summary += f", {dispatches:.3g} dispatches per token, {speed:.3g} tokens/s"
    if stats["cpu_splits"]:
        summary += f"; ggml's CPU stood in for {stats['cpu_splits']} of {stats['splits']} splits"
    compiled = f"{stats['compiles']} graphs compiled, {stats['compile_us'] / 1e6:.1f} s of waiting"
    click.echo(f"{device.name} ({device.description}): {summary}; {compiled}", err=True)
