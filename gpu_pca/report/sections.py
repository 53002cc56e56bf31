"""The parts of the page that show the model."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_pca.arrays import Array, largest
from gpu_pca.core.model import Model
from gpu_pca.plots.images import ImageTiles
from gpu_pca.plots.label_placement import PLACED_WIDTH
from gpu_pca.plots.model_plots import (
    DEFAULT_FEATURES,
    DEFAULT_SHARE,
    components_for_share,
    draw_biplot,
    draw_loadings,
    draw_scree,
    explained_quantity,
    feature_name,
    is_of_pixels,
    short_feature_names,
    strongest_features,
)
from gpu_pca.plots.sampling import Colouring, ScoreSample
from gpu_pca.plots.style import NAME_WIDTH, component_title, shorten
from gpu_pca.report.data_uris import Embedded, embed_plot, embed_tile
from gpu_pca.report.row_summary import LEADING_COMPONENTS, shown_components

SHARES = (0.5, 0.8, 0.9, 0.95, 0.99)
# The table lists the first components in full, and then this many more, evenly spaced.
LISTED_COMPONENTS, FURTHER_COMPONENTS = 500, 100
NAMED_FEATURES, TABLE_NAME_WIDTH = 3, 80
EIGENIMAGES, NAMED_DROPPED_COLUMNS = 17, 30

Section = dict[str, Any]


@dataclass(frozen=True)
class Captioned:
    caption: str
    image: Embedded
    full_names: list[str] = field(default_factory=list)  # those that a plot had to shorten


def shortened(names: list[str], width: int = NAME_WIDTH) -> list[str]:
    return [name for name in names if shorten(name, width) != name]


def row_noun(model: Model) -> str:
    if model.read_options.patches:
        return "patch"
    return "pixel" if is_of_pixels(model) else "picture" if model.has_pictures else "row"


def row_meaning(model: Model) -> str:
    """Says what a row is and how pictures were resized. It says nothing of the rows of a table."""
    options, shape = model.read_options, model.sample_shape
    if options.patches:
        across, down = options.patch_stride or options.patches
        text = "A patch of {}×{} pixels of a picture".format(*options.patches)
        text += f", taken every {across} across and {down} down. Its y and x are those of its top left corner."
    elif is_of_pixels(model):
        text = "One pixel of a picture, at y from the top and x from the left. Its features are its channels."
    elif options.feature_axis is not None:
        text = f"The {model.n_features:,} values along axis {options.feature_axis}, at one place on the other axes."
    else:
        text = f"A picture of {shape[1]}×{shape[0]} pixels." if model.is_image else ""
    if options.resize:
        how = {"crop": "scaled and cropped", "pad": "scaled and padded"}.get(options.resize_mode or "", "resized")
        text += " Every picture was first {} to {}×{}.".format(how, *options.resize)
    return text + " Colours were turned to grey." * options.gray


def dropped_columns(model: Model) -> list[str]:
    """Returns the names of the first columns that were dropped."""
    if model.dropped_columns is None:
        return []
    indices = np.flatnonzero(model.dropped_columns)[:NAMED_DROPPED_COLUMNS].tolist()
    return [feature_name(model, index) for index in indices]


def variance_section(model: Model, with_features: bool) -> Section:
    count, totals, ratios = model.n_components, np.cumsum(model.ratios), model.ratios
    further = np.linspace(min(count, LISTED_COMPONENTS), count, FURTHER_COMPONENTS + 1).round().astype(int)
    indices = np.union1d(np.arange(min(count, LISTED_COMPONENTS)), further - 1)
    leaders = {
        index: largest(np.abs(model.components[index]), NAMED_FEATURES if with_features else 0).tolist()
        for index in indices[model.variances[indices] > 0]
    }
    named = sorted({feature for features in leaders.values() for feature in features})
    names = short_feature_names(model, named, TABLE_NAME_WIDTH)
    shown = dict(zip(named, names, strict=True))
    rows = [
        {
            "name": f"PC{index + 1}",
            "variance": model.variances[index],
            "spread": np.sqrt(model.variances[index]),
            "share": ratios[index],
            "total": totals[index],
            "residual": model.report.residuals[index],
            "features": [(shown[feature], model.components[index, feature]) for feature in leaders.get(index, ())],
        }
        for index in indices
    ]
    needed = {share: components_for_share(model, share) for share in SHARES}
    return {
        "quantity": explained_quantity(model),
        "kept": totals[-1],
        "scree": embed_plot(draw_scree(model, DEFAULT_SHARE, None)),
        "needed": needed,
        "at_least": {share: _fewest_possible(model, share) for share in SHARES if not needed[share] and ratios[-1]},
        "rows": rows,
        "thinned_after": LISTED_COMPONENTS if len(rows) < count else None,
        "with_features": with_features,
    }


def _fewest_possible(model: Model, share: float) -> int:
    """Returns a lower bound, since no further component holds more than the last one that was kept."""
    return model.n_components + math.ceil(float((share - model.ratios.sum()) / model.ratios[-1]))


def reconstruction_ranks(model: Model) -> dict[int, float]:
    """Returns the numbers of components that the page says are needed, and all of them, each with its share."""
    needed = {components_for_share(model, share) for share in SHARES[:-1]} - {None}
    ranks = sorted({model.n_components, *filter(None, needed), *[1] * (len(needed) < 2)})
    return {rank: float(model.ratios[:rank].sum()) for rank in ranks}


def feature_section(model: Model, sample: ScoreSample | None, colouring: Colouring | None) -> Section:
    def names(features: Array) -> list[str]:
        return [feature_name(model, feature) for feature in features]

    indices, biplot = shown_components(model, LEADING_COMPONENTS), None
    if len(indices) > 1:
        plot = embed_plot(draw_biplot(model, sample, (0, 1), colouring, DEFAULT_FEATURES, None))
        arrows = names(strongest_features(model, (0, 1), DEFAULT_FEATURES))
        biplot = Captioned("Biplot of PC1 and PC2", plot, shortened(arrows, PLACED_WIDTH))
    loadings = [
        Captioned(
            f"Largest loadings of PC{index + 1}",
            embed_plot(draw_loadings(model, index, DEFAULT_FEATURES, None)),
            shortened(names(largest(np.abs(model.components[index]), DEFAULT_FEATURES))),
        )
        for index in indices
    ]
    return {"biplot": biplot, "loadings": loadings}


def image_section(images: ImageTiles) -> Section:
    model = images.model
    mean = [Captioned("Mean", embed_tile(images.mean()))] if model.parameters["center"] else []
    components = [
        Captioned(component_title(model, index), embed_tile(images.component(index)))
        for index in shown_components(model, EIGENIMAGES)
    ]
    return {"mean": mean, "components": components, "in_colour": images.shape[2] == 3, "step": images.step}
