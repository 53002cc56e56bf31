"""scripts/gpu-check, rehearsed on the emulated GPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from oracle import ROOT


def test_a_rehearsal_writes_one_file_with_every_step(emulator, tmp_path):
    steps = [f"--only={step}" for step in ("floats", "photos", "sparse", "sparse-kernels", "start", "wide")]
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", "results", "--rehearse", *steps],
        cwd=tmp_path,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = (tmp_path / "results").iterdir()
    results = json.loads(path.read_text())
    assert path.name == "emulated-gpu-check.json" and list(results)[:3] == ["doctor", "setting", "photos"]
    assert results["passed"] and results["setting"]["rehearsal"] and "not a GPU" in results["setting"]["card"]
    assert list(results["photos"]["seconds"]) == ["20 photos on cuda", "20 photos on cpu", "40 photos on cuda"]
    for run in (*results["photos"]["runs"].values(), *results["sparse"]["runs"].values()):
        assert run["error"] < 1e-5 and run.get("score_error", 0) < 1e-5
    floats, sparse, start, wide = (results[name] for name in ("floats", "sparse-kernels", "start", "wide"))
    assert ("torch.pca_lowrank" in floats["baselines"]) == bool(find_spec("torch"))
    assert set(floats["fits"]) == {"default", "mixed", "single", "double", "weighted"}
    assert "speedup" in floats["targets"] and sparse["right"] and len(sparse["seconds"]) == 4
    assert set(start["seconds"]) == {"first on this machine", "first in a process", "warm"}
    assert floats["fits"]["mixed"]["precision"] == "mixed" and set(wide["fits"]) == {"default", "float pass"}
    assert wide["fits"]["default"]["solver"] == "gram_eigh" and wide["fits"]["default"]["share_of_copy_rate"] > 0
    for result in (floats, wide):
        assert result["finished"]
        assert all(fit["error"] < 1e-5 and fit["seconds_by_stage"] for fit in result["fits"].values())


def test_a_skipped_gpu_test_fails_the_check(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])\n"
        "def test_runs(device): assert device == 'cuda'\n"
        "@pytest.mark.parametrize('device', [pytest.param('cuda', marks=pytest.mark.gpu)])\n"
        "def test_skips(device): pytest.skip('why')\n"
    )
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules['polars'] = None\n")
    (tmp_path / "test_optional.py").write_text(
        "raise ImportError(\"No module named 'polars'\")\ndef test_it(device): pass\n"
    )
    (tmp_path / "test_broken.py").write_text("import mistyped\ndef test_it(device): pass\n")
    results = tmp_path / "results.json"
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "benchmarks/gpu"), "GPU_CHECK_RESULTS": str(results)}
    environment.pop("PYTEST_XDIST_WORKER", None)
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-p", "on_card", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment)
    outcomes = json.loads(results.read_text())["tests"]
    assert done.returncode == 1
    assert (outcomes["passed"], len(outcomes["skipped"]), outcomes["failed"]) == (1, 1, ["test_broken.py"])
    assert outcomes["left_out"] == {"polars": ["test_optional.py"]}


def test_an_old_package_is_named_with_its_remedy_before_anything_runs(tmp_path):
    (info := tmp_path / "threadpoolctl-3.5.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: threadpoolctl\nVersion: 3.5.0\n")
    environment = {**os.environ, "PYTHON": sys.executable}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [ROOT / "scripts/gpu-check", tmp_path / "results"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and not done.stdout and "(it has 3.5.0)" in done.stderr
    (download,) = (line for line in done.stderr.splitlines() if "pip download" in line)
    assert "threadpoolctl>=" in download and "scipy>=" in download  # so that pip chooses versions that go together
    assert "  numpy" not in done.stderr


def test_the_benchmarks_error_sees_a_wrong_variance_and_a_wrong_component(emulator, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    from references import errors

    data = 50 + np.random.default_rng(0).standard_normal((400, 6)) * np.arange(6, 0, -1)
    _, singular, vectors = np.linalg.svd(data - data.mean(axis=0), full_matrices=False)
    variances, rough_mean = singular[:3] ** 2 / 399, np.full(6, 50.0)
    assert errors(data, variances, vectors[:3], rough_mean)["error"] < 1e-13
    assert errors(data, variances * 1.001, vectors[:3], rough_mean)["error"] == pytest.approx(1e-3, rel=0.01)
    assert errors(data, variances, vectors[:3] + 0.02 * vectors[3:], rough_mean)["error"] > 1e-4
