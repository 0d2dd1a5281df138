"""Fills a bundle or the cache: llama.cpp runs a model while the plugin only compiles."""

import contextlib
import ctypes as c
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ggml_npu import cache, runtime
from ggml_npu.errors import NpuError
from ggml_npu.host import llama, program
from ggml_npu.host.chat import Chat
from ggml_npu.host.projector import PICTURE, Projector
from ggml_npu.host.session import Session
from ggml_npu.host.weights import weight_finder, weights_of
from ggml_npu.tools import manifest

# Prompts whose ops ggml asks about in different ways. The last needs more than one batch.
_LENGTHS = (7, 1, 2, 40, 520)
# ggml's CPU computes the first batch, to find the scales that keep the model's values within fp16.
_SAMPLE = (
    "On 14 March the survey ship reached the ice. Its crew (26 in all) had 1,900 kg of stores, a "
    'sledge and two radios. "Is that enough?" asked the cook; nobody knew. The log for that day '
    "reads: wind NW, force 7, -18 C. They worked out the drift as d = v * t / 2, checked it twice, "
    "and turned north at dusk."
)
_SAMPLE_TOKENS = 128
_NOTHING = "nothing of this model is offloaded. Check GGML_NPU_CPU_OPS."


def begin(folder: Path, for_simulator: bool) -> None:
    """From now on, this process and its children compile into `folder`, and execute nothing."""
    if cache.entries(folder) and not cache.is_bundle(folder):
        raise NpuError(f"{folder} is a cache, not a bundle. Choose an empty folder.")
    with contextlib.suppress(OSError):  # the plugin reports a folder that it cannot write
        folder.mkdir(parents=True, exist_ok=True)
    os.environ["GGML_NPU_CACHE"] = os.fspath(folder)
    os.environ["GGML_NPU_BUNDLING"] = "simulator" if for_simulator else "hardware"
    runtime.open_bundle()


def begin_cache() -> Path:
    """The same for the cache, whose folder this returns."""
    if cache.is_bundle(folder := runtime.cache_folder()):
        raise NpuError(f"{folder} is a bundle, not a cache. To add to it, name it with -o.")
    os.environ["GGML_NPU_BUNDLING"] = "cache"
    runtime.start()
    return folder


