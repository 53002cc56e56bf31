"""Generators, loaders, data sets and queries, each against a float64 SVD of the rows that it gave."""

import pickle
import threading
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
from oracle import SOLVERS, assert_matches, planted, planted_bytes, svd_pca
from PIL import Image

import gpu_pca
from gpu_pca import PCA, InputError, open_data
from gpu_pca.io.cache import RowCache

X = planted(240, 6, [9, 5, 3, 2, 1, 0.5], offset=4)
SCORES = svd_pca(X, 3).scores
FRAME = pd.DataFrame(X, columns=list("abcdef"))


@pytest.fixture(autouse=True)
def too_long_to_hold(monkeypatch, tmp_path):
    monkeypatch.setattr("gpu_pca.io.arrays.batches.HELD_BYTES", 0)
    monkeypatch.chdir(tmp_path)


def batches(data=X, size=50):
    return (data[start : start + size] for start in range(0, data.shape[0], size))


class Loader:
    """Gives the rows in another order each time."""

    def __init__(self, data=X):
        self.data, self.orders = data, []

    def __iter__(self):
        self.orders.append(np.random.default_rng(len(self.orders)).permutation(len(self.data)))
        return ((self.data[rows], rows) for rows in batches(self.orders[-1]))


class Samples:
    def __init__(self, item=lambda row: (X[row].reshape(2, 3), row % 2)):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.item(row)


def reused_buffer():
    buffer = np.empty((40, 6))
    for part in batches(size=40):
        buffer[:] = part
        yield buffer


