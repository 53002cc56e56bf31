"""Saved models. The fixture of each released format version must open for ever."""

import json
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_matches, planted, svd_pca

from gpu_pca import PCA, InputError, load

FIXTURES = Path(__file__).parent / "fixtures"


def fixture_data():
    rows, columns = np.ogrid[:40, :6]
    return (np.sin(rows * (columns + 1.0)) * (columns + 1) + np.cos(rows) + columns).reshape(40, 2, 3)


def test_format_version_1_opens():
    pca, X = load(FIXTURES / "model-v1.npz"), fixture_data()
    assert_matches(pca, X, rtol=1e-12, scale=True)
    expected = svd_pca(X, 3, scale=True)
    np.testing.assert_allclose(pca.transform(X), expected.scores / np.sqrt(expected.variances), atol=1e-12)
    assert (pca.sample_shape_, pca.n_samples_, pca.whiten, pca.report_.solver) == ((2, 3), 40, True, "covariance_eigh")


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
        assert arrays["mean"].dtype == np.float64 and json.loads(str(arrays["meta"]))["format_version"] == 1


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


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    pca = PCA(2).fit(fixture_data())
    pca.save(tmp_path / "m.npz")
    before = (tmp_path / "m.npz").read_bytes()
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match=r"No space left.*m\.npz"):
        pca.save(tmp_path / "m.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
