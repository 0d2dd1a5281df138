"""One of Qualcomm's backend libraries, used to validate ops and to compile graphs."""

import contextlib
import ctypes as c
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.ir.graph import Array, Graph, Op, Value
from ggml_npu.qnn import abi, chips
from ggml_npu.qnn.estimate import MEGAHERTZ, Estimate
from ggml_npu.qnn.marshal import Loaded, Marshal
from ggml_npu.qnn.system import spill_size
from ggml_npu.qnn.target import Target

OPTIMIZATION_LEVEL = 3
_FIRST_TO_SHARE_WEIGHTS = 73  # of the NPU's architectures
_HARMLESS = "unexpected GraphHtpSettings option"  # QAIRT 2.51 logs this for every graph
_format = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p)(
    ("PyOS_vsnprintf", c.pythonapi)
)


@dataclass(frozen=True)
class Compiled:
    binary: Array  # a QNN context binary
    tensor_ids: list[list[int]]  # of each graph's inputs and outputs
    estimates: list[Estimate]  # one for each graph
    spill_size: int = 0  # the spill-fill buffer that its largest graph needs
    copies_weights: bool = False  # QNN refused to share them, so each graph has its own


class _Options:
    """The null-terminated list in which QNN takes a backend's own options."""

    def __init__(self, options: Sequence[c.Structure]) -> None:
        self._options = options
        self._configs = [abi.Config(0, c.addressof(option)) for option in options]
        addresses = [c.addressof(config) for config in self._configs]
        self._as_parameter_ = (c.c_void_p * (len(options) + 1))(*addresses) if options else None


