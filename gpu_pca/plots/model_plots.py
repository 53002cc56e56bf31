"""Plots of a model: the scree plot, and loadings by name, as bars and as the arrows of a biplot."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from gpu_pca.arrays import Array, largest
from gpu_pca.core.model import Model
from gpu_pca.io.aligned import column_labels
from gpu_pca.plots.label_placement import PLACED_WIDTH, LabelPlacer
from gpu_pca.plots.sampling import Colouring, ScoreSample
from gpu_pca.plots.score_plots import draw_points, legend_height, name_rows, title_axes
from gpu_pca.plots.style import (
    AMBER,
    BLUE,
    INK,
    LITERAL,
    MUTED,
    NAME_WIDTH,
    RED,
    WIDTH,
    axes,
    component_title,
    counted,
    hide_top_and_right,
    percent,
    shorten,
    shorten_distinctly,
)

DEFAULT_FEATURES = 10
_MOST_ALIKE = 300
_CHANNELS = {1: ("grey",), 3: ("red", "green", "blue")}

DEFAULT_SHARE = 0.9
# More bars than this would be thinner than a pixel or two.
MAX_BARS = 100


def is_of_pixels(model: Model) -> bool:
    """Tell whether each row is one pixel of an image file, whose features are its channels."""
    options = model.read_options
    return options.channels is not None and options.feature_axis in (-1, 3)


def feature_name(model: Model, index: int) -> str:
    """Return a feature's label, its coordinates or, without either, its index in a sample."""
    if labels := column_labels(model):
        return str(labels[index])
    if is_of_pixels(model) and model.n_features in _CHANNELS:
        return _CHANNELS[model.n_features][index]
    place, axes = np.unravel_index(index, model.sample_shape), model.feature_axes or ()
    if len(axes) > 1 and all(axis.names and axis.labels for axis in axes):
        named = zip(axes, place, strict=True)
        return ", ".join(f"{'/'.join(axis.names)} {axis.labels[at]}" for axis, at in named if axis.labels)
    return f"x[{', '.join(map(str, place))}]"


def short_feature_names(model: Model, indices: Iterable[int], width: int = NAME_WIDTH) -> list[str]:
    """Return the features' names, shortened so that none reads as another feature of the model does."""
    names = [feature_name(model, index) for index in indices]
    ends = {(name[:3], name[-3:]) for name in names if shorten(name, width) != name}
    alike = [text for text in map(str, column_labels(model) or ()) if (text[:3], text[-3:]) in ends] if ends else []
    texts = list(dict.fromkeys([*alike[:_MOST_ALIKE], *names]))
    shown = dict(zip(texts, shorten_distinctly(texts, width), strict=True))
    return [shown[name] for name in names]


def draw_loadings(model: Model, component: int, top: int, ax: Axes | None) -> Axes:
    chosen = largest(np.abs(model.components[component]), top)
    values = model.components[component, chosen]
    ax = axes(ax, WIDTH, 1.1 + 0.22 * len(chosen))
    hide_top_and_right(ax)
    places = np.arange(len(chosen))
    ax.barh(places, values, color=[BLUE if value >= 0 else AMBER for value in values])
    names = short_feature_names(model, chosen)
    ax.set_yticks(places, names, **LITERAL)
    ax.axvline(0, color=INK, linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(6 if max(map(len, names)) < 16 else 4, steps=[1, 2, 5, 10]))
    which = f": largest {len(chosen)} of {model.n_features:,}" if len(chosen) < model.n_features else ""
    ax.set(ylim=(len(chosen) - 0.4, -0.6), xlabel=f"Loading{which}")
    ax.set_title(component_title(model, component), fontsize="medium")
    return ax


def strongest_features(model: Model, plane: Sequence[int], count: int) -> Array:
    """Return the features that add most variance to a plane."""
    return largest(np.hypot(*(np.sqrt(model.variances[index]) * model.components[index] for index in plane)), count)


