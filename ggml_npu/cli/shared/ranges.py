"""Finds the ranges that an integer mode needs, and calibrates if the user named none."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from ggml_npu import cache, runtime
from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.wire.ranges import Ranges


def prepare_ranges(model: Path | None, runs_here: bool) -> None:
    """Call it before any device starts. One that `runs_here` is started, to check the mode."""
    numerics = Numerics.chosen()
    if not numerics.bits or (runs_here and cache.is_bundle(runtime.cache_folder())):
        return
    if named := os.environ.get("GGML_NPU_RANGES"):
        os.environ["GGML_NPU_RANGES"] = os.path.expanduser(named)
    elif model:
        os.environ["GGML_NPU_RANGES"] = os.fspath(_kept_for(model))
    path, device = os.environ.get("GGML_NPU_RANGES", ""), os.environ.get("GGML_NPU_DEVICE", "")
    chip = chips.find(os.environ.get("GGML_NPU_SOC", ""))
    name = f"QNN-{device.upper()}" if device.lower() in runtime.DEVICES else "QNN-HTP"
    target = Target.of(
        runtime.start().name if runs_here and model else name, chip.id if chip else 0
    )
    numerics.check(target)
    if model and not named and not os.path.exists(path):
        _calibrate(model, Path(path))
    ranges = Numerics.read(numerics.weights, path, target).ranges
    if model and named and ranges:
        _check_weights(ranges, model)


def _kept_for(model: Path) -> Path:
    from ggml_npu.host.weights import weights_of  # slow to import

    digest = runtime.digest(0, 0, version("ggml-npu").encode().ljust(16)[:16])
    for array in weights_of(model):
        digest = runtime.digest(array.ctypes.data, array.nbytes, digest)
    return runtime.cache_folder() / "ranges" / f"{digest.hex()}.json"


def _check_weights(ranges: Ranges, model: Path) -> None:
    from ggml_npu.host.weights import weights_of

    arrays = weights_of(model)
    ours = {runtime.digest(array.ctypes.data, array.nbytes)[:8].hex() for array in arrays}
    if not ours.issuperset(ranges.matrices):
        raise ranges.misfit()


def _calibrate(model: Path, path: Path) -> None:
    """In another process, since this one's plugin must not start before the file is there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NpuError(
            f"cannot keep ranges in {path.parent}: {error.strerror}. Give --ranges a file from "
            '"ggml-npu calibrate".'
        ) from None
    main = "from ggml_npu.cli import main; main()"
    command = [sys.executable, "-P", "-c", main, "calibrate", f"-o{path}", "--", str(model)]
    unwanted = ("WEIGHTS", "STATS", "TRACE", "BUNDLING", "SOC")
    variables = os.environ | {f"GGML_NPU_{name}": "" for name in unwanted}
    if status := subprocess.call(command, env=variables, stdout=subprocess.DEVNULL):
        if status != 1:  # it has not said why
            raise NpuError(f"calibration ended with status {status}. Memory may have run out.")
        sys.exit(status)
