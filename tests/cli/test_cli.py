"""The command line, as a user meets it."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from oracle import ROOT, planted, planted_bytes, run_cli, svd_pca
from PIL import Image

from gpu_pca import load
from gpu_pca.cli import main

FASHION = [Path(f"/usr/share/datasets/fashion-mnist/{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]


@pytest.fixture
def X(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = planted(300, 30, 1 / np.arange(1, 31), offset=2)
    np.save("x.npy", X)
    return X


def invoke(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_fit_prints_what_it_read_and_a_table(X, device):
    result = invoke(f"fit x.npy -k 3 --device {device} -o m.npz --scores z.npy")
    assert result.exit_code == 0 and "x.npy: 300 rows × 30 features, float64" in result.stdout
    table = np.array([line.split()[1:] for line in result.stdout.splitlines() if line.startswith("PC")], float)
    expected = svd_pca(X, 3)
    columns = [expected.variances, np.sqrt(expected.variances), expected.ratios, np.cumsum(expected.ratios)]
    np.testing.assert_allclose(table, np.transpose(columns), rtol=1e-6)
    np.testing.assert_allclose(np.load("z.npy"), expected.scores, atol=1e-9)
    assert "Plan:" in result.stderr and "Plan:" not in result.stdout
    assert invoke("show m.npz").stdout == result.stdout


def test_json_and_the_options_that_change_the_result(X):
    record = json.loads(invoke("fit x.npy x.npy -k 0.6 --scale --no-center --ddof 0 --whiten --json -o m.npz").stdout)
    expected = svd_pca(np.concatenate([X, X]), record["n_components"], center=False, scale=True, ddof=0)
    np.testing.assert_allclose(record["explained_variance"], expected.variances)
    assert record["n_samples"] == 600 and record["converged"] and record["passes"] == 1
    assert json.loads(invoke("show m.npz --json").stdout)["explained_variance"] == record["explained_variance"]
    assert invoke("transform m.npz x.npy -o z.npy").exit_code == 0
    np.testing.assert_allclose(np.load("z.npy"), expected.scores[:300] / np.sqrt(expected.variances), atol=1e-9)


def test_without_k_it_keeps_up_to_fifty(X):
    np.save("more.npy", planted_bytes(80, 70))
    assert json.loads(invoke("fit x.npy --json").stdout)["n_components"] == 30
    assert json.loads(invoke("fit more.npy --json").stdout)["n_components"] == 50


def test_a_dry_run_fits_and_writes_nothing(X):
    X[0, 0] = np.nan
    np.save("x.npy", X)
    result = invoke("fit x.npy -k 3 -o m.npz --dry-run")
    assert result.exit_code == 0 and "Plan: covariance_eigh" in result.stdout and os.listdir() == ["x.npy"]
    assert json.loads(invoke("fit x.npy -k 3 --dry-run --json --solver full").stdout)["solver"] == "full"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit nan.npy -o out.npz --scores out.npy", ["nan.npy", "row 250", "NaN"]),
        ("fit one.npy -o out.npz", ["one.npy", "two rows"]),
        ("fit x.npy -k 31 -o out.npz", ["-k", "at most 30"]),
        ("fit x.npy -k 0", ["-k"]),
        ("fit x.npy -k 1.0", ["-k"]),
        ("fit cut.npy -o out.npz", ["cut.npy", "cut short"]),
        ("fit absent.npy", ["absent.npy"]),
        ("fit x.npy narrow.npy", ["narrow.npy", "x.npy"]),
        ("fit mixed -o out.npz", ["2.png", "--resize"]),
        ("fit x.npy --device cuda:99", ["cuda:99"]),
        ("fit x.npy --memory-limit 10kB -o out.npz", ["cannot fit", "--memory-limit"]),
        ("fit x.npy --memory-limit much", ["not a size"]),
        ("fit x.npy -o x.npy", ["is an input"]),
        ("fit x.npy -o out.npy --scores out.npy", ["same name"]),
        ("fit x.npy -o nowhere/out.npz", ["nowhere", "does not exist"]),
        ("fit x.npy --scores out.xls", ["out.xls", ".csv"]),
        ("transform m.npz narrow.npy -o out.npy", ["narrow.npy", "29 features", "30"]),
        ("transform m.npz x.npy nan.npy -o kept.npy", ["nan.npy", "row 250"]),
        ("transform x.npy x.npy -o out.npy", ["x.npy", "model file"]),
        ("show absent.npz", ["absent.npz"]),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(X, line, words):
    invoke("fit x.npy -k 2 -o m.npz --scores kept.npy")
    np.save("one.npy", X[:1])
    np.save("narrow.npy", X[:, 1:])
    np.save("nan.npy", np.where(np.arange(300)[:, None] == 250, np.nan, X))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-100])
    os.mkdir("mixed")
    for number, side in enumerate((8, 8, 9)):
        Image.new("L", (side, side), number).save(f"mixed/{number}.png")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = invoke(line)
    assert result.exit_code == 2 and not result.stdout and result.stderr.count("Error") == 1
    assert all(word in result.stderr.split("Error")[1] for word in words), result.stderr
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_transform_reads_images_as_the_fit_did(X):
    os.mkdir("photos")
    for number, pixels in enumerate(planted_bytes(12, 20 * 16 * 3)):
        Image.fromarray(pixels.reshape(16, 20, 3)).save(f"photos/{number}.png")
    assert invoke("fit photos -k 3 --resize 10x8 --gray -o m.npz --scores a.csv").exit_code == 0
    assert invoke("transform m.npz photos -o b.csv").exit_code == 0
    assert load("m.npz").sample_shape_ == (8, 10)
    # The fit's own scores come from its eigenvectors, so their last digits differ.
    own, again = (np.loadtxt(name, str, delimiter=",") for name in ("a.csv", "b.csv"))
    assert (own[0] == again[0]).all() and (own[:, 0] == again[:, 0]).all()
    np.testing.assert_allclose(own[1:, 1:].astype(float), again[1:, 1:].astype(float), rtol=0, atol=1e-11)


def test_a_fit_imports_neither_scikit_learn_nor_dask_arrays(X):
    script = "import sys\nfrom gpu_pca.cli import main\nmain(sys.argv[1:], standalone_mode=False)\nprint(*sys.modules)"
    for arguments, unwanted in (
        (["--help"], {"numpy"}),
        (["fit", os.path.abspath("x.npy")], {"sklearn", "dask.array", "distributed", "pandas", "cupy"}),
    ):
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == 0 and not unwanted & set(done.stdout.split())


def test_ctrl_c_ends_a_long_factorisation_and_leaves_nothing(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 255, (6000, 6000), np.uint8))
    arguments = ["fit", tmp_path / "x.npy", "--solver", "full", "--device", "cpu", "-o", tmp_path / "m.npz"]
    process = subprocess.Popen(
        [sys.executable, "-m", "gpu_pca", *arguments], stderr=subprocess.PIPE, text=True, cwd=ROOT
    )
    try:
        next(line for line in process.stderr if "memory:" in line)
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        rest = process.communicate(timeout=10)[1]  # the SVD would take minutes
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in rest and os.listdir(tmp_path) == ["x.npy"]


@pytest.mark.skipif(not FASHION[0].exists(), reason="Debian's dataset-fashion-mnist is not installed")
@pytest.mark.slow
@pytest.mark.any_card
def test_fashion_mnist(device, tmp_path):
    done = run_cli("fit", *FASHION, "-k", 50, "--device", device, "-o", tmp_path / "m.npz")
    assert done.returncode == 0, done.stderr
    X = np.concatenate([np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16) for path in FASHION])
    X = X.reshape(70_000, 784).astype(float)
    X -= X.mean(axis=0)
    triangle = np.linalg.qr(np.concatenate([np.linalg.qr(part, mode="r") for part in np.split(X, 7)]), mode="r")
    _, singular, components = np.linalg.svd(triangle)
    pca = load(tmp_path / "m.npz")
    np.testing.assert_allclose(pca.explained_variance_, singular[:50] ** 2 / 69_999, rtol=1e-11)
    np.testing.assert_allclose(np.abs(pca.components_), np.abs(components[:50]), atol=1e-11)


def test_output_in_a_narrow_encoding_escapes_what_it_lacks(X):
    np.savetxt("x.csv", X[:, :2], delimiter=",", header="δ13C,né", comments="", encoding="utf-8")
    for encoding, line, expected in [
        ("cp1252", "fit x.csv", "Columns: \\u03b413C, né"),
        ("cp1252", "fit --help", "--ddof"),
        ("cp437", "fit x.csv --dry-run", "300 rows \\xd7 2 features"),
    ]:
        result = CliRunner(charset=encoding).invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0 and expected in result.stdout


def test_on_windows_a_glob_keeps_its_natural_order_and_a_tilde_is_home(X, monkeypatch):
    for number, rows in enumerate(np.split(X, 12)):
        np.save(f"part{number}.npy", rows)
    monkeypatch.setattr("click.core.os", SimpleNamespace(**{**vars(os), "name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["gpu-pca", "fit", "part*.npy", "-k2", "--scores", "~/z.npy"])
    monkeypatch.setenv("HOME", os.getcwd())
    main(standalone_mode=False)
    np.testing.assert_allclose(np.load("z.npy"), svd_pca(X, 2).scores, atol=1e-9)
