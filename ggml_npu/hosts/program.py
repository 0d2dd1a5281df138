"""Starts a dynamically linked ggml program with the plugin in use."""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from ggml_npu import runtime
from ggml_npu.errors import NpuError


def environment() -> dict[str, str]:
    """This process's environment, with the library that loads the plugin preloaded."""
    runtime.configure()
    variables = dict(os.environ)

    def prepend(name: str, item: object) -> None:
        variables[name] = os.pathsep.join(filter(None, [str(item), variables.get(name)]))

    preload = runtime.native_file("libggml-npu-preload.so")
    if " " in str(preload):  # LD_PRELOAD splits at spaces, and the search path does not
        prepend("LD_LIBRARY_PATH", preload.parent)
        prepend("LD_PRELOAD", preload.name)
    else:
        prepend("LD_PRELOAD", preload)
    if os.path.basename(variables.get("GGML_BACKEND_PATH", "")) == runtime.plugin_path().name:
        del variables["GGML_BACKEND_PATH"]  # older hosts would list the device twice
    return variables


def become(command: Sequence[str]) -> NoReturn:
    """Replaces this process, so that the program's signals and exit status are its own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(os.path.expanduser(command[0]), list(command), environment())
    except OSError as error:
        raise NpuError(
            f"cannot run {command[0]}: {error.strerror}. Give its full path, or put it on PATH."
        ) from None
