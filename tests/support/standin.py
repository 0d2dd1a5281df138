"""Builds and steers the stand-ins in tests/standin."""

import ctypes as c
import subprocess
from functools import cache

from support.places import ROOT, qnn_folder

COUNTERS = (
    *("allocations", "frees", "registrations", "deregistrations", "contexts", "contexts freed"),
    *("violations", "bytes by handle", "bytes by client buffer"),
    *("voters", "corner", "scaling", "polling", "groups", "groups joined", "spill-fill bytes"),
    "domains",
)


def compile_c(source, output, *flags):
    warnings = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", "-O1", "-g", *warnings, source, "-o", output, *flags], check=True)
    return output


def build(folder):
    """Returns the settings under which the plugin sees an HTP with shared memory."""
    sources, shared = ROOT / "tests" / "standin", ("-shared", "-fPIC")
    compile_c(sources / "rpcmem.c", folder / "libcdsprpc.so", *shared)
    link = (f"-L{folder}", "-lcdsprpc", "-ldl")
    compile_c(sources / "provider.c", folder / "libQnnHtp.so", *shared, *link)
    (folder / "libQnnSystem.so").symlink_to(qnn_folder() / "libQnnSystem.so")
    return {
        "device": "htp",
        "check": "off",  # it is on for an NPU, and would add to what the tests count
        "qnn_dir": folder,
        "LD_LIBRARY_PATH": folder,
        "STANDIN_REAL_QNN": qnn_folder() / "libQnnHtp.so",
    }


# These run in a host.


@cache
def _counter(name):
    find = c.CFUNCTYPE(c.POINTER(c.c_long), c.c_char_p)(
        ("standin_counter", c.CDLL("libcdsprpc.so"))
    )
    return find(name.encode())


def counts():
    return {name: _counter(name)[0] for name in COUNTERS}


def fail_once(call, code, after=0):
    _counter(f"pass {call}")[0] = after
    _counter(f"fail {call}")[0] = code
