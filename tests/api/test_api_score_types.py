"""`dtype`, `normalize` and `transform -k`: the same scores by every route, in the size that was asked for."""

import gc

import dask.array as da
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from oracle import planted, planted_bytes, run_cli, svd_pca

from gpu_pca import PCA, InputError, load

X = planted(90, 12, 1 / np.arange(1, 13), offset=5.0)


def expected(data, k, whiten=False, normalize=False):
    truth = svd_pca(data, k)
    scores = truth.scores / (np.sqrt(truth.variances) if whiten else 1)
    scores = scores @ truth.components if whiten == "zca" else scores
    return scores / np.linalg.norm(scores, axis=1, keepdims=True) if normalize else scores


def assert_rounded(found, exact, dtype):
    assert found.dtype == dtype
    floor = 1e-9 if dtype == "float64" else 1e-6 * abs(exact).max()
    assert_allclose(found, exact, rtol=np.finfo(dtype).eps, atol=floor)


@pytest.mark.parametrize(
    ("dtype", "whiten", "normalize"),
    [("float16", False, False), ("float16", True, True), ("float32", "zca", True), ("float64", False, True)],
)
def test_every_route_gives_the_same_scores(device, tmp_path, dtype, whiten, normalize):
    pca = PCA(4, dtype=dtype, whiten=whiten, normalize=normalize, svd_solver="gram_eigh", device=device)
    np.save(tmp_path / "x.npy", X)
    own = pca.fit_transform(X)
    pca.save(tmp_path / "model.npz")
    for found in (
        own,
        pca.transform(X),
        pca.transform(tmp_path / "x.npy"),
        pca.transform(X, out=tmp_path / "scores.npy"),
        pca.transform(da.from_array(X, chunks=50)).compute(),
        load(tmp_path / "model.npz").transform(X),
    ):
        assert_rounded(found, expected(X, 4, whiten, normalize), dtype)
    assert pca.transform(da.from_array(X)).dtype == dtype


def test_neither_needs_a_new_fit_or_changes_other_results():
    pca = PCA(4).fit(X)
    before = pca.reconstruction_error(X), pca.score_samples(X), pca.diagnostics(X)["t2"]
    pca.set_params(dtype=np.float16, normalize=True)
    assert_rounded(pca.transform(X), expected(X, 4, normalize=True), "float16")
    assert_allclose((pca.reconstruction_error(X), pca.score_samples(X), pca.diagnostics(X)["t2"]), before, rtol=1e-12)
    assert_rounded(pca.set_params(dtype=None, normalize=False).transform(X), expected(X, 4), "float64")


def test_rows_of_any_length_are_normalised_and_zeros_and_dropped_rows_stay():
    pca = PCA(4, center=False, normalize=True, missing="drop-rows").fit(X)
    scores = pca.transform(np.stack([X[0], 1e-200 * X[0], 1e200 * X[0], 0 * X[0], np.nan * X[0]]))
    truth = svd_pca(X, 4, center=False).scores[0]
    assert_allclose(scores[:3], [truth / np.linalg.norm(truth)] * 3, atol=1e-12)
    assert not scores[3].any() and np.isnan(scores[4]).all()


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_an_overflow_is_an_error_whose_remedies_work(device, tmp_path, whiten):
    pca, far = PCA(4, dtype="float16", whiten=whiten, device=device).fit(X), 1e6 * X
    for arguments in ({}, {"out": tmp_path / "scores.npy"}):
        with pytest.raises(InputError, match=r'too large for float16.*dtype="float32".*normalize=True'):
            pca.transform(far, **arguments)
    assert not list(tmp_path.iterdir())
    assert np.isfinite(pca.set_params(normalize=True).transform(far)).all()
    assert np.isfinite(pca.set_params(normalize=False, dtype="float32").transform(far)).all()
    with pytest.raises(InputError, match="infinity"):
        pca.transform(far * np.inf)