STREAMS = {
    "arrays": batches,
    "rows": lambda: iter(X),
    "lists": lambda: (part.tolist() for part in batches()),
    "lists of a row": lambda: iter(X.tolist()),
    "one buffer": reused_buffer,
    "with empty batches": lambda: iter([X[:0], X[:7], X[:0], X[7:]]),
    "pairs": lambda: ([part, np.zeros(len(part))] for part in batches()),
    "named tuples": lambda: (namedtuple("Batch", "x y")(part, ["a"] * len(part)) for part in batches()),
    "dictionaries": lambda: ({"label": np.zeros(len(part)), "input": part} for part in batches()),
    "frames": lambda: (part[list("abcdef")[:: 1 - 2 * (i % 2)]] for i, part in enumerate(batches(FRAME))),
    "sparse": lambda: map(scipy.sparse.csr_array, batches()),
    "data set": Samples,
    "data set of dictionaries": lambda: Samples(lambda row: {"id": row, "embedding": X[row].tolist()}),
    "data set of rows": lambda: Samples(lambda row: X[row]),
    "data set of nested lists": lambda: Samples(lambda row: X[row].reshape(3, 2, 1).tolist()),
    "LazyFrame": lambda: pl.DataFrame(2 * X, list("abcdef"), orient="row").lazy().select(pl.all() / 2),
    "Arrow dataset": lambda: pyarrow.dataset.dataset(pa.table(FRAME).to_batches(50)),
    "Arrow reader": lambda: pa.table(FRAME).to_reader(50),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_fitted_in_one_pass_and_scored(name):
    pca = PCA(3).fit(STREAMS[name]())
    assert_matches(pca, X)
    assert (pca.report_.passes, pca.n_samples_) == (1, 240)
    np.testing.assert_allclose(pca.transform(STREAMS[name]()), SCORES, atol=1e-9)
    np.testing.assert_allclose(PCA(3).fit_transform(STREAMS[name]()), SCORES, atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_loader_that_shuffles_is_gone_through_once(solver, device):
    loader = Loader()
    scores = PCA(3, svd_solver=solver, device=device).fit_transform(loader)
    (order,) = loader.orders
    np.testing.assert_allclose(scores, SCORES[order], atol=1e-6)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_wide_sparse_stream_stays_sparse(in_memory, monkeypatch):
    if not in_memory:
        monkeypatch.setattr("gpu_pca.core.job.RowCache", lambda d, dtype, folder, room: RowCache(d, dtype, folder))
    matrix = scipy.sparse.random(60, 9000, 0.01, "csr", random_state=0) @ scipy.sparse.diags(0.99 ** np.arange(9000))
    assert_matches(PCA(3).fit(batches(matrix.tocsr(), 25)), matrix.toarray())


def test_a_second_array_of_the_same_shape_is_set_aside_with_a_warning():
    with pytest.warns(UserWarning, match="2 arrays of one shape at a time"):
        assert_matches(PCA(3).fit((part, 2 * part) for part in batches()), X)


def test_pillows_images_are_samples():
    pictures = planted_bytes(30, 24).reshape(30, 2, 4, 3)
    assert_matches(PCA(3).fit(map(Image.fromarray, pictures)), pictures)


def test_wide_rows_are_kept_for_a_solver_that_reads_columns():
    wide = planted_bytes(20, 9000)
    pca = PCA(3).fit(loader := Loader(wide))
    assert_matches(pca, wide, rtol=1e-10)
    assert len(loader.orders) == 1


def test_the_other_ways_to_fit():
    weights = np.arange(240) % 3
    assert_matches(PCA(3).fit(batches(), sample_weight=weights), np.repeat(X, weights, axis=0))
    assert_matches(PCA(3).partial_fit(batches(X[:100])).partial_fit(batches(X[100:])), X)
    assert_matches(PCA(3, scale=True).fit(batches()), X, scale=True)
    assert_matches(PCA(3).fit(open_data(X[:40], batches(X[40:140]), batches(X[140:]))), X)
    np.testing.assert_allclose(gpu_pca.mean_and_covariance(batches())[1], np.cov(X.T))


def test_tokens_of_any_length_stream():
    sentences = [X[:40].reshape(4, 10, 6), X[40:].reshape(8, 25, 6)]
    pca = PCA(3)
    np.testing.assert_allclose(pca.fit_transform(open_data(iter(sentences), feature_axis=-1)), SCORES, atol=1e-9)
    np.testing.assert_allclose(pca.transform(batches(X.reshape(24, 10, 6), 5)), SCORES.reshape(24, 10, 3), atol=1e-9)
    np.testing.assert_allclose(pca.transform(iter(sentences), out="z.npy"), SCORES, atol=1e-9)


def test_a_mask_leaves_out_the_padding_of_a_stream():
    tokens, mask = X.reshape(24, 10, 6), np.arange(10) < 3 + np.arange(24)[:, None] % 7
    assert_matches(PCA(3).fit(open_data(batches(tokens, 5), feature_axis=-1), sample_weight=mask), tokens[mask])


def test_a_later_picture_that_holds_no_patch_is_refused():
    with pytest.raises(InputError, match=r"batch 1 .* \(2, 6\), and hold no patch"):
        PCA(2).fit(open_data(iter([X.reshape(-1, 4, 6), X.reshape(-1, 2, 6)]), patches=(2, 4)))


def test_a_generator_runs_in_the_callers_thread():
    threads = set()
    PCA(3).fit_transform(threads.add(threading.get_ident()) or part for part in batches(np.tile(X, (300, 1)), 9000))
    assert threads == {threading.get_ident()}


def test_batches_on_a_gpu(cupy):
    scores = PCA(3).fit_transform((cupy.asarray(part), None) for part in batches())
    np.testing.assert_allclose(scores.get(), SCORES, atol=1e-9)
    assert_matches(PCA(3).fit(map(cupy.asarray, batches())), X)


def test_an_opened_loader_starts_again_but_a_generator_cannot():
    data = open_data(Loader())
    assert_matches(PCA(3).fit(data), X)
    assert_matches(PCA(3).fit(data), X)
    assert_matches(PCA(3).fit(pickle.loads(pickle.dumps(data))), X)
    pca = PCA(3).fit(data := open_data(batches()))
    with pytest.raises(InputError, match="can be read only once"):
        pca.transform(data)


def test_a_generator_that_failed_half_way_is_not_fitted_from_there():
    parts = [X[:50], X[50:100, :5], X[100:150], X[150:]]
    data = open_data(iter(parts))
    for message in ("batch 1 .* shape", "only once"):
        with pytest.raises(InputError, match=message):
            PCA(3).fit(data)


def test_the_streams_own_error_is_raised_as_it_is():
    def failing():
        yield from batches()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        PCA(3).fit(failing())


@pytest.mark.parametrize("before", [(), (X,), "stream"])
def test_a_bad_value_is_named(before):
    bad = X.copy()
    bad[123, 4] = np.nan
    with pytest.raises(InputError, match=r"NaN: row 123 \(counting from 0\) of the generator, column 4"):
        PCA(3).fit(open_data(*((batches(),) if before == "stream" else before), batches(bad)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "0 sample"),
        (iter([X.astype(np.float32), X]), "batch 1 .* float64, and those before it float32"),
        (iter([X, scipy.sparse.csr_array(X)]), "all dense or all sparse"),
        (iter([{"a": X, "b": X}]), "keys 'a', 'b'. Name the one"),
        (iter([{"a": X}, {"b": X}]), "several kinds"),
        (zip(X, 2 * X, strict=True), r"may be \(x, y\) or rows"),
        (iter([(X, 1)]), "may be a sample or a batch"),
        (iter([([X, X], np.zeros(240))]), "2 arrays as x"),
        (iter([{"a": 1.0, "b": 2.0}]), "hold no array"),
        (iter(["a,b\n"]), "gives items of type str"),
        (iter([__file__]), "gives paths"),
        (pd.Series([None, *X]), "Every list must be present|no list"),
        ({"a": X}, "got dict"),
        (PCA(), "got gpu_pca's PCA"),
        (batches, "got function"),
        ([object(), object()], "list holds items of type object"),
        (FRAME.groupby("a"), "DataFrameGroupBy"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        PCA(2).fit(data)


def test_a_checkpoint_is_refused_with_a_remedy():
    with pytest.raises(InputError, match="cannot resume the generator"):
        PCA(2, checkpoint="saved").fit(batches())


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(list(X), 2 * np.arange(240)),
        pd.Series(X.tolist()),
        pd.Series(list(X.reshape(-1, 2, 3))),
        pl.Series(X),
        pl.Series(X.tolist()),
        pa.chunked_array([X[:9].tolist(), X[9:].tolist()]),
    ],
)
def test_a_series_of_vectors(series):
    scores = PCA(3).fit(series).scores(series)
    np.testing.assert_allclose(scores, SCORES, atol=1e-9)
    assert scores.index.tolist() == list(series.index if isinstance(series, pd.Series) else range(240))
