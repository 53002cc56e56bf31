"""Choosing one array in a file that may hold several."""

from collections.abc import Mapping

from gpu_pca.arrays import DType
from gpu_pca.errors import InputError

_MOST_LISTED = 30


def choose(arrays: Mapping[str, tuple[tuple[int, ...], DType]], wanted: str | None, name: str) -> str:
    """The key that `dataset` names, or else that of the only array which can be a table of numbers."""
    if wanted is not None and wanted.strip("/") in arrays:
        return wanted.strip("/")
    candidates = [key for key, (shape, dtype) in arrays.items() if len(shape) > 1 and dtype.kind in "biuf"]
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
