"""How a matrix lies in memory, on the host or on the device."""

import math

from gpu_pca.arrays import Array


def strides(matrix: Array) -> tuple[int, int]:
    """In elements."""
    return matrix.strides[0] // matrix.itemsize, matrix.strides[1] // matrix.itemsize


def is_column_major(matrix: Array) -> bool:
    """Whether a column's entries lie closer together than a row's."""
    if 1 in matrix.shape:
        return bool(matrix.shape[1] == 1)
    return bool(abs(matrix.strides[0]) < abs(matrix.strides[1]))


def carve(buffer: Array, *shape: int) -> Array:
    """The start of a flat buffer, as a contiguous array."""
    return buffer[: math.prod(shape)].reshape(shape)


def carve_like(buffer: Array, matrix: Array) -> Array:
    """The same, with a matrix's shape and order, so that copying into it needs no transpose."""
    rows, columns = matrix.shape
    return carve(buffer, columns, rows).T if is_column_major(matrix) else carve(buffer, rows, columns)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
