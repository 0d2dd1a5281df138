"""Looks inside a graph: the error after each layer, and the first node that is wrong.

That cuts the graph into others, so pass or fail never comes from here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ggml_npu import runtime
from ggml_npu.host.session import Model, State
from ggml_npu.host.tensors import Floats, Tensor, Usage
from ggml_npu.tools.survey import Node, Survey
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.case import Case
from ggml_npu.tools.verify.judge import Range, Verdict
from ggml_npu.tools.verify.standing_in import Attempts


@dataclass(frozen=True)
class Layer:
    layer: int
    error: float  # of its result, with what it inherits from earlier layers
    peak: float  # the largest magnitude that its nodes read or write, on the CPU


class Reference:
    """What ggml's CPU has inside the graph of one batch. `survey` is the device's."""

    def __init__(self, on_cpu: Model, batch: object, survey: Survey) -> None:
        self._ggml = on_cpu.ggml
        self._wanted = {survey.nodes[number].name for number in survey.layer_ends.values()}
        self._peaks: dict[tuple[str, str], float] = defaultdict(float)  # by name and op
        self.results: dict[str, Floats] = {}  # of each layer, by its last node's name
        on_cpu.run([batch], self._visit)

    def peak(self, nodes: Iterable[Node]) -> float:
        return max((self._peaks[node.name, node.op] for node in nodes), default=0.0)

    def _visit(self, _number: int, node: Tensor) -> Callable[[], None]:
        key = node.name, self._ggml.op(node)
        values = [self._ggml.values(each) for each in node.sources if self._is_activation(each)]

        def after() -> None:
            if self._is_activation(node):
                values.append(self._ggml.values(node))
                if node.name in self._wanted:
                    self.results[node.name] = values[-1]
            self._peaks[key] = max(self._peaks[key], Range.of(values).peak)

        return after

    def _is_activation(self, tensor: Tensor) -> bool:
        return self._ggml.usage(tensor) == Usage.COMPUTE and not self._ggml.is_integer(tensor.type)


def compare_layers(
    model: Model, batch: object, survey: Survey, reference: Reference
) -> list[Layer]:
    """There are none if ggml's CPU keeps standing in."""
    ends = {number: layer for layer, number in survey.layer_ends.items()}
    measure = judge.Measure.of(survey)
    layers: list[Layer] = []

    def visit(number: int, node: Tensor) -> Callable[[], None] | None:
        def after() -> None:
            error = measure.error(model.ggml.values(node), reference.results[node.name])
            inside = [each for each in survey.nodes if each.layer == ends[number]]
            layers.append(Layer(ends[number], error, reference.peak(inside)))

        if number > max(ends, default=-1):
            node.skip()
        return after if number in ends and node.name in reference.results else None

    _, is_own = Attempts().on_device(lambda: model.run([batch], visit), layers.clear)
    return layers if is_own else []


class _Found(Exception):
    pass


def first_bad_node(
    model: Model,
    survey: Survey,
    batches: Sequence[object],
    all_outputs: bool = True,
    state: State | None = None,
) -> tuple[Verdict | None, Case | None]:
    """Each node is judged on the inputs that the device gave it, so no error is inherited."""
    ggml, device = model.ggml, runtime.start().name
    layers = {node.name: node.layer for node in survey.nodes}

    def visit(_number: int, node: Tensor) -> Callable[[], None]:
        case, before = Case.capture(ggml, node, layers.get(node.name)), runtime.stats()

        def after() -> None:
            now = runtime.stats()
            if now["splits"] > before["splits"] and now["cpu_splits"] == before["cpu_splits"]:
                verdict = judge.judge(ggml, case, ggml.values(node), device)
                if not verdict.passed:
                    raise _Found(verdict, case)

        return after

    try:
        model.run(batches, visit, all_outputs, state)
    except _Found as found:
        return found.args[0], found.args[1]
    return None, None
