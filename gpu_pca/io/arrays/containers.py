"""Choosing one array in a file that may hold several, and what to tell the user about it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_pca.arrays import DType
from gpu_pca.errors import InputError
from gpu_pca.sizes import format_size

# The shape and dtype of each, by name.
Arrays = Mapping[str, tuple[tuple[int, ...], DType]]

_MOST_LISTED = 30
# A larger array with next to nothing written is a declaration, whose fill would take hours or days to read.
_LARGEST_EMPTY_BYTES = 1 << 40


def choose(arrays: Arrays, wanted: str | None, name: str) -> str:
    """Return the key that `dataset` names, or else that of the only array which can be a table of numbers."""
    if wanted is not None and wanted.strip("/") in arrays:
        return wanted.strip("/")
    candidates = [key for key, (shape, dtype) in arrays.items() if len(shape) > 1 and dtype.kind in "biuf"]
    if wanted is None and any(key.rpartition("/")[2] == "indptr" for key in arrays):
        raise InputError(
            f"{name} holds a sparse matrix, but not as scipy.sparse.save_npz or an .h5ad file does. Save it in "
            "one of those ways, or choose a dense array with --dataset NAME (dataset=)."
        )
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    keys = candidates or list(arrays)
    listed = ", ".join(f"{key} {arrays[key][0]} {arrays[key][1]}" for key in keys[:_MOST_LISTED]) or "nothing"
    if len(keys) > _MOST_LISTED:
        listed += f" and {len(keys) - _MOST_LISTED:,} more"
    if not candidates:
        raise InputError(
            f"{name} has no array of numbers with two or more axes; it holds {listed}. Store one row for each sample."
        )
    problem = "holds several arrays" if wanted is None else f"has no array named {wanted!r}; it holds"
    raise InputError(f"{name} {problem}: {listed}. Choose one with --dataset NAME (dataset=).")


def absence_notes(name: str, array: Any, absent: int, total: int, unit: str, fill_value: object) -> tuple[str, ...]:
    """Count the chunks that were never written, or that a copy lost. To HDF5 and zarr they are no error."""
    if absent <= 0:
        return ()
    text = f"{name}: {absent:,} of {total:,} {unit} are absent"
    size = math.prod(array.shape) * array.dtype.itemsize
    if size > _LARGEST_EMPTY_BYTES and absent > 0.999 * total:
        raise InputError(
            f"{text}, so its shape {array.shape} stands for {format_size(size)} that were never written. "
            "Write the data, or resize the array to the part that was written."
        )
    return (f"{text}, and read as {fill_value}.",)


def without_auxiliaries(arrays: Arrays, attributes: Iterable[Mapping[str, Any]], wanted: str | None) -> Arrays:
    """Leave out the arrays that a netCDF variable names as describing its grid, such as time_bnds."""
    texts = (one[key] for one in attributes for key in ("bounds", "climatology", "coordinates") if key in one)
    names = {name for text in texts for name in (text.decode() if isinstance(text, bytes) else str(text)).split()}
    return {key: one for key, one in arrays.items() if wanted or key.rpartition("/")[2] not in names}