def fill(model: Path, context: int, mmproj: Path | None, command: Sequence[str]) -> None:
    """`command` is one of the user's llama.cpp programs, with any options that change graphs."""
    if not command:
        with runtime.learning():
            _fill_from_bindings(model, context, mmproj)
        return
    if runtime.start().name not in ("QNN-CPU", "QNN-GPU"):  # which need no scales
        # A program's first batch is otherwise its warm-up, of two tokens.
        most = 120 if _embeds(command) else context // 2
        _fill_from_program(model, context, mmproj, [*command, "--no-warmup"], _SAMPLE[:most])
    _fill_from_program(model, context, mmproj, command, _words(min(context // 8, 40)))


def _fill_from_bindings(model: Path, context: int, mmproj: Path | None) -> None:
    with _on_cpu(model) as session:
        embeds = session.embeds
    if embeds and mmproj:
        raise NpuError("with --mmproj, an embedding model needs its program. Name that after --.")
    if embeds:
        _embed(model, context)
    else:
        with contextlib.closing(Chat(model, context)) as chat:
            chat.feed_text(_SAMPLE, min(_SAMPLE_TOKENS, context))
            for length in _LENGTHS:
                chat.feed(0, min(length, context))
            # A model in several splits has another last one for drafts, and a bundle must hold it.
            if cache.is_bundle(runtime.cache_folder()):
                chat.feed(0, min(_LENGTHS[0], context), all_outputs=True)
            if mmproj:
                _show_samples(chat, mmproj)
    if not runtime.stats()["dispatches"]:
        raise NpuError(_NOTHING)


def _on_cpu(model: Path) -> Session:
    return Session(model, None, 256, "auto", lambda: None)


def _embed(path: Path, context: int) -> None:
    options = {"n_gpu_layers": -1, "n_ctx": context, "flash_attn": True, "verbose": False}
    model = llama.bindings().Llama(os.fspath(path), embedding=True, **options)
    with contextlib.closing(model), llama.failures():
        most = llama.bindings().llama_model_n_ctx_train(model.model) - 8
        model.embed(_SAMPLE[: min(most, context) // 2])
        for length in _LENGTHS:
            model.embed(_words(min(length, most)))


def _show_samples(chat: Chat, mmproj: Path) -> None:
    model, context = chat.handles
    with Projector(mmproj, model, True, "auto", lambda: None) as projector:
        for sample in projector.samples:
            llama.bindings().llama_memory_clear(llama.bindings().llama_get_memory(context), False)
            projector.feed(context, sample)


def _words(count: int) -> str:
    return " ".join("a" * count)


def _embeds(command: Sequence[str]) -> bool:
    return "embedding" in Path(command[0]).name


def _arguments(command: Sequence[str], mmproj: Path | None, scratch: Path) -> list[str]:
    """What the program needs besides a model and a prompt."""
    if _embeds(command):
        return []
    if not mmproj:
        return ["-n", "3", "--ignore-eos", "-no-cnv"]
    arguments = ["-n", "3", "--ignore-eos", "--mmproj", os.fspath(mmproj)]
    if {"--image", "--audio"} & set(command):
        return arguments
    picture = scratch / "picture.ppm"
    picture.write_bytes(b"P6 %d %d 255\n" % PICTURE.size + PICTURE.pixels().tobytes())
    return [*arguments, "--image", os.fspath(picture)]


def _fill_from_program(
    model: Path, context: int, mmproj: Path | None, command: Sequence[str], prompt: str
) -> None:
    ours = ["-m", os.fspath(model), "-c", str(context), "-ngl", "999", "-p", prompt]
    with tempfile.TemporaryDirectory() as scratch:
        ours += _arguments(command, mmproj, Path(scratch))
        arguments = [os.path.expanduser(command[0]), *ours, *command[1:]]
        stats = Path(scratch, "stats.json")
        variables = program.environment() | {"GGML_NPU_STATS": os.fspath(stats)}
        if failure := _run(arguments, variables):
            raise NpuError(f"{command[0]} failed: {failure}")
        if not stats.exists() or not json.loads(stats.read_text())["dispatches"]:
            raise NpuError(
                f"{command[0]} offloaded nothing. It must be llama.cpp's llama-completion, "
                "llama-embedding or llama-mtmd-cli, built with shared libraries."
            )


def _run(arguments: Sequence[str], variables: dict[str, str]) -> str:
    """Passes on the plugin's lines. Returns the program's last words if it fails."""
    quiet, last = subprocess.DEVNULL, ""
    try:
        child = subprocess.Popen(
            arguments, env=variables, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE
        )
    except OSError as error:
        return f"{error.strerror}. Give its full path, or put it on PATH."
    with child:
        try:
            for line in map(os.fsdecode, child.stderr or ()):
                last = line.strip() or last
                if (start := line.find("ggml-npu: ")) >= 0:
                    sys.stderr.write(line[start:])
        except BaseException:
            child.kill()
            raise
    return f"exit status {child.returncode}: {last}" if child.returncode else ""


def add_requests(files: Sequence[Path], requests: Sequence[Path]) -> None:
    """Compiles what runs missed or left unfinished. A request names its weights only by digest."""
    arrays = [array for file in files for array in weights_of(file)]
    words = [word for array in arrays for word in (array.ctypes.data, array.nbytes)]
    weights, count = (c.c_size_t * len(words))(*words), c.c_size_t(len(arrays))
    for request in requests:
        runtime.check(runtime.library().npu_add_request(os.fsencode(request), weights, count))


def why_static(folder: Path, mmproj: Path | None) -> str | None:
    """Why the bundle's language model serves only the lengths that it has met, if that is so."""
    static = [about for entry in cache.entries(folder) if (about := entry.about()).why_static]
    is_projector = weight_finder(mmproj) if mmproj else lambda *_: False
    return next((each.why_static for each in static if not is_projector(*each.weight)), None)


def why_sized(model: Path, mmproj: Path) -> str | None:
    """Why its projector may serve only the sizes of input that it has met, if that is so."""
    try:
        with (
            _on_cpu(model) as session,
            Projector(mmproj, session.handle, True, "auto", lambda: None) as it,
        ):
            media = [sample.medium for sample in it.samples if not it.has_one_size(sample)]
    except NpuError as error:
        return f"whether the projector has a graph for each size is unknown, as {error}".rstrip(".")
    return f"the projector has a graph for each size of {' and '.join(media)}" if media else None


def finish(folder: Path) -> int:
    """Lists the files, and lets others read them as any that the user makes. Returns their size."""
    os.umask(umask := os.umask(0))
    manifest.write(folder)
    paths = [folder / cache.BUNDLE_LABEL, folder / manifest.NAME]
    paths += [entry.path for entry in cache.entries(folder)]
    for path in paths:
        path.chmod(0o666 & ~umask)
    return sum(path.stat().st_size for path in paths)
