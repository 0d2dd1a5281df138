"""llama-server on loopback, with the plugin in it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support.places import COMMAND, environment, llama_cpp
from support.process import wait_for
from support.servers import is_healthy, post, serving


def complete(address, number):
    """The log-probabilities of the likeliest tokens, at each of two steps."""
    prompt = np.random.default_rng(number).integers(3, 259, 2 + 7 * number % 29).tolist()
    request = {"prompt": prompt, "n_predict": 2, "n_probs": 8, "cache_prompt": False}
    request |= {"temperature": 0, "logit_bias": [[261, 100]]}  # so that both take the same path
    steps = post(address, "completion", **request)["completion_probabilities"]
    return [{each["id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]


def resident(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])


def test_llama_server_answers_200_requests_in_4_slots(tiny, tmp_path, record_property):
    command = [llama_cpp("bin/llama-server"), "-m", tiny(layers=1)[0], "-c", 1024, "-np", 4]
    command += ["-t", 1, "--cache-ram", 0]  # its store of old prompts grows by design
    variables = environment(device="cpu", cache=tmp_path, stats=tmp_path / "stats")

    def answers(command):
        with (
            serving(command, variables, tmp_path / "log") as (server, address),
            ThreadPoolExecutor(4) as pool,
        ):
            wait_for(lambda: is_healthy(address))
            steps, memory = [], []
            for numbers in (range(50), range(50, 200)):
                for each in pool.map(lambda number: complete(address, number), numbers):
                    steps += each
                memory.append(resident(server))
        return steps, memory[1] / memory[0] - 1

    expected, _ = answers([*command, "-ngl", 0])
    actual, growth = answers([COMMAND, "exec", "--", *command, "-ngl", 99])
    pairs = list(zip(actual, expected, strict=True))
    assert len(pairs) == 400
    assert min(len(a.keys() & e.keys()) for a, e in pairs) >= 6  # near ties may change the last
    error = max(abs(a[token] - e[token]) for a, e in pairs for token in a.keys() & e.keys())
    stats = json.loads((tmp_path / "stats").read_text())
    record_property("figures", (error, growth, stats))
    assert error <= 0.01
    assert growth < 0.05
    assert stats["dispatches"] >= 200
    assert stats["compiles"] <= 10
