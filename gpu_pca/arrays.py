"""Telling kinds of array apart without importing their libraries."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gpu_pca.gpus import on_gpu

# A NumPy or a CuPy array, or a CSR matrix of either. They share no static type.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

HALF: DType = np.dtype(np.float16)
SINGLE: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)
EPS_SINGLE = float(np.finfo(np.float32).eps)
EPS_DOUBLE = float(np.finfo(np.float64).eps)
# `cupy.asarray` does not wait for the card, but it pins a copy of the array, and that memory stays pinned.
LARGEST_PINNED_COPY = 128 * 1024
SHORT_ROW = 64


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance against a library's class. If the library was never imported, nothing is of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_sparse_in(module: str, value: object) -> bool:
    issparse = getattr(sys.modules.get(module), "issparse", None)
    return issparse is not None and bool(issparse(value))


def is_sparse(value: object) -> bool:
    if type(value) is np.ndarray:
        return False
    return _is_sparse_in("scipy.sparse", value) or _is_sparse_in("cupyx.scipy.sparse", value)


def is_on_gpu(value: object) -> bool:
    if type(value) is np.ndarray:
        return False
    return is_instance(value, "cupy", "ndarray") or _is_sparse_in("cupyx.scipy.sparse", value)


def module_of(array: Array) -> Any:
    return sys.modules["cupy"] if is_on_gpu(array) else np


def gpu_of(array: Array) -> int | None:
    if not is_on_gpu(array):
        return None
    return int((array.data if is_sparse(array) else array).device.id)


def to_host(array: Array) -> Array:
    if not is_on_gpu(array):
        return array
    with on_gpu(gpu_of(array)):
        return array.get()


def from_host(xp: Any, array: Array) -> Array:
    """A dense host array as one of module `xp`. Use it in place of `xp.asarray` where the array may be large."""
    if xp is np or is_on_gpu(array) or array.nbytes <= LARGEST_PINNED_COPY:
        return xp.asarray(array)
    copy = xp.empty(array.shape, array.dtype, "F" if array.flags.fnc else "C")
    copy.set(array)
    xp.cuda.get_current_stream().synchronize()
    return copy


@contextmanager
def beside(array: Array) -> Iterator[Any]:
    """Work on the device that holds `array`, with its module. What is made there is the caller's, not a job's."""
    xp = module_of(array)
    if xp is np:
        yield xp
    else:
        with on_gpu(gpu_of(array)), xp.cuda.using_allocator(xp.get_default_memory_pool().malloc):
            yield xp


def result_dtype(stored: DType) -> DType:
    """float32 in gives float32 out, anything else float64."""
    return SINGLE if stored == SINGLE else DOUBLE


def subtract_row(rows: Array, row: Array) -> None:
    """Subtract a row from each of some rows on the host, in place."""
    if len(row) >= SHORT_ROW or len(rows) < 16 * SHORT_ROW or not rows.flags.c_contiguous:
        rows -= row
        return
    # NumPy starts its loop anew for each row, so short ones are laid side by side.
    whole = len(rows) - len(rows) % SHORT_ROW
    side_by_side = rows[:whole].reshape(-1, SHORT_ROW * len(row))
    side_by_side -= row[None].repeat(SHORT_ROW, axis=0).ravel()
    rows[whole:] -= row


@cache
def dtype_name(dtype: DType) -> str:
    """NumPy spells a name out in Python each time, which a tiny fit notices."""
    return dtype.name


def largest(sizes: Array, count: int) -> Array:
    """The positions of the `count` largest, from the largest down. Ties keep their order."""
    if not (count := min(count, len(sizes))):
        return np.zeros(0, np.intp)
    contenders = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count])
    return contenders[np.argsort(-sizes[contenders], kind="stable")[:count]]


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `length`."""
    return [slice(0, length)] if 0 < length <= step else list(lazy_spans(length, step))


def lazy_spans(length: int, step: int) -> Iterator[slice]:
    """`spans` one at a time, for a length that a file declares and that may be vast."""
    step = max(1, step)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def even_spans(length: int, most: int) -> list[slice]:
    """Return as few slices as `spans` does, without a short one at the end."""
    count = max(1, -(-length // max(1, most)))
    return spans(length, -(-length // count))
