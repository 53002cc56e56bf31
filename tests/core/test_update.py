"""New rows added to a fitted model: `partial_fit`, and `gpu-pca fit --update`."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from oracle import assert_matches, assert_within_bound, planted, planted_bytes, svd_pca
from sklearn.decomposition import IncrementalPCA

from gpu_pca import PCA, AccuracyWarning, InputError, load
from gpu_pca.cli import main

X = planted(400, 60, 0.7 ** np.arange(60), offset=0.1) * np.linspace(1, 3, 60)
X[:, 7], X[:200, 8] = 0.25, 1  # one column is constant, and another only at first
X[200:, :5] += 0.5
BYTES = planted_bytes(400, 60)
TREATMENTS = [{}, {"scale": True, "ddof": 0}, {"center": False}, {"center": False, "scale": True}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_sums(pca):
    pca.save("m.npz")
    return load("m.npz")


def invoke(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def stand_in(pca, first, new, center=True, ddof=1, scale=False):
    """The variances that an update must find: those of the new rows, plus what the components show of the first."""
    every = np.r_[first, new].astype(float)
    mean = every.mean(axis=0) * center
    known = pca.components_ * pca.singular_values_[:, None] * pca.scale_
    rows = (
        np.r_[known, [np.sqrt(len(first)) * (pca.mean_ - mean)], new - mean]
        / svd_pca(every, 1, center, scale, ddof).scale
    )
    return np.linalg.svd(rows, compute_uv=False)[: pca.n_components_] ** 2 / (len(every) - ddof)


@pytest.mark.parametrize("settings", TREATMENTS, ids=str)
def test_batches_without_sums_stay_within_the_stated_bound(settings, device):
    pca = without_sums(PCA(12, **settings).fit(X[:200])).set_params(device=device)
    for batch in np.split(X[200:], [1, 20, 150]):
        with pytest.warns(AccuracyWarning, match="approximate") as caught:
            pca = pickle.loads(pickle.dumps(pca.partial_fit(batch)))
        if len(batch) == 19:  # the bound outlives a file
            pca = without_sums(pca).set_params(device=device)
    assert_within_bound(pca, X, caught, **settings)
    assert pca.report_.warnings == [str(caught[-1].message)]


@pytest.mark.filterwarnings("default::gpu_pca.AccuracyWarning")
@pytest.mark.parametrize("solver", ["gram_eigh", "covariance_eigh", "randomized", "full"])
@pytest.mark.parametrize(("data", "settings"), [(BYTES, {}), *((X, one) for one in TREATMENTS[1:])], ids=range(4))
def test_every_solver_updates_alike(solver, data, settings, device):
    first = PCA(6, **settings).fit(data[:200])
    first.save("m.npz")
    np.save("new.npy", data[200:])
    result = invoke(f"fit new.npy --update m.npz -o next.npz --solver {solver} --device {device} --scores z.npy")
    assert result.stderr.count("may be too low by up to") == 1
    pca = load("next.npz")
    np.testing.assert_allclose(pca.explained_variance_, stand_in(first, data[:200], data[200:], **settings), rtol=1e-5)
    np.testing.assert_allclose(np.load("z.npy"), pca.transform(data[200:]), atol=1e-8)
    assert pca.report_.solver == solver


def test_weighted_and_sparse_batches():
    first, weights = PCA(6).fit(X[:200]), np.arange(200) % 3
    for batch in (X[200:], scipy.sparse.csr_array(X[200:])):
        with pytest.warns(AccuracyWarning):
            pca = without_sums(first).partial_fit(batch, sample_weight=weights)
        expected = stand_in(first, X[:200], X[200:].repeat(weights, axis=0))
        np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::gpu_pca.AccuracyWarning")
def test_it_is_no_less_accurate_than_incremental_pca():
    data = planted(600, 200, 1 / np.arange(1, 201))
    first, *later = np.split(data, 6)
    ours, theirs = without_sums(PCA(10).fit(first)), IncrementalPCA(10).partial_fit(first.copy())
    for batch in later:
        ours.partial_fit(batch)
        theirs.partial_fit(batch.copy())
    expected = svd_pca(data, 10).variances
    assert (abs(ours.explained_variance_ - expected) <= abs(theirs.explained_variance_ - expected)).all()
    assert ours.transform(data).var(axis=0).sum() >= theirs.transform(data).var(axis=0).sum()


@pytest.mark.slow
def test_photos_are_updated_in_memory_of_order_kd():
    rng, d, k = np.random.default_rng(0), 224 * 224 * 3, 2
    photos = (rng.integers(0, 4, (40, 3)) @ rng.integers(0, 20, (3, d)) + rng.integers(0, 9, (40, d))).astype("u1")
    pca = PCA(k).partial_fit(photos[:20].reshape(-1, 224, 224, 3))
    tracemalloc.start()
    with pytest.warns(AccuracyWarning) as caught:
        pca.partial_fit(photos[20:].reshape(-1, 224, 224, 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_within_bound(pca, photos, caught)
    assert peak < 8 * d * (8 * (k + 10) + 20)


def test_the_command_is_exact_with_sums_and_takes_the_models_options():
    frame = pd.DataFrame(X[:, :6], columns=list("abcdef"))
    frame[:200].to_csv("a.csv", index=False)
    frame[200:].iloc[:, ::-1].to_csv("b.csv", index=False)
    invoke("fit a.csv -k 2 --scale --ddof 0 --whiten --keep-sums -o m.npz")
    invoke("fit b.csv --update m.npz -o next.npz")
    assert_matches(pca := load("next.npz"), X[:, :6], rtol=1e-11, scale=True, ddof=0)
    assert (pca.n_components_, pca.whiten, pca.keep_sums, list(pca.feature_names_in_)) == (
        2,
        True,
        True,
        list("abcdef"),
    )
    invoke("fit b.csv --update m.npz -k 5 --ddof 1 --no-center -o next.npz")
    assert_matches(load("next.npz"), X[:, :6], rtol=1e-11, scale=True, center=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scale", "scaling cannot change"),
        ("--keep-sums", "Go on without --keep-sums"),
        ("-k 0.9", "Give -k as a whole number"),
        ("-o m.npz", "is an input"),
    ],
)
def test_what_an_update_cannot_do_is_refused(flags, message):
    PCA(2).fit(X[:200]).save("m.npz")
    np.save("new.npy", X[200:])
    assert message in invoke(f"fit new.npy --update m.npz {flags}", status=2).stderr


def test_a_finished_checkpoint_serves_only_the_same_update():
    np.save("new.npy", X[200:])
    for start in (0, 0, 100):
        PCA(3, keep_sums=True).fit(X[start:200]).save("m.npz")
        invoke("fit new.npy --update m.npz -o next.npz --checkpoint saved")
        assert_matches(load("next.npz"), X[start:], rtol=1e-11)


def test_a_bad_batch_or_rotated_components_change_nothing():
    pca = without_sums(PCA(2).fit(X))
    before = pickle.dumps(pca)
    with pytest.raises(InputError, match="NaN"):
        pca.partial_fit(X[:3] * np.nan)
    assert pickle.dumps(pca) == before
    pca.components_ = 2 * pca.components_
    with pytest.raises(InputError, match="changed after its fit"):
        pca.partial_fit(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::gpu_pca.AccuracyWarning")
def test_workers_read_the_new_rows():
    from distributed import LocalCluster

    np.save("new.npy", X[200:])
    PCA(6, keep_sums=True).fit(X[:200]).save("sums.npz")
    (first := PCA(6).fit(X[:200])).save("m.npz")
    settings = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        fit = f"fit new.npy -o next.npz --device cpu --scheduler {cluster.scheduler_address} --update"
        assert "2 workers" in invoke(f"{fit} sums.npz").stderr
        assert_matches(load("next.npz"), X, rtol=1e-11)
        for solver in ("gram_eigh", "covariance_eigh", "randomized"):
            invoke(f"{fit} m.npz --solver {solver} --checkpoint {solver}")
            variances = load("next.npz").explained_variance_
            np.testing.assert_allclose(variances, stand_in(first, X[:200], X[200:]), rtol=1e-5)
