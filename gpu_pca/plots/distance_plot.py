"""T² against Q, with their limits."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from gpu_pca.arrays import Array
from gpu_pca.core.diagnostics import Limits
from gpu_pca.plots.label_placement import PLACED_WIDTH, LabelPlacer
from gpu_pca.plots.score_plots import MAX_VECTOR_POINTS, ring
from gpu_pca.plots.style import BLUE, RED, WIDTH, axes, hide_top_and_right, shorten_distinctly

# An axis is logarithmic if a row passes its limit by this factor, and then reaches as far below the limit as this.
_WIDE, _DEPTH = 10, 1e3


def draw_distances(t2: Array, q: Array, limits: Limits, names: dict[int, str]) -> Axes:
    """`names` are those of the rows to mark, by position."""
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
