"""`--workers` on several emulated cards of one machine."""

import gc
import json
import re
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner
from cluster_helpers import photos, rows_for, saved
from oracle import ROOT, SOLVERS, assert_matches, svd_pca

from gpu_pca import load
from gpu_pca.cli import main


@pytest.fixture
def fit(emulator, tmp_path):
    """Runs the command on three cards of four. Returns its record, the model and the scores."""
    emulator.install("rtx4090", count=4)

    def run(data, flags, status=0):
        line = f"fit {data} -k 5 --workers 3 --device cuda -o {tmp_path}/m.npz --scores {tmp_path}/z.npy --json {flags}"
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        if status:
            return result.stderr
        assert [card.has_context for card in emulator.cards] == [True, True, True, False]
        return json.loads(result.stdout), load(tmp_path / "m.npz"), np.load(tmp_path / "z.npy")

    yield run
    gc.collect()  # a failed job's arrays are freed while their cards are there


def assert_right(pca, scores, X):
    assert_matches(pca, X)
    expected = svd_pca(X, 5).scores
    np.testing.assert_allclose(scores, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kind", "checkpointed"), [("bytes", False), ("floats", True)])
def test_every_solver_on_three_cards(fit, tmp_path, solver, kind, checkpointed):
    X, checkpoint = rows_for(solver, kind), f"--checkpoint {tmp_path}/saved" * checkpointed
    record, pca, scores = fit(saved(tmp_path, X), f"--solver {solver} --device-memory-limit 4MB {checkpoint}")
    assert_right(pca, scores, X)
    assert (record["workers"], record["received_bytes"]) == (3, 0) and "3 workers" in pca.report_.plan


def test_photos_on_three_cards(fit, tmp_path):
    X = photos(tmp_path / "photos", count=200)
    _, pca, scores = fit(tmp_path / "photos", "--solver gram_eigh --device-memory-limit 4MB")
    assert_right(pca, scores, X)
    assert pca.report_.precision == "exact"


def test_sparse_rows_and_gaps_on_three_cards(fit, tmp_path):
    X = rows_for("covariance_eigh", "floats").astype(float)
    X *= np.random.default_rng(0).random(X.shape) < 0.2
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(X))
    assert_right(*fit(tmp_path / "x.npz", "--device-memory-limit 3MB")[1:], X)
    X[::7, 3] = np.nan
    _, pca, scores = fit(saved(tmp_path, X), "--device-memory-limit 16MB --missing mean")
    assert_right(pca, scores, np.where(np.isnan(X), np.nanmean(X, 0), X))


def test_a_bad_value_in_the_last_cards_share_is_named(fit, tmp_path):
    X = rows_for("covariance_eigh", "floats")
    X[-2, 7] = np.inf
    assert re.search("infinity: row 23,?998", fit(saved(tmp_path, X), "--device-memory-limit 4MB", status=2))


def test_a_busy_card_is_named(fit, emulator, tmp_path):
    emulator.cards[2].busy = True
    assert "cuda:2 is busy" in fit(saved(tmp_path, np.eye(6)), "", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", "rtx4090"])
def test_two_cards_halve_the_work_on_50_000_photos(emulator, monkeypatch, card):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    from dry import dry_fit
    from workloads import WORKLOADS

    from gpu_pca.backends.cuda.sums import TriangleSum

    (photos,) = (workload for workload in WORKLOADS if workload.name == "wide")
    one, summed, add_bytes = dry_fit(photos, card), Counter(), TriangleSum.add_bytes

    def counted(total, values, gram):
        summed[values.device.id] += values.nbytes
        return add_bytes(total, values, gram)

    monkeypatch.setattr(TriangleSum, "add_bytes", counted)
    two = dry_fit(photos, card, cards=2, svd_solver="gram_eigh")
    moved, alone = (fit.total(lambda counts: counts.bytes_moved) for fit in (two, one))
    assert two.report.solver == "gram_eigh" and len(summed) == 2 and max(summed.values()) < 0.52 * photos.nbytes
    assert moved["upload"] < 1.01 * alone["upload"] and moved["download"] < 1.01 * alone["download"]
    # What a second card adds is one matrix on the bus, which is less than the pixels that it takes off the first.
    assert 8 * photos.rows**2 <= moved["device"] - alone["device"] < 0.9 * moved["upload"] / 2
    products = [fit.total(lambda counts: counts.multiplications) for fit in (one, two)]
    assert products[1]["gemm int8"] < 1.01 * products[0]["gemm int8"]
    assert two.stages["after pass 1"].multiplications == one.stages["after pass 1"].multiplications != Counter()


@pytest.mark.slow
def test_every_pass_of_scoring_agrees_with_the_cpu(emulator, tmp_path, monkeypatch):
    emulator.install("rtx4090", count=2)
    monkeypatch.chdir(tmp_path)
    X = rows_for("covariance_eigh", "floats").astype(float)
    X[::9, 2] = np.nan
    np.save("x.npy", X)
    for name, where in [("cpu", "--device cpu"), ("cards", "--device cuda --workers 2 --device-memory-limit 20MB")]:
        for line in (
            f"fit x.npy -k 3 --scale --missing impute -o {name}.npz --diagnostics {name}.csv",
            f"transform {name}.npz x.npy -o {name}-1.npy",
            f"reconstruct {name}.npz x.npy -o {name}-2.npy",
        ):
            result = CliRunner().invoke(main, f"{line} {where}".split(), catch_exceptions=False)
            assert result.exit_code == 0, result.stderr
    assert all(card.has_context for card in emulator.cards)
    for number in "12":
        np.testing.assert_allclose(np.load(f"cards-{number}.npy"), np.load(f"cpu-{number}.npy"), atol=1e-4)
