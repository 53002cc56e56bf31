"""The kernels that CuPy generates from our snippets compile with the real NVRTC, and not only with g++."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.sparse
from oracle import ROOT

from gpu_pca import PCA
from gpu_pca.backends.formulas import half_units

COMPILE = """
import json, sys
from test_cuda_compile import compiled

for source in json.load(sys.stdin):
    ptx, log = compiled(source, "-arch=sm_90", *sys.argv[1:])
    if not ptx:
        sys.exit(log)
"""


def test_our_elementwise_kernels_compile(cupy, emulator):
    from emulated_gpu import build, kernels

    X = np.random.default_rng(0).random((200, 20), np.float32)
    for data in (X, scipy.sparse.csr_array(X), (255 * X.T).astype(np.uint8)):
        PCA(3, device="cuda").fit_transform(data)
    half_units(*cupy.ones((2, 5)))
    generated = (source.text for source in kernels.sources.values() if "CUPY_FOR" in source.text)
    by_name = {re.search(r"__global__ void (\w+)", text)[1]: text for text in generated}
    backends = "".join(path.read_text("utf-8") for path in (ROOT / "gpu_pca/backends").rglob("*.py"))
    ours = {name: text for name, text in by_name.items() if f'"{name}"' in backends}
    assert len(ours) >= 10, list(ours)

    headers = build.wheel() / "cupy/_core/include"
    includes = [f"-I{headers}", *(f"-I{folder}" for folder in (headers / "cupy/_cccl").iterdir())]
    # NVRTC would take the emulation's driver for a real one.
    environment = {**os.environ, "LD_LIBRARY_PATH": ""}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, *includes],
        input=json.dumps(list(ours.values())),
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
