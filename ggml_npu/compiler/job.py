"""Compiles one shard."""

from dataclasses import asdict

import numpy as np

from ggml_npu.emulator import binary
from ggml_npu.qnn.backend import Backend, Compiled
from ggml_npu.qnn.estimate import Estimate
from ggml_npu.qnn.marshal import data_type
from ggml_npu.wire import schema
from ggml_npu.wire.recipe import Recipe
from ggml_npu.wire.records import Bytes, write_sections
from ggml_npu.wire.schema import Section

_COPIES = (
    b"this build of QNN refuses to share weights between graphs, so each graph has its own copy. "
    b'A bundle that "ggml-npu compile" makes on x86-64 holds them once.'
)


def _for_emulator(recipe: Recipe) -> Compiled:
    """It knows a graph's tensors by their order, so any ids will do."""
    graphs = recipe.graphs.values()
    return Compiled(
        np.frombuffer(binary.write(recipe.graphs), np.uint8),
        tensor_ids=[list(range(len(graph.inputs + graph.outputs))) for graph in graphs],
        estimates=[Estimate() for _ in graphs],
    )


def compile_shard(backend: Backend, recipe: Recipe) -> list[Bytes]:
    if backend.target.is_emulated:
        compiled = _for_emulator(recipe)
    else:
        compiled = backend.compile_together(recipe.graphs, recipe.for_hardware)
    graphs = [
        schema.GRAPH.pack(
            input_count=len(graph.inputs),
            output_count=len(graph.outputs),
            estimate=schema.ESTIMATE.pack(**asdict(estimate)),
        )
        for graph, estimate in zip(recipe.graphs.values(), compiled.estimates, strict=True)
    ]
    ends = [
        schema.END.pack(
            id=tensor_id,
            data_type=data_type(value),
            size=value.nbytes,
            rank=len(value.shape),
            dimensions=value.shape[:8],
        )
        for graph, ids in zip(recipe.graphs.values(), compiled.tensor_ids, strict=True)
        for value, tensor_id in zip(graph.inputs + graph.outputs, ids, strict=True)
    ]
    return write_sections(
        (Section.TITLE, recipe.title.encode()),
        (Section.CONTEXT, schema.CONTEXT.pack(spill_size=compiled.spill_size)),
        (Section.NOTE, _COPIES if compiled.copies_weights else b""),
        (Section.GRAPHS, graphs),
        (Section.ENDS, ends),
        (Section.BINARY, compiled.binary.data),
    )
