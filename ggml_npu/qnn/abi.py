"""The part of QNN's C interface that compiling needs, for 64-bit little-endian machines.

Fields that we never set are padding. The tests check the layouts against the real libraries.
"""

import ctypes as c
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_uint8, c_uint32, c_uint64, c_void_p

SYSTEM_LIBRARY = "QnnSystem.dll" if sys.platform == "win32" else "libQnnSystem.so"

DATA_TYPES = {
    "int8": 0x008,
    "int16": 0x016,
    "int32": 0x032,
    "int64": 0x064,
    "uint8": 0x108,
    "uint16": 0x116,
    "uint32": 0x132,
    "uint64": 0x164,
    "float16": 0x216,
    "float32": 0x232,
    "float64": 0x264,
    "bool": 0x508,
}
FIXED_POINT = 0x300  # added to an integer type
TENSOR_INPUT, TENSOR_OUTPUT, TENSOR_INTERNAL, TENSOR_STATIC = 0, 1, 3, 4
UNDEFINED = 0x7FFFFFFF
ENCODING_DEFINED = 1
ENCODING_SCALE, ENCODING_AXIS_SCALE, ENCODING_NARROW_SCALE, ENCODING_NARROW_AXIS_SCALE = range(4)
ENCODING_BLOCK_MULTIPLES, ENCODING_FLOAT_BLOCK = 5, 11
PARAM_SCALAR, PARAM_TENSOR = 0, 1
LOG_ERROR = 1
HTP_GRAPH_OPTIMIZATION, HTP_GRAPH_PRECISION, HTP_GRAPH_VTCM_MB = 1, 2, 3
HTP_OPTIMIZATION_LEVEL = 3
PRECISION_FLOAT16 = 1
HTP_CONTEXT_SHARE_WEIGHTS, HTP_CONTEXT_PREPARE_ONLY = 1, 7
HTP_CONTEXT_MAP_FAR = 11  # what ONNX Runtime passes for its option extended_udma
MEMORY_HANDLE = 1
PROFILE_BASIC = 1


class Scale(c.Structure):
    _fields_ = (("scale", c_float), ("offset", c_int32))


class AxisScale(c.Structure):
    _fields_ = (("axis", c_int32), ("count", c_uint32), ("scales", POINTER(Scale)))


class NarrowScale(c.Structure):
    """For codes with fewer bits than their type."""

    _fields_ = (("bits", c_uint32), ("scale", c_float), ("offset", c_int32))


class NarrowAxisScale(c.Structure):
    _fields_ = (
        ("bits", c_uint32),
        ("axis", c_int32),
        ("count", c_uint32),
        ("scales", POINTER(c_float)),
        ("offsets", POINTER(c_int32)),
    )


class FloatBlock(c.Structure):
    _fields_ = (
        ("bits", c_uint32),
        ("block_shape", POINTER(c_uint32)),
        ("scale_offset_pairs", c_void_p),
    )


class BlockMultiples(c.Structure):
    _fields_ = (
        ("axis", c_int32),
        ("scales", c_void_p),
        ("blocks_a_channel", c_uint32),
        ("bits", c_uint32),
        ("storage", c_uint32),  # 0 for a byte each
        ("multiples", c_void_p),
    )


class Encoding(c.Union):
    _fields_ = (
        ("scale", Scale),
        ("axis_scale", AxisScale),
        ("narrow_scale", NarrowScale),
        ("narrow_axis_scale", NarrowAxisScale),
        ("float_block", FloatBlock),
        ("block_multiples", POINTER(BlockMultiples)),
        ("_all", c_uint64 * 4),
    )


class Quantization(c.Structure):
    _fields_ = (("definition", c_uint32), ("encoding", c_uint32), ("value", Encoding))


