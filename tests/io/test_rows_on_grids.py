"""Tokens, pixels, spectra, patches and transposed tables: each against rows that were cut by plain loops."""

import pickle
import warnings
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from oracle import assert_matches, svd_pca
from PIL import Image, ImageOps

import gpu_pca
from gpu_pca import PCA, InputError, open_data
from gpu_pca.cli import main


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def cube(*shape, dtype=np.float64):
    rng = np.random.default_rng(sum(shape))
    return (rng.standard_normal(shape) * np.exp(rng.standard_normal(shape)) + 3).astype(dtype)


def along(X, axis):
    return np.moveaxis(X, axis, -1).reshape(-1, X.shape[axis])


def patches_of(picture, size, stride):
    (w, h), (across, down) = size, stride
    tops, lefts = range(0, picture.shape[0] - h + 1, down), range(0, picture.shape[1] - w + 1, across)
    return np.array([picture[y : y + h, x : x + w].ravel() for y in tops for x in lefts])


def photos(folder, sizes, mode="RGB"):
    Path(folder).mkdir()
    rng, pictures = np.random.default_rng(1), []
    for number, size in enumerate(sizes):
        coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8))
        (picture := coarse.resize(size, Image.Resampling.BICUBIC).convert(mode)).save(f"{folder}/{number}.png")
        pictures.append(np.asarray(picture))
    return pictures


def rows_and_labels(data, max_rows):
    blocks = [pickle.loads(pickle.dumps(block)) for block in data.blocks(max_rows)]
    batches = [block.read() for block in blocks]
    assert [block.size for block in blocks] == [batch.values.shape[0] for batch in batches]
    assert max(block.size for block in blocks) <= max_rows
    labels = {name: [text for batch in batches for text in batch.labels[name]] for name in data.label_names}
    return np.concatenate([batch.values for batch in batches]), labels


def stored_as(kind, X):
    if kind in ("npy", "fortran"):
        np.save("x.npy", np.asfortranarray(X) if kind == "fortran" else X)
    elif kind == "npz":
        np.savez_compressed("x.npz", X)
    elif kind == "h5":
        with h5py.File("x.h5", "w") as file:
            file.create_dataset("x", data=X, chunks=(2, 2, 3, 2))
    return {"array": X, "dask": da.from_array(X, 3), "fortran": "x.npy"}.get(kind, f"x.{kind}")


@pytest.mark.parametrize("kind", ["array", "npy", "fortran", "npz", "h5", "dask"])
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_each_position_on_the_other_axes_is_a_row(kind, axis):
    X = cube(5, 4, 6, 3)
    data = open_data(stored_as(kind, X), feature_axis=axis)
    places = [place for place in range(4) if place != axis % 4]
    indices = np.indices([X.shape[place] for place in places]).reshape(3, -1)
    for max_rows in (5, 37, 1000):
        rows, labels = rows_and_labels(data, max_rows)
        np.testing.assert_array_equal(rows, along(X, axis))
        assert labels == {f"axis{place}": list(map(str, one)) for place, one in zip(places, indices, strict=True)}


