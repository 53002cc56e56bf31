"""Rows, means and components as 8-bit RGB tiles, with an alpha channel if some cells are blank, and grids of those."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gpu_pca.arrays import Array, spans
from gpu_pca.core.model import Model, picture_axes
from gpu_pca.io.feature_labels import LabelledAxis, is_numbering
from gpu_pca.plots.style import LITERAL, axes, component_title

# The level of grey behind a blank cell, which tells it from the white of a loading of zero.
BLANK_GREY = 200
_NORTHWARD = re.compile(r"(\w+_|[rgyx])?(lat|latitude)s?(_\w+|\d+)?|northing|y", re.IGNORECASE)
_EASTWARD = re.compile(r"(\w+_|[rgyx])?(lon|long|longitude)s?(_\w+|\d+)?|easting|x", re.IGNORECASE)

TILE_INCHES = 1.3
# Between tiles, as a share of their longer side.
GAP, TITLE_GAP = 0.06, 0.22


def is_map(names: Sequence[str]) -> bool:
    """Tell whether the names of two dimensions are those of a map, in either order."""
    return all(any(pattern.fullmatch(name) for name in names) for pattern in (_NORTHWARD, _EASTWARD))


def upright(picture: Array, axes: Sequence[LabelledAxis]) -> Array:
    """Turn a picture whose first two axes are a map's, so that north is up and east is to the right."""
    if _EASTWARD.fullmatch(axes[0].names[0]):
        return upright(picture.swapaxes(0, 1), axes[::-1])
    # Lines that are merely numbered are those of an image, whose first is its top.
    is_image = axes[0].names[0].lower() == "y" and is_numbering(axes[0].labels or ())
    is_upside_down = (_steps(axes[0]) > 0).all() and not is_image
    return picture[:: -1 if is_upside_down else 1, :: -1 if (_steps(axes[1]) < 0).all() else 1]


def _steps(axis: LabelledAxis) -> Array:
    with suppress(ValueError):
        return np.diff(np.array(axis.labels or (0, 0), float))
    return np.zeros(1)


def default_ranks(model: Model, count: int = 4) -> list[int]:
    """Return numbers of components from 1 to all, spaced geometrically."""
    return sorted({round(rank) for rank in np.geomspace(1, model.n_components, count)})


