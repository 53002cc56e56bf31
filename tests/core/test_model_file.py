"""Saved models. The fixture of each released format version must open for ever."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracle import ROOT, assert_matches, assert_within_bound, planted, svd_pca

from gpu_pca import PCA, AccuracyWarning, InputError, load

FIXTURES = ROOT / "tests" / "fixtures"


def fixture_data():
    rows, columns = np.ogrid[:40, :6]
    return (np.sin(rows * (columns + 1.0)) * (columns + 1) + np.cos(rows) + columns).reshape(40, 2, 3)


def test_format_version_1_opens():
    pca, X = load(FIXTURES / "model-v1.npz"), fixture_data()
    assert_matches(pca, X, rtol=1e-12, scale=True)
    expected = svd_pca(X, 3, scale=True)
    np.testing.assert_allclose(pca.transform(X), expected.scores / np.sqrt(expected.variances), atol=1e-12)
    assert (pca.sample_shape_, pca.n_samples_, pca.whiten, pca.report_.solver) == ((2, 3), 40, True, "covariance_eigh")


def fixture_field():
    coordinates = {"depth": [0.5, 10.0], "day": pd.date_range("2020-01-01", periods=3)}
    return xr.DataArray(fixture_data(), dims=("station", "depth", "day"), coords=coordinates)


def test_format_version_2_opens():
    shuffled = fixture_field()[:, ::-1, [1, 2, 0]].transpose("day", "station", "depth")
    scores = load(FIXTURES / "model-v2.npz").transform(shuffled)
    np.testing.assert_allclose(scores, svd_pca(fixture_data(), 3).scores, atol=1e-12)


def test_stored_sums_are_carried_on():
    pca = load(FIXTURES / "model-v1-sums.npz").set_params(n_components=5)  # of the first 25 rows
    assert_matches(pca.partial_fit(fixture_data()[25:]), fixture_data(), rtol=1e-12)


def test_a_stored_shortfall_is_carried_on():
    """Rows 0 to 14 and 15 to 29 were fitted with k = 2 and merged, and 5 more added with k = 6."""
    assert stored(FIXTURES / "model-v2-merged.npz")["meta"]["format_version"] == 2
    with pytest.warns(AccuracyWarning) as caught:
        pca = load(FIXTURES / "model-v2-merged.npz").partial_fit(fixture_data()[35:])
    assert_within_bound(pca, fixture_data(), caught, center=False, scale=True)


def stored(path):
    with np.load(path) as arrays:
        return {**arrays, "meta": json.loads(str(arrays["meta"]))}


def test_format_version_3_opens_and_knows_its_input(tmp_path):
    """It was fitted with keep_sums on an .npy file of the first 25 rows."""
    np.save(tmp_path / "first.npy", fixture_data()[:25].round(6))
    np.save(tmp_path / "rest.npy", fixture_data()[25:].round(6))
    pca = load(FIXTURES / "model-v3.npz")
    with pytest.raises(InputError, match="already holds"):
        pca.partial_fit(tmp_path / "first.npy")
    assert_matches(pca.partial_fit(tmp_path / "rest.npy"), fixture_data().round(6), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_fitted_attribute_comes_back(dtype, tmp_path):
    X = planted(60, 12, 1 / np.arange(1, 13), offset=3, dtype=dtype)
    pca = PCA(0.8, scale=True, ddof=0, whiten=True).fit(X)
    pca.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    names = [name for name in dir(pca) if name.endswith("_") and name[0] != "_" and hasattr(pca, name)]
    assert {"components_", "scale_", "report_"} <= set(names)
    for name in names:
        assert np.array_equal(getattr(loaded, name), getattr(pca, name)), name
    assert loaded.components_.dtype == dtype and np.array_equal(loaded.transform(X), pca.transform(X))
    with np.load(tmp_path / "model", allow_pickle=False) as arrays:
        assert {"components", "mean", "scale", "explained_variance", "explained_variance_ratio"} < set(arrays)
        assert arrays["mean"].dtype == np.float64 and json.loads(str(arrays["meta"]))["format_version"] == 3


def test_files_that_are_no_model_are_named(tmp_path):
    whole = (FIXTURES / "model-v1.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:-200])
    (tmp_path / "changed.npz").write_bytes(whole[:250] + b"\1\2\3" + whole[253:])
    np.savez(tmp_path / "other.npz", x=np.eye(2))
    np.savez(tmp_path / "pickled.npz", meta=np.array([{}]))
    for name in ("cut", "changed", "other", "pickled"):
        with pytest.raises(InputError, match=f"{name}.npz is not a whole gpu-pca model file"):
            load(tmp_path / f"{name}.npz")
    np.savez(tmp_path / "newer.npz", meta=np.array('{"format_version": 999}'))
    with pytest.raises(InputError, match=r"format version 999.*Upgrade"):
        load(tmp_path / "newer.npz")


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("components", np.full((3, 6), np.nan)),
        ("components", np.ones((3, 6), complex)),
        ("components", np.ones((3, 5))),
        ("mean", np.full(6, np.inf)),
        ("mean", np.array(list("abcdef"))),
        ("scale", np.zeros(6)),
        ("explained_variance", -np.ones(3)),
        ("explained_variance", np.ones(3)),
        ("meta", []),
        ("meta.format_version", "1"),
        ("meta.options", {}),
        ("meta.options.ddof", -1),
        ("meta.options.client", "elsewhere"),
        ("meta.whiten", "no"),
        ("meta.n_samples", 0),
        ("meta.shortfall", -1.0),
        ("meta.parts", "ab"),
        ("uncentred", np.ones(6)),
        ("meta.divisor", float("nan")),
        ("meta.total_variance", None),
        ("meta.sample_shape", [10**9, 10**9]),
        ("meta.feature_names", ["a"]),
        ("meta.feature_axes", [{"names": ["depth"], "labels": [1]}, {"names": ["day"], "labels": None}]),
        ("meta.stored_dtype", "object"),
        ("meta.spread_range", [[9, 1.0], [0, 2.0]]),
        ("meta.read_options.resize", [1]),
        ("meta.read_options.resize", [30_000, 30_000]),
        ("meta.read_options.unknown", 1),
        ("meta.report.residuals", []),
        ("meta.report.seconds", {}),
    ],
)
def test_contents_that_make_no_model_are_named(place, value, tmp_path):
    contents = part = stored(FIXTURES / "model-v2.npz")
    *parents, name = place.split(".")
    for parent in parents:
        part = part[parent]
    part[name] = value
    np.savez(tmp_path / "bad.npz", **{**contents, "meta": json.dumps(contents["meta"])})
    with pytest.raises(InputError, match=r"bad\.npz is not a whole gpu-pca model file"):
        load(tmp_path / "bad.npz")


def test_a_small_file_cannot_ask_for_much_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "declared.npz", "w") as archive, archive.open("mean.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**9,)})
    np.savez_compressed(tmp_path / "packed.npz", mean=np.zeros(5_000_000))
    for name, cause in [("declared", "does not hold the float64 array"), ("packed", "claims to unpack to")]:
        with pytest.raises(InputError, match=f"{name}.npz.*{cause}"):
            load(tmp_path / f"{name}.npz")


def test_a_compressed_copy_and_rotated_components_open(tmp_path):
    pca = PCA(2).fit(fixture_data())
    pca.components_ = np.array([[1, 2], [0, 1]]) @ pca.components_
    pca.save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as arrays:
        np.savez_compressed(tmp_path / "packed.npz", **arrays)
    assert np.array_equal(load(tmp_path / "packed.npz").components_, pca.components_)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(file, header):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    pca = PCA(2).fit(fixture_data())
    pca.save(tmp_path / "m.npz")
    before = (tmp_path / "m.npz").read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", full_disk)
    with pytest.raises(OSError, match=r"No space left.*m\.npz"):
        pca.save(tmp_path / "m.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
