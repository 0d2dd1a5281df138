"""The C library, built under the sanitizers and for aarch64."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.board import restart_in_a_chat, share_a_spill_fill_buffer
from support.places import COMMAND, ROOT, environment, llama_cpp, qnn_folder
from support.standin import compile_c

from ggml_npu import runtime

NATIVE = ROOT / "native"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CROSS_COMPILER, CROSS_ROOT = "aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu"
sanitizers = pytest.mark.xdist_group("sanitizers")


def build(folder, *options):
    path = {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}"}
    configure = ["-S", NATIVE, "-B", folder, "-DNPU_VERSION=0.1.0", "-DNPU_WERROR=ON", *options]
    for arguments in (configure, ["--build", folder]):
        subprocess.run(["cmake", *arguments], env=os.environ | path, check=True)
    return folder / "libggml-npu.so"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The plugin, and the settings that a host needs to load it."""
    libraries = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # ASan must find C++ exceptions as it starts
    ]
    if not Path(libraries[0]).is_absolute():
        pytest.skip("the C compiler has no sanitizers")
    folder = tmp_path_factory.mktemp("sanitized")
    python = folder / "python"  # the compiler is not what is checked
    python.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return build(folder, f"-DCMAKE_C_FLAGS=-g {' '.join(SANITIZE)}"), {
        "python": python,
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        "LSAN_OPTIONS": "exitcode=0",
    }


def our_leaks(log, plugin):
    """A leak is ours if our code called the allocator. QNN and the hosts have their own."""
    callers = [line for line in log.splitlines() if line.lstrip().startswith("#1 ")]
    return [line for line in callers if str(NATIVE) in line or plugin.name in line]


@sanitizers
def test_a_model_runs_clean_under_the_sanitizers(sanitized, tiny, tmp_path):
    plugin, settings = sanitized
    variables = environment(
        **{"device": "cpu", "cache": tmp_path / "cache", "stats": tmp_path / "stats"},
        **settings | {"LD_PRELOAD": settings["LD_PRELOAD"].split()[0]},  # it has its own libstdc++
        qnn_dir=qnn_folder(),
        GGML_BACKEND_PATH=plugin,
    )
    command = [llama_cpp("bin/llama-completion"), "-m", tiny()[0], "-dev", "QNN-CPU", "-c", "256"]
    command += ["-p", "a " * 140, "-n", "4", "--ignore-eos", "-t", "1"]
    for compiles in (True, False):
        result = subprocess.run(command, env=variables, capture_output=True, errors="replace")
        assert result.returncode == 0, result.stderr
        stats = json.loads((tmp_path / "stats").read_text())
        assert (stats["dispatches"] > 4, stats["compiles"] > 0) == (True, compiles)
        assert not our_leaks(result.stderr, plugin)


@sanitizers
def test_a_devices_life_is_clean_under_the_sanitizers(sanitized, start, shared_memory, tiny):
    """Mem handles, votes, spill-fill groups and restarts, on the stand-ins."""
    (plugin, settings), hosts = sanitized, []

    def board(**more):
        hosts.append(start(**shared_memory | settings | more))
        hosts[-1](lambda: setattr(runtime, "plugin_path", lambda: plugin))
        return hosts[-1]

    restart_in_a_chat(board, tiny)
    share_a_spill_fill_buffer(board)
    for host in hosts:
        assert str(plugin) in Path(f"/proc/{host.process.pid}/maps").read_text()
        assert host.close() == 0, host.stderr[-2000:]
        assert not our_leaks(host.stderr, plugin)


@sanitizers
def test_the_readers_of_stored_files_survive_fuzzing(sanitized, cli, tiny, tmp_path):
    """FUZZ_SEED and FUZZ_ROUNDS make it a longer run."""
    model, bundle = tiny(layers=1)[0], tmp_path / "bundle"
    cli("compile", model, "-c", 256, "-o", bundle, device="cpu")
    cli("run", model, "-p", "a", "-c", 512, device="cpu", cache=bundle, XDG_CACHE_HOME=tmp_path)
    kinds = ("bundle", "plan", "graph", "request", "step", "format-2")
    files = [next(tmp_path.rglob(f"*.{kind}")) for kind in kinds[:-1]]
    shutil.unpack_archive(ROOT / "tests/samples/bundle-format-2.tar.xz", old := tmp_path / "old")
    files.append(next(old.rglob("*.graph")).rename(old / "graph.format-2"))
    folder = sanitized[0].parent
    objects = (folder / "CMakeFiles" / "ggml-npu.dir").rglob("*.o")
    others = [path for path in objects if path.name not in ("signature.c.o", "saved_requests.c.o")]
    source = ROOT / "tests/platforms/fuzz.c"
    fuzz = compile_c(
        source, tmp_path / "fuzz", f"-I{NATIVE}", *SANITIZE, *others, "-lm", "-ldl", "-pthread"
    )
    seed, rounds = os.environ.get("FUZZ_SEED", "1"), os.environ.get("FUZZ_ROUNDS", "3000")
    lines = subprocess.check_output([fuzz, seed, rounds, tmp_path, *files], text=True).splitlines()
    for kind, line in zip(kinds, lines, strict=True):
        name, taken, refused = line.split()
        assert (name, int(taken) > 0, int(refused) > 0) == (kind, True, True)


