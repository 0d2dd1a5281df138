"""Places the plugin among Ollama's backends.

Ollama looks in each folder of lib/ollama, and names the first libggml-* there in
GGML_BACKEND_PATH. Ours is a copy that hands over to the installed plugin: see
native/backend/forward.h.
"""

import contextlib
import os
import shutil
import stat
import sys
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.library.native import qnn_folder

_FOLDER, _FILE, _HEADING = "npu", "installed.txt", "ggml-npu installed 1"
_SERVER = "llama-server.exe" if sys.platform == "win32" else "llama-server"
_ELEVATE = "from an administrator's terminal" if sys.platform == "win32" else "with sudo"


def find_libraries() -> Path:
    """lib/ollama, of the `ollama` that is on PATH."""
    if program := shutil.which("ollama"):
        folder = Path(program).resolve().parent
        for prefix in (folder, folder.parent):
            if (prefix / "lib" / "ollama").is_dir():
                return prefix / "lib" / "ollama"
    raise NpuError("Ollama was not found on PATH. Name its lib/ollama folder with --folder.")


def install(libraries: Path) -> Path:
    """Returns the folder that it made."""
    if not (libraries / _SERVER).is_file():
        raise NpuError(
            f"{libraries} has no {_SERVER}, so it is not lib/ollama of an Ollama that can load "
            "the plugin. Update Ollama, or name that folder with --folder."
        )
    folder, plugin = libraries / _FOLDER, runtime.plugin_path()
    variables = {"GGML_NPU_QNN_DIR": qnn_folder(), "GGML_NPU_PYTHON": os.environ["GGML_NPU_PYTHON"]}
    lines = [_HEADING, str(plugin), *(f"{name}={value}" for name, value in variables.items())]
    try:
        lines += [line for line in _settings(folder) if line.partition("=")[0] not in variables]
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)  # Ollama's service has a user of its own
        _replace(folder / _FILE, os.fsencode("\n".join(lines) + "\n"))
        _replace(folder / plugin.name, plugin.read_bytes())
    except OSError as error:
        raise _cannot_change(folder, error) from None
    return folder


def remove(libraries: Path) -> Path | None:
    """Returns the folder that held the plugin, if one did. Others' files there stay."""
    folder = libraries / _FOLDER
    ours = [folder / runtime.plugin_path().name, folder / _FILE]
    if not any(path.exists() for path in ours):
        return None
    try:
        for path in ours:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_change(folder, error) from None
    with contextlib.suppress(OSError):
        folder.rmdir()
    return folder


def private_folder() -> Path | None:
    """One that keeps other users, such as Ollama's on Linux, from what the plugin needs."""
    if sys.platform == "win32":
        return None
    needed = [runtime.plugin_path(), qnn_folder(), Path(sys.executable).resolve(), Path(__file__)]
    folders = (folder for path in needed for folder in path.parents)
    return next((folder for folder in folders if not folder.stat().st_mode & stat.S_IXOTH), None)


def _settings(folder: Path) -> list[str]:
    """The lines of an earlier install that set a variable, since the user may have added some."""
    if not (folder / _FILE).is_file():
        return []
    return os.fsdecode((folder / _FILE).read_bytes()).splitlines()[2:]


def _replace(path: Path, content: bytes) -> None:
    """A running Ollama may have the old file mapped, so that is not written to."""
    partial = path.with_name("partial")
    partial.write_bytes(content)
    partial.chmod(0o644)
    partial.replace(path)


def _cannot_change(folder: Path, error: OSError) -> NpuError:
    return NpuError(
        f"cannot change {folder}: {error.strerror}. Stop Ollama, and run this {_ELEVATE}."
    )