def test_scores_that_would_all_underflow_are_refused():
    with pytest.raises(InputError, match=r"too small.*float16"):
        PCA(4, dtype="float16").fit_transform(1e-9 * X)


@pytest.mark.parametrize("wrong", [{"dtype": "int8"}, {"dtype": "flaot32"}, {"dtype": 16}, {"normalize": "l2"}])
def test_a_wrong_value_is_refused(wrong):
    with pytest.raises(InputError, match="is not valid"):
        PCA(2, **wrong).fit(X)


def test_components_are_float32_only_where_that_spoils_no_score(tmp_path):
    steep = planted(90, 12, np.logspace(0, -7, 4))
    for data, kept in ((X, "float32"), (steep, "float64")):
        assert PCA(4, dtype="float16").fit(data).components_.dtype == kept
        PCA(4).fit(data).set_params(dtype="float32").save(tmp_path / "model.npz")
        pca, exact = load(tmp_path / "model.npz"), expected(data, 4)
        assert pca.components_.dtype == kept
        assert_allclose(pca.transform(data) / exact.std(axis=0), exact / exact.std(axis=0), atol=1e-5)


def test_normalised_scores_are_not_mistaken_for_whole_ones():
    pca = PCA(4, normalize=True).fit(X)
    for call in (lambda: pca.inverse_transform(pca.transform(X)), pca.linear):
        with pytest.raises(InputError, match="normalize=False"):
            call()


def test_the_commands_take_them_and_a_smaller_k(tmp_path):
    data = planted_bytes(60, 20)
    np.save(tmp_path / "x.npy", data)

    def run(line):
        return run_cli(*line.split(), cwd=tmp_path)

    assert not run("fit x.npy -k 6 --dtype float16 --normalize -o m.npz --scores a.npy --diagnostics d.csv").returncode
    assert_rounded(np.load(tmp_path / "a.npy"), expected(data, 6, normalize=True), "float16")
    assert not run("transform m.npz x.npy -k 3 -o b.parquet").returncode
    table = pq.read_table(tmp_path / "b.parquet")
    assert table.column_names == ["PC1", "PC2", "PC3"]
    assert_rounded(np.column_stack(table.columns), expected(data, 3, normalize=True), "float16")
    assert not run("transform m.npz x.npy --no-normalize --dtype float32 -o c.npy").returncode
    assert_rounded(np.load(tmp_path / "c.npy"), expected(data, 6), "float32")
    refused = run("transform m.npz x.npy -k 7 -o e.npy")
    assert refused.returncode and "6 components" in refused.stderr and not (tmp_path / "e.npy").exists()


def test_a_gpu_casts_before_the_download(emulator):
    data = np.tile(X, (50, 1))
    pca = PCA(4, dtype="float16", normalize=True, device="cuda", memory_limit="1GB").fit(X)
    emulator.reset_counts()
    scores = pca.transform(data)
    assert scores.nbytes <= emulator.counts.bytes_moved["download"] < 1.1 * scores.nbytes


@pytest.mark.parametrize("data", [X.astype(np.float32), planted_bytes(90, 12)], ids=["floats", "bytes"])
def test_repeated_calls_keep_the_model_on_the_card_until_it_is_dropped(cupy, emulator, data):
    pca, rows = PCA(4, device="cuda").fit(data), cupy.asarray(data)
    pool = cupy.get_default_memory_pool()
    before = pool.used_bytes()
    pca.transform(rows)
    emulator.reset_counts()
    scores = pca.transform(rows)
    assert not emulator.counts.mallocs and not emulator.counts.bytes_moved["upload"] and emulator.counts.stalls == 1
    exact = expected(data, 4)
    assert_allclose(scores.get(), exact, atol=1e-5 * abs(exact).max())
    pca.components_[0] *= -1
    assert_allclose(pca.transform(rows).get(), exact * [-1, 1, 1, 1], atol=1e-5 * abs(exact).max())
    del pca, scores
    gc.collect()
    assert pool.used_bytes() == before
