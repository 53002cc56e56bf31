"""What comes out for each kind of input."""

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from oracle import planted, svd_pca
from PIL import Image
from sklearn.base import clone

from gpu_pca import PCA, InputError, mean_and_covariance, open_data
from gpu_pca.api import lazy

X = planted(40, 12, 2.0 ** -np.arange(12), offset=5.0)
EXACT = svd_pca(X, 3)
RESTORED = EXACT.scores @ EXACT.components + EXACT.mean
FRAME = pd.DataFrame(X, index=pd.Index([f"r{i}" for i in range(40)], name="id")).add_prefix("x")


@pytest.fixture(scope="module")
def pca():
    return PCA(3).fit(X)


def never(*graph, **settings):
    raise AssertionError("something was computed")


def unknown_rows(array):
    chunked = da.from_array(np.r_[array[:20], np.zeros((9, 12)), array[20:]], chunks=(4, 5))
    return chunked[chunked[:, 0] != 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: da.from_array(X, chunks=(7, 12)),
        lambda: da.from_array(X, chunks=((0, 39, 0, 1), (1, 11))),
        lambda: da.from_array(X.reshape(40, 2, 6), chunks=(9, 1, 4)),
        lambda: da.from_array(X, chunks=(9, 5)).map_blocks(scipy.sparse.csr_matrix),
        lambda: unknown_rows(X),
    ],
    ids=["rows", "ragged", "3-d", "sparse", "unknown"],
)
def test_dask_in_gives_lazy_dask_out(make, pca):
    data = make()
    with dask.config.set(scheduler=never):
        scores, errors, densities = pca.transform(data), pca.reconstruction_error(data), pca.score_samples(data)
        restored = pca.inverse_transform(scores.rechunk({1: 2}))
    assert (scores.shape[1], restored.shape[1], errors.ndim) == (3, 12, 1)
    expected = [EXACT.scores, RESTORED, ((X - RESTORED) ** 2).sum(axis=1), pca.score_samples(X), EXACT.scores]
    results = [scores, restored, errors, densities, PCA(3).fit_transform(data)]
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.compute(), values, atol=1e-9)
    assert pca.score(data) == pytest.approx(pca.score(X))


def test_a_lazy_result_reads_only_what_is_asked_and_outlives_a_refit():
    read = []
    data = da.from_array(X, chunks=(10, 12)).map_blocks(lambda chunk: read.append(1) or chunk, meta=X[:0])
    pca = PCA(3).fit(X)
    scores = pca.transform(data)
    pca.fit(X[:9] ** 2)
    assert not read
    np.testing.assert_allclose(scores[:5].compute(), EXACT.scores[:5], atol=1e-9)
    assert len(read) == 1


def test_tall_chunks_and_wide_results_are_cut(pca, monkeypatch):
    monkeypatch.setattr(lazy, "TASK_BYTES", 12 * 8 * 5)
    scores = pca.transform(da.from_array(X, chunks=(40, 1)))
    restored = pca.inverse_transform(scores.rechunk(-1))
    assert (scores.chunksize, restored.chunksize) == ((5, 3), (10, 12))
    np.testing.assert_allclose(restored.compute(), RESTORED)


def test_a_dask_frame_gives_a_lazy_array():
    frame = dd.from_pandas(FRAME, npartitions=3, sort=False)
    np.testing.assert_allclose(PCA(3).fit_transform(frame).compute(), EXACT.scores, atol=1e-9)


def test_lazy_results_and_batches_on_a_cluster(pca):
    data = da.from_array(X, chunks=(15, 5))
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        scores = clone(PCA(3, client=client)).fit_transform(data)
        np.testing.assert_allclose(pca.inverse_transform(scores).compute(), RESTORED)
        np.testing.assert_allclose(mean_and_covariance(data)[1], np.cov(X.T))
        running = PCA(3, client=client).partial_fit(data[:30]).partial_fit(X[30:])
    np.testing.assert_allclose(running.explained_variance_, EXACT.variances)


def test_a_wrong_width_is_refused_at_once_and_a_bad_value_when_computed(pca):
    for method in (pca.transform, pca.inverse_transform):
        with pytest.raises(InputError, match=r"5 features|3 columns"):
            method(da.ones((4, 5)))
    with pytest.raises(InputError, match="NaN"):
        pca.transform(da.full((4, 12), np.nan)).compute()