def test_a_large_sample_of_a_chunked_array_is_not_read_whole(monkeypatch):
    monkeypatch.setattr("gpu_pca.io.grids.axes._LARGE_SAMPLE_BYTES", 0)
    X = cube(2, 4, 6, 3)
    data = open_data(stored_as("h5", X), feature_axis=1)
    monkeypatch.setattr(type(data.source.source), "blocks", None)
    np.testing.assert_array_equal(rows_and_labels(data, 4)[0], along(X, 1))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_results_have_the_shape_of_the_data(axis, device):
    X = cube(7, 6, 5)
    d, grid = X.shape[axis], np.moveaxis(X, axis, -1).shape[:-1]
    pca = PCA(3, device=device).fit(open_data(X, feature_axis=axis))
    assert_matches(pca, along(X, axis))
    expected = svd_pca(along(X, axis), 3)
    pca.save("m.npz")
    for model in (pca, gpu_pca.load("m.npz"), pickle.loads(pickle.dumps(pca))):
        np.testing.assert_allclose(scores := model.transform(X), expected.scores.reshape(*grid, 3), atol=1e-9)
    denoised = np.moveaxis((expected.scores @ expected.components + expected.mean).reshape(*grid, d), -1, axis)
    np.testing.assert_allclose(pca.inverse_transform(scores), denoised)
    np.testing.assert_allclose(pca.reconstruction_error(X), ((X - denoised) ** 2).sum(axis))
    np.testing.assert_allclose(pca.transform(X, out="z.npy"), scores)
    np.testing.assert_allclose(pca.inverse_transform("z.npy"), denoised)
    lazy = pca.transform(da.from_array(X, 4))
    np.testing.assert_allclose(lazy.compute(), scores)
    np.testing.assert_allclose(pca.inverse_transform(lazy).compute(), denoised)
    assert pca.scores(X).loc[(2, 3), "PC1"] == pytest.approx(scores[2, 3, 0])
    np.save("x.npy", X)
    cli("reconstruct m.npz x.npy -o back.npy")
    np.testing.assert_allclose(np.load("back.npy"), denoised)


@pytest.mark.parametrize("solver", ["gram_eigh", "randomized", "full"])
@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_every_solver_reads_cut_rows(solver, kind):
    X = cube(3, 20, 4, 5)
    assert_matches(PCA(3, svd_solver=solver).fit(open_data(stored_as(kind, X), feature_axis=1)), along(X, 1))


def test_tokens_need_no_common_length():
    parts = [cube(2, 5, 4), cube(3, 7, 4)]
    np.save("a.npy", parts[0]), np.save("b.npy", parts[1])
    rows = np.concatenate([along(part, -1) for part in parts])
    cli("fit . -k 2 --feature-axis -1 --scores z.csv -o m.npz")
    table = pd.read_csv("z.csv")
    assert table["axis0"].tolist() == [0] * 5 + [1] * 5 + [2] * 7 + [3] * 7 + [4] * 7
    np.testing.assert_allclose(table[["PC1", "PC2"]], svd_pca(rows, 2).scores)
    sentences, pca = [*parts[0], *parts[1]], gpu_pca.load("m.npz")
    for given in (sentences, [one.tolist() for one in sentences]):
        np.testing.assert_allclose(pca.transform(given), svd_pca(rows, 2).scores)
    pca.diagnostics("b.npy", out="d.csv")
    assert pd.read_csv("d.csv").columns[:4].tolist() == ["axis0", "axis1", "input", "t2"]
    np.testing.assert_allclose(pca.transform(["a.npy", "b.npy"], out="z.npy"), svd_pca(rows, 2).scores)


def test_a_mask_on_the_grid_leaves_out_padding():
    X, mask = cube(6, 9, 4), np.arange(9) < np.arange(3, 9)[:, None]
    assert_matches(PCA(2).fit(open_data(X, feature_axis=-1), sample_weight=mask), X[mask])


def test_a_bad_value_is_named_by_its_position():
    X = cube(3, 4, 5)
    X[2, 1, 3] = np.nan
    np.savez_compressed("x.npz", X)
    for data in (X, "x.npz"):
        with pytest.raises(InputError, match=r"NaN: the row at axis0 2, axis1 1 in .*column 3"):
            PCA(2).fit(open_data(data, feature_axis=-1))


def test_an_xarray_keeps_its_labels():
    import xarray

    X = xarray.DataArray(cube(4, 3, 5), {"band": list("rgbn"), "lat": [10.5, 11.5, 12.5]}, ("band", "lat", "lon"))
    pca = PCA(2).fit(open_data(X, feature_axis=0))
    assert pca.loadings().index.tolist() == list("rgbn")
    scores = pca.scores(X.transpose("lat", "band", "lon").isel(band=[3, 1, 0, 2]))
    assert scores.index.names == ["lat", "lon"] and scores.index[5] == (11.5, 0)
    np.testing.assert_allclose(scores, svd_pca(along(X.values, 0), 2).scores)