# aarch64, with Qualcomm's real library under qemu-user

aarch64 = pytest.mark.xdist_group("aarch64")


@pytest.fixture(scope="module")
def on_aarch64(tmp_path_factory):
    """Loads the plugin on a chip of this kernel id, beside a FastRPC of this name. Gives stderr."""
    packages = os.environ.get("AARCH64_PACKAGES")
    if not (packages and shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip("it needs a cross compiler, qemu-user and AARCH64_PACKAGES; see .ci/run")
    folder = tmp_path_factory.mktemp("aarch64")
    plugin = build(folder, f"-DCMAKE_C_COMPILER={CROSS_COMPILER}", "-DNPU_PRELOAD=OFF")
    for source, *flags in (
        ("platforms/list_devices", "-ldl"),
        ("platforms/soc_files", "-shared", "-fPIC"),
        ("standin/rpcmem", "-shared", "-fPIC"),
    ):
        command = [CROSS_COMPILER, ROOT / f"tests/{source}.c", "-o", folder / Path(source).name]
        subprocess.run([*command, *flags], check=True)
    ggml = next(Path(packages).glob("libggml/lib*/libggml.so"))

    def on_aarch64(soc_id=None, fastrpc=None):
        root = tmp_path_factory.mktemp("root")
        (root / "lib").symlink_to(f"{CROSS_ROOT}/lib")
        if soc_id:
            (root / "sys/devices/soc0").mkdir(parents=True)
            (root / "sys/devices/soc0/soc_id").write_text(f"{soc_id}\n")
        if fastrpc:
            shutil.copy(folder / "rpcmem", root / fastrpc)
        qemu = ["qemu-aarch64", "-L", root, "-E", f"LD_PRELOAD={folder / 'soc_files'}"]
        result = subprocess.run(
            [*qemu, folder / "list_devices", ggml, plugin],
            env=environment(
                device="htp",
                qnn_dir=Path(packages, "onnxruntime_qnn"),
                LD_LIBRARY_PATH=f"{ggml.parent}:{root}",
            ),
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stdout.split()) == (0, ["CPU"]), result.stderr
        assert "QNN-HTP cannot start" in result.stderr
        return result.stderr

    return on_aarch64


@aarch64
def test_the_aarch64_library_loads_and_reports_the_missing_npu(on_aarch64):
    assert "No NPU was found: libcdsprpc.so is missing" in on_aarch64()


@aarch64
@pytest.mark.parametrize(
    ("soc_id", "name", "stub"),
    [(555, "SC8380XP", "V73"), (618, "SM8750", "V79"), (498, "QCS6490", "V68")],
)
def test_qualcomms_library_detects_a_mocked_chip(on_aarch64, soc_id, name, stub):
    """It gets as far as the chip's stub, which needs more of FastRPC than the stand-in has."""
    message = on_aarch64(soc_id, "libcdsprpc.so")
    assert f"QNN found {name}, but its stub library does not load" in message
    assert f"libQnnHtp{stub}Stub.so: undefined symbol" in message


@aarch64
@pytest.mark.parametrize(
    ("soc_id", "fastrpc", "advice"),
    [
        (519, "libcdsprpc.so", "This build of QNN does not run on this chip"),
        (1, "libcdsprpc.so", "QNN does not know this chip"),
        (555, "libcdsprpc.so.1", "QNN needs the name libcdsprpc.so, and there is only /"),
    ],
)
def test_each_cause_gets_its_own_advice(on_aarch64, soc_id, fastrpc, advice):
    message = on_aarch64(soc_id, fastrpc)
    assert (advice in message, "/dev" in message) == (True, False), message


def test_the_plugin_avoids_what_android_lacks_at_api_28():
    """Those calls that code like ours is likely to reach for."""
    listing = subprocess.check_output(["nm", "-Du", runtime.plugin_path()], text=True)
    imports = {line.split()[-1].partition("@")[0] for line in listing.splitlines()}
    lacking = {
        *("memfd_create", "dladdr1", "dlinfo", "getloadavg", "reallocarray", "statx", "renameat2"),
        *("pthread_cancel", "pthread_cond_clockwait", "pthread_timedjoin_np", "timespec_get"),
        *("pthread_setaffinity_np", "close_range", "copy_file_range", "qsort_r", "secure_getenv"),
        *("posix_spawn_file_actions_addclosefrom_np", "thrd_create", "mtx_lock", "call_once"),
    }
    assert "posix_spawnp" in imports
    assert not imports & lacking
