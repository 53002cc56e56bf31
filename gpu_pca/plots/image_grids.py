"""The mean image, eigen-images and reconstructions, each as a grid of tiles on one pair of axes."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gpu_pca.arrays import Array
from gpu_pca.plots.image_tiles import BLANK_GREY, ImageTiles
from gpu_pca.plots.style import LITERAL, axes, component_title

TILE_INCHES = 1.3
# Between tiles, as a share of their longer side.
GAP, TITLE_GAP = 0.06, 0.22


def draw_mean(images: ImageTiles, ax: Axes | None) -> Axes:
    return draw_grid([images.mean()], ["Mean"], 1, axes(ax, 3.5, 3.5))


def draw_eigenimages(images: ImageTiles, count: int, ax: Axes | None) -> Axes:
    indices = range(min(count, images.model.n_components))
    titles = [component_title(images.model, index) for index in indices]
    return draw_grid([images.component(index) for index in indices], titles, math.ceil(len(indices) ** 0.5), ax)


def draw_reconstructions(comparisons: Sequence[list[Array]], ranks: Sequence[int], ax: Axes | None) -> Axes:
    titles = ["Original", *(f"k = {rank:,}" for rank in ranks)]
    return draw_grid([tile for row in comparisons for tile in row], titles, len(titles), ax)


def draw_grid(tiles: Sequence[Array], titles: Sequence[str], across: int, ax: Axes | None) -> Axes:
    """Row by row. The first tiles have `titles` above them."""
    sizes = np.array([np.divide(tile.shape[:2], max(tile.shape[:2])) for tile in tiles])
    height, width = sizes.max(axis=0)
    pitch = (max(width, 0.75) + GAP, height + (TITLE_GAP if len(titles) > across else GAP))
    right, bottom = across * pitch[0], (len(tiles) - 1) // across * pitch[1] + height
    ax = axes(ax, TILE_INCHES * right + 0.1, TILE_INCHES * (bottom + TITLE_GAP) + 0.1)
    for place, tile in enumerate(tiles):
        middle, top = (place % across + 0.5) * pitch[0], place // across * pitch[1]
        tall, wide = sizes[place]
        ax.imshow(tile, extent=(middle - wide / 2, middle + wide / 2, top + tall, top))
        if tile.shape[2] == 4:
            ax.add_patch(Rectangle((middle - wide / 2, top), wide, tall, fc=str(BLANK_GREY / 255), lw=0, zorder=-1))
        if place < len(titles):
            ax.text(middle, top - 0.02, titles[place], ha="center", va="bottom", fontsize="small", **LITERAL)
    ax.set(xlim=(0, right), ylim=(bottom, -TITLE_GAP))
    ax.set_axis_off()
    return ax
