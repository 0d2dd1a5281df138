"""libggml-npu.so through ctypes. native/base/npu.h is the other side."""

import contextlib
import ctypes as c
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ggml_npu.errors import NpuError
from ggml_npu.wire import schema
from ggml_npu.wire.records import Record

Mode = schema.Mode
DEVICES = ("htp", "cpu", "gpu")
_QNN_VARIABLES = ("GGML_NPU_QNN_DIR", "QAIRT_SDK_ROOT", "QNN_SDK_ROOT")
_CHECKS = ("npu_describe_chip", "npu_check_entry", "npu_open_bundle", "npu_add_request")
_Progress = c.CFUNCTYPE(c.c_bool, c.c_char_p, c.c_double)
_ErrorHandler = c.CFUNCTYPE(None, c.c_char_p)
_OnRefusal = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p)
_OnWidth = c.CFUNCTYPE(None, c.c_void_p, c.c_int)
_OnSplit = c.CFUNCTYPE(None, c.POINTER(c.c_void_p), c.c_int)


@dataclass(frozen=True)
class Device:
    name: str
    description: str


@dataclass(frozen=True)
class Chip:
    """What was found of an NPU. `failure` says why QNN-HTP cannot start, if it cannot."""

    soc: int
    vtcm_mb: int
    architecture: int  # 0 if no NPU was detected
    has_fastrpc: bool
    has_skeleton: bool
    failure: str


def native_file(name: str) -> Path:
    if (path := Path(__file__).with_name(name)).exists():
        return path
    # An editable install keeps built files apart from the sources.
    for folder in sys.path:
        if (path := Path(folder, "ggml_npu", name).absolute()).exists():
            return path
    raise NpuError(f"{name} is missing from the package. Install ggml-npu again with pip.")


def plugin_path() -> Path:
    """The library that a ggml program loads, for instance through GGML_BACKEND_PATH."""
    return native_file("ggml-npu.dll" if sys.platform == "win32" else "libggml-npu.so")


@cache
def library() -> c.CDLL:
    loaded = c.CDLL(str(plugin_path()))
    for name in ("npu_configure", "npu_cache_folder", "npu_why_static", "npu_start", *_CHECKS):
        getattr(loaded, name).restype = c.c_char_p
    return loaded


def check(status: bytes | None) -> None:
    if status is not None:
        raise NpuError(os.fsdecode(status))


def configure() -> None:
    """Checks the settings, after pointing the plugin at this Python and the QNN that it has."""
    if not os.environ.get("GGML_NPU_PYTHON") and sys.executable:
        os.environ["GGML_NPU_PYTHON"] = sys.executable
    spec = find_spec("onnxruntime_qnn")
    if spec and spec.origin and not any(map(os.environ.get, _QNN_VARIABLES)):
        folder = Path(spec.origin).parent
        if folder.parent != plugin_path().parent.parent:  # the plugin looks beside itself
            os.environ["GGML_NPU_QNN_DIR"] = str(folder)
    check(library().npu_configure())


def cache_folder() -> Path:
    configure()
    if not (folder := library().npu_cache_folder()):
        raise NpuError("this user has no home folder. Set GGML_NPU_CACHE.")
    return Path(os.fsdecode(folder))


def start(device: str | None = None) -> Device:
    """Starts one of `DEVICES`, or else the one that the settings choose."""
    configure()
    name, description = c.c_char_p(), c.c_char_p()
    check(library().npu_start(device and device.encode(), c.byref(name), c.byref(description)))
    return Device(os.fsdecode(name.value or b""), os.fsdecode(description.value or b""))


def has_npu() -> bool:
    """It starts no device, so the settings can still change."""
    configure()
    return bool(c.CFUNCTYPE(c.c_bool)(("npu_has_driver", library()))())


def chip() -> Chip:
    configure()
    words = (c.c_uint64 * 5)()
    failure = os.fsdecode(library().npu_describe_chip(words) or b"")
    return Chip(words[0], words[1], words[2], bool(words[3]), bool(words[4]), failure)


def open_bundle() -> str:
    """What the bundle in the cache folder holds. Raises `NpuError` unless it suits the device."""
    configure()
    forms = c.c_char_p()
    check(library().npu_open_bundle(c.byref(forms)))
    return os.fsdecode(forms.value or b"")


def _get(function: str, record: Record) -> dict[str, Any]:
    getattr(library(), function)(data := c.create_string_buffer(record.size))
    return dict(vars(record.unpack(data.raw)))


def stats() -> dict[str, int]:
    """What the plugin has done in this process, under the keys of GGML_NPU_STATS."""
    return _get("npu_get_stats", schema.STATS)


