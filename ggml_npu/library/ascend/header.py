"""The header of an `.om` file."""

import struct

from ggml_npu.errors import NpuError

_MAGIC = b"IMOD"
_HEADER = struct.Struct("<4xI68xI104xQ64x")  # its length; the payload's, in an old and a new field


def is_om(data: bytes) -> bool:
    """Raises `NpuError` for one that is shorter than its header says."""
    if not data.startswith(_MAGIC):
        return False
    length, old, new = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
    if len(data) < (whole := max(length, _HEADER.size) + (new or old)):
        raise NpuError(f"this .om model is cut short: it has {len(data)} of {whole} bytes.")
    return True
