import io
import os
import sys

# Between matmuls, BLAS's idle threads spin. NumPy reads this as it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from ggml_npu.emulator.server import Server

Server(io.FileIO(sys.stdin.fileno(), "r+", closefd=False)).serve()