@pytest.mark.filterwarnings("ignore:Text columns")
def test_a_table_of_genes_by_samples():
    genes = pd.DataFrame(cube(30, 8), pd.Index([f"g{i}" for i in range(30)], name="gene"), list("abcdefgh"))
    genes.iloc[:, :5].to_csv("one.csv"), genes.iloc[::-1, 5:].to_csv("two.csv")
    expected = svd_pca(genes.T, 2)
    cli("fit one.csv two.csv -k 2 --transpose -o m.npz --scores z.csv")
    table, pca = pd.read_csv("z.csv", index_col=0), gpu_pca.load("m.npz")
    assert table.index.tolist() == list("abcdefgh") and pca.feature_names_in_.tolist() == genes.index.tolist()
    np.testing.assert_allclose(table, expected.scores)
    for new in ("two.csv", genes.iloc[::-1, 5:]):
        np.testing.assert_allclose(pca.scores(new).loc[list("fgh")], expected.scores[5:])
    cli("reconstruct m.npz two.csv -o back.csv")
    back = pd.read_csv("back.csv", index_col=0).loc[genes.index, list("fgh")]
    np.testing.assert_allclose(back.T, expected.scores[5:] @ expected.components + expected.mean)


def test_a_sparse_matrix_is_transposed_and_stays_sparse():
    matrix = scipy.sparse.random(12, 40, 0.3, "csr", random_state=0)
    scipy.sparse.save_npz("x.npz", matrix)
    for data in (open_data(matrix, transpose=True), open_data("x.npz", transpose=True)):
        assert data.density == pytest.approx(0.3)
        assert_matches(pca := PCA(3).fit(data), matrix.T.toarray())
        np.testing.assert_allclose(pca.transform(matrix), svd_pca(matrix.T.toarray(), 3).scores, atol=1e-9)


def test_the_colours_of_photos_of_any_size_are_exact(device):
    pictures = photos("p", [(90, 70), (90, 70), (33, 51)])
    pixels = np.concatenate([along(picture, -1) for picture in pictures])
    data = open_data("p", feature_axis=-1)
    rows, labels = rows_and_labels(data, 1000)
    np.testing.assert_array_equal(rows, pixels)
    assert [texts[-2] for texts in labels.values()] == ["2.png", "50", "31"]
    pca = PCA(3, device=device).fit(data)
    assert pca.report_.precision == "exact"
    assert_matches(pca, pixels, rtol=1e-11)
    assert pca.transform("p").shape == (len(pixels), 3)
    assert pca.transform(["p/0.png", "p/1.png"]).shape == pca.transform(np.stack(pictures[:2])).shape == (2, 70, 90, 3)


@pytest.fixture
def laid_side_by_side(monkeypatch):
    monkeypatch.setattr("gpu_pca.reductions.scatter.MIN_ROWS", 4096)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 7])
def test_narrow_rows(laid_side_by_side, dtype, width, device):
    X = (10 * cube(9001, width)).clip(0, 120).astype(dtype)
    X[:, 1:2] = 17
    pca = PCA(width, svd_solver="covariance_eigh", device=device).fit(X)
    assert_matches(pca, X, rtol=1e-10)
    assert width == 1 or pca.explained_variance_[-1] == 0
    np.testing.assert_allclose(pca.transform(X)[:, 0], svd_pca(X, 1).scores[:, 0], atol=1e-4)


@pytest.mark.parametrize("row", [5000, 9000])
def test_a_bad_value_among_narrow_rows_is_named(laid_side_by_side, row):
    X = cube(9001, 3)
    X[row, 2] = np.inf
    with pytest.raises(InputError, match=f"infinity: row {row} .* column 2"):
        PCA(2, svd_solver="covariance_eigh").fit(X)


