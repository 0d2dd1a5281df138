"""libascendcl.so through ctypes, for 64-bit Linux."""

import ctypes as c
import os
import threading
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ggml_npu.errors import NpuError
from ggml_npu.ir.graph import DType

DATA_TYPES: dict[int, DType] = {
    number: np.dtype(name)
    for number, name in {
        **{0: "f4", 1: "f2", 2: "i1", 3: "i4", 4: "u1", 6: "i2", 7: "u2", 8: "u4", 9: "i8"},
        **{10: "u8", 11: "f8", 12: "?", 16: "c8", 17: "c16"},
    }.items()
} | {27: np.dtype(ml_dtypes.bfloat16), 33: np.dtype(ml_dtypes.complex32)}
FORMATS = {
    **{-1: "ND", 0: "NCHW", 1: "NHWC", 2: "ND", 3: "NC1HWC0", 4: "FRACTAL_Z", 12: "NC1HWC0_C04"},
    **{16: "HWCN", 27: "NDHWC", 29: "FRACTAL_NZ", 30: "NCDHW", 32: "NDC1HWC0"},
    **{33: "FRACTAL_Z_3D", 35: "NC", 47: "NCL"},
}
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
HUGE_PAGES_FIRST = 0
RUNS_ON_DEVICE = 0
_NAME = "libascendcl.so"
_INITIALISED_ALREADY = 100002
_MEANINGS = {
    **dict.fromkeys((100003, 100012, 100013, 100015), "not a model that this CANN can read"),
    100039: "this is the toolkit's link-time stub, not the runtime",
    **dict.fromkeys((200000, 207001, 245000), "out of device memory"),
    **dict.fromkeys((200002, 107001, 207004), "no such device"),
    507008: "the SoC's version cannot be read: check the driver, and a container's devices",
}


class Dims(c.Structure):
    _fields_ = (("name", c.c_char * 128), ("count", c.c_size_t), ("dims", c.c_int64 * 128))


class Batches(c.Structure):
    _fields_ = (("count", c.c_size_t), ("sizes", c.c_uint64 * 128))


_PTR, _SIZE, _INT, _ID, _REF = c.c_void_p, c.c_size_t, c.c_int, c.c_uint32, c.POINTER

