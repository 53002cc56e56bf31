"""Arrays pass between NumPy and Arrow as buffers, since `to_numpy` and `pa.array` would import pandas."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_pca.arrays import Array, DType

# Arrow's own allocator keeps what is freed, which would count against the memory limit.
POOL = pa.system_memory_pool()


def dtype_of(stored: Any) -> DType:
    """Return NumPy's counterpart of an Arrow type of integers or floats. Booleans count as bytes."""
    kind = "f" if pa.types.is_floating(stored) else "i" if pa.types.is_signed_integer(stored) else "u"
    return np.dtype(f"{kind}{max(1, stored.bit_width // 8)}")


def to_numpy(column: Any) -> Array:
    """Return a view of an Arrow array of numbers or, if some are missing, a copy with NaN for those."""
    if column.type == pa.bool_():
        column = column.cast(pa.uint8(), memory_pool=POOL)
    dtype = dtype_of(column.type)
    if not len(column):
        return np.empty(0, dtype)
    values = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return np.where(to_numpy(column.is_null()), np.nan, values) if column.null_count else values


def to_arrow(values: Array) -> Any:
    """Return the numbers or booleans of an array, row by row."""
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    data = pa.py_buffer(np.ascontiguousarray(values).reshape(-1))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, data])


def arrow_texts(texts: Iterable[str]) -> Any:
    """Return an Arrow array of texts. A file's name may hold bytes that are not text, which become escapes."""
    texts = list(texts)
    if (joined := "".join(texts)).isascii():
        data, lengths = joined.encode(), map(len, texts)
    else:
        encoded = [text.encode("utf-8", "backslashreplace") for text in texts]
        data, lengths = b"".join(encoded), map(len, encoded)
    ends = np.fromiter(lengths, np.int64, len(texts)).cumsum()
    buffers = [None, pa.py_buffer(np.concatenate([[0], ends])), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers).cast(pa.string(), memory_pool=POOL)
