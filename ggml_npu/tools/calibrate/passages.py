"""What calibration reads: a few short passages, and then long ones.

Each starts from an empty cache. A first token has a model's largest values, which depend on what it
is, and what attention gives grows with the context.
"""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, cycle, islice

import numpy as np

from ggml_npu.errors import NpuError
from ggml_npu.host.session import Session

LONGEST = 4096
_SHORT, _MOST_SHORT, _TOKENS_FOR_A_SHORT = 64, 8, 320

Passages = list[list[int]]


def of_text(session: Session, text: str, most: int, longest: int) -> Passages:
    start = session.tokenize("", 1)
    if not (tokens := session.tokenize(text, most)[len(start) :]):
        raise NpuError("the text has no tokens. Give --text a few paragraphs.")
    step = min(_SHORT, longest) - len(start)
    end = len(tokens) - _count_of_short(len(tokens)) * step
    short = [start + tokens[at : at + step] for at in range(end, len(tokens), step)]
    return short + _cut(start, tokens[:end], longest)


def of_samples(session: Session, count: int, longest: int) -> Passages:
    """Chat, prose, code, tables and several scripts. With no tokenizer, random tokens."""
    start = session.tokenize("", 1)
    if not (samples := _samples(session, start)):
        random = np.random.default_rng(0)
        samples = random.integers(session.words, size=(_MOST_SHORT, count)).tolist()
    short = [(start + each)[: min(_SHORT, longest)] for each in samples[: _count_of_short(count)]]
    left = count - sum(map(len, short)) - len(start)
    # A script that the tokenizer spells out byte by byte must not crowd out the other samples.
    share = max(_SHORT // 2, left * 9 // 8 // len(samples))
    tokens = chain.from_iterable(each[:share] for each in cycle(samples))
    return short + _cut(start, list(islice(tokens, left)), longest)


def _count_of_short(tokens: int) -> int:
    return min(tokens // _TOKENS_FOR_A_SHORT, _MOST_SHORT)


def _cut(start: list[int], tokens: Sequence[int], longest: int) -> Passages:
    """Into equal parts, since a last one of a few tokens would say little of what is typical."""
    count = -(-len(tokens) // (longest - len(start)))
    return [start + part.tolist() for part in np.array_split(tokens, count)]


def _samples(session: Session, start: list[int]) -> Passages:
    if not session.opening("a", as_chat=False):
        return []
    data = files(__package__).joinpath("samples.toml").read_text("utf-8")
    found = []
    for sample in tomllib.loads(data)["samples"]:
        tokens = session.tokens_of(sample["text"].encode(), adds_ends=False, markers=False)
        if question := sample.get("question"):
            tokens = session.opening(question, as_chat=True)[len(start) :] + tokens
        found.append(tokens)
    return found
