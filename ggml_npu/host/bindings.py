"""Registers the plugin with ggml-python or llama-cpp-python."""

import ctypes as c
import os
import sys
from importlib import import_module
from importlib.util import find_spec

from ggml_npu import runtime
from ggml_npu.errors import NpuError

# Package: the module and the attribute that hold the library which it really computes with.
# llama_cpp._ggml opens a second registry, in which the plugin would go unused.
_HOSTS = {"llama_cpp": ("llama_cpp.llama_cpp", "_lib"), "ggml": ("ggml.ggml", "lib")}

# ggml-python declares no result for these, so ctypes would cut their pointers to 32 bits.
_RETURN_POINTERS = (
    "ggml_backend_alloc_buffer",
    "ggml_backend_cpu_buffer_from_ptr",
    "ggml_backend_cpu_buffer_type",
    "ggml_backend_sched_get_tensor_backend",
)


def register() -> str:
    """Adds the QNN device to llama-cpp-python or ggml-python, and returns the device's name.

    Import that package first if both are installed. Calling this again does nothing more.
    Raises `NpuError` if the device cannot start.
    """
    package = _choose_host()
    module, attribute = _HOSTS[package]
    library = getattr(import_module(module), attribute)
    if package == "ggml":
        for name in _RETURN_POINTERS:
            getattr(library, name).restype = c.c_void_p
    load_into(library)
    return runtime.start().name


def load_into(library: c.CDLL) -> None:
    """Loads the plugin into the ggml that this library is, or links against."""
    by_name = c.CFUNCTYPE(c.c_void_p, c.c_char_p)(address_of("ggml_backend_reg_by_name", library))
    load = c.CFUNCTYPE(c.c_void_p, c.c_char_p)(address_of("ggml_backend_load", library))
    if by_name(b"QNN"):
        return
    check_settings()
    if not c.CFUNCTYPE(c.c_size_t)(address_of("ggml_backend_reg_count", library))():
        c.CFUNCTYPE(None)(address_of("ggml_backend_load_all", library))()
    # On Windows ggml reads a path as ANSI text. The plugin is loaded by now, so its name will do.
    plugin = runtime.plugin_path().name if sys.platform == "win32" else runtime.plugin_path()
    with runtime.collect_errors() as errors:
        if not load(os.fsencode(plugin)):
            raise NpuError(errors[0] if errors else "ggml refused the plugin. Its log says why.")


def address_of(name: str, library: c.CDLL) -> int:
    """Of a function in the ggml that this library is, or links against."""
    places = [library]
    if sys.platform == "win32":  # which does not look in what a library links against
        find = c.CFUNCTYPE(c.c_void_p, c.c_wchar_p)(("GetModuleHandleW", c.windll.kernel32))
        dlls = ("ggml.dll", "ggml-base.dll", "libggml.dll", "libggml-base.dll")
        places += [c.CDLL(dll, handle=handle) for dll in dlls if (handle := find(dll))]
    for place in places:
        if function := getattr(place, name, None):
            return c.cast(function, c.c_void_p).value or 0
    raise NpuError(f"this ggml has no {name}. ggml-npu needs ggml 0.10 or later.")


def check_settings() -> None:
    runtime.configure()
    if ops := os.environ.get("GGML_NPU_CPU_OPS"):
        from ggml_npu.compiler.extensions import load_lowerings
        from ggml_npu.compiler.lowering import parse_cpu_ops  # slow to import, and seldom needed

        load_lowerings()
        parse_cpu_ops(ops)


def _choose_host() -> str:
    found = [name for name in _HOSTS if name in sys.modules]
    if len(found) > 1:
        raise NpuError(
            "both llama_cpp and ggml are imported, and their ggml versions would mix. "
            "Use one process for each."
        )
    found = found or [name for name in _HOSTS if find_spec(name)]
    if not found:
        raise NpuError('there is no ggml to register with. Install the "llama" or "ggml" extra.')
    if len(found) > 1:
        raise NpuError("import llama_cpp or ggml before register(), to say which one you use.")
    return found[0]
