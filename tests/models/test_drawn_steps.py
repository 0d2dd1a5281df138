"""A seed draws a small model, a device and a moment in a chat. One step must match ggml's CPU.

ggml's CPU fills the cache, so the simulator runs that step alone. If values leave fp16's range, the
CPU stands in, and the step is run again with the scales that were learned.
`make conformance SUITE=steps` sets DRAWN_CASES and DRAWN_SEED, which is the first seed.
"""

import os
import random
from dataclasses import dataclass

import pytest
from gguf import GGMLQuantizationType as Type
from support import llama
from support.models import LOUD
from support.numbers import kl_divergence

FIRST, COUNT = int(os.environ.get("DRAWN_SEED", 0)), int(os.environ.get("DRAWN_CASES", 0))
# 251 has a float32 mask on a chip that keeps NaNs, 280 shards, and 428 values at VTCM's end.
SEEDS = range(FIRST, FIRST + COUNT) if COUNT else [1, 3, 251, 280, 428]

CHIPS = ["SM8550", "SM8650", "SC8380XP", "SM8750", "SA8797", "SM8850"]
CONTEXTS = [256, 512, 768, 1024, 1280, 2048, 3072, 4096, 4096, 6144, 8192, 12288, 16384]
NARROW_CACHES = ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"]
WEIGHTS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"]
WEIGHTS_IN_LONG_BLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
MOST_SCORES = 20_000  # a token's, in all heads and layers: they decide what a case costs


@dataclass
class Case:
    target: str
    settings: dict
    model: dict
    options: dict
    filled: int
    tokens: int
    outputs: slice
    loud_place: int | None = None  # in the step

    @property
    def is_too_loud(self):
        """A norm's gain is squared in the product, where no one scale holds both kinds of token."""
        name, size = self.model.get("loud", ("", 0))
        return name.endswith("norm") and size > 1000

    @property
    def least_dispatches(self):
        """Late in a chat on HTP, a prompt's attention is a dispatch between two others."""
        is_apart = self.target != "cpu" and self.tokens > 1 and not self.model.get("sinks")
        is_apart &= self.filled + self.tokens > 1024
        # For flash attention llama.cpp casts an F32 cache, so that is not the usual attention.
        is_apart &= not (self.options["flash"] and self.options.get("type_k") == Type.F32)
        return 5 if self.model["layers"] > 1 and is_apart else self.model["layers"]