class ImageTiles:
    """An image larger than `side` is thinned to every `step`th pixel, and its other features are never read."""

    def __init__(self, model: Model, shape: Sequence[int], side: int) -> None:
        self.model = model
        axes = model.feature_axes if tuple(shape) == model.sample_shape else None
        order, lengths, strides = picture_axes(shape)
        self.step = -(-max(lengths[:2]) // side)
        lines, pixels = (np.arange(0, lengths[axis], self.step) * strides[axis] for axis in (0, 1))
        channels = np.arange(min(3, lengths[2])) * strides[2]
        grid = lines[:, None, None] + pixels[:, None] + channels
        sides = [axes[axis] for axis in order[:2]] if axes else []
        self.is_map = is_map([name for axis in sides for name in axis.names[:1]])
        grid = upright(grid, sides) if self.is_map else grid
        self.shape = grid.shape
        self.columns = grid.ravel()  # the features that a tile shows
        # From a tile's pixel to those half a step on, which are averaged with it in a thumbnail.
        halves = [min(self.step // 2, (lengths[axis] - 1) % self.step) * strides[axis] for axis in (0, 1)]
        self.offsets = np.unique([0, *halves, sum(halves)])
        dropped = model.dropped_columns
        self._blank = np.zeros(grid.size, bool) if dropped is None else dropped[self.columns]
        self._mean = np.where(self._blank, np.nan, model.mean[self.columns])

    def mean(self) -> Array:
        return self._tile(self._mean, *self._range(self._mean))

    def component(self, index: int) -> Array:
        """Return a component's tile. Zero is white between blue and red for a grey picture, and else mid-grey."""
        loadings = self.model.components[index, self.columns]
        sizes = np.abs(loadings)
        # A few extreme pixels must not wash out the rest.
        reach = float(max(np.quantile(sizes[~self._blank] if sizes.any() else 0, 0.999), sizes.max() / 4)) or 1.0
        if self.shape[2] == 3:
            return self._tile(loadings, -reach, reach)
        return self._coloured("RdBu_r", loadings / (2 * reach) + 0.5)

    def picture(self, pixels: Array) -> Array:
        return self._tile(pixels, *self._range(pixels))

    def levels(self, rows: Array) -> Array:
        """Return many pictures as `picture` shows each, but still flat, and with their own channels."""
        black, white = self._range(rows)
        if rows.dtype == np.uint8 and not black.any() and (white == 255).all():
            return rows
        return _levels(rows, black, white)

    def comparison(self, pixels: Array, scores: Array, ranks: Sequence[int]) -> list[Array]:
        """Return `pixels`, which is `row[columns]`, and its reconstruction at each rank from unwhitened scores."""
        limits = self._range(pixels)
        rebuilt = (reconstruct_columns(self.model, scores[:rank], self.columns) for rank in ranks)
        return [self._tile(pixels, *limits), *(self._tile(values, *limits) for values in rebuilt)]

    def _range(self, values: Array) -> tuple[Array, Array]:
        """Return each row's black and white: 0 and 255 for 8-bit images, and otherwise its extremes."""
        values = np.where(self._blank, np.nan, values) if self._blank.any() else values
        low, high = (extreme.reduce(values, -1, keepdims=True).astype(float) for extreme in (np.fmin, np.fmax))
        if self.model.parameters["center"]:
            low, high = np.fmin(low, np.fmin.reduce(self._mean)), np.fmax(high, np.fmax.reduce(self._mean))
        # Bytes that stay this low are masks or counts, which would look black on the full range.
        is_full, is_flat = (self.model.stored_dtype == "uint8") & (high > 32), high == low
        return np.where(is_full, 0, low - is_flat), np.where(is_full, 255, high + is_flat)

    def _tile(self, values: Array, black: Array, white: Array) -> Array:
        tile = _levels(values, black, white).reshape(self.shape)
        if self.shape[2] == 1 and (self.is_map or self._blank.any()):  # grey would hide the blank cells
            return self._coloured("viridis", tile / 255)
        return with_blanks(tile if self.shape[2] == 3 else tile.repeat(3, axis=2), self._blank.reshape(self.shape))

    def _coloured(self, colours: str, shares: Array) -> Array:
        tile = colormaps[colours](shares.reshape(self.shape[:2]), bytes=True)[..., :3]
        return with_blanks(tile, self._blank.reshape(self.shape))


def with_blanks(tile: Array, blank: Array) -> Array:
    """Make the cells transparent in which all channels are `blank`."""
    if not (cells := blank.all(axis=2)).any():
        return tile
    tile = np.dstack([tile, np.full(cells.shape, 255, np.uint8)])
    tile[cells] = BLANK_GREY, BLANK_GREY, BLANK_GREY, 0
    return tile


def _levels(values: Array, black: Array, white: Array) -> Array:
    levels = (values.astype(float) - black) * (255 / (white - black))
    return np.rint(np.nan_to_num(levels, copy=False).clip(0, 255)).astype(np.uint8)  # a missing value is black


def reconstruct_columns(model: Model, scores: Array, columns: Array) -> Array:
    """Rebuild some features of one row, in the data's units, from its leading scores."""
    values = np.zeros(len(columns))
    for part in spans(len(scores), math.ceil((1 << 18) / len(columns))):
        values += scores[part] @ model.components[part].take(columns, axis=1)
    if model.scale is not None:
        values *= model.scale[columns]
    return values + model.mean[columns]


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
    """Draw tiles row by row. The first tiles have `titles` above them."""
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
