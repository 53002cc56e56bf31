"""Telling kinds of array apart without importing their libraries."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

# A NumPy or a CuPy array, or a CSR matrix of either. They share no static type.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

SINGLE: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)
EPS_SINGLE = float(np.finfo(np.float32).eps)
EPS_DOUBLE = float(np.finfo(np.float64).eps)


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance against a library's class. If the library was never imported, nothing is of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_sparse_in(module: str, value: object) -> bool:
    issparse = getattr(sys.modules.get(module), "issparse", None)
    return issparse is not None and bool(issparse(value))


def is_sparse(value: object) -> bool:
    return _is_sparse_in("scipy.sparse", value) or _is_sparse_in("cupyx.scipy.sparse", value)


def is_on_gpu(value: object) -> bool:
    return is_instance(value, "cupy", "ndarray") or _is_sparse_in("cupyx.scipy.sparse", value)


def module_of(array: Array) -> Any:
    return sys.modules["cupy"] if is_on_gpu(array) else np


def to_host(array: Array) -> Array:
    return array.get() if is_on_gpu(array) else array


@contextmanager
def beside(array: Array) -> Iterator[Any]:
    """Work on the device that holds `array`, with its module. What is made there is the caller's, not a job's."""
    xp = module_of(array)
    if xp is np:
        yield xp
    else:
        with array.device, xp.cuda.using_allocator(xp.get_default_memory_pool().malloc):
            yield xp


def result_dtype(stored: DType) -> DType:
    """float32 in gives float32 out, anything else float64."""
    return SINGLE if stored == SINGLE else DOUBLE


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `length`."""
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def even_spans(length: int, most: int) -> list[slice]:
    """As few slices as `spans` gives, without a short one at the end."""
    count = max(1, -(-length // max(1, most)))
    return spans(length, -(-length // count))
