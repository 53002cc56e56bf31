"""`gpu-pca bench`, as a user meets it."""

import json
import os
import sys

import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner
from oracle import gpu_is_present, planted, planted_bytes, run_cli, svd_pca
from PIL import Image

from gpu_pca.bench import workload
from gpu_pca.cli import main

# A stand-in for faiss, whose eigenvalues are a tenth too large. It chatters, as libraries do.
FAISS = """
import os, time, numpy as np
class PCAMatrix:
    def __init__(self, d, k): print("starting", flush=True)
    def train(self, X):
        {}
        self.eigenvalues = 1.1 * np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False) ** 2
vector_to_array = np.asarray
"""


@pytest.fixture(autouse=True)
def X(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    np.save("x.npy", X := planted(300, 30, 1 / np.arange(1, 31), offset=2, dtype=np.float32))
    yield X
    assert not list((tmp_path / "scratch").glob("gpu-pca-*"))


def results_of(line):
    done = CliRunner().invoke(main, ["bench", *line.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return {result["name"]: result for result in json.loads(done.stdout)["results"]}


def fake_faiss(tmp_path, monkeypatch, step="pass"):
    (tmp_path / "faiss.py").write_text(FAISS.format(step))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faiss", raising=False)


def test_each_contender_is_timed_and_judged_or_skipped(tmp_path):
    (tmp_path / "faiss.py").write_text(FAISS.format("time.sleep(0.05)"))
    settings = {"env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    arguments = [tmp_path / "x.npy", "-k3", "--against=faiss,cuML", "--plot", tmp_path / "times.png", "--json"]
    record = json.loads(run_cli("bench", *arguments, **settings).stdout)
    results = {result["name"]: result for result in record["results"]}
    ours, peer = results["gpu-pca (cpu)"], results["faiss"]
    assert ours["error"] < 1e-5 and peer["error"] == pytest.approx(0.1, rel=1e-4)
    assert peer["seconds"] == min(peer["rounds"]) and len(peer["rounds"]) == 3
    assert 1e7 < peer["peak_memory"] < ours["peak_memory"]  # it does not import scikit-learn
    assert record["hardware"]["cpu"] and record["hardware"]["versions"]["numpy"] == np.__version__
    if not gpu_is_present():
        assert "no GPU" in results["gpu-pca (cuda)"]["skipped"] and set(results["cuml"]) == {"name", "skipped"}
    assert Image.open(tmp_path / "times.png").format == "PNG"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "limit", "reason"),
    [
        ("len(X) > 0 and time.sleep(3 * hasattr(os, 'warm')); os.warm = 1", "--time-limit 2", "time limit of 2 s"),
        ("self.held = np.ones(10**8); time.sleep(1)", "--memory-limit 600MB", "memory limit of 600MB"),
        ("os._exit(7)", "", "ended with status 7"),
        ("raise RuntimeError('no\\nluck')", "", "RuntimeError: no luck"),
    ],
)
def test_a_peer_that_fails_is_skipped_with_the_reason(tmp_path, monkeypatch, step, limit, reason):
    fake_faiss(tmp_path, monkeypatch, step)
    results = results_of(f"x.npy -k 3 --against faiss --devices cpu {limit}")
    assert reason in results["faiss"]["skipped"] and results["gpu-pca (cpu)"]["error"] < 1e-5


@pytest.mark.slow
def test_the_real_peers_find_the_variances_of_a_folder_of_images():
    pytest.importorskip("faiss")
    os.mkdir("images")
    for number, pixels in enumerate(planted_bytes(60, 12)):
        Image.fromarray(pixels.reshape(3, 4)).save(f"images/{number}.png")
    results = results_of("images -k 3 --against sklearn,torch,faiss --devices cpu")
    assert list(results) == ["gpu-pca (cpu)", "scikit-learn", "torch (cpu)", "faiss"]
    assert all(result["error"] < 1e-3 for result in results.values())


@pytest.mark.slow
def test_sparse_rows_stay_sparse(tmp_path, monkeypatch):
    fake_faiss(tmp_path, monkeypatch)
    scipy.sparse.save_npz("s.npz", scipy.sparse.random(200, 40, 0.1, "csr", np.float32, random_state=0))
    results = results_of("s.npz -k 3 --against scikit-learn,faiss --devices cpu")
    assert max(results[name]["error"] for name in ("gpu-pca (cpu)", "scikit-learn")) < 1e-4
    assert "sparse" in results["faiss"]["skipped"]


@pytest.mark.slow
def test_rows_too_large_for_the_limit_are_streamed_by_those_who_can(tmp_path, monkeypatch):
    fake_faiss(tmp_path, monkeypatch)
    np.save("large.npy", workload.embedding_like((500_000, 110)))
    results = results_of("large.npy -k 3 --against scikit-learn,faiss --devices cpu --memory-limit 400MB --rounds 1")
    assert results["gpu-pca (cpu)"]["error"] < 1e-5 and results["gpu-pca (cpu)"]["peak_memory"] <= 400e6
    assert "IncrementalPCA" in results["scikit-learn"]["call"] and "in memory" in results["faiss"]["skipped"]


def test_a_card_is_timed_and_named(cupy):
    done = CliRunner().invoke(main, "bench x.npy -k 3 --against none --devices cuda --rounds 1 --json")
    record = json.loads(done.stdout)
    assert [result["name"] for result in record["results"]] == ["gpu-pca (cuda)"]
    assert record["results"][0]["error"] < 1e-5
    assert record["hardware"]["gpus"][0].startswith(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x.npy --against spark", "'spark' is no peer"),
        ("x.npy --devices tpu", "not a list of devices"),
        ("x.npy -k 31", "at most 30"),
        ("x.npy --plot times.doc", ".png"),
        ("gap.npy", "NaN: row 7 (counting from 0) of gap.npy, column 2"),
    ],
)
def test_bad_input_is_refused(X, line, cause):
    X[7, 2] = np.nan
    np.save("gap.npy", X)
    done = CliRunner().invoke(main, ["bench", *line.split()])
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(5000, 40), (40, 5000)])
@pytest.mark.parametrize(("svd_work", "order"), [(np.inf, 0), (0, 100), (0, 0)])
def test_each_way_to_the_reference_gives_the_svd_s_variances(monkeypatch, form, shape, svd_work, order):
    monkeypatch.setattr(workload, "SVD_WORK", svd_work)
    monkeypatch.setattr(workload, "ALL_EIGENVALUES", order)
    X = planted_bytes(*shape)
    np.testing.assert_allclose(workload.float64_variances(form(X), 5), svd_pca(X, 5).variances, rtol=1e-10)