# Those that return a status, with their arguments.
_CALLS: dict[str, tuple[type, ...]] = {
    "aclInit": (c.c_char_p,),
    "aclrtGetDeviceCount": (_REF(_ID),),
    "aclrtSetDevice": (_INT,),
    "aclrtResetDevice": (_INT,),
    "aclrtGetRunMode": (_REF(_INT),),
    "aclrtCreateContext": (_REF(_PTR), _INT),
    "aclrtDestroyContext": (_PTR,),
    "aclrtGetCurrentContext": (_REF(_PTR),),
    "aclrtSetCurrentContext": (_PTR,),
    "aclrtCreateStream": (_REF(_PTR),),
    "aclrtDestroyStream": (_PTR,),
    "aclrtSynchronizeStream": (_PTR,),
    "aclrtMalloc": (_REF(_PTR), _SIZE, _INT),
    "aclrtFree": (_PTR,),
    "aclrtMemcpy": (_PTR, _SIZE, _PTR, _SIZE, _INT),
    "aclrtMemcpyAsync": (_PTR, _SIZE, _PTR, _SIZE, _INT, _PTR),
    "aclrtMemset": (_PTR, _SIZE, c.c_int32, _SIZE),
    "aclrtMemsetAsync": (_PTR, _SIZE, c.c_int32, _SIZE, _PTR),
    "aclmdlQuerySizeFromMem": (_PTR, _SIZE, _REF(_SIZE), _REF(_SIZE)),
    "aclmdlLoadFromMemWithMem": (_PTR, _SIZE, _REF(_ID), _PTR, _SIZE, _PTR, _SIZE),
    "aclmdlUnload": (_ID,),
    "aclmdlGetDesc": (_PTR, _ID),
    "aclmdlDestroyDesc": (_PTR,),
    "aclmdlDestroyDataset": (_PTR,),
    "aclDestroyDataBuffer": (_PTR,),
    "aclmdlAddDatasetBuffer": (_PTR, _PTR),
    "aclmdlGetInputDims": (_PTR, _SIZE, _REF(Dims)),
    "aclmdlGetOutputDims": (_PTR, _SIZE, _REF(Dims)),
    "aclmdlGetCurOutputDims": (_PTR, _SIZE, _REF(Dims)),
    "aclmdlGetDynamicBatch": (_PTR, _REF(Batches)),
    "aclmdlSetDynamicBatchSize": (_ID, _PTR, _SIZE, c.c_uint64),
    "aclmdlExecuteAsync": (_ID, _PTR, _PTR, _PTR),
}
# Those that return something else: its type, then the arguments.
_QUERIES: dict[str, tuple[type, tuple[type, ...]]] = {
    "aclGetRecentErrMsg": (c.c_char_p, ()),
    "aclmdlCreateDesc": (_PTR, ()),
    "aclmdlCreateDataset": (_PTR, ()),
    "aclCreateDataBuffer": (_PTR, (_PTR, _SIZE)),
}
for _side in ("Input", "Output"):
    _QUERIES[f"aclmdlGetNum{_side}s"] = _SIZE, (_PTR,)
    _QUERIES[f"aclmdlGet{_side}SizeByIndex"] = _SIZE, (_PTR, _SIZE)
    _QUERIES[f"aclmdlGet{_side}NameByIndex"] = c.c_char_p, (_PTR, _SIZE)
    _QUERIES[f"aclmdlGet{_side}DataType"] = _INT, (_PTR, _SIZE)
    _QUERIES[f"aclmdlGet{_side}Format"] = _INT, (_PTR, _SIZE)

_starting = threading.Lock()
_started_in: int | None = None  # a process


@cache
def _functions() -> dict[str, Any]:
    signatures = {name: (_INT, arguments) for name, arguments in _CALLS.items()} | _QUERIES
    try:
        library = c.CDLL(_NAME)
        return {
            name: c.CFUNCTYPE(result, *arguments)((name, library))
            for name, (result, arguments) in signatures.items()
        }
    except (OSError, AttributeError) as error:
        raise NpuError(
            f"Ascend needs CANN's runtime ({error}). Install CANN, and source its "
            "set_env.sh before starting Python."
        ) from None


def is_installed() -> bool:
    try:
        return bool(_functions())
    except NpuError:
        return False


def start() -> None:
    """Starts ACL once. It is never finalised, which would end it for the whole process."""
    global _started_in
    check_process()
    with _starting:
        if _started_in is None:
            if (status := query("aclInit", None)) != _INITIALISED_ALREADY:
                _check("aclInit", status)
            _started_in = os.getpid()


def is_inherited() -> bool:
    """Whether this is a fork of the process that started ACL. A call could hang here."""
    return _started_in not in (None, os.getpid())


def check_process() -> None:
    if is_inherited():
        raise NpuError(
            "ACL cannot be used in a fork of the process that started it. With multiprocessing, "
            'choose the start method "spawn".'
        )


def query(name: str, *arguments: object) -> Any:
    return _functions()[name](*arguments)


def call(name: str, *arguments: object) -> None:
    _check(name, query(name, *arguments))


def create(name: str, *arguments: object) -> int:
    """Calls a function that returns a new handle."""
    if not (handle := query(name, *arguments)):
        raise NpuError(f"ACL's {name} failed{_detail()}")
    return int(handle)


def _check(name: str, status: int) -> None:
    if status:
        meaning = f" ({_MEANINGS[status]})" if status in _MEANINGS else ""
        raise NpuError(f"ACL's {name} failed with error {status}{meaning}{_detail()}")


def _detail() -> str:
    message = query("aclGetRecentErrMsg")
    return f": {' '.join(os.fsdecode(message).split())}" if message else ""