@pytest.mark.parametrize(("mode", "stride"), [("RGB", None), ("L", (3, 2)), ("RGB", (9, 5))])
def test_patches(mode, stride):
    pictures = photos("p", [(24, 20), (24, 20), (31, 17)], mode)
    expected = np.concatenate([patches_of(picture, (6, 4), stride or (6, 4)) for picture in pictures])
    data = open_data("p", patches=(6, 4), patch_stride=stride)
    assert data.sample_shape == ((4, 6, 3) if mode == "RGB" else (4, 6))
    for max_rows in (3, 1000):
        rows, labels = rows_and_labels(data, max_rows)
        np.testing.assert_array_equal(rows, expected)
    assert (labels["y"][-1], labels["x"][1]) == ("10" if stride == (9, 5) else "12", str((stride or (6,))[0]))
    with pytest.warns(UserWarning, match="past the last whole patch"):
        pca = PCA().fit(data) if len(expected) > expected.shape[1] else PCA(5).fit(data)
    assert_matches(pca.truncated(5), expected)


@pytest.mark.parametrize("flags", ["--patches 3x2", "--patches 3 --patch-stride 2x1", "--feature-axis -1"])
def test_photos_are_rebuilt_whole(flags):
    pictures = photos("p", [(24, 20), (24, 20), (31, 17)])
    cli(f"fit p {flags} -o m.npz")
    cli("reconstruct m.npz p -o back")
    for number, picture in enumerate(pictures):
        np.testing.assert_array_equal(np.asarray(Image.open(f"back/{number}.png")), picture)
    cli("reconstruct m.npz p/0.png p/1.png -o back.npy")
    np.testing.assert_allclose(np.load("back.npy"), pictures[:2], atol=1e-3)


def test_overlapping_patches_are_averaged(device):
    X = cube(2, 8, 10)
    rows = np.concatenate([patches_of(picture, (4, 2), (2, 1)) for picture in X])
    expected, sums, counts = svd_pca(rows, 2), np.zeros_like(X), np.zeros_like(X)
    restored = iter(expected.scores @ expected.components + expected.mean)
    for n, y, x in np.ndindex(2, 7, 4):
        sums[n, y : y + 2, 2 * x : 2 * x + 4] += next(restored).reshape(2, 4)
        counts[n, y : y + 2, 2 * x : 2 * x + 4] += 1
    pca = PCA(2, device=device).fit(open_data(X, patches=(4, 2), patch_stride=(2, 1)))
    np.testing.assert_allclose(scores := pca.transform(X), expected.scores.reshape(2, 7, 4, 2))
    np.testing.assert_allclose(pca.transform(rows), expected.scores)
    np.testing.assert_allclose(pca.inverse_transform(scores), sums / counts)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(da.from_array(X, 1))).compute(), sums / counts)


def test_arrays_on_a_gpu_are_cut_there(cupy):
    X = cube(3, 8, 6, 2)
    for options, rows in [
        ({"feature_axis": 1}, along(X, 1)),
        ({"patches": 2}, np.concatenate([patches_of(one, (2, 2), (2, 2)) for one in X])),
    ]:
        assert_matches(pca := PCA(8).fit(open_data(cupy.asarray(X), **options)), rows)
        np.testing.assert_allclose(pca.inverse_transform(pca.transform(cupy.asarray(X))).get(), X)


def test_damaged_and_tiny_images_are_refused_or_listed():
    pictures = photos("p", [(8, 8), (3, 8), (8, 8), (8, 8), (8, 8)])
    with pytest.raises(InputError, match=r"1\.png .* it is 3×8, and smaller than a patch"):
        open_data("p", patches=4)
    for name, kept in (("p/2.png", 5), ("p/3.png", -40)):
        with open(name, "r+b") as file:
            file.truncate(len(file.read()[:kept]))
    with warnings.catch_warnings(action="ignore"):
        scores = (pca := PCA(2)).fit_transform(open_data("p", patches=4, skip_bad=True))
    assert sorted(pca.report_.skipped) == ["1.png", "2.png", "3.png"]
    rows = np.concatenate([patches_of(pictures[number], (4, 4), (4, 4)) for number in (0, 4)])
    np.testing.assert_allclose(scores, svd_pca(rows, 2).scores.reshape(2, 2, 2, 2))


