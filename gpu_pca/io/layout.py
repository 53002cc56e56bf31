"""Where the items of an array lie in a file, and reading any window of them.

Files are read, never mapped: mapped pages would count towards the process's resident memory.
"""

import math
import mmap
import os
import reprlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Literal

import numpy as np

from gpu_pca.arrays import Array, DType, spans
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.sizes import MIB

# Reading through a gap this small is quicker than seeking past it.
_SMALL_GAP = 8192
SLAB_BYTES = MIB
_MOST_AXES = 64  # in NumPy
# Linux's list of mappings knows what np.memmap does not: where any view starts, and whether the file has
# since been deleted or replaced.
_MAPPINGS = Path("/proc/self/maps")


@dataclass(frozen=True)
class Layout:
    path: Location
    offset: int  # of the first item
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None = None  # None for C order

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or c_strides(self.shape, self.dtype)

    def transposed(self, order: Sequence[int]) -> "Layout":
        return replace(self, shape=tuple(self.shape[at] for at in order), strides=tuple(self.steps[at] for at in order))

    def describe(self) -> str:
        return f"{self.dtype.str} {self.shape} at byte {self.offset}, in steps of {self.steps}"

    @property
    def column_step(self) -> int | None:
        """Bytes from one feature to the next, where that is the same for all of them."""
        axes = [(length, step) for length, step in zip(self.shape[1:], self.steps[1:], strict=True) if length > 1]
        if any(outer != length * step for (_, outer), (length, step) in pairwise(axes)):
            return None
        return axes[-1][1] if axes else self.dtype.itemsize

    @property
    def end(self) -> int:
        reach = sum((length - 1) * max(0, step) for length, step in zip(self.shape, self.steps, strict=True))
        return self.offset + (reach + self.dtype.itemsize if all(self.shape) else 0)

    def read(self, rows: slice, columns: slice) -> Array:
        """Read a window of the array, whose trailing axes are flattened in C order."""
        with reading(str(self.path)), self.path.open("rb", buffering=1024) as file:
            return self.read_from(file, rows, columns)

    def read_from(self, file: IO[bytes], rows: slice, columns: slice) -> Array:
        count = rows.stop - rows.start
        row_step = self.steps[0]
        start = self.offset + rows.start * row_step
        if (step := self.column_step) is None:
            out = np.empty((count, *self.shape[1:]), self.dtype)
            _gather(file, start, self.steps, out)
            return out.reshape(count, -1)[:, columns]
        order: Literal["C", "F"] = "F" if abs(row_step) < abs(step) else "C"
        out = np.empty((count, columns.stop - columns.start), self.dtype, order)
        _gather(file, start + columns.start * step, (row_step, step), out)
        return out


def possible_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a header's shape, if NumPy could make an array of it."""
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > sys.maxsize:
        raise ValueError(f"its header gives the shape {reprlib.repr(shape)}")
    return shape


def c_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return c_strides(shape[::-1], dtype)[::-1]


def _gather(file: IO[bytes], start: int, strides: tuple[int, ...], out: Array) -> None:
    """Fill `out` from items that lie `strides` apart in the file, holding at most a slab beside it."""
    if out.size == 0:
        return
    # The axis with the longest stride comes first.
    axes = sorted(range(out.ndim), key=lambda axis: (out.shape[axis] == 1, -abs(strides[axis])))
    out = out.transpose(axes)
    strides = tuple(strides[axis] for axis in axes)
    reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    span = sum(map(abs, reaches)) + out.itemsize
    far_apart = len(out) > 1 and abs(strides[0]) - (span - abs(reaches[0])) > _SMALL_GAP
    if _lies_as_stored(out, strides):
        _fill(file, start, out)
    elif out.ndim > 1 and (far_apart or abs(strides[0]) > SLAB_BYTES) and _lies_as_stored(out[0], strides[1:]):
        for number, line in enumerate(out):
            _fill(file, start + number * strides[0], line)
    elif far_apart or span > SLAB_BYTES:
        step = 1 if far_apart else min(SLAB_BYTES // abs(strides[0]), len(out) // 2)
        for part in spans(len(out), step):
            _gather(file, start + part.start * strides[0], strides, out[part])
    else:
        behind = sum(min(0, reach) for reach in reaches)
        slab = np.empty(span, np.uint8)
        _fill(file, start + behind, slab)
        out[...] = np.ndarray(out.shape, out.dtype, slab, -behind, strides)


def _lies_as_stored(out: Array, strides: tuple[int, ...]) -> bool:
    pairs = zip(out.shape, out.strides, strides, strict=True)
    return bool(out.flags.c_contiguous) and all(length == 1 or own == stored for length, own, stored in pairs)


def _fill(file: IO[bytes], start: int, out: Array) -> None:
    file.seek(start)
    if file.readinto(out.reshape(-1).view(np.uint8)) != out.nbytes:  # type: ignore[attr-defined]
        raise EOFError("it has become shorter since it was opened")


def layout_on_disk(array: Array) -> Layout | None:
    """Find where the array lies in a file, if it is mapped from one that is sure to hold the same values."""
    owner = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        owner = base
    if not isinstance(owner, mmap.mmap) or not _MAPPINGS.exists():
        return None
    address = array.__array_interface__["data"][0]
    for line in _MAPPINGS.read_bytes().splitlines():
        extent, permissions, offset, _, _, *name = line.split(maxsplit=5)
        start, stop = (int(edge, 16) for edge in extent.split(b"-"))
        if start <= address < stop:
            # A private (copy-on-write) map may differ from its file.
            if not permissions.endswith(b"s") or not name or not os.path.isfile(name[0]):
                return None
            if b"w" in permissions:
                owner.flush()  # for workers on other machines
            position = int(offset, 16) + address - start
            return Layout(Path(os.fsdecode(name[0])), position, array.shape, array.dtype, array.strides)
    return None