def draw(seed):
    r = random.Random(seed)
    target = r.choice(["cpu", *["htp", "htp-newest"] * 3])
    layers = r.choice([1, 1, 1, 2])
    while True:
        kv_heads, ratio = r.choice([1, 2, 2, 3]), r.choice([1, 2, 3, 4, 4, 5, 7, 8])
        context = r.choice(CONTEXTS)
        if layers * kv_heads * ratio * context <= MOST_SCORES:
            break
    heads, size, flash = kv_heads * ratio, r.choice([24, 32, 64, 64, 80, 96, 128]), r.random() < 0.7

    model = {"layers": layers, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    model |= draw_weights(r, heads * size) | draw_architecture(r, context) | {"seed": seed}
    # Sharp attention, so that a few wrong cells among thousands show in the logits.
    gains = {"attn_q": 2.5, "attn_q_norm": 2.5, "attn_sinks": 6}
    model["gains"] = tuple((f"blk.{i}.{k}", v) for i in range(layers) for k, v in gains.items())

    options = {"n_ctx": context, "flash": flash, "swa_full": r.random() < 0.5}
    if r.random() < 0.4:
        keys = r.choice(["F32", *NARROW_CACHES] if size % 32 == 0 else ["F32", "BF16"])
        values = r.choice([keys, keys, "F16"]) if flash or keys in ("F32", "BF16") else "F16"
        options |= {"type_k": Type[keys], "type_v": Type[values]}

    settings = {} if target == "cpu" else {"soc": r.choice(CHIPS), "vtcm_mb": r.choice([2, 4, 8])}
    if (target, settings.get("soc")) == ("htp-newest", "SA8797"):
        settings["soc"] = "SM8850"  # also V81. That simulator loads no SA8797 graph that spills.
    if layers > 1:  # a shard for each layer, and one graph for the attention of both
        settings["context_mb"] = 1
        model |= {"width": 64, "hidden": 1536, "types": ("F16",)}
    padded = [r.randint(2, 31), r.randint(2, 31), r.randint(33, 127), r.randint(129, 160)]
    tokens = r.choice([1, 1, 32, 128, *padded])
    room = context - tokens
    filled = r.choice([room, r.randint(1, room), *[r.randint(room * 3 // 4, room)] * 2])
    outputs = r.choice([slice(-1, None), slice(None)])
    if r.random() < 0.2:  # as llama-server has it
        options |= {"n_seq_max": 2, "kv_unified": True}
    case = Case(target, settings, model, options, filled, tokens, outputs)
    draw_extremes(r, case)
    return case


def draw_extremes(r, case):
    """Real models have huge, tiny and offset values. Each weight stays within fp16's range."""

    def size(low, high):
        return 10 ** r.uniform(low, high) if r.random() < 0.5 else 1

    def in_each_layer(**sizes):
        layers = range(case.model["layers"])
        return tuple((f"blk.{i}.{name}", x) for i in layers for name, x in sizes.items())

    stream, gate, up = size(-1.5, 4), size(0, 2), size(1, 4)
    written = stream * size(0, 0.8)
    gains = in_each_layer(
        ffn_gate=gate, ffn_up=up, ffn_down=max(written / gate / up, 1e-4), attn_output=written
    )
    case.model["gains"] += (("token_embd", stream), *gains)
    if case.model["architecture"] == "llama":
        case.model["biases"] = in_each_layer(attn_v=size(-1, 1), ffn_down=stream * size(-1, 1))
        # In a quantised cache, an offset would take all the precision of its block.
        if r.random() < 0.5 and case.options.get("type_k", Type.F16) in (Type.F16, Type.F32):
            case.model["offsets"] = 2.0 ** r.randint(2, 8), 2.0 ** r.randint(2, 9)
    if r.random() < 0.35:
        # With a minimum, a block's small weights beside a huge one would all be that minimum, and
        # the logits would hang on its last digits. See "Packed weights" in docs/accuracy.md.
        has_minimum = case.model["types"][0] in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
        name = "blk.0.ffn_norm" if r.random() < 0.5 or has_minimum else "blk.0.ffn_up"
        case.model["loud"] = name, 10 ** r.uniform(2, 4.5)
        case.loud_place = r.randrange(case.tokens)


def draw_weights(r, queries):
    if queries % 256 == 0 and r.random() < 0.5:
        return {"width": 256, "hidden": 256, "types": (r.choice(WEIGHTS_IN_LONG_BLOCKS),)}
    type = r.choice(WEIGHTS[:3] if queries % 32 else WEIGHTS)
    return {"width": r.choice([64, 96]), "hidden": r.choice([64, 160]), "types": (type,)}


def draw_architecture(r, context):
    if r.random() < 0.65:
        return {"architecture": r.choice(["llama", "qwen3"])}
    window = r.choice([16, 128, 1000, context])
    return {"architecture": "mimo2", "window": window, "sinks": r.random() < 0.5}


def run_step(paths, case):
    """Twice, if ggml's CPU stood in."""
    state = llama.filled_state(paths[1], case.filled, **case.options)
    tokens = [LOUD if i == case.loud_place else 3 + 37 * i % 250 for i in range(case.tokens)]

    def step(sequences):
        sequences.restore(state)
        return [sequences.feed([tokens], case.outputs)]

    results = [llama.compare_script(paths, step, stands_in=True, **case.options)]
    if results[0].counts["cpu_splits"]:
        if case.is_too_loud:  # it will always be the CPU's, but must not cost the others the NPU
            tokens[case.loud_place] = 3
            # If it was the only output, the last block has met no quiet token yet.
            results.append(llama.compare_script(paths, step, stands_in=True, **case.options))
        results.append(llama.compare_script(paths, step, **case.options))
    return results


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_step(start, tiny, seed):
    print(case := draw(seed))
    results = start(case.target, **case.settings)(run_step, tiny(**case.model), case)
    assert results[-1].counts["dispatches"] >= case.least_dispatches
    for result in results:
        divergence = kl_divergence(result.actual[0], result.expected[0])
        print(f"error {result.error:.1e}, divergence {divergence:.1e}", result.counts)
        assert result.counts["splits"] == 1
        # ggml's CPU rounds the queries to a narrow cache's type, or to 8 bits. With an fp16 cache
        # it adds up a token's values in fp16, so it is no nearer the truth than HTP is.
        if case.options.get("type_k", Type.F16).name in NARROW_CACHES:
            assert divergence <= 0.002
        else:
            assert result.error <= llama.TOLERANCE["htp"]
