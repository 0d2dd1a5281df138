"""Damaged GGUF headers, and types that are newer than the `gguf` package."""

import contextlib
import os
import struct
import subprocess

import gguf
import numpy as np
import pytest
from support.models import Tiny
from support.places import COMMAND, environment

from ggml_npu import NpuError
from ggml_npu.host import gguf_file
from ggml_npu.host.weights import weights_of

NEWER = max(gguf.GGML_QUANT_SIZES) + 1


@pytest.fixture(scope="module")
def whole(tiny):
    return tiny(layers=1, types=("Q4_0", "F16", "Q8_0"))[0]


def changed(source, path, after, skip, form, value, size=None):
    """A copy with one number changed, `skip` bytes after a name. Zeros fill it up to `size`."""
    data = bytearray(source.read_bytes())
    struct.pack_into(form, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    os.truncate(path, size or len(data))
    return path


@pytest.mark.quick
def test_the_tensors_are_those_that_the_gguf_package_finds(whole, tmp_path):
    first = Tiny(layers=1).write(tmp_path / "split.gguf", tensors_per_file=5)
    for model in (whole, first):
        tensors = [t for path in gguf_file.files_of(model) for t in gguf.GGUFReader(path).tensors]
        assert len(tensors) == 12
        assert [a.tobytes() for a in weights_of(model)] == [t.data.tobytes() for t in tensors]
    gguf_file.files_of(first)[1].write_bytes(b"GGUF")
    with pytest.raises(NpuError, match="00002-of-00003"):
        gguf_file.check(first)


@pytest.mark.parametrize("name", [b"token_embd.weight", b"\0output.weight"])  # the first, the last
@pytest.mark.quick
def test_a_newer_type_opens_with_its_exact_size(whole, tmp_path, name):
    newer = changed(whole, tmp_path / "newer.gguf", name, 20, "<I", NEWER + 1)
    with pytest.raises(ValueError):
        gguf.GGUFReader(newer)
    assert all(map(np.array_equal, weights_of(newer), weights_of(whole)))


def test_llama_cpp_runs_a_type_that_the_package_lacks(cli, tmp_path):
    """F8_E4M3 has a byte for each value, as I8 has."""
    path = Tiny(layers=1).write(tmp_path / "plain.gguf")
    reader, writer = gguf.GGUFReader(path), gguf.GGUFWriter(tmp_path / "bytes.gguf", "llama")
    Tiny(layers=1)._describe(writer)
    for tensor in reader.tensors:
        is_chosen = tensor.name == "blk.0.ffn_up.weight"
        writer.add_tensor(
            tensor.name, np.full_like(tensor.data, 8, np.int8) if is_chosen else tensor.data
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = changed(tmp_path / "bytes.gguf", tmp_path / "f8.gguf", b"ffn_up.weight", 20, "<I", 43)
    for arguments in (("run", model, "-p", "a", "-n", 1, "-c", 256), ("cache", "clear", model)):
        result = cli(*arguments)
        assert result.returncode == 0, result.stderr
    assert not list(tmp_path.glob("cache/*.graph"))


DAMAGE = {
    "version": (b"GGUF", 0, "<I", 1 << 24, "version"),
    "tensors": (b"GGUF", 4, "<Q", 1 << 40, "claims"),
    "more keys": (b"GGUF", 12, "<Q", 1000, "damaged"),
    "key's length": (b"GGUF", 20, "<Q", 1 << 28, "damaged"),
    "text's length": (b"general.architecture", 4, "<Q", 2**64 - 1, "past the end"),
    "value's type": (b"block_count", 0, "<I", 99, "block_count"),
    "strings": (b"ggml.tokens", 8, "<Q", 100_000_000, "tokens"),
    "numbers": (b"ggml.scores", 8, "<Q", 200_000_000, "damaged"),
    "axes": (b"token_embd.weight", 0, "<I", 9, "9 axes"),
    "row": (b"token_embd.weight", 4, "<Q", 95, "whole blocks"),
    "rows": (b"token_embd.weight", 12, "<Q", 1 << 50, "ends before"),
    "type": (b"token_embd.weight", 20, "<I", 1 << 20, "unknown type"),
    "offset": (b"attn_q.weight", 24, "<Q", 64, "not where"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.quick
def test_damage_is_named(whole, tmp_path, kind):
    *change, words = DAMAGE[kind]
    with pytest.raises(NpuError, match=f"cannot load .*{words}.*Download it again"):
        gguf_file.check(changed(whole, tmp_path / "bad.gguf", *change, size=1 << 30))


def test_no_cut_or_changed_byte_of_a_header_raises_anything_else(whole, tmp_path):
    data, path = whole.read_bytes(), tmp_path / "bad.gguf"
    places = np.random.default_rng(0).integers(gguf_file.tensors_of(whole)[0].offset, size=200)
    for place in places:
        path.write_bytes(data[:place])
        with pytest.raises(NpuError):
            gguf_file.check(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x90]) + data[place + 1 :])
        with contextlib.suppress(NpuError):
            gguf_file.check(path)


@pytest.mark.parametrize(
    "command",
    [
        *("run -p a", "explain", "verify", "estimate", "tune", "calibrate -o out"),
        *("compile -o out", "cache clear", "run -p a --device htp --weights int8"),
        *("verify whole.gguf --mmproj", "compile whole.gguf -o out --mmproj"),
    ],
)
def test_every_command_refuses_a_damaged_header_cheaply(whole, tmp_path, command):
    """Given this count of strings, ggml's own reader takes 3 GB."""
    model = changed(whole, tmp_path / "bad.gguf", *DAMAGE["strings"][:-1], size=1 << 30)
    (tmp_path / "whole.gguf").symlink_to(whole)
    with subprocess.Popen(
        [COMMAND, *command.split(), model],
        env=environment(cache=tmp_path / "cache"),
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        message = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1
    assert message.splitlines()[-1].startswith(f"ggml-npu: cannot load {model}: the value of")
    assert "Traceback" not in message
    assert usage.ru_maxrss < 500 << 10
