"""The encoder of pictures or sound that llama.cpp's --mmproj names."""

import contextlib
import ctypes as c
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host import llama
from ggml_npu.host.session import BATCH, FLASH, Model, State, Visitor, Watch, thread_count
from ggml_npu.host.tensors import Bytes, Floats, Tensor

_TEXT_CHUNK = 0


@dataclass(frozen=True)
class Sample:
    """A made-up input: the width and height of a picture, or the seconds of a sound."""

    medium: str
    size: tuple[int, ...]

    def __str__(self) -> str:
        size = " x ".join(map(str, self.size))
        return f"a picture of {size}" if self.medium == "picture" else f"{size} seconds of sound"

    def pixels(self) -> Bytes:
        """A disc on a slope of colours."""
        y, x = np.indices(self.size[::-1]) / max(self.size)
        disc = np.hypot(x - 0.4, y - 0.3) < 0.2
        return np.asarray(255 * np.dstack([np.maximum(x, disc), y * ~disc, (1 - x) / 2]), np.uint8)

    def sound(self, rate: int) -> Floats:
        """A rising tone that swells and fades."""
        time = np.arange(self.size[0] * rate) / rate
        return np.asarray(np.sin(900 * time * (1 + time)) * np.sin(9 * time) / 2, np.float32)


PICTURE, SOUND = Sample("picture", (448, 448)), Sample("sound", (2,))
_OTHER = {PICTURE: Sample("picture", (640, 360)), SOUND: Sample("sound", (5,))}


def bindings() -> Any:
    llama.bindings()
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise NpuError(
            "--mmproj needs llama.cpp's libmtmd, which this llama-cpp-python was built without. "
            "Install it again without -DLLAVA_BUILD=OFF."
        ) from None
    mtmd_cpp.mtmd_helper_log_set(llama.log_callback(), None)
    return mtmd_cpp


class Projector(Model):
    """For a language model that llama.cpp has loaded, and that must outlive it."""

    def __init__(
        self, path: Path, language_model: Any, on_device: bool, flash: str, poll: Callable[[], None]
    ) -> None:
        super().__init__(path)
        api = self._api = bindings()
        self._watch = Watch(self.ggml, None, poll)
        self._width = llama.bindings().llama_model_n_embd_inp(language_model)
        about = api.mtmd_context_params_default()
        about.use_gpu, about.print_timings, about.n_threads = on_device, False, thread_count()
        about.flash_attn_type = FLASH[flash]
        self._callback = about.cb_eval = type(about.cb_eval)(self._watch)
        self._handle = api.mtmd_init_from_file(os.fsencode(path), language_model, about)
        if not self._handle:
            raise NpuError(
                f"llama.cpp cannot load {path} as this model's projector: "
                f"{llama.reason('it gave no reason')}. Give --mmproj the file that came with it."
            )
        self._exit.callback(api.mtmd_free, self._handle)
        takes = api.mtmd_support_vision(self._handle), api.mtmd_support_audio(self._handle)
        self.samples = [sample for sample, is_taken in zip(_OTHER, takes, strict=True) if is_taken]
        if not self.samples:
            self._exit.close()
            raise NpuError(f"{path} encodes neither pictures nor sound. Leave out --mmproj.")

    def run(
        self,
        batches: Sequence[Sample],
        visitor: Visitor | None = None,
        all_outputs: bool = True,
        state: State | None = None,
    ) -> Floats:
        """The embeddings of each sample's first tile. Any others run on graphs like its own."""
        return np.concatenate([self._encode(sample, visitor) for sample in batches])

    def _encode(self, sample: Sample, visitor: Visitor | None) -> Floats:
        api = self._api
        with self._chunks(sample) as chunks:
            count = api.mtmd_input_chunks_size(chunks)
            parts = (api.mtmd_input_chunks_get(chunks, i) for i in range(count))
            tile = next(p for p in parts if api.mtmd_input_chunk_get_type(p) != _TEXT_CHUNK)
            self._watch.visitor = visitor
            self._watch.compute(lambda: api.mtmd_encode_chunk(self._handle, tile))
            shape = api.mtmd_input_chunk_get_n_tokens(tile), self._width
            return np.ctypeslib.as_array(api.mtmd_get_output_embd(self._handle), shape).copy()

    def feed(self, context: Any, sample: Sample) -> None:
        """Gives the sample to an empty context of the language model, as a chat would."""
        with self._chunks(sample) as chunks:
            arguments = self._handle, context, chunks, 0, 0, BATCH, True, c.byref(c.c_int32())
            self._watch.visitor = None
            self._watch.compute(lambda: self._api.mtmd_helper_eval_chunks(*arguments))

    def has_one_size(self, sample: Sample) -> bool:
        """Whether the device gets the same graph for inputs of that medium that differ in size."""
        device = runtime.start().name

        def shapes(sample: Sample) -> set[tuple[int, ...]]:
            def visit(_number: int, node: Tensor) -> None:
                if self.ggml.text("backend_buffer_name", node.root.buffer) == device:
                    found.add(tuple(node.ne))
                node.skip()

            found: set[tuple[int, ...]] = set()
            self.run([sample], visit)
            return found

        with runtime.in_mode(runtime.Mode.SKIP):
            return shapes(sample) == shapes(_OTHER[sample])

    @contextlib.contextmanager
    def _chunks(self, sample: Sample) -> Iterator[Any]:
        api = self._api
        if sample.medium == "picture":
            pixels = np.ctypeslib.as_ctypes(sample.pixels().ravel())
            bitmap = api.mtmd_bitmap_init(*sample.size, pixels)
        else:
            sound = sample.sound(api.mtmd_get_audio_sample_rate(self._handle))
            bitmap = api.mtmd_bitmap_init_from_audio(len(sound), np.ctypeslib.as_ctypes(sound))
        chunks, prompt = api.mtmd_input_chunks_init(), api.mtmd_default_marker() + b"a"
        try:
            text = api.mtmd_input_text(prompt, len(prompt), True, True)
            if api.mtmd_tokenize(self._handle, chunks, c.byref(text), (c.c_void_p * 1)(bitmap), 1):
                why = llama.reason("it gave no reason")
                raise NpuError(f"{self.path} does not take {sample}: {why}.")
            yield chunks
        finally:
            api.mtmd_input_chunks_free(chunks)
            api.mtmd_bitmap_free(bitmap)
