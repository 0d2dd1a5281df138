"""What devices are known to demand, on a stand-in that enforces it: tests/standin/rules.c."""

import ctypes as c

import pytest
from support import graphs, llama
from support.graphs import Graph, product
from support.llama import TOLERANCE, lengths
from support.places import ROOT
from support.standin import compile_c

import ggml_npu
from ggml_npu import runtime

FREED = ["deviceFree 0", "backendFree 0", "logFree 0"]


@pytest.fixture(scope="module")
def qnn(shared_memory, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    compile_c(ROOT / "tests/standin/rules.c", folder / "libQnnHtp.so", "-shared", "-fPIC", "-ldl")
    (folder / "libQnnSystem.so").symlink_to(shared_memory["qnn_dir"] / "libQnnSystem.so")
    (folder / "libQnnHtpV79Skel.so").touch()
    return {"qnn_dir": folder, "STANDIN_INNER_QNN": shared_memory["qnn_dir"] / "libQnnHtp.so"}


@pytest.fixture
def board(shared_memory, qnn, tmp_path):
    return shared_memory | qnn | {"STANDIN_EVENTS": tmp_path / "events"}


def events(board):
    return board["STANDIN_EVENTS"].read_text().splitlines()


@pytest.mark.parametrize(("power", "votes"), [("burst", ["latency 100"]), ("saver", [])])
def test_the_latency_is_voted_for_and_every_handle_is_freed_at_exit(start, board, power, votes):
    def leave_a_graph_loaded():
        Graph(product).__enter__().run()

    host = start(**board, power=power)
    host(leave_a_graph_loaded)
    assert host.close() == 0, host.stderr
    assert events(board) == [*votes, *FREED]
    assert "stand-in" not in host.stderr


@pytest.mark.quick
def test_a_device_that_never_ran_is_freed_too(cli, board):
    assert cli("devices", **board).returncode == 0
    assert events(board) == FREED


def test_a_host_that_computes_after_the_device_is_freed_gets_a_failure(start, board):
    def compute_at_exit():
        import ggml

        late = c.CFUNCTYPE(None, c.c_void_p)(
            lambda _: print(compute(g.backend, g.graph), flush=True)
        )
        compute, libc = ggml.ggml_backend_graph_compute, c.CDLL(None)
        libc.__cxa_atexit(late, None, None)  # before the plugin's, so it runs after that
        (g := Graph(product).__enter__()).run()
        libc.exit(0)

    host = start(**board)
    host.send(compute_at_exit)
    assert (host.process.wait(300), host.stdout) == (0, "-1\n"), host.stderr
    assert "has been closed" in host.stderr


def test_a_skeleton_that_does_not_load_is_noticed(start, board):
    def register():
        import ggml  # noqa: F401

        ggml_npu.register()
        return runtime.chip().has_skeleton

    healthy, bypassed = start(**board), start(**board, STANDIN_NO_SKELETON=1)
    assert (healthy(register), "ggml-npu: " in healthy.stderr) == (True, False)
    assert not bypassed(register)
    assert bypassed.stderr.count("libQnnHtpV79Skel.so did not load") == 1


def test_compilers_take_turns_when_the_npu_has_few_sessions(start, board, tiny):
    host = start(**board, jobs=3, context_mb=1, STANDIN_SESSIONS=2)  # the host holds one
    model = tiny(layers=2, width=256, hidden=256)
    result = host(llama.compare_script, model, lengths(1), n_ctx=256)
    assert "no session" in events(board)
    assert (result.counts["cpu_splits"], result.counts["dispatches"] > 1) == (0, True)
    assert result.error <= TOLERANCE["htp"]


def test_with_no_session_for_any_compiler_the_cause_is_named(start, board):
    host = start(**board | {"check": "fail", "STANDIN_SESSIONS": 1})
    with pytest.raises(graphs.Failed):
        host(graphs.compare, product)
    assert "deviceCreate failed with error 14001" in host.stderr


def test_weights_are_not_shared_before_v73(cli, tiny, shared_memory, tmp_path):
    """Option 1 would share them. test_board.py has a newer chip."""
    board = shared_memory | {"STANDIN_CHIP": "36 8 69", "STANDIN_LOG": tmp_path / "log"}
    bundle = tmp_path / "bundle"
    result = cli("compile", tiny(layers=1)[0], "-c", 256, "-o", bundle, **board)
    assert result.returncode == 0, result.stderr
    options = {line for line in (tmp_path / "log").read_text().splitlines() if "option" in line}
    assert options == {"context option 7"}
    assert "refuses to share" not in result.stderr
    assert list(bundle.glob("*.graph"))
