"""A stand-in for Ollama, which starts a stock llama-server as Ollama's source of August 2026 does.

Ollama builds its server with GGML_BACKEND_DL, so that it loads backends as it starts. This is
conda-forge's, which a preloaded library makes do the same.
"""

import os
import re
import subprocess

from support.places import ROOT, environment, llama_cpp
from support.process import wait_for
from support.servers import is_healthy, post, serving
from support.standin import compile_c

_DEVICE = re.compile(r"^\s+(.+?):\s+(.+?)\s+\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)


class Ollama:
    def __init__(self, prefix):
        self.home, self.libraries = prefix / "home", prefix / "lib" / "ollama"
        self.program = prefix / "bin" / "ollama"
        for folder in (self.home, self.libraries, self.program.parent):
            folder.mkdir(parents=True)
        self.program.touch(0o755)
        self._server = self.libraries / "llama-server"
        self._server.symlink_to(llama_cpp("bin/llama-server"))
        flags = ["-shared", "-fPIC", "-DLOADS_BACKENDS"]
        compile_c(ROOT / "tests/standin/program.c", self.libraries / "loader.so", *flags)

    def _environment(self, **settings):
        """A service's: no Python on its PATH, a home of its own, and none of our variables."""
        variables = {"PATH": "/nonexistent", "HOME": self.home, "XDG_CACHE_HOME": "", "python": ""}
        folders = sorted({path.parent for path in self.libraries.glob("*/*ggml-*")})
        for folder in folders[:1]:
            variables["GGML_BACKEND_PATH"] = min(folder.glob("libggml-*.so*"))
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, [self.libraries, *folders]))
        return environment(**variables | settings)

    def discover(self):
        """Each device's name, description and total MiB, and the server's whole output."""
        command = [self._server, "--list-devices", "--offline", "--verbose"]
        output = subprocess.check_output(
            command, env=self._environment(), stderr=subprocess.STDOUT, text=True
        )
        found = [(name, text, int(total)) for name, text, total, _ in _DEVICE.findall(output)]
        return [device for device in found if device[2]], output

    def generate(self, model, **settings):
        """The log-probability of each likely token, for four steps."""
        total = sum(device[2] for device in self.discover()[0])
        command = [self._server, "--model", model, "--no-webui", "--offline"]
        command += ["-c", 32768 if total >= 23 << 10 else 4096, "-np", 1, "--log-verbosity", 4]
        command += ["--no-log-prefix", "--no-log-timestamps", "--no-jinja"]
        command += ["--chat-template", "chatml", "--flash-attn", "off", "-b", 512, "-ub", 512]
        variables = self._environment(LD_PRELOAD="loader.so", **settings)
        with serving(command, variables, self.home / "log") as (_, address):
            wait_for(lambda: is_healthy(address))
            request = {"prompt": [1, 70, 71, 72], "n_predict": 4, "n_probs": 4, "temperature": 0}
            reply = post(address, "completion", **request, logit_bias=[[261, 100]])
        steps = reply["completion_probabilities"]
        return [{each["id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]
