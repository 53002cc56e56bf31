"""Plots of rows: scatter plots and histograms of their scores, and T² against Q."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from gpu_pca.arrays import Array
from gpu_pca.core.diagnostics import Limits
from gpu_pca.core.model import Model
from gpu_pca.plots.label_placement import PLACED_WIDTH, LabelPlacer
from gpu_pca.plots.sampling import RAMP, REST_COLOUR, SHAPES, Colouring, ScoreSample
from gpu_pca.plots.style import (
    BLUE,
    FAINT,
    INK,
    LITERAL,
    RED,
    WIDTH,
    axes,
    component_title,
    hide_top_and_right,
    shorten,
    shorten_distinctly,
)

# Groups differ in shape as well as in colour.
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "p")
_HATCHES = ("", "////", "....", "xxxx")
MAX_NAMED_ROWS, MAX_NAMED_FAR_ROWS = 70, 12
# More points than this go into a vector file as one picture.
MAX_VECTOR_POINTS = 1_000

# An axis is logarithmic if a row passes its limit by this factor, and then reaches as far below the limit as this.
_WIDE, _DEPTH = 10, 1e3


def draw_scores(
    model: Model, sample: ScoreSample, components: Sequence[int], colouring: Colouring | None, ax: Axes | None
) -> Axes:
    """Draws two components as points, or one as a histogram."""
    ax = axes(ax, WIDTH, 3.9 + legend_height(colouring))
    hide_top_and_right(ax)
    if len(components) == 1:
        _histogram(ax, sample, components, colouring)
    else:
        draw_points(ax, sample, components, colouring)
        name_rows(LabelPlacer(ax), sample, components, all_if_few=not model.is_image)
        ax.margins(0.08)
    title_axes(ax, model, components)
    ax.set_title(sample.describe(), fontsize="medium", x=1, ha="right")  # it may be wider than the axes
    return ax


def title_axes(ax: Axes, model: Model, components: Sequence[int]) -> None:
    for axis, index in zip((ax.xaxis, ax.yaxis), components, strict=False):
        axis.set_label_text(component_title(model, index))
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def draw_points(ax: Axes, sample: ScoreSample, components: Sequence[int], colouring: Colouring | None) -> None:
    # Shuffled, so that sorted data does not bury its first groups under its last.
    order = np.random.default_rng(0).permutation(sample.drawn_rows(components))
    count = len(order)
    places = None
    if colouring and not colouring.is_continuous:
        places, names = colouring.groups()
        order = order[np.argsort(places[order] < len(colouring.named), kind="stable")]
    across, up = sample.along(components)[order].T
    is_far = np.isin(order, np.r_[sample.outliers, sample.far_rows(components)])
    sizes = np.where(is_far, 30, np.clip(600 / np.sqrt(count), 5, 22))
    dots = ax.scatter(across, up, sizes, BLUE, alpha=0.9 if count < 500 else 0.65, zorder=2)
    dots.set(edgecolor=INK, linewidth=np.where(is_far, 1.0, 0))
    dots.set_rasterized(count > MAX_VECTOR_POINTS)
    if colouring and places is not None:
        styles = [(colour, MarkerStyle(MARKERS[shape])) for colour, shape in colouring.styles()]
        paths = [marker.get_path().transformed(marker.get_transform()) for _, marker in styles]
        dots.set_paths([paths[place] for place in places[order]])
        dots.set_facecolor([styles[place][0] for place in places[order]])
        keys = [Line2D([], [], color=colour, marker=marker, ls="") for colour, marker in styles]
        _legend(ax, colouring.title, keys, names)
    elif colouring:
        _ramp(ax, dots, colouring, order)
    if len(sample.outliers):
        ring(ax, sample.along(components)[sample.outliers])
    for line in (ax.axhline, ax.axvline):
        line(0, color=FAINT, linewidth=0.8, zorder=1)


def ring(ax: Axes, points: Array) -> None:
    ax.plot(*points.T, linestyle="", marker="o", markersize=8, fillstyle="none", color=INK, markeredgewidth=0.9)


def _ramp(ax: Axes, dots: PathCollection, colouring: Colouring, order: Array) -> None:
    ranks, texts = (colouring.values, []) if colouring.values.dtype.kind in "iuf" else colouring.ranks()
    dots.set(facecolor=None, cmap=colormaps[RAMP].with_extremes(bad=REST_COLOUR), array=ranks[order])
    if texts:
        dots.set_clim(0, len(texts) - 1)
    bar = ax.figure.colorbar(dots, ax=ax, location="bottom", aspect=40, shrink=0.8)
    bar.set_label(shorten(colouring.title), **LITERAL)
    if texts:
        ticks = [0, len(texts) // 2, len(texts) - 1]
        bar.set_ticks(ticks, labels=shorten_distinctly([texts[tick] for tick in ticks], 13), **LITERAL)


def name_rows(names: LabelPlacer, sample: ScoreSample, components: Sequence[int], all_if_few: bool = True) -> None:
    """Write their names beside the far rows, or beside all if they are few and a label tells them apart."""
    points, rows = sample.along(components), sample.far_rows(components)[:MAX_NAMED_FAR_ROWS]
    if all_if_few and sample.name_labels and sample.is_whole and sample.seen <= MAX_NAMED_ROWS:
        rows = np.argsort(-np.linalg.norm(points / np.abs(points).max(axis=0).clip(1e-300), axis=1))
    rows = np.r_[rows, sample.outliers[~np.isin(sample.outliers, rows)]]
    names.avoid(points[sample.drawn_rows(components)])
    for place, name in enumerate(shorten_distinctly(list(map(sample.name, rows)), PLACED_WIDTH)):
        names.at_point(name, points[rows[place]])


def _histogram(ax: Axes, sample: ScoreSample, components: Sequence[int], colouring: Colouring | None) -> None:
    rows = sample.drawn_rows(components)
    scores = sample.along(components)[rows, 0]
    edges = np.histogram_bin_edges(scores, int(np.clip(np.sqrt(len(scores)), 5, 60)))
    ax.set_ylabel("Rows")
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    if colouring is None or colouring.is_continuous:
        ax.hist(scores, edges.tolist(), color=BLUE)
        return
    places, names = colouring.groups()
    parts = [scores[places[rows] == place] for place in range(len(names))]
    colours, shapes = zip(*colouring.styles(), strict=True)
    ax.hist(parts, edges.tolist(), color=colours, stacked=True, edgecolor="white", linewidth=0.3)
    # Bars have no shape, so groups of one colour differ by their hatching.
    for place, bars in enumerate(ax.containers[-len(parts) :]):
        for bar in bars:
            bar.set_hatch(_HATCHES[(shapes[place] - place) % SHAPES] if place < len(colouring.named) else "")
    keys = [bars[0] for bars in ax.containers[-len(parts) :]]
    _legend(ax, colouring.title, keys, names)


def _legend_columns(names: Sequence[str]) -> int:
    return max(1, min(5, 44 // (6 + max(len(shorten(name).encode()) for name in names))))


def legend_height(colouring: Colouring | None) -> float:
    """Returns the inches that the legend needs under the axes."""
    if colouring is None or colouring.is_continuous:
        return 0.5 * bool(colouring)
    names = colouring.groups()[1]
    return 0.3 + 0.22 * -(-len(names) // _legend_columns(names))


def _legend(ax: Axes, title: str, keys: Sequence[Artist], names: Sequence[str]) -> None:
    """Put the legend under the axes, where it hides no point."""
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    legend = ax.legend(
        keys,
        ["?"] * len(names),  # set below: a name that starts with "_" would be dropped here
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=_legend_columns(names),
        frameon=False,
        handletextpad=0.3,
        handlelength=1.4,
        columnspacing=0.8,
    )
    legend.set_title(shorten(title))
    legend.get_title().set(fontweight="bold", **LITERAL)
    for text, name in zip(legend.get_texts(), shorten_distinctly(names), strict=True):
        text.set(text=name, **LITERAL)


def draw_distances(t2: Array, q: Array, limits: Limits, names: dict[int, str]) -> Axes:
    """Draw T² against Q with their limits. `names` are those of the rows to mark, by position."""
    ax = axes(None, WIDTH, 3.9)
    hide_top_and_right(ax)
    points = np.column_stack([t2, q])
    sides = (ax.xaxis, ax.set_xscale, ax.axvline, limits.t2), (ax.yaxis, ax.set_yscale, ax.axhline, limits.q)
    for distances, (axis, set_scale, line, limit) in zip(points.T, sides, strict=True):
        if 0 < _WIDE * limit < distances.max():
            distances.clip(limit / _DEPTH, out=distances)
            set_scale("log")
            axis.set(major_locator=LogLocator(numticks=6), minor_formatter=NullFormatter())
        else:
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(EngFormatter(sep="") if 1e5 < distances.max() < 1e15 else "{x:g}")
        if math.isfinite(limit):
            line(limit, color=RED, linewidth=1, linestyle="--")
    size = np.clip(600 / np.sqrt(len(points)), 5, 22)
    dots = ax.scatter(points[:, 0], points[:, 1], size, BLUE, alpha=0.65, linewidth=0)
    dots.set_rasterized(len(points) > MAX_VECTOR_POINTS)
    ring(ax, points[list(names)])
    placer = LabelPlacer(ax)
    placer.avoid(points)
    for row, name in zip(names, shorten_distinctly(list(names.values()), PLACED_WIDTH), strict=True):
        placer.at_point(name, points[row])
    ax.margins(0.08)
    ax.set(xlabel="T², within the components", ylabel="Q, outside them")
    return ax
