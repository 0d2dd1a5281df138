"""The commands on models that embed or have an encoder, and with --mmproj."""

import json
import subprocess
import sys

import pytest
from support.commands import SHORT, assert_one_message
from support.encoders import write_bert, write_projector, write_t5
from support.extensions import WRONG, install
from support.places import environment, llama_cpp, package_folder

NO_PYTHON = {"python": "/nonexistent", "device": "cpu"}
# Both kinds of model have a GELU, and the language model has none.
WRONG_GELU = """
from ggml_npu import lowers

@lowers("GELU", params="_")
def gelu(g, node):
    return g.read(node.src(0))
"""
EMBED = """
import sys, llama_cpp, numpy, ggml_npu
ggml_npu.register()
def embed(layers):
    options = {"n_ctx": 128, "flash_attn": True, "embedding": True, "verbose": False}
    return llama_cpp.Llama(sys.argv[1], n_gpu_layers=layers, **options).embed(sys.argv[2:])
numpy.testing.assert_allclose(embed(-1), embed(0), atol=5e-3)
assert ggml_npu.stats()["dispatches"]
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cli(cli, cache):
    return lambda *arguments, **settings: cli(*arguments, **{"cache": cache} | settings)


@pytest.fixture
def report(cli):
    def report(*arguments, status=0, **settings):
        result = cli(*arguments, "--json", **{"device": "cpu"} | settings)
        assert result.returncode == status, result.stderr + result.stdout
        return json.loads(result.stdout)

    return report


@pytest.fixture
def bert(tmp_path):
    return write_bert(tmp_path / "bert.gguf")


@pytest.fixture
def seeing(tiny, tmp_path):
    """The arguments that name a model and its projector."""
    if not any(package_folder("llama_cpp").glob("lib/libmtmd*")):
        pytest.skip("this llama-cpp-python has no libmtmd; `make clean setup` builds it")

    def seeing(kind="gemma3", **options):
        projector = write_projector(tmp_path / f"{kind}.gguf", kind, **options)
        return tiny(layers=1)[0], "--mmproj", projector

    return seeing


def test_run_says_that_an_embedding_model_cannot_generate(cli, bert):
    assert_one_message(cli("run", bert, "-p", "a", device="cpu"), 1, "cannot generate text")


def test_explain_takes_an_embedding_model(report, bert):
    found = report("explain", bert, device="htp")
    assert found["embeds"] and found["tokens"] == 32
    assert found["nodes"]["share"] > 0.7 and found["compiling"]["shards"] > 0
    assert found["memory"]["kv_cache"] == 0


@pytest.mark.parametrize("pooling", ["MEAN", "RANK"])
def test_verify_compares_embeddings(report, tmp_path, pooling):
    found = report("verify", write_bert(tmp_path / "bert.gguf", pooling), "--tokens", 9)
    assert list(found["errors"]) == [f"{n} tokens" for n in (9, 20, 100, 128)]
    assert found["dispatches"] >= 4 and found["mean_kld"] is None
    assert 0 < max(found["errors"].values()) < found["error_limit"]


def test_verify_names_the_wrong_node_of_an_embedding_model(report, bert, tmp_path):
    install(site := tmp_path / "site", WRONG_GELU)
    found = report(
        "verify", bert, *SHORT, "--case", tmp_path / "case.npz", status=1, PYTHONPATH=site
    )
    assert found["first_bad_node"]["op"] == "GELU"
    assert found["cure"]["environment"] == {"GGML_NPU_CPU_OPS": "GELU"}


def test_verify_compares_both_halves_of_a_t5_that_overflows(report, tmp_path):
    gains = {"enc.blk.0.ffn_up.weight": 300, "enc.blk.0.ffn_down.weight": 1000}
    t5 = write_t5(tmp_path / "t5.gguf", layers=1, gains=gains)
    found = report("verify", t5, "--tokens", 9, "--decode", 2, "-c", 16, device="auto")
    encoder = found["encoder"]
    assert found["device"] == "NPU-Emulator" and found["dispatches"] and found["graphs"]
    assert 1e-9 < found["mean_kld"] < found["kld_limit"] and not found["cpu_splits"]
    assert encoder["exceeds_fp16"] and encoder["cpu_splits"] and not encoder["unchecked"]
    assert 1e-8 < encoder["errors"]["9 tokens"] < encoder["error_limit"]


def test_verify_blames_a_t5s_encoder_first(report, tmp_path):
    install(site := tmp_path / "site", WRONG.format(when="True").replace("SWIGLU", "GEGLU"))
    arguments = write_t5(tmp_path / "t5.gguf", layers=1), *SHORT, "--case", tmp_path / "case.npz"
    encoder = report("verify", *arguments, status=1, PYTHONPATH=site)["encoder"]
    assert encoder["first_bad_node"]["op"] == "GEGLU" and encoder["case"]
    assert encoder["cure"]["environment"] == {"GGML_NPU_CPU_OPS": "GEGLU"}


def test_run_answers_through_a_t5s_encoder(report, tmp_path):
    arguments = "run", write_t5(tmp_path / "t5.gguf", layers=1), "-n", 5, "-c", 64
    on_device, on_cpu = (report(*arguments, "-p", "a cat sat", "-ngl", n) for n in (-1, 0))
    assert on_device["dispatches_per_token"] >= 1 and on_device["tokens"] == 5
    assert on_device["text"] == on_cpu["text"]


def test_a_bundle_of_an_embedding_model_serves_other_texts(report, bert, tmp_path):
    made = report("compile", bert, "-c", 128, "-o", tmp_path / "bundle")
    assert made["only_lengths_met"] is None
    variables = environment(cache=tmp_path / "bundle", XDG_CACHE_HOME=tmp_path, **NO_PYTHON)
    for texts in ["a cat"], ["a " * 90], ["a b", "a cat sat"]:
        subprocess.run([sys.executable, "-c", EMBED, bert, *texts], env=variables, check=True)


@pytest.mark.parametrize(
    ("kind", "medium", "has_one_size"),
    [("gemma3", "picture", True), ("pixtral", "picture", False), ("qwen2a", "sound", True)],
)
def test_explain_takes_a_projector(report, seeing, kind, medium, has_one_size):
    (found,) = report("explain", *seeing(kind), device="htp")["projectors"]
    assert (found["medium"], found["has_one_size"]) == (medium, has_one_size)
    assert found["nodes"]["share"] > 0.8 and found["weight_bytes"]["share"] > 0.9


def test_verify_compares_a_projector(report, seeing):
    (found,) = report("verify", *seeing(), *SHORT)["projectors"]
    assert found["passed"] and found["dispatches"] and found["nodes"]["share"] > 0.9
    assert 0 < max(found["errors"].values()) < found["error_limit"]


def test_verify_blames_the_projector_alone(cli, seeing, tmp_path):
    install(site := tmp_path / "site", WRONG_GELU)
    arguments = *seeing(), *SHORT, "--case", tmp_path / "case.npz", "--html", tmp_path / "a.html"
    result = cli("verify", *arguments, device="cpu", PYTHONPATH=site)
    assert result.returncode == 1 and "FAILED in the projector" in result.stdout
    assert "GELU" in result.stdout and "llama-mtmd-cli --no-mmproj-offload" in result.stdout
    assert "in the picture projector" in (tmp_path / "a.html").read_text()


def test_a_bundle_with_a_projector_serves_another_picture(cli, report, seeing, tmp_path):
    model, program = seeing(), [llama_cpp("bin/llama-mtmd-cli"), "--chat-template", "chatml"]
    made = cli(
        "compile",
        *model,
        "-c",
        256,
        "-o",
        tmp_path / "bundle",
        "--json",
        "--",
        *program,
        device="cpu",
    )
    assert made.returncode == 0, made.stderr
    assert (
        json.loads(made.stdout)["only_lengths_met"]
        is json.loads(made.stdout)["only_sizes_met"]
        is None
    )
    (picture := tmp_path / "other.ppm").write_bytes(b"P6 30 20 255\n" + bytes(range(200)) * 9)
    command = [*program, "-m", *model, "--image", picture, "-c", 256, "-p", "a cat", "-n", 3]
    settings = {"cache": tmp_path / "bundle", "stats": tmp_path / "stats"} | NO_PYTHON
    result = cli("exec", "--", *command, XDG_CACHE_HOME=tmp_path, **settings)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "stats").read_text())["dispatches"] >= 4


def test_compile_warns_of_a_projector_with_a_graph_for_each_size(cli, seeing, tmp_path):
    result = cli("compile", *seeing("pixtral"), "-c", 1024, "-o", tmp_path / "bundle", device="cpu")
    assert result.returncode == 0, result.stderr
    assert "a graph for each size of picture" in result.stdout
    assert "lengths of prompt" not in result.stdout


def test_a_wrong_projector_is_named(cli, seeing, tmp_path):
    model, flag, narrow = seeing(width=64)
    assert_one_message(
        cli("explain", model, flag, narrow), 1, str(narrow), "this model's projector"
    )
    assert_one_message(cli("explain", model, flag, model), 1, "this model's projector")
    assert_one_message(cli("explain", model, flag, tmp_path / "none.gguf"), 1, "none.gguf")
