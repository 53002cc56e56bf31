"""Results that keep their meaning: coordinates, and varimax."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import planted, svd_pca

from gpu_pca import PCA, InputError, load, open_data

COORDINATES = {
    "time": pd.date_range("2020-01-01", periods=30),
    "lat": np.float32([60.1, 20.5, -30]),
    "lon": [350, 0, 10, 20],
}
FIELD = xr.DataArray(planted(30, 12, [9, 5, 3, 2, 1], offset=280).reshape(30, 3, 4), COORDINATES)
EXPECTED = svd_pca(FIELD.values.reshape(30, -1), 2)


def test_loadings_are_maps_and_scores_are_series(tmp_path):
    FIELD.to_netcdf(tmp_path / "field.nc")
    PCA(2).fit(tmp_path / "field.nc").save(tmp_path / "model.npz")
    for pca in (PCA(2).fit(FIELD), load(tmp_path / "model.npz")):
        one_time = FIELD.isel(time=0, drop=True)
        assert (pca.loadings().to_xarray().PC1 * one_time).shape == (3, 4)
        xr.testing.assert_allclose(
            pca.loadings().to_xarray().PC2, one_time.copy(data=EXPECTED.components[1].reshape(3, 4))
        )
        for data in (
            FIELD,
            FIELD.transpose("lon", "lat", "time").sortby("lat"),
            FIELD.chunk(time=7),
            tmp_path / "field.nc",
        ):
            series = pca.scores(data).to_xarray().PC1
            xr.testing.assert_allclose(series, FIELD.isel(lat=0, lon=0, drop=True).copy(data=EXPECTED.scores[:, 0]))


def test_stacked_and_unlabelled_dimensions():
    stacked = FIELD.stack(cell=("lat", "lon"))
    assert PCA(2).fit(stacked).loadings().index.equals(stacked.indexes["cell"])
    assert list(PCA(2).fit(open_data(FIELD, feature_axis=0)).loadings().index) == list(FIELD.indexes["time"])
    assert PCA(2).fit(FIELD.drop_vars("lon")).loadings().to_xarray().PC1.sizes == {"lat": 3, "lon": 4}


def test_the_scores_of_cells_are_maps(tmp_path):
    scores = PCA(2).fit(open_data(FIELD, feature_axis=0)).scores(FIELD).to_xarray().PC1
    expected = svd_pca(FIELD.values.reshape(30, -1).T, 2).scores[:, 0].reshape(3, 4)
    xr.testing.assert_allclose(scores, FIELD.isel(time=0, drop=True).copy(data=expected))
    FIELD.to_netcdf(path := tmp_path / "field.nc")
    from_file = PCA(2).fit(open_data(path, feature_axis=0)).scores(path).to_xarray().PC1
    xr.testing.assert_allclose(from_file, scores.sortby(["lat", "lon"]))
    by_latitude = PCA(2).fit(open_data(path, feature_axis=-1)).scores(path)
    assert by_latitude.index[3] == (FIELD.indexes["time"][1], FIELD.indexes["lat"][0])


# What R 4.2.2 gives for varimax(V %*% diag(p$sdev[1:3])), where p <- prcomp(X, scale. = scale), and V is the first
# three columns of p$rotation, each with its largest entry positive.
ROW, COLUMN = np.ogrid[1:13, 1:7]
X = (ROW * ROW * COLUMN + 3 * ROW * COLUMN * COLUMN + COLUMN) % 11
IN_R = {
    False: (
        [
            [0.52643311, -0.28085525, 3.54120912],
            [-1.24849077, 0.17863905, 1.17180831],
            [-2.73310142, -0.31172515, -0.62841571],
            [-0.84672003, -2.01830554, -1.15427507],
            [-0.3737502, 3.61058907, -0.99757678],
            [3.6919708, 0.17390554, 0.0075158],
        ],
        [
            [0.92982537, 0.09014634, 0.35678904],
            [0.12325934, 0.83724028, -0.53276247],
            [-0.34674474, 0.53935364, 0.76737588],
        ],
    ),
    True: (
        [
            [-0.22782204, 0.83014993, -0.1420853],
            [0.57392319, 0.6675123, 0.14475134],
            [0.92510393, -0.18395122, -0.11667606],
            [0.34922802, -0.45198808, -0.78354167],
            [0.08974803, -0.30294934, 0.90268832],
            [-0.89319423, 0.00203876, 0.03460089],
        ],
        [
            [0.93478935, -0.21803282, -0.28041141],
            [0.34963518, 0.70402899, 0.6181411],
            [0.06264271, -0.67587341, 0.73435075],
        ],
    ),
}


@pytest.mark.parametrize("scale", [False, True])
def test_varimax_as_in_r(scale):
    table = pd.DataFrame(X, columns=list("abcdef"))
    for pca, count in [(PCA(3), None), (PCA(whiten=True), 3)]:
        loadings, rotation = pca.set_params(scale=scale).fit(table).varimax(count)
        assert_allclose(loadings, IN_R[scale][0], atol=1e-8)
        assert_allclose(rotation, IN_R[scale][1], atol=1e-8)
        assert_allclose((pca.loadings() * pca.summary().standard_deviation).iloc[:, :3] @ rotation, loadings)
        assert loadings.index.tolist() == list("abcdef")


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized", "full"])
def test_constant_and_dropped_features_take_no_part_in_varimax(solver):
    data = np.column_stack([X, np.full(12, 0.1), np.full(12, np.nan)])
    loadings, _ = PCA(3, missing="drop-columns", svd_solver=solver).fit(data).varimax()
    assert_allclose(loadings, np.vstack([IN_R[False][0], np.zeros((2, 3))]), atol=1e-6)


def test_one_component_is_not_rotated():
    pca = PCA(3).fit(X)
    assert pca.varimax(1)[1].to_numpy().tolist() == [[1]]
    with pytest.raises(InputError, match="has 3 components"):
        pca.varimax(4)


def test_the_scores_of_several_files_are_one_series(tmp_path):
    FIELD[:12].to_netcdf(tmp_path / "1.nc")
    FIELD[12:].to_netcdf(tmp_path / "2.nc", format="NETCDF3_CLASSIC")
    assert list(PCA(2).fit(tmp_path).scores(tmp_path).index) == list(FIELD.indexes["time"])
