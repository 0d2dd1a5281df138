"""What the tests of integer arithmetic share."""

import re

import gguf
import numpy as np

from support.models import Tiny

SMALL = {"architecture": "qwen3", "width": 64, "hidden": 64, "head_size": 32, "heads": 2}
SMALL |= {"kv_heads": 2, "types": ("Q4_0",)}
TEXT = "".join(np.random.default_rng(0).choice(list(map(chr, range(32, 127))), 250))


def calibrate(path, text=TEXT):
    """Run it in a host. Returns the file."""
    from ggml_npu.tools.calibrate import calibrate

    calibrate(path, 256, text).write(output := path.with_suffix(".ranges"))
    return output


def with_huge_first_token(folder, peak, **shape):
    """As in a real model. Returns its path, and that of its weights expanded to F32."""
    model, values = Tiny(**SMALL | shape), np.eye(1, 32, dtype=np.float32) * peak
    paths = model.write(folder / "m.gguf"), model.write(folder / "f32.gguf", expanded=True)
    for path in paths:
        embedding = gguf.GGUFReader(path, "r+").tensors[0]
        (block,) = gguf.quantize(values, embedding.tensor_type)
        embedding.data[1, : len(block)] = block
    return paths


def ops_in_fp16(dump):
    """In the finished graphs of a GGML_NPU_DUMP folder."""
    texts = [path.read_text() for path in dump.glob("*-copy_in_tiles.txt")]
    assert any("by channel" in text for text in texts)
    return {op for text in texts for op in re.findall(r"= (\w+)\(.*-> f16", text)}
