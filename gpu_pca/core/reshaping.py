"""Restored rows in the shape that they were cut from: the features on their own axis, and patches as pictures."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, beside, result_dtype
from gpu_pca.core.model import Model
from gpu_pca.io.grids.cut import Patches, box_of, box_runs
from gpu_pca.io.grids.rows import patches_of
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import runs_of
from gpu_pca.sizes import MIB

_PATCH_BYTES = 16 * MIB


def stored_axis(options: ReadOptions, ndim: int) -> int:
    """Where the features belong in an array of so many axes. Rows that were flattened keep theirs last."""
    axis = options.feature_axis
    return axis % ndim if axis is not None and -ndim <= axis < ndim else ndim - 1


def restored_shape(model: Model, grid: tuple[int, ...]) -> tuple[int, ...]:
    if model.read_options.patches and len(grid) == 3:
        return (grid[0], *patches_of(model.read_options).extent(grid[1:]), *model.sample_shape[2:])
    axis = stored_axis(model.read_options, len(grid) + 1)
    return (*grid[:axis], model.n_features, *grid[axis:])


def restore_shaped(model: Model, scores: Array) -> Array:
    """From scores of shape (*grid, k)."""
    options, grid = model.read_options, scores.shape[:-1]
    if not options.cuts:
        return model.restore(scores)
    with beside(scores) as xp:
        flat = scores.reshape(math.prod(grid), scores.shape[-1])
        if not options.patches or len(grid) != 3:
            rows = model.restore(flat).reshape(*grid, model.n_features)
            return xp.moveaxis(rows, -1, stored_axis(options, rows.ndim))
        cutter, pictures = patches_of(options), xp.zeros(restored_shape(model, grid), result_dtype(scores.dtype))
        # Overlapping patches are many times as large as their pictures.
        for rows in box_runs(grid, max(1, _PATCH_BYTES // (8 * model.n_features))):
            _add(cutter, pictures, grid, rows, model.restore(flat[rows]))
        cutter.average(pictures, grid[1:])
        return pictures


def _add(cutter: Patches, pictures: Array, grid: tuple[int, ...], rows: slice, patches: Array) -> None:
    box = box_of(grid, rows)
    shape = (*(part.stop - part.start for part in box), *cutter.row_shape(pictures.shape[1:]))
    cutter.add(pictures[box[0]], patches.reshape(shape), box[1].start, box[2].start)


class PictureBuilder:
    """Takes the restored pixels or patches of a pass, and hands each finished picture to `write`, with its name."""

    def __init__(self, options: ReadOptions, stored: DType, write: Callable[[Array, str], None]) -> None:
        self.cutter = patches_of(options) if options.patches else Patches((1, 1), (1, 1))
        self.dtype, self.write = canvas_dtype(stored), write
        self.canvas: Array = None

    def __call__(self, values: Array, labels: Mapping[str, Sequence[str]]) -> None:
        at = 0
        for run in runs_of(labels):
            (height, width, *channels), grid = run.sample_shape, run.grid[1:]
            for part in run.by_sample():
                if part.start == 0:
                    self.canvas = np.zeros((1, *self.cutter.extent(grid), *channels), self.dtype)
                for rows in box_runs(part.grid, len(part), part.start, part.stop):
                    patches = values[at + rows.start - part.start : at + rows.stop - part.start]
                    _add(self.cutter, self.canvas, part.grid, rows, patches)
                if part.stop == math.prod(grid):
                    self.cutter.average(self.canvas, grid)
                    self.write(self.canvas[0, :height, :width], labels["file"][at] if "file" in labels else "")
                    self.canvas = None
                at += len(part)


def canvas_dtype(stored: DType) -> DType:
    return SINGLE if stored.itemsize == 1 else DOUBLE