def estimates() -> dict[str, int]:
    """What Qualcomm's compiler expects of the dispatches so far, and the least that they read."""
    expected = _get("npu_get_estimate", schema.ESTIMATE)
    library().npu_get_floor(floor := (c.c_uint64 * 2)())
    time = {"estimated_us": expected.pop("us")}
    return time | expected | {"weight_bytes": floor[0], "kv_bytes": floor[1]}


def compile_cost() -> dict[str, int]:
    """What compiling is expected to take, for all that was computed in `Mode.PLAN_ONLY`."""
    return _get("npu_get_cost", schema.COST)


def fit() -> dict[str, int]:
    """What those plans need of the device, as `schema.FIT` describes it. Ask while they exist."""
    return _get("npu_get_fit", schema.FIT)


def why_static() -> str:
    """Why a model's graph has been planned for its static shapes, if one has."""
    return os.fsdecode(library().npu_why_static())


def last_bucket() -> tuple[int, bool, tuple[int, ...]] | None:
    """The tokens, whether many are outputs, and the windows of the program that ran last.

    None if that was for static shapes.
    """
    it = _get("npu_get_last_bucket", schema.BUCKET)
    return (it["tokens"], bool(it["many_outputs"]), it["windows"]) if it["tokens"] else None


class _Digest(c.Structure):
    _fields_ = (("low", c.c_uint64), ("high", c.c_uint64))


def digest(address: int, size: int, seed: bytes = bytes(16)) -> bytes:
    """What the plugin knows a weight by."""
    function = c.CFUNCTYPE(_Digest, _Digest, c.c_void_p, c.c_size_t)(("npu_hash", library()))
    return bytes(function(_Digest.from_buffer_copy(seed), address, size))


@contextlib.contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    library().npu_set_mode(mode)
    try:
        yield
    finally:
        library().npu_set_mode(Mode.RUN)


@contextlib.contextmanager
def watch_compiler(callback: Callable[[str | None, float], bool]) -> Iterator[None]:
    """`callback(stage, seconds)` returns whether to cancel. A compilation ends with no stage."""
    hook = _Progress(lambda stage, seconds: callback(stage and stage.decode(), seconds))
    library().npu_set_progress(hook)
    try:
        yield
    finally:
        library().npu_set_progress(None)


@contextlib.contextmanager
def collect_errors() -> Iterator[list[str]]:
    """Gathers the failures inside ggml's calls, which otherwise go to stderr."""
    errors: list[str] = []
    hook = _ErrorHandler(lambda message: errors.append(os.fsdecode(message)))
    library().npu_set_error_handler(hook)
    try:
        yield errors
    finally:
        library().npu_set_error_handler(None)


@contextlib.contextmanager
def watch_placement(
    on_refusal: Callable[[int, str], None], on_split: Callable[[list[int]], None]
) -> Iterator[None]:
    """Reports each refused node with the reason, and each split's nodes, by their addresses."""
    refused = _OnRefusal(lambda node, reason: on_refusal(node, os.fsdecode(reason)))
    split = _OnSplit(lambda nodes, count: on_split(nodes[:count]))
    library().npu_watch(refused, split)
    try:
        yield
    finally:
        library().npu_watch(None, None)


@contextlib.contextmanager
def watch_widths(on_width: Callable[[int, schema.Width], None]) -> Iterator[None]:
    """Reports what integer arithmetic makes of a new split's tensors, by their addresses."""
    hook = _OnWidth(lambda tensor, width: on_width(tensor, schema.Width(width)))
    library().npu_watch_widths(hook)
    try:
        yield
    finally:
        library().npu_watch_widths(None)


@contextlib.contextmanager
def learning() -> Iterator[None]:
    """In `Mode.COMPILE_ONLY`, ggml's CPU computes a model's first batch to find its scales."""
    library().npu_set_learning(True)
    try:
        yield
    finally:
        library().npu_set_learning(False)


def measure_error(
    actual: Any, expected: Any, tokens: int, is_fp16: bool, forgives: bool = False, bits: int = 0
) -> float:
    """The error that the first run's check finds in a result, given as two arrays of rows.

    It `forgives` one token in eight, unless its error is gross. `bits` are a quantised type's.
    """
    ours, theirs = (each.astype("float32", order="C") for each in (actual, expected))
    length, error = theirs.shape[-1], c.c_double()
    function = library().npu_measure_error
    function.restype = c.c_char_p
    addresses = (c.c_void_p(each.ctypes.data) for each in (ours, theirs))
    counts = map(c.c_int64, (theirs.size // length, length, tokens))
    flags = map(c.c_bool, (is_fp16, forgives))
    check(function(*addresses, *counts, bits, *flags, c.byref(error)))
    return error.value