class Backend:
    """Lives as long as its process."""

    def __init__(self, library: Path, target: Target) -> None:
        self.target = target
        self._library = library
        self._functions = _load_functions(library)
        self._errors: list[str] = []
        self._log_callback = abi.LogCallback(self._log)
        log = self._create("logCreate", self._log_callback, abi.LOG_ERROR)
        self._backend = self._create("backendCreate", log, None)
        self._device = c.c_void_p()
        if target.is_htp:
            soc = abi.HtpDeviceOption(0, target.soc, target.soc)
            self._device = self._create("deviceCreate", log, _Options([soc]))

    def validate(self, op: Op) -> None:
        """Raises `Unsupported`, with QNN's reason, unless the backend takes this op."""
        marshal = Marshal(Graph((), (), (op,)))
        config = marshal.op(op, 0)
        try:
            self._call("backendValidateOpConfig", self._backend, config)
        except NpuError as error:
            operands = ", ".join(f"{v.dtype}{list(v.shape)}" for v in op.inputs)
            raise Unsupported.hardware(f"{op.type} of {operands}: {error}") from None

    def compile_together(
        self,
        graphs: Mapping[str, Graph],
        for_hardware: bool = False,
    ) -> Compiled:
        """One context binary that holds each graph under its name, and their weights once.

        HTP shares weights only `for_hardware`, since its simulator cannot load such a binary.
        """
        common = _common_weights(graphs.values())
        for_npu = self.target.is_htp and for_hardware
        wants_sharing = for_npu and bool(common) and can_share_weights(self.target)
        context, shares = self._context(for_npu, wants_sharing)
        try:
            create = partial(self._call, "tensorCreateContextTensor", context)
            owner = Marshal(Graph((), (), ()), create, prefix="_w")
            shared = {v: owner.tensor(v) for v in common} if self.target.shares_by_context else {}
            ids: list[list[int]] = []
            estimates: list[Estimate] = []
            loaded: dict[Value, Loaded] = {}
            marshals = []  # a marshal's memory stays until the context is saved
            for name, graph in graphs.items():
                handle = self._create("graphCreate", context, name.encode(), self._options())
                create = partial(self._create_tensor, handle, for_npu)
                marshals.append(marshal := Marshal(graph, create, shared, loaded=loaded))
                ids.append([marshal.tensor(value).id for value in graph.inputs + graph.outputs])
                for index, op in enumerate(graph.ops):
                    self._call("graphAddNode", handle, marshal.op(op, index))
                estimates.append(self._finalize(handle))
            binary = self._binary(context)
            spilled = spill_size(self._library.parent, binary) if self.target.is_htp else 0
            return Compiled(binary, ids, estimates, spilled, wants_sharing and not shares)
        finally:
            self._functions["contextFree"](context, None)

    def execute(self, graph: Graph) -> list[Array]:
        """Compiles a small graph, and runs it once on zeros."""
        context, _ = self._context(for_npu=False, share=False)
        try:
            handle = self._create("graphCreate", context, b"trial", self._options())
            marshal = Marshal(graph, partial(self._create_tensor, handle, False))
            for index, op in enumerate(graph.ops):
                self._call("graphAddNode", handle, marshal.op(op, index))
            self._call("graphFinalize", handle, None, None)
            values, count = graph.inputs + graph.outputs, len(graph.inputs)
            arrays = [np.zeros(value.shape, value.dtype) for value in values]
            ends = (abi.Tensor * len(values))(*map(marshal.tensor, values))
            for end, array in zip(ends, arrays, strict=True):
                end.data, end.data_size = array.ctypes.data, array.nbytes
            sides = ends[0], count, ends[count], len(graph.outputs)
            self._call("graphExecute", handle, *sides, None, None)
            return arrays[count:]
        finally:
            self._functions["contextFree"](context, None)

    def _context(self, for_npu: bool, share: bool) -> tuple[c.c_void_p, bool]:
        """A context, and whether it shares weights. Not every build of QNN has each option."""
        sharing = [abi.HTP_CONTEXT_SHARE_WEIGHTS] * share
        unmapped = [abi.HTP_CONTEXT_PREPARE_ONLY] * for_npu  # or compiling fills the NPU's memory
        choices = [sharing + unmapped, sharing, unmapped]
        if for_npu and (chip := chips.find(self.target.soc)) and chip.maps_far:
            choices = [[*each, abi.HTP_CONTEXT_MAP_FAR] for each in choices] + choices
        for wanted in filter(None, choices):
            options = _Options([abi.HtpContextOption(option, True) for option in wanted])
            with contextlib.suppress(NpuError):
                context = self._create("contextCreate", self._backend, self._device, options)
                return context, abi.HTP_CONTEXT_SHARE_WEIGHTS in wanted
        return self._create("contextCreate", self._backend, self._device, None), False

    def _create_tensor(self, graph: c.c_void_p, for_npu: bool, tensor: abi.Tensor) -> None:
        if for_npu and tensor.role in (abi.TENSOR_INPUT, abi.TENSOR_OUTPUT):
            # Without this hint HTP reserves a copy of each port. Client buffers still work with it.
            tensor.memory_type = abi.MEMORY_HANDLE
        self._call("tensorCreateGraphTensor", graph, tensor)

    def _finalize(self, graph: c.c_void_p) -> Estimate:
        if not self.target.is_htp or self.target.soc not in MEGAHERTZ:
            self._call("graphFinalize", graph, None, None)
            return Estimate()
        profile = self._create("profileCreate", self._backend, abi.PROFILE_BASIC)
        try:
            self._call("graphFinalize", graph, profile, None)
            return Estimate.of(dict(self._events("profileGetEvents", profile)), self.target.soc)
        finally:
            self._functions["profileFree"](profile)

    def _events(self, function: str, parent: object) -> Iterator[tuple[int, int]]:
        ids, count, event = c.POINTER(c.c_uint64)(), c.c_uint32(), abi.ProfileEvent()
        self._call(function, parent, ids, count)
        for each in ids[: count.value]:
            self._call("profileGetEventData", each, event)
            yield event.kind, event.value
            yield from self._events("profileGetSubEvents", each)

    def _options(self) -> _Options:
        if not self.target.is_htp:
            return _Options([])
        level = (abi.HTP_GRAPH_OPTIMIZATION, abi.HTP_OPTIMIZATION_LEVEL, OPTIMIZATION_LEVEL)
        return _Options(
            [
                abi.HtpGraphOption(*level),
                abi.HtpGraphOption(abi.HTP_GRAPH_PRECISION, abi.PRECISION_FLOAT16),
                abi.HtpGraphOption(abi.HTP_GRAPH_VTCM_MB, self.target.vtcm_mb),
            ]
        )

    def _binary(self, context: c.c_void_p) -> Array:
        size = c.c_uint64()
        self._call("contextGetBinarySize", context, size)
        binary = np.zeros(size.value, np.uint8)
        self._call("contextGetBinary", context, binary.ctypes.data, binary.size, size)
        return binary[: size.value]

    def _create(self, name: str, *arguments: object) -> c.c_void_p:
        handle = c.c_void_p()
        self._call(name, *arguments, handle)
        return handle

    def _call(self, name: str, *arguments: object) -> None:
        self._errors.clear()
        if status := self._functions[name](*arguments) & 0xFFFF:
            reason = f" ({'; '.join(self._errors[:2])})" if self._errors else ""
            raise NpuError(f"QNN's {name} failed with error {status}{reason}")

    def _log(self, template: int, _level: int, _time: int, arguments: int) -> None:
        text = c.create_string_buffer(512)
        _format(text, len(text), template, arguments)
        message = " ".join(text.value.decode(errors="replace").replace("<E>", "").split())
        if _HARMLESS not in message:
            self._errors.append(message)


def can_share_weights(target: Target) -> bool:
    """Between an NPU's graphs. The x86 compiler also shares them for chips that cannot."""
    chip = chips.find(target.soc)
    return not chip or chip.architecture >= _FIRST_TO_SHARE_WEIGHTS


def _common_weights(graphs: Iterable[Graph]) -> list[Value]:
    """The constants that several of the graphs use."""
    uses: Counter[Value] = Counter()
    for graph in graphs:
        uses.update({value: 1 for op in graph.ops for value in op.inputs if value.is_static})
    return [value for value, count in uses.items() if count > 1]


def _load_functions(library: Path) -> dict[str, Any]:
    providers, count = c.POINTER(c.POINTER(abi.Provider))(), c.c_uint32()
    try:
        failed = c.CDLL(str(library)).QnnInterface_getProviders(c.byref(providers), c.byref(count))
    except (OSError, AttributeError) as error:
        raise NpuError(f"cannot load QNN: {error}") from None
    if failed or not count.value:
        raise NpuError(f"{library} offers no QNN interface")
    table = providers[0].contents.functions
    return {
        name: c.CFUNCTYPE(c.c_uint64, *arguments)(table[slot])
        for name, (slot, arguments) in abi.FUNCTIONS.items()
    }