@pytest.mark.parametrize(("stored", "result"), [("f4", "f4"), ("f2", "f8"), ("u1", "f8"), ("f8", "f8")])
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_only_float32_gives_float32(stored, result, wrap, pca):
    data = wrap(X.astype(stored))
    for values in (
        pca.transform(data),
        pca.inverse_transform(data[:, :3]),
        pca.reconstruction_error(data),
        pca.score_samples(data),
    ):
        assert values.dtype == np.asarray(values).dtype == result


@pytest.mark.parametrize("scores", [np.ones(3), np.ones((2, 4)), [[1, 2, np.nan]], [["a", "b", "c"]], [[1j, 0, 0]]])
def test_bad_scores_are_refused(scores, pca):
    with pytest.raises(InputError):
        pca.inverse_transform(scores)


def test_named_scores_are_found_by_name(pca):
    for scores in (pca.scores(X), PCA(3).set_output(transform="pandas").fit_transform(X)):
        np.testing.assert_allclose(pca.inverse_transform(scores.iloc[:, ::-1].assign(label=1.0)), RESTORED)
        with pytest.raises(InputError, match="more scores"):
            pca.truncated(2).inverse_transform(scores)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".parquet"])
def test_scores_stream_to_a_file_and_come_back(suffix, tmp_path):
    FRAME.to_parquet(tmp_path / "x.parquet")
    pca, out = PCA(3).fit(FRAME).set_output(transform="pandas"), tmp_path / f"z{suffix}"
    result = pca.transform(tmp_path / "x.parquet", out=out)
    if suffix == ".npy":
        assert isinstance(result, np.memmap) and not result.flags.writeable
    else:
        assert result is None
        result = (pd.read_csv if suffix == ".csv" else pd.read_parquet)(out).set_index("id")
        assert list(result.index) == list(FRAME.index) and list(result) == ["PC1", "PC2", "PC3"]
    np.testing.assert_allclose(result, EXACT.scores, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(out), RESTORED)


def test_out_never_replaces_an_input_and_leaves_nothing_on_failure(pca, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)
    mapped = np.load(path, mmap_mode="r")
    for data in (path, tmp_path, open_data(path), mapped, mapped[::2], mapped[::-1], np.load(path, mmap_mode="c")):
        with pytest.raises(InputError, match="is an input"):
            pca.transform(data, out=str(path))
    for out in (tmp_path / "z.txt", tmp_path / "absent" / "z.npy", np.empty((40, 3))):
        with pytest.raises(InputError):
            pca.transform(X, out=out)
    with pytest.raises(InputError, match="NaN"):
        pca.transform(np.r_[X, np.full((1, 12), np.nan)], out=path)
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(np.load(path), X)


def test_an_hdf5_dataset_gives_numpy(pca, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        np.testing.assert_allclose(pca.transform(file.create_dataset("x", data=X)), EXACT.scores, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Text columns set aside")
def test_files_keep_their_row_names(tmp_path):
    FRAME.to_csv(tmp_path / "named.csv")
    FRAME.assign(kind=["a", "b"] * 20).to_csv(tmp_path / "classes.csv", index=False)
    pca = PCA(3).set_output(transform="pandas")
    for scores in (pca.fit_transform(tmp_path / "named.csv"), pca.transform(tmp_path / "named.csv")):
        pd.testing.assert_frame_equal(scores, pd.DataFrame(EXACT.scores, FRAME.index, ["pca0", "pca1", "pca2"]))
    assert pca.transform(tmp_path / "classes.csv").index.equals(pd.RangeIndex(40))


def test_skipped_images_are_told_and_the_rest_are_named(tmp_path):
    for number in range(3):
        Image.new("L", (4, 3), number**2).save(tmp_path / f"{number}.png")
    (tmp_path / "1x.png").write_bytes(b"cut short")
    pca = PCA(1)
    for method in (pca.partial_fit, pca.fit, pca.scores):
        with pytest.warns(UserWarning, match=r"Skipped 1x\.png"):
            result = method(open_data(tmp_path, skip_bad=True))
    assert list(result.index) == ["0.png", "1.png", "2.png"]