class Tensor(c.Structure):
    _fields_ = (
        ("version", c_uint64),
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("data_format", c_uint32),
        ("data_type", c_uint32),
        ("quantization", Quantization),
        ("rank", c_uint32),
        ("dimensions", POINTER(c_uint32)),
        ("memory_type", c_uint32),
        ("data", c_void_p),
        ("data_size", c_uint32),
        ("_rest", c_uint64 * 3),
    )


class Scalar(c.Structure):
    _fields_ = (("data_type", c_uint32), ("bits", c_uint64))


class ParamValue(c.Union):
    _fields_ = (("scalar", Scalar), ("tensor", Tensor))


class Param(c.Structure):
    _fields_ = (("kind", c_uint32), ("name", c_char_p), ("value", ParamValue))


class OpConfig(c.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
    )


class Config(c.Structure):
    """A device, context or graph option. Option 0 points at a backend's own structure."""

    _fields_ = (("option", c_uint32), ("custom", c_void_p), ("_rest", c_uint64 * 6))


class HtpDeviceOption(c.Structure):
    """Option 0 names the SoC. Its field moved from offset 4 to offset 8, so both are written."""

    _fields_ = (
        ("option", c_uint32),
        ("soc_before_2_47", c_uint32),
        ("soc", c_uint32),
        ("_rest", c_uint32 * 13),
    )


class HtpGraphOption(c.Structure):
    _fields_ = (
        ("option", c_uint64),
        ("value", c_uint32),
        ("level", c_float),
        ("_rest", c_uint8 * 64),
    )


class HtpContextOption(c.Structure):
    _fields_ = (("option", c_uint64), ("enabled", c_uint8), ("_rest", c_uint8 * 63))


class ProfileEvent(c.Structure):
    _fields_ = (("kind", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


class Provider(c.Structure):
    _fields_ = (
        ("backend_id", c_uint32),
        ("name", c_char_p),
        ("versions", c_uint32 * 6),
        ("functions", c_void_p * 64),
    )


LogCallback = c.CFUNCTYPE(None, c_void_p, c_int32, c_uint64, c_void_p)
_OUT = POINTER(c_void_p)

# Name: slot in the provider's table, then the argument types. Each returns a 64-bit status.
FUNCTIONS: dict[str, tuple[int, tuple[type, ...]]] = {
    "backendCreate": (1, (c_void_p, c_void_p, _OUT)),
    "backendGetBuildId": (4, (POINTER(c_char_p),)),
    "backendValidateOpConfig": (7, (c_void_p, OpConfig)),
    "contextCreate": (9, (c_void_p, c_void_p, c_void_p, _OUT)),
    "contextGetBinarySize": (11, (c_void_p, POINTER(c_uint64))),
    "contextGetBinary": (12, (c_void_p, c_void_p, c_uint64, POINTER(c_uint64))),
    "contextFree": (14, (c_void_p, c_void_p)),
    "graphCreate": (15, (c_void_p, c_char_p, c_void_p, _OUT)),
    "graphAddNode": (18, (c_void_p, OpConfig)),
    "graphFinalize": (19, (c_void_p, c_void_p, c_void_p)),
    "graphExecute": (21, (c_void_p, *(POINTER(Tensor), c_uint32) * 2, c_void_p, c_void_p)),
    "tensorCreateContextTensor": (23, (c_void_p, POINTER(Tensor))),
    "tensorCreateGraphTensor": (24, (c_void_p, POINTER(Tensor))),
    "logCreate": (25, (LogCallback, c_int32, _OUT)),
    "profileCreate": (28, (c_void_p, c_uint32, _OUT)),
    "profileGetEvents": (30, (c_void_p, POINTER(POINTER(c_uint64)), POINTER(c_uint32))),
    "profileGetSubEvents": (31, (c_uint64, POINTER(POINTER(c_uint64)), POINTER(c_uint32))),
    "profileGetEventData": (32, (c_uint64, POINTER(ProfileEvent))),
    "profileFree": (34, (c_void_p,)),
    "deviceCreate": (40, (c_void_p, c_void_p, _OUT)),
}
