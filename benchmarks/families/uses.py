"""Each function uses one model as its users do, on the first or the second of two inputs."""

import itertools
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from benchmarks import minilm, smollm2, smolvlm, whisper
from benchmarks.families.running import Process, llama_cpp
from ggml_npu.tools.verify.compare import TEXT

_SPEECH = (
    "The ferry left at dawn with forty sheep and a piano on board.",
    "Please remember to buy milk, and call your mother before the weekend is over.",
)
_RATE = 16000
_TRANSCRIBE = """
import sys, numpy
from pywhispercpp.model import Model
model = Model(sys.argv[1], context_params={"use_gpu": sys.argv[3] == "True"}, n_threads=1)
segments = model.transcribe(numpy.load(sys.argv[2]), language="en", print_progress=False)
print(*(segment.text for segment in segments))
"""


def embed(process: Process, which: int, most: int = 30) -> NDArray[np.float64]:
    """30 sentences, or 5 others. No two are equally long, and the longest has about 150 tokens."""
    words, lengths = itertools.cycle(TEXT.split()), (range(3, 120, 4), range(5, 120, 28))[which]
    texts = [" ".join(itertools.islice(words, length)) for length in lengths[:most]]
    with process.server("-m", minilm.model_path(), "--embeddings") as server:
        return np.array([server.post("embedding", content=t)[0]["embedding"][0] for t in texts])


def transcribe(process: Process, which: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        sound, samples = Path(scratch, "sound.wav"), Path(scratch, "samples.npy")
        subprocess.run(["espeak-ng", "-s", "140", "-w", sound, _SPEECH[which]], check=True)
        with wave.open(str(sound)) as file:
            values = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            times = np.arange(0, len(values), file.getframerate() / _RATE)
        np.save(samples, np.interp(times, np.arange(len(values)), values).astype(np.float32))
        arguments = whisper.model_path(), samples, bool(process.cache)
        return process.output(sys.executable, "-c", _TRANSCRIBE, *arguments).strip()


def describe(process: Process, which: int) -> str:
    picture = Image.new("RGB", ((200, 200), (320, 240))[which], "white")
    if which:
        ImageDraw.Draw(picture).rectangle((90, 50, 230, 190), "blue")
    else:
        ImageDraw.Draw(picture).ellipse((40, 40, 160, 160), "red")
    question = ("What is in this picture?", "Which shape is this, and what colour is it?")[which]
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        picture.save(file.name)
        command = [llama_cpp("llama-mtmd-cli"), "-m", smolvlm.model_path(), "--image", file.name]
        command += ["--mmproj", smolvlm.projector_path()]
        return process.output(*command, "-p", question, *_greedy(process)).strip()


def chat(process: Process, which: int) -> str:
    question = ("What is the capital of France?", f"Sum this up in a line. {TEXT}")[which]
    command = llama_cpp("llama-completion"), "-m", smollm2.model_path(expanded=True), "-st"
    return process.output(*command, "-p", question, *_greedy(process)).strip().splitlines()[-1]


def _greedy(process: Process) -> list[object]:
    return ["-n", 16, "-c", 1024, "--temp", 0, "-t", 1, "-ngl", 99 if process.cache else 0]
