"""Stored numbers that stand for other values: CF's packed integers, NIfTI's scaled ones, and bfloat16."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType
from gpu_pca.io.arrays.missing import is_unsigned, packing_of, with_gaps_allowed
from gpu_pca.io.source import Batch, ReadOptions, Source
from gpu_pca.io.transforms import MappedSource, Window
from gpu_pca.sizes import MIB

_STORED_BYTES = 4 * MIB


def converted(source: Source, dtype: DType, convert: Callable[[Array], Array]) -> Source:
    """Make new values of each block's. `convert` goes to workers, so it must pickle."""
    return MappedSource(
        source,
        partial(_converted, convert),
        block_rows=partial(min, _STORED_BYTES // source.row_bytes),
        dtype=dtype,
        in_memory=False,
        read_overhead=source.access.read_overhead + max(_STORED_BYTES, source.row_bytes),
    )


def _converted(convert: Callable[[Array], Array], batch: Batch, _window: Window) -> Batch:
    return replace(batch, values=convert(batch.values))


@dataclass(frozen=True)
class Packing:
    """A value is the stored number × scale + offset."""

    scale: float = 1.0
    offset: float = 0.0
    wrap: int = 0  # added to negative numbers, which stand for unsigned ones

    def __call__(self, stored: Array) -> Array:
        # In float32, a large offset would round away the steps between the stored numbers.
        values = stored.astype(DOUBLE)
        if self.wrap:
            np.add(values, float(self.wrap), out=values, where=stored < 0)
        values *= self.scale
        values += self.offset
        return values


def cf_packing(attributes: Mapping[str, Any], stored: DType) -> Packing | None:
    packing = Packing(
        *packing_of(attributes) or (1.0, 0.0), wrap=256**stored.itemsize if is_unsigned(attributes, stored) else 0
    )
    return None if packing == Packing() else packing


def unpacked(source: Source, options: ReadOptions) -> Source:
    """An array that has just been opened, with its packing applied.

    Models used to be fitted on the stored numbers. One that may have been is still given those.
    """
    stored = source.dtype
    source = with_gaps_allowed(source) if options.gaps else source
    source.amend(options=options)
    if source.schema.packing is None:
        return source
    fitted = np.dtype(options.model_type) if options.model_type and not options.unpacked else None
    if fitted is not None and (fitted.kind != "f" or fitted == stored):
        source.add_notes(
            f"{source.name}: its scale_factor, add_offset or _Unsigned is not applied, because the model was fitted "
            f"on {fitted} numbers as they were stored. To have it applied, fit again on this kind of file."
        )
        return source
    values = converted(source, DOUBLE, source.schema.packing)
    values.amend(packing=None, options=replace(options, unpacked=True))
    values.amend(window=f"{source.access.window}, unpacked")  # a checkpoint of the stored numbers is not of these
    return values
