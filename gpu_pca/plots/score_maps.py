"""Three components of each image's pixels, patches or tokens, as red, green and blue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from gpu_pca.arrays import Array
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import LabelledAxis, as_written
from gpu_pca.io.row_labels import Run, runs_of
from gpu_pca.plots.images import draw_grid, is_map, upright, with_blanks
from gpu_pca.plots.style import shorten_distinctly

# The share of the scores that may lie beyond each end of a colour's range. A few tokens of huge norm are usual.
_CLIPPED = 0.01
# A vision transformer may put a class token, and then registers, before its patches.
_USUAL_LEADING_TOKENS, _MOST_LEADING_TOKENS = (0, 1, 5), 9
_MAX_SIDE = 1024


@dataclass
class ScoreMap:
    """The scores of one image. A large one is thinned to every `step`th position."""

    name: str
    scores: Array  # height × width × components
    width: int  # before it was thinned
    step: int
    leading: int  # rows before the first position


class MapPainter:
    """Fills the maps of the first `count` images from the scores that stream past."""

    def __init__(
        self, grid: tuple[int, ...], count: int, shape: Sequence[int] | None = None, side: int = _MAX_SIDE
    ) -> None:
        self.grid, self.count, self.shape, self.side = grid, count, shape, side
        self.maps: list[ScoreMap] = []
        self.is_done, self._seen = False, 0
        self._coordinates: dict[str, dict[str, None]] = {}  # those seen along each dimension of a map, in order

    def add(self, scores: Array, labels: dict[str, Sequence[str]]) -> None:
        whole = Run((1, *self.grid), self._seen, self._seen + len(scores))
        is_one_map = len(self.grid) == len(labels) == 2 and is_map(list(labels))
        runs, at = [whole] if is_one_map or _is_cube(self.grid, self.shape) else runs_of(labels), 0
        self._seen += len(scores)
        for part in (part for run in runs for part in run.by_sample()):
            if self.is_done:
                return
            if part.start == 0:
                name = labels["file"][at] if "file" in labels else ""
                self.maps.append(_empty_map(name, part.grid[1:], self.shape, scores.shape[1], self.side))
            _paint(self.maps[-1], part.start, scores[at : at + len(part)])
            at += len(part)
            self.is_done = len(self.maps) == self.count and part.stop == math.prod(part.grid)
        if is_one_map:
            self._turn_when_whole(labels)

    def _turn_when_whole(self, labels: dict[str, Sequence[str]]) -> None:
        for name, texts in labels.items():
            self._coordinates.setdefault(name, {}).update(dict.fromkeys(texts))
        if self._seen == math.prod(self.grid):
            axes = [LabelledAxis((name,), tuple(map(as_written, seen))) for name, seen in self._coordinates.items()]
            self.maps[0].scores = upright(self.maps[0].scores, axes)


def colour_tiles(maps: Sequence[ScoreMap]) -> list[Array]:
    """Return 8-bit RGB tiles. All share one range for each component, so that like parts have like colours."""
    scores = np.concatenate([one.scores.reshape(-1, one.scores.shape[2]) for one in maps])
    low, high = np.nanquantile(scores, [_CLIPPED, 1 - _CLIPPED], axis=0)  # a dropped row has no scores
    levels = [np.nan_to_num((one.scores - low) / np.where(high > low, high - low, 1)).clip(0, 1) for one in maps]
    if len(low) == 1:
        tiles = [colormaps["viridis"](one[..., 0], bytes=True)[..., :3] for one in levels]
    else:
        tiles = [np.rint(255 * np.pad(one, [(0, 0), (0, 0), (0, 3 - len(low))])).astype(np.uint8) for one in levels]
    return [with_blanks(tile, np.isnan(one.scores)) for tile, one in zip(tiles, maps, strict=True)]


def draw_score_images(maps: Sequence[ScoreMap], ax: Axes | None) -> Axes:
    titles = shorten_distinctly([one.name for one in maps], 18) if maps[0].name else []
    return draw_grid(colour_tiles(maps), titles, min(len(maps), max(4, math.ceil(len(maps) ** 0.5))), ax)


def _is_cube(grid: tuple[int, ...], shape: Sequence[int] | None) -> bool:
    """Tell whether the grid is the height × width of one picture, and not images × tokens."""
    if len(grid) != 2 or shape:
        return tuple(shape or ()) == grid
    return grid[0] == grid[1] or not _square_side(grid[1])


def _square_side(tokens: int) -> int | None:
    sides = (math.isqrt(max(0, tokens - leading)) for leading in _USUAL_LEADING_TOKENS)
    return next((side for side in sides if side > 1 and tokens - side * side in _USUAL_LEADING_TOKENS), None)


def _empty_map(name: str, grid: tuple[int, ...], shape: Sequence[int] | None, depth: int, most: int) -> ScoreMap:
    rows = math.prod(grid)
    if shape is None and len(grid) == 1 and (side := _square_side(rows)):
        shape = side, side
    height, width = shape or (grid if len(grid) == 2 else (0, 0))
    if not height or not 0 <= (leading := rows - height * width) <= _MOST_LEADING_TOKENS:
        size = f" of {tuple(shape)}" if shape else ""
        raise InputError(
            f"The rows of an image lie in the shape {grid}, which is no picture{size}. "
            "Pass shape=(height, width), with the height and the width in tokens."
        )
    step = -(-max(height, width) // most)
    scores = np.zeros((-(-height // step), -(-width // step), depth), np.float32)
    return ScoreMap(name, scores, width, step, leading)


def _paint(image: ScoreMap, first: int, scores: Array) -> None:
    y, x = np.divmod(np.arange(len(scores)) + first - image.leading, image.width)
    shown = (y >= 0) & (y % image.step == 0) & (x % image.step == 0)
    image.scores[y[shown] // image.step, x[shown] // image.step] = scores[shown]
