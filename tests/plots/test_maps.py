"""A field on latitudes and longitudes is drawn as a map, however it is stored."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from gpu_pca import PCA, open_data, plots

pytestmark = pytest.mark.filterwarnings("ignore:Dropped")

# As a map shows it: land in the north-west, and a signal that is strongest in the south-east.
LAT, LON = np.linspace(80, -80, 9), np.arange(16) * 20.0
LAND = (LAT[:, None] > 30) & (LON < 100)
PATTERN = np.where(LAND, np.nan, np.add.outer(np.arange(9.0), np.arange(16.0)))
FIELD = xr.DataArray(280 + np.arange(12.0)[:, None, None] * PATTERN, {"time": range(12), "lat": LAT, "lon": LON})
LAYOUTS = {
    "as shown": FIELD,
    "south first": FIELD.sortby("lat"),
    "east first": FIELD.sortby("lon", ascending=False).rename(lat="latitude", lon="longitude"),
    "by longitude": FIELD.sortby("lat").transpose("time", "lon", "lat"),
    "projected": FIELD.sortby("lat").rename(lat="y", lon="x"),
    "with one level": FIELD.sortby("lat").expand_dims(level=[500], axis=1),
}


def tiles(ax):
    return [np.asarray(image.get_array()) for image in ax.images]


@pytest.mark.parametrize("field", LAYOUTS.values(), ids=LAYOUTS)
def test_north_is_up_and_land_is_blank(field):
    pca = PCA(1, missing="drop-columns").fit(field)
    (component,), (mean,) = tiles(plots.eigenimages(pca)), tiles(plots.mean_image(pca))
    for tile in (component, mean, *tiles(plots.reconstructions(pca, field, count=2))):
        assert_array_equal(tile[..., 3] == 0, LAND)
    assert component[..., 1][~LAND].argmin() == (~LAND).sum() - 1  # the deepest red
    assert mean[-1, -1].tolist() == [253, 231, 36, 255]  # the ends of the colour scale
    assert mean[3, 0].tolist() == [68, 1, 84, 255]


@pytest.mark.parametrize("name", list(LAYOUTS)[:5])
def test_the_scores_of_cells_are_drawn_as_a_map(name):
    pca = PCA(1, missing="drop-rows").fit(open_data(LAYOUTS[name], feature_axis=0))
    (tile,) = tiles(plots.score_images(pca, LAYOUTS[name]))
    assert_array_equal(tile[..., 3] == 0, LAND)


def test_numbered_lines_are_an_image_and_loadings_name_their_place():
    image = FIELD.rename(lat="y", lon="x").assign_coords(y=range(9))
    (tile,) = tiles(plots.eigenimages(PCA(1, missing="drop-columns").fit(image)))
    assert_array_equal(tile[..., 3] == 0, LAND)
    ax = plots.loadings(PCA(1, missing="drop-columns").fit(FIELD))
    assert ax.get_yticklabels()[0].get_text() == "lat -80.0, lon 300.0"