@pytest.mark.parametrize(("mode", "oracle"), [("crop", ImageOps.fit), ("pad", ImageOps.pad)])
def test_resize_modes_are_pillows(mode, oracle):
    pictures = photos("p", [(60, 31), (25, 48), (16, 12), (20, 12), (5, 9)])
    expected = np.array([oracle(Image.fromarray(picture), (16, 12)) for picture in pictures])
    data = open_data("p", resize=(16, 12), resize_mode=mode)
    np.testing.assert_array_equal(rows_and_labels(data, 9)[0], expected.reshape(5, -1))
    PCA(2).fit(data).save("m.npz")
    np.testing.assert_allclose(gpu_pca.load("m.npz").transform("p"), svd_pca(expected, 2).scores, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_axis": 3}, r"shape \(4, 5, 6\), and so no axis 3"),
        ({"feature_axis": 1.0}, "number of an axis"),
        ({"feature_axis": 1, "transpose": True}, "cannot be combined"),
        ({"feature_axis": 1, "patches": 2}, "cannot be combined"),
        ({"patches": (7, 2)}, "holds no patch of 7×2"),
        ({"patches": (0, 2)}, "must be a size"),
        ({"patch_stride": 2}, "no effect without --patches"),
        ({"resize_mode": "fill"}, "one of stretch, crop, pad"),
        ({"resize_mode": "crop"}, "no effect without --resize"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        open_data(cube(4, 5, 6), **options)


def test_the_command_line_hints_at_the_feature_axis():
    np.save("tokens.npy", cube(4, 16, 48, dtype=np.float32)), np.save("digits.npy", cube(100, 28, 28))
    assert "--feature-axis -1, for 64 rows of 48" in cli("fit tokens.npy -k 2").stderr
    assert (
        "--feature-axis" not in cli("fit tokens.npy -k 2 --feature-axis -1").stderr + cli("fit digits.npy -k 2").stderr
    )


@pytest.mark.filterwarnings("ignore:Text columns set aside")
@pytest.mark.parametrize("labels", [{}, {"chromosome": list("XXXYY"), "gene": list("abcde")}], ids=["index", "genes"])
def test_the_rows_of_a_transposed_frame_are_matched_in_any_order(labels):
    X = np.random.default_rng(0).normal(size=(12, 5)) * [5, 4, 3, 2, 1]
    frame = pd.DataFrame(X.T).add_prefix("s").assign(**labels)
    shuffled = frame.iloc[[2, 0, 1, 4, 3]].reset_index(drop=True) if labels else frame.iloc[[2, 0, 1, 4, 3]]
    left, singular, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    for fitted, new in [(frame, shuffled), (shuffled, frame)]:
        scores = PCA(2).fit(open_data(fitted, transpose=True)).transform(new)
        np.testing.assert_allclose(abs(scores), abs(left * singular)[:, :2], atol=1e-9)


@pytest.mark.parametrize("axis", [0, -1])
def test_an_imputed_frame_keeps_each_value_under_its_label(axis):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 4)), columns=list("abcd")).rename(index=str)
    frame.iloc[3, 1] = np.nan
    turned = (lambda table: table.T) if axis == 0 else (lambda table: table)
    pca = PCA(2, missing="mean").fit(open_data(turned(frame), feature_axis=axis))
    shuffled = frame[list("cabd")]
    pd.testing.assert_frame_equal(pca.impute(turned(shuffled)), turned(shuffled.fillna(frame.mean())))
