"""A Python for GGML_NPU_PYTHON whose compilers are forked from one that has done its imports.

The tests start about a thousand compilers, and most spend longer importing than compiling. The
plugin's child is a launcher, which hands its streams to the fork and ends as that does. For a real
process of its own, as one must be that is stopped with a signal, a test sets `python=""`.
"""

import contextlib
import fcntl
import gc
import marshal
import os
import select
import socket
import socketserver
import subprocess
import sys
import traceback

# A process that would start differently from the server, by these or its limits, is not forked.
_HOW_IT_STARTS = """(
    open("/proc/self/limits").read(),
    {{k: v for k, v in os.environ.items() if k.startswith(("LD_", "LC_", "LANG", "PYTHON"))
     and (k, v) != ("PYTHONPATH", {tests_path!r})}},
)"""

_LAUNCHER = """#!{python} -IS
import _socket, marshal, os, sys

if "ggml_npu.compiler.worker" not in sys.argv or {how_it_starts} != {server_started!r}:
    os.execv({python!r}, [{python!r}, *sys.argv[1:]])
server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
server.connect({address!r})
streams = b"".join(each.to_bytes(4, sys.byteorder) for each in range(3))
request = marshal.dumps((sys.argv[3:], dict(os.environ), os.getcwd()))
server.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
status = int(server.recv(8))
if status < 0:
    os.kill(os.getpid(), -status)
os._exit(status)
"""


@contextlib.contextmanager
def forking_python(folder, variables, tests_path):
    """Gives the launcher. It serves hosts with these variables, and PYTHONPATH as `tests_path`."""
    command = [sys.executable, "-P", __file__, folder, tests_path]
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        # If the compiler cannot be imported, each test that needs it shows why.
        yield folder / "python" if server.poll() is None and (folder / "python").exists() else ""


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    socket_type, request_queue_size, max_children = socket.SOCK_SEQPACKET, 64, 1000

    def service_actions(self):
        super().service_actions()
        if select.select([sys.stdin], [], [], 0)[0]:  # the tests have ended
            os._exit(0)

    def finish_request(self, launcher, _):
        request, streams, *_ = socket.recv_fds(launcher, 1 << 20, 3)
        if not (compiler := os.fork()):
            _compile(launcher, streams, *marshal.loads(request))
        for stream in streams:
            os.close(stream)
        status = os.waitstatus_to_exitcode(os.waitpid(compiler, 0)[1])
        with contextlib.suppress(OSError):
            launcher.send(b"%d" % status)


def _compile(launcher, streams, arguments, variables, folder):
    # As the launcher dies, the kernel ends this process with SIGIO.
    fcntl.fcntl(launcher, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(launcher, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = arguments
    try:
        os.chdir(folder)
        sys.modules["ggml_npu.compiler.worker"].main()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _serve(folder, tests_path):
    import ggml_npu.compiler.worker  # noqa: F401

    gc.freeze()
    how_it_starts, address = _HOW_IT_STARTS.format(tests_path=tests_path), f"{folder}/socket"
    fields = {"how_it_starts": how_it_starts, "server_started": eval(how_it_starts)}
    with _Server(address, None) as server:
        with open(f"{folder}/python", "w") as launcher:
            launcher.write(_LAUNCHER.format(python=sys.executable, address=address, **fields))
            os.fchmod(launcher.fileno(), 0o755)
        print(flush=True)
        server.serve_forever()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
