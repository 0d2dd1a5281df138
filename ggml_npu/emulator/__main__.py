import io
import os
import sys

# Between matmuls, BLAS's idle threads spin. NumPy reads this as it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

from ggml_npu.emulator.server import Server

# Once glibc has freed a block this large, it reuses smaller ones instead of mapping each afresh.
np.empty(31 << 20, np.uint8)

Server(io.FileIO(sys.stdin.fileno(), "r+", closefd=False)).serve()
