"""Lists the nodes of one of a model's graphs and where ggml puts each. Nothing is computed."""

import ctypes as c
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ggml_npu import runtime
from ggml_npu.host import llama
from ggml_npu.host.session import Model
from ggml_npu.host.tensors import Ggml, Tensor, Usage

# Names only label the report: llama.cpp ends a node's with its layer, and starts a weight's so.
_LAYER = re.compile(r"^(?:[av]\.)?blk\.(\d+)\.|-(\d+)(?: \(.*)?$")
_COPIED_WEIGHT = re.compile(r"CPU#(.+\.(?:weight|bias))#\d+")


@dataclass(frozen=True)
class Weight:
    address: int
    name: str
    type: int
    shape: tuple[int, ...]  # from the innermost axis
    size: int
    is_copy: bool  # ggml copies it from the device for each run of a node on the CPU

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass
class Node:
    name: str
    op: str
    shape: tuple[int, ...]
    layer: int | None  # None before the first layer and after the last
    weights: list[Weight]
    states: dict[int, int]  # the size of each cache that it touches, by address
    refusal: str | None
    on_device: bool = False
    split: int = 0


@dataclass
class Survey:
    nodes: list[Node] = field(default_factory=list)
    scratch: int = 0  # the bytes of the device's buffer for activations

    @property
    def splits(self) -> list[list[Node]]:
        splits = defaultdict(list)
        for node in self.nodes:
            splits[node.split].append(node)
        return list(splits.values())

    @property
    def layer_ends(self) -> dict[int, int]:
        """The number of the node that holds each layer's result."""
        return {
            node.layer: number
            for number, node in enumerate(self.nodes)
            if node.layer is not None and node.name.endswith(f"-{node.layer}")
        }


@dataclass(frozen=True)
class Refusal:
    op: str
    reason: str
    names: frozenset[str]  # of the node and its sources


class Surveyor:
    """Hears the plugin's refusals, which start while a model loads."""

    def __init__(self) -> None:
        self.refusals: dict[Refusal, None] = {}
        self._latest: str | None = None
        self._waiting: dict[int, Node] = {}
        self._device_splits = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        ggml = llama.ggml()

        def on_refusal(address: int, reason: str) -> None:
            node, self._latest = Tensor.from_address(address), reason
            names = frozenset(each.name for each in (node, *node.sources))
            self.refusals[Refusal(ggml.op(node), reason, names)] = None

        with runtime.watch_placement(on_refusal, self._on_split):
            yield

    def _on_split(self, addresses: list[int]) -> None:
        self._device_splits += 1
        for address in addresses:
            if node := self._waiting.get(address):
                node.on_device, node.split = True, self._device_splits

    def survey(self, model: Model, batch: object, all_outputs: bool = False) -> Survey:
        """Call it while `listening`."""
        ggml, survey, name = model.ggml, Survey(), runtime.start().name
        device = ggml.call("backend_dev_by_name", name)

        def visit(_number: int, tensor: Tensor) -> None:
            self._latest = None
            ggml.call("backend_dev_supports_op", device, tensor, result=c.c_bool)
            node = _describe(ggml, tensor, self._latest)
            if node.layer is None and survey.nodes and not _ends_layer(survey.nodes[-1]):
                node.layer = survey.nodes[-1].layer
            self._waiting[tensor.address] = node
            survey.nodes.append(node)
            buffer = tensor.root.buffer
            if (
                ggml.usage(tensor) == Usage.COMPUTE
                and ggml.text("backend_buffer_name", buffer) == name
            ):
                survey.scratch = ggml.call("backend_buffer_get_size", buffer)
            tensor.skip()

        with runtime.in_mode(runtime.Mode.SKIP):
            model.run([batch], visit, all_outputs)
        self._waiting = {}  # a later graph may get the same addresses
        _number_splits(survey.nodes)
        return survey


def _describe(ggml: Ggml, tensor: Tensor, refusal: str | None) -> Node:
    weights, states = [], {}
    for root in (each.root for each in (tensor, *tensor.sources)):
        usage, copied = ggml.usage(root), _COPIED_WEIGHT.fullmatch(root.name)
        if usage == Usage.WEIGHTS or copied:
            name, shape = copied[1] if copied else root.name, tuple(root.ne)
            weights.append(
                Weight(root.address, name, root.type, shape, ggml.size(root), bool(copied))
            )
        elif usage == Usage.STATE:
            states[root.address] = ggml.size(root)
    layer = layer_in(tensor.name, *(each.name for each in weights))
    return Node(tensor.name, ggml.op(tensor), tuple(tensor.ne), layer, weights, states, refusal)


def layer_in(*names: str) -> int | None:
    return next((int(label[1] or label[2]) for label in map(_LAYER.search, names) if label), None)


def _ends_layer(node: Node) -> bool:
    return node.name.startswith(("l_out-", "layer_out-"))


def _number_splits(nodes: list[Node]) -> None:
    """The plugin sees only its own. The CPU's lie between, and a weight's first copy starts one."""
    count, previous, copied = 0, None, set[int]()
    for node in nodes:
        copies = {weight.address for weight in node.weights if weight.is_copy}
        count += node.split != previous or not copies <= copied
        copied |= copies
        previous, node.split = node.split, count
