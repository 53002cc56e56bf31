"""Rows streamed into an array file whose features are not on its last axis."""

import math
from typing import BinaryIO

import numpy as np

from gpu_pca.arrays import Array, DType
from gpu_pca.io.grids.cut import box_of, box_runs
from gpu_pca.io.outputs.rows import npy_header


class AxisWriter:
    """Writes an .npy file of `shape`, whose rows lie along every axis but one."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], axis: int, dtype: DType) -> None:
        self.file, self.shape, self.axis, self.dtype = file, shape, axis, dtype
        self.offset = file.write(npy_header(shape, dtype))
        self.grid = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        self.n_rows = 0

    def write(self, values: Array, labels: object = None) -> None:
        first, width, inner = self.n_rows, self.shape[self.axis], self.grid[1]
        self.n_rows += len(values)
        for rows in box_runs(self.grid, len(values), first, self.n_rows):
            outer, along = box_of(self.grid, rows)
            box = values[rows.start - first : rows.stop - first].reshape(-1, along.stop - along.start, width)
            box = np.ascontiguousarray(box.transpose(0, 2, 1), self.dtype)
            for feature, line in enumerate([box] if box.shape[2] == inner else box[0]):
                item = (outer.start * width + feature) * inner + along.start
                self.file.seek(self.offset + item * self.dtype.itemsize)
                self.file.write(line.reshape(-1).data)

    def finish(self) -> None:
        """Skipped images leave the first axis shorter than it was thought to be."""
        if self.axis:
            self.file.seek(0)
            count = self.n_rows * self.shape[self.axis] // math.prod(self.shape[1:])
            self.file.write(npy_header((count, *self.shape[1:]), self.dtype, self.offset))
