"""A source distribution builds a wheel with every kernel. Compiling is slow, so scripts/check-kernels runs this."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from oracle import ROOT, planted_bytes, run_cli, svd_pca

from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.backends.cpu.variants import VARIANTS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")


def test_the_installed_package_uses_its_kernels():
    """Their build is optional, so one that breaks would otherwise only turn tests into skips."""
    assert chosen_kernels().kernels is not None, chosen_kernels().description


def test_a_source_distribution_builds_a_wheel_that_uses_its_kernels(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for name in ("gpu_pca", "kernels"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tree)
    # `build` makes the wheel from the source distribution.
    done = subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tree, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tree.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    built = {path.name.split(".")[0] for path in site.glob("gpu_pca/backends/cpu/*.so")}
    assert built == {f"_{name}" for name in ("processor", *VARIANTS)}

    X = planted_bytes(50, 40)
    np.save(tmp_path / "x.npy", X)
    settings = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert chosen_kernels().description in run_cli("doctor", **settings).stdout
    fitted = json.loads(run_cli("fit", "x.npy", "-k3", "--json", **settings).stdout)
    np.testing.assert_allclose(fitted["explained_variance"], svd_pca(X, 3).variances, rtol=1e-11)

    with (site / "gpu_pca/kernels/cpu/product.hpp").open("a") as source:
        source.write("// changed\n")
    assert "BLAS, since the native kernels were built from other sources" in run_cli("doctor", **settings).stdout
