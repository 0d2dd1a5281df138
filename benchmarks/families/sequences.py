"""What Qualcomm's compiler expects of a token for one sequence and for four, each with its own
cache.

`python -m benchmarks.families.sequences` takes a layer of Qwen3-4B's shape. Nothing is executed.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.performance.real_size import QWEN_4B
from ggml_npu import runtime
from ggml_npu.host import llama
from ggml_npu.qnn import chips
from ggml_npu.tools import estimate

SEQUENCES, CONTEXT = 4, 1024


def _decode(api: Any, context: Any, sequences: int, first: int, count: int) -> None:
    batch = api.llama_batch_init(sequences * count, 0, 1)
    batch.n_tokens = sequences * count
    for i in range(batch.n_tokens):
        batch.token[i], batch.n_seq_id[i], batch.logits[i] = 1, 1, count == 1
        batch.seq_id[i][0], batch.pos[i] = i // count, first + i % count
    api.llama_memory_seq_rm(api.llama_get_memory(context), -1, first, -1)
    assert api.llama_decode(context, batch) == 0
    api.llama_batch_free(batch)


def main() -> None:
    chip = chips.find("SA8797")
    assert chip
    estimate.compile_for(chip)
    api, times = llama.bindings(), []
    with tempfile.TemporaryDirectory() as scratch:
        path = replace(QWEN_4B, layers=1, words=256, mixed=False).write(Path(scratch, "layer.gguf"))
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        about = api.llama_context_default_params()
        about.n_seq_max, about.kv_unified, about.flash_attn_type = SEQUENCES, False, 1
        about.n_ctx = about.n_batch = SEQUENCES * CONTEXT
        context = api.llama_init_from_model(model, about)
        with runtime.in_mode(runtime.Mode.SKIP):
            _decode(api, context, SEQUENCES, 0, CONTEXT - 1)
        for count in (1, SEQUENCES):
            with runtime.in_mode(runtime.Mode.COMPILE_ONLY):
                cost = estimate.cost_of(partial(_decode, api, context, count, CONTEXT - 1, 1))
            times.append(cost["estimated_us"])
            figures = "{dispatches} dispatch, {estimated_us} µs, {uncosted_ops} uncosted ops"
            print(f"{count} of {SEQUENCES} sequences: {figures.format_map(cost)}")
    print(f"That is {times[1] / times[0]:.2f} times as long.")


if __name__ == "__main__":
    main()
