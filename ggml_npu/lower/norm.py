"""Normalisations."""

import numpy as np

from ggml_npu.ir import Node
from ggml_npu.lower.table import lowers
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value


@lowers("RMS_NORM", params="f")
def rms_norm(g: Dataflow, node: Node, epsilon: float) -> Value:
    x = g.read(node.src(0))
    if not g.target.has_rms_norm:
        mean_square = g.reduce("ReduceMean", g.mul(x, x))
        return g.mul(x, g.op("ElementWiseRsqrt", [g.add(mean_square, epsilon)]))
    # Squares of real activations overflow fp16; HTP's own op copes. QAIRT 2.47 needs the bias.
    gain, bias = g.constant(np.ones(x.shape[3])), g.constant(np.zeros(x.shape[3]))
    return g.op("RmsNorm", [x, gain, bias], epsilon=epsilon, axes=[3])
