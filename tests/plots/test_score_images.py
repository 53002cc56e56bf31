import numpy as np
import pytest
from oracle import svd_pca

from gpu_pca import PCA, InputError, open_data, plots


def drawn(X, **options):
    ax = plots.score_images(PCA(3).fit(open_data(X, feature_axis=-1)), X, **options)
    return np.array([image.get_array() for image in ax.images])


def colours(scores):
    low, high = np.quantile(scores.reshape(-1, 3), [0.01, 0.99], axis=0)
    return 255 * ((scores - low) / (high - low)).clip(0, 1)


@pytest.mark.parametrize(
    ("grid", "options", "leading", "shown"),
    [
        ((5, 16), {}, 0, (5, 4, 4)),
        ((5, 17), {"count": 2}, 1, (2, 4, 4)),
        ((5, 14), {"shape": (3, 4)}, 2, (5, 3, 4)),
        ((2, 5, 7), {}, 0, (2, 5, 7)),
        ((9, 9), {}, 0, (1, 9, 9)),
        ((6, 11), {}, 0, (1, 6, 11)),
    ],
)
def test_three_scores_are_red_green_and_blue(grid, options, leading, shown):
    X = np.random.default_rng(0).standard_normal((*grid, 6)) * [6, 5, 4, 3, 2, 1]
    scores = svd_pca(X.reshape(-1, 6), 3).scores.reshape(-1, leading + shown[1] * shown[2], 3)
    expected = colours(scores[: shown[0], leading:].reshape(*shown, 3))
    np.testing.assert_allclose(drawn(X, **options), expected, atol=0.51)


def test_rows_that_form_no_picture_are_refused():
    X = np.random.default_rng(0).standard_normal((5, 40, 6))
    with pytest.raises(InputError, match="feature_axis=-1"):
        plots.score_images(PCA(3).fit(X), X)
    with pytest.raises(InputError, match=r"no picture of \(7, 7\)"):
        drawn(X, shape=(7, 7))


def test_gaps_are_filled_from_all_components_whichever_are_shown():
    X = np.random.default_rng(0).standard_normal((2, 9, 9, 5)) @ np.random.default_rng(1).standard_normal((5, 8))
    pca, gappy = PCA(5, missing="impute").fit(open_data(X, feature_axis=-1)), X.copy()
    gappy[:, ::2, :, 3] = np.nan
    shown = [[image.get_array() for image in plots.score_images(pca, data).images] for data in (X, gappy)]
    np.testing.assert_allclose(*np.array(shown, int), atol=1)