def draw_biplot(
    model: Model,
    sample: ScoreSample | None,
    components: Sequence[int],
    colouring: Colouring | None,
    top: int,
    ax: Axes | None,
) -> Axes:
    """Draw arrows on square axes, whose loading scales have one range, so that angles are not distorted."""
    ax = axes(ax, WIDTH, WIDTH + 0.2 + legend_height(colouring))
    across, up = (model.components[index] for index in components)
    chosen = strongest_features(model, components, top)
    loadings = np.column_stack([across[chosen], up[chosen]]).astype(float)
    limits = reach = np.full(2, 1.55 * np.abs(loadings).max() or 1)
    names = LabelPlacer(ax)
    title_axes(ax, model, components)
    if sample is None:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_label_text(f"Loading on {axis.get_label_text()}")
    else:
        draw_points(ax, sample, components, colouring)
        name_rows(names, sample, components)
        spans = np.abs(sample.along(components)).max(axis=0)
        limits = 1.15 * np.where(spans > 0, spans, 1)
        _loading_scales(ax, limits / reach, components)
    tips = loadings * (limits / reach)
    origin = np.zeros(len(tips))
    ax.quiver(origin, origin, *tips.T, angles="xy", scale_units="xy", scale=1, color=INK, width=0.004, zorder=3)
    shown = short_feature_names(model, chosen, PLACED_WIDTH)
    for name, tip in zip(shown, tips, strict=True):
        names.at_tip(name, tip)
    ax.set(xlim=(-limits[0], limits[0]), ylim=(-limits[1], limits[1]), box_aspect=1)
    notes = [f"The strongest {len(chosen)} of {model.n_features:,} features"] if len(chosen) < model.n_features else []
    notes += [sample.describe()] if sample and not sample.is_whole else []
    ax.set_title("\n".join(notes), fontsize="medium")
    return ax


def _loading_scales(ax: Axes, stretch: Array, components: Sequence[int]) -> None:
    wide, tall = stretch
    for scores_axis in (ax.xaxis, ax.yaxis):  # a common factor such as "1e8" would be written over the loading scale
        scores_axis.set_major_formatter("{x:g}")
    above = ax.secondary_xaxis("top", functions=(lambda x: x / wide, lambda x: x * wide))
    right = ax.secondary_yaxis("right", functions=(lambda y: y / tall, lambda y: y * tall))
    for axis, index in zip((above.xaxis, right.yaxis), components, strict=True):
        axis.set_label_text(f"Loading on PC{index + 1}")
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def components_for_share(model: Model, share: float) -> int | None:
    """Return the fewest components that hold `share`, if the model has enough."""
    enough = np.cumsum(model.ratios) >= share - 1e-12
    return int(enough.argmax()) + 1 if enough.any() else None


def explained_quantity(model: Model) -> str:
    return "variance" if model.parameters["center"] else "sum of squares"


def draw_scree(model: Model, share: float, ax: Axes | None) -> Axes:
    ax = axes(ax, WIDTH, 3.4)
    ratios, count = model.ratios, model.n_components
    numbers, totals = np.arange(1, count + 1), np.cumsum(ratios)
    if count <= MAX_BARS:
        ax.bar(numbers, ratios, color=BLUE, linewidth=0)
        ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, count)
        ax.set_xticks(np.intersect1d(numbers, [1, *ticks]))
        ax.set(xlim=(0.5 - 0.02 * count, 0.5 + 1.02 * count), xlabel="Component")
    else:
        ax.stairs(ratios, np.arange(count + 1) + 0.5, color=BLUE, fill=True)
        ax.set(xscale="log", xlim=(0.7, 1.1 * count), xlabel="Component (logarithmic scale)")
        ax.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    ax.set_ylim(0, 1.04 * min(1, 1.25 * ratios.max() or 1))
    ax.set_ylabel(f"Share of the {explained_quantity(model)} (bars)")

    # The cumulative curve has its own axis. On the curve's scale, the bars of a flat spectrum would be invisible.
    curve = ax.twinx()
    curve.plot(numbers, totals, color=INK, marker="o" if count <= 30 else "", markersize=3.5)
    curve.axhline(share, color=MUTED, linewidth=0.8, linestyle=":")
    curve.set(ylim=(0, 1.04), ylabel="Cumulative share (curve)")
    for side in (ax, curve):
        side.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        side.yaxis.set_major_formatter(lambda value, place: f"{100 * value:g}%")
        side.spines["top"].set_visible(False)

    goal = f"{100 * share:g}%"
    if enough := components_for_share(model, share):
        curve.vlines(enough, 0, totals[enough - 1], color=RED, linewidth=1, linestyle="--")
        curve.plot(enough, totals[enough - 1], color=RED, marker="D")
        ax.set_title(f"k = {enough:,} reaches {goal}", fontsize="medium")
    else:
        ax.set_title(f"{percent(totals[-1])} with {counted(count, 'component')}, short of {goal}", fontsize="medium")
    return ax
