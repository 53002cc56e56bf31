"""A wheel holds all of the package, and runs away from the checkout, even if it was built without a compiler."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
from oracle import ROOT, planted_bytes, svd_pca


def test_a_wheel_is_whole_and_runs(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for name in ("gpu_pca", "kernels"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    expected = {str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tree)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    no_compiler = {**os.environ, "CC": str(tmp_path / "absent"), "CXX": str(tmp_path / "absent")}
    done = subprocess.run([sys.executable, "-c", build], cwd=tree, env=no_compiler, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next((tree / "dist").iterdir())) as wheel:
        assert {name if name.startswith("gpu_pca") else f"gpu_pca/{name}" for name in expected} <= set(wheel.namelist())
        wheel.extractall(site)

    X = planted_bytes(50, 40)
    np.save(tmp_path / "x.npy", X)
    settings = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
    output = subprocess.check_output([sys.executable, "-m", "gpu_pca", "fit", "x.npy", "-k3", "--json"], **settings)
    np.testing.assert_allclose(json.loads(output)["explained_variance"], svd_pca(X, 3).variances, rtol=1e-11)
    doctor = subprocess.run([sys.executable, "-m", "gpu_pca", "doctor"], capture_output=True, **settings)
    assert "BLAS, since the native kernels" in doctor.stdout
    where = "from gpu_pca.backends.cuda.driver import FOLDER; print(FOLDER)"
    found = subprocess.check_output([sys.executable, "-c", where], **settings)
    assert found.strip() == str(site / "gpu_pca/kernels/cuda")
