"""Turns a snapshot into a QNN context binary and its manifest."""

from collections.abc import Callable, Sequence

from ggml_npu import wire
from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.ir import Node, Tensor
from ggml_npu.lower import LOWERINGS, MOVES, lower
from ggml_npu.passes import constants, exact
from ggml_npu.passes.dataflow import Cut, Dataflow
from ggml_npu.qnn.backend import Backend


def parse_cpu_ops(text: str) -> frozenset[str]:
    """The ops that GGML_NPU_CPU_OPS names."""
    names = {name.strip().upper().removeprefix("GGML_OP_") for name in text.split(",")} - {""}
    if unknown := sorted(names - LOWERINGS.keys()):
        raise NpuError(
            f"GGML_NPU_CPU_OPS names {', '.join(unknown)}, which ggml-npu does not offload. "
            f"Choose from {', '.join(sorted(LOWERINGS))}."
        )
    return frozenset(names)


class Compiler:
    def __init__(self, backend: Backend, cpu_ops: frozenset[str] = frozenset()) -> None:
        self._backend = backend
        self._cpu_ops = cpu_ops

    def check(self, snapshot: Sequence[Tensor]) -> None:
        """A dry run of one node's lowering under QNN's validator. Raises `Unsupported`."""
        (node,) = _nodes(snapshot)
        if node.op in self._cpu_ops:
            raise Unsupported(f"GGML_NPU_CPU_OPS names {node.op}")
        target = self._backend.target
        # Its neighbours will decide whether a copy is an exact one, so both forms must pass.
        for form in dict.fromkeys([node, *exact.retype([node], MOVES, target)]):
            g = Dataflow(target, self._backend.validate)
            lower(g, form)
            g.close()

    def compile(
        self,
        snapshot: Sequence[Tensor],
        progress: Callable[[str], None],
        note: Callable[[str], None] = print,
    ) -> list[bytes | memoryview]:
        """The parts of a result, in order. `note` gets lines for the host's log."""
        nodes, target = _nodes(snapshot), self._backend.target
        g = Dataflow(target)
        for position, node in enumerate(exact.retype(nodes, MOVES, target)):
            try:
                lower(g, node)
            except Cut:
                return [wire.write_cut(position)]
            except Unsupported as reason:
                raise NpuError(
                    f"{target.name} was given a {node.op} that it cannot run ({reason}). Keep its "
                    "tensors on the CPU: in llama.cpp with -nkvo for the KV cache, or -ot."
                ) from None
        graph = g.close()
        if not graph.outputs:
            return [wire.write_manifest([], [], {}, 0)]

        progress(f"compiling {len(nodes)} ops for {target.name}")
        if cost := constants.expansion_cost(g.baked, target):
            note(cost)
        try:
            compiled = self._backend.compile(graph)
        except NpuError as error:
            raise NpuError(
                f"cannot compile {len(nodes)} ops for {target.name}: {error}. Try a smaller batch "
                "(-ub), or leave an op on the CPU with GGML_NPU_CPU_OPS."
            ) from None
        ports = g.ports.inputs()
        inputs = [ports[value] for value in graph.inputs]
        size = compiled.binary.size
        manifest = wire.write_manifest(inputs, g.ports.outputs, compiled.tensor_ids, size)
        return [manifest, compiled.binary.data]


def _nodes(snapshot: Sequence[Tensor]) -> list[Node]:
    return [tensor for tensor in snapshot if tensor.op]
