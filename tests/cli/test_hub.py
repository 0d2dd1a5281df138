"""Names on Hugging Face, against a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.commands import assert_one_message
from support.models import Tiny

from ggml_npu import NpuError
from ggml_npu.cli import command
from ggml_npu.cli.shared.models import ModelName
from ggml_npu.host import hub


class Hub(BaseHTTPRequestHandler):
    """Has the repository us/tiny, and a gated one."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.tokens.add(self.headers["Authorization"])
        name = path.removeprefix("/us/tiny/resolve/main/")
        if path == "/api/models/us/tiny/tree/main":
            rows = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            self.answer(200, json.dumps(rows).encode())
        elif name in files:
            self.server.downloads += [name] * (self.command == "GET")
            digest = hashlib.sha256(files[name]).hexdigest()
            self.answer(200, files[name], {"ETag": f'"{digest}"', "X-Repo-Commit": "a" * 40})
        else:
            code = "GatedRepo" if "gated" in path else "RepoNotFound"
            self.answer(401, b"", {"X-Error-Code": code})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    (folder := tmp_path / "served").mkdir()
    Tiny(layers=1, types=("Q4_0",)).write(folder / "tiny-q4_0.gguf", tensors_per_file=8)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"Q4/{path.name}": path.read_bytes() for path in folder.iterdir()}
        server.files |= {"tiny-Q8_0.gguf": b"other", "README.md": b""}
        server.downloads, server.tokens = [], set()
        server.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": tmp_path / "hf" / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_a_split_model_is_downloaded_once_and_runs_offline(cli, server):
    arguments = ("run", "us/tiny:Q4_0", "-p", "a", "-n", 2, "-c", 256, "--json")
    first = cli(*arguments, **server.settings)
    assert first.returncode == 0, first.stderr
    assert server.downloads == [f"Q4/tiny-q4_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert first.stderr.count("ggml-npu: downloading") == 2
    offline = cli(*arguments, **server.settings | {"HF_HUB_OFFLINE": 1})
    assert json.loads(offline.stdout)["text"] == json.loads(first.stdout)["text"]
    assert json.loads(offline.stdout)["dispatches_per_token"] == 1
    assert ("downloading" in offline.stderr, len(server.downloads)) == (False, 2)


def test_llama_cpps_own_cache_and_endpoint_come_first(start, server, tmp_path):
    endpoint = server.settings["HF_ENDPOINT"]
    settings = server.settings | {"HF_ENDPOINT": f"{endpoint}/other", "HF_TOKEN": ""}
    settings |= {"MODEL_ENDPOINT": f"{endpoint}/", "LLAMA_CACHE": tmp_path / "llama"}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 0, "HF_TOKEN_PATH": tmp_path / "token"}
    (tmp_path / "token").write_text("made-up-for-another-hub")
    for offline in (0, 1):
        path = start(**settings | {"HF_HUB_OFFLINE": offline})(hub.download, "us/tiny:Q8_0")
        assert path == tmp_path / "llama/models--us--tiny/snapshots" / ("a" * 40) / "tiny-Q8_0.gguf"
    assert (server.downloads, server.tokens) == (["tiny-Q8_0.gguf"], {None})


@pytest.mark.parametrize(
    ("name", "offline", "words"),
    [
        ("us/absent", 0, "neither a file nor a repository"),
        ("us/gated", 0, "hf auth login"),
        ("us/tiny:Q5_0", 0, "tiny-Q8_0.gguf"),
        ("us/tiny", 1, "cannot download us/tiny"),
    ],
)
def test_a_name_that_cannot_be_had(cli, server, name, offline, words):
    result = cli("explain", name, **server.settings | {"HF_HUB_OFFLINE": offline})
    assert_one_message(result, 1, words)


def test_every_command_takes_a_name_for_its_model():
    models = [p for each in command.commands.values() for p in each.params if p.name == "model"]
    assert len(models) >= 5
    assert all(isinstance(parameter.type, ModelName) for parameter in models)


@pytest.mark.quick
def test_a_path_is_no_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "here:F16").touch()
    paths = ["m", "a/m.gguf", "./m", "../m", "~/m", "/a/m", "a/b/m", "C:/m", "models/typo"]
    assert not any(map(hub.is_name, [*paths, "models/here:F16"]))
    assert all(map(hub.is_name, ["a/b", "a/b-1.5B-GGUF:q4_0", "models/b:F16"]))


@pytest.mark.quick
def test_a_tag_chooses_as_in_llama_cpp():
    files = ["a-mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q8_0.gguf", "m.q4_k_m.gguf"]
    assert hub._choose("r", files, "f16") == ["m-F16.gguf"]
    assert hub._choose("r", files, "") == ["m.q4_k_m.gguf"]
    assert hub._choose("r", files[:4], "") == ["m-Q8_0.gguf"]
    assert hub._choose("r", files[:3], "") == ["m-BF16.gguf"]
    with pytest.raises(NpuError, match="no GGUF model"):
        hub._choose("r", [files[0], "model.safetensors", "m-00001-of-00000.gguf"], "")
