"""Plots of a fitted `PCA`. Each draws on `ax`, or on a new figure that needs no display, and returns the axes.

Components are numbered from 1, as in PC1.
"""

# ruff: noqa: E402
from gpu_pca.errors import InputError, require

require("matplotlib", "plots", "Plotting")

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from gpu_pca.plots.arguments import (
    checked_components,
    checked_count,
    first_comparisons,
    image_tiles_of,
    maps_of,
    model_of,
    sample_scores,
)
from gpu_pca.plots.images import default_ranks, draw_eigenimages, draw_mean, draw_reconstructions
from gpu_pca.plots.model_plots import DEFAULT_FEATURES, DEFAULT_SHARE, draw_biplot, draw_loadings, draw_scree
from gpu_pca.plots.sampling import DEFAULT_POINTS
from gpu_pca.plots.score_maps import draw_score_images
from gpu_pca.plots.score_plots import draw_scores

if TYPE_CHECKING:
    from gpu_pca.api.estimator import PCA

__all__ = ["biplot", "eigenimages", "loadings", "mean_image", "reconstructions", "score_images", "scores", "scree"]


def scree(pca: "PCA", *, share: float = DEFAULT_SHARE, ax: Axes | None = None) -> Axes:
    """Each component's share of the variance, their running total, and the first k that reaches `share`."""
    if not isinstance(share, Real) or not 0 < share <= 1:
        raise InputError(f"share={share!r} is not valid. It must be above 0 and at most 1, such as 0.95.")
    return draw_scree(model_of(pca), share, ax)


def scores(
    pca: "PCA",
    X: Any,
    *,
    components: int | Sequence[int] | None = None,
    label: Any = None,
    max_points: int = DEFAULT_POINTS,
    ax: Axes | None = None,
) -> Axes:
    """The rows of X (data, as for `transform`) on two components, or a histogram of one. Default: the first two.

    `label` colours them: a text column's name, "folder" for images, a value for each row, or False for none. By
    default it is the first label that sorts the rows into groups. More rows than `max_points` are sampled.
    """
    model = model_of(pca)
    wanted = (1, 2)[: model.n_components] if components is None else components
    indices = [number - 1 for number in checked_components(model, "components", wanted, (1, 2))]
    sample, colouring = sample_scores(pca, X, indices, label, max_points)
    return draw_scores(model, sample, indices, colouring, ax)


def biplot(
    pca: "PCA",
    X: Any = None,
    *,
    components: Sequence[int] = (1, 2),
    label: Any = None,
    top: int = DEFAULT_FEATURES,
    max_points: int = DEFAULT_POINTS,
    ax: Axes | None = None,
) -> Axes:
    """Named arrows for the `top` features that add most variance to the plane, over `scores` if X is given."""
    model, top = model_of(pca), checked_count("top", top)
    indices = [number - 1 for number in checked_components(model, "components", components, (2,))]
    if X is None and label is not None:
        raise InputError("label colours the rows of X, and X is not given. Pass X too.")
    sample, colouring = (None, None) if X is None else sample_scores(pca, X, indices, label, max_points)
    return draw_biplot(model, sample, indices, colouring, top, ax)


def loadings(pca: "PCA", component: int = 1, *, top: int = DEFAULT_FEATURES, ax: Axes | None = None) -> Axes:
    """A component's `top` loadings of largest magnitude, by name."""
    model = model_of(pca)
    return draw_loadings(
        model, checked_components(model, "component", component, (1,))[0] - 1, checked_count("top", top), ax
    )


def mean_image(pca: "PCA", *, shape: Sequence[int] | None = None, ax: Axes | None = None) -> Axes:
    """The mean as a picture. `shape` is for a model of pictures that were flattened before the fit."""
    images = image_tiles_of(pca, shape)
    if not images.model.parameters["center"]:
        raise InputError("This model was fitted with center=False, so it holds no mean. Fit it with center=True.")
    return draw_mean(images, ax)


def eigenimages(pca: "PCA", *, count: int = 16, shape: Sequence[int] | None = None, ax: Axes | None = None) -> Axes:
    """The first `count` components as images, each on a scale of its own."""
    return draw_eigenimages(image_tiles_of(pca, shape), checked_count("count", count), ax)


def reconstructions(
    pca: "PCA",
    X: Any,
    *,
    k: int | Sequence[int] | None = None,
    count: int = 4,
    shape: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The first `count` pictures of X beside their reconstructions from each `k`. Default: four, from 1 to all."""
    images = image_tiles_of(pca, shape)
    ranks = default_ranks(images.model) if k is None else checked_components(images.model, "k", k)
    return draw_reconstructions(first_comparisons(images, X, checked_count("count", count), ranks), ranks, ax)


def score_images(
    pca: "PCA",
    X: Any,
    *,
    components: int | Sequence[int] | None = None,
    count: int = 16,
    shape: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The first `count` images of X, with three components of their pixels, patches or tokens as red, green and blue.

    The model is one fitted with `feature_axis` or `patches`. `shape` is the (height, width) that each image's tokens
    lie in, by default a square. A class token and registers before them are not shown.
    """
    model = model_of(pca)
    wanted = (1, 2, 3)[: model.n_components] if components is None else components
    indices = [number - 1 for number in checked_components(model, "components", wanted, (1, 2, 3))]
    if shape is not None and np.shape(shape) != (2,):
        raise InputError(f"shape={shape!r} is not valid. Give (height, width), such as (16, 16).")
    sides = None if shape is None else [checked_count("shape", side) for side in shape]
    return draw_score_images(maps_of(pca, X, indices, checked_count("count", count), sides), ax)
