"""Values that a container marks as missing: by a fill value, a valid range or a mask.

Every container describes them as one `MissingValues`. Its `mask` says where they are in a block, as `isnan` does
for NaN, and its `check` refuses the block. Where gaps are allowed, `as_nan` marks them as NaN instead.
"""

import base64
import copy
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, beside, spans, to_host
from gpu_pca.errors import InputError, MissingValueError
from gpu_pca.io.arrays.raw import row_name
from gpu_pca.io.feature_labels import FeatureAxes, Label, LabelledAxis, as_label
from gpu_pca.io.source import Batch, ReadOptions, Schema, Source
from gpu_pca.io.transforms import MappedSource, Window
from gpu_pca.sizes import MIB

# The attributes of CF, HDF-EOS and GDAL that give a fill value, in lower case and without underscores.
_FILL_ATTRIBUTES = frozenset({"fillvalue", "missingvalue", "nodata", "nodatavalue", "nodatavals"})
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
# What netCDF puts in a cell that was never written. It tells readers to assume no such value for bytes.
_NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_STORED_BYTES = 4 * MIB


@dataclass(frozen=True)
class Marker:
    """A value is missing if `compare(value, number)`."""

    compare: Callable[[Array, Any], Array]
    number: int | float
    reason: str = field(compare=False)


@dataclass(frozen=True)
class MissingValues:
    markers: tuple[Marker, ...] = ()
    # The scale and offset that a library has applied to stored integers. Markers are in the stored units.
    unpacked_by: tuple[float, float] | None = None
    allowed: bool = False

    def as_nan(self, values: Array) -> Array:
        """A plain array of floats. It is a copy if any value is missing."""
        with beside(values) as xp:
            floats = xp.asarray(values).astype(dtype_with_gaps(values.dtype), copy=False)
            if (self.markers or np.ma.is_masked(values)) and (mask := self.mask(values)).any():
                return xp.where(xp.asarray(mask), floats.dtype.type(np.nan), floats)
        return floats

    def treated(self, values: Array, name: str, first_row: int = 0, first_column: int = 0) -> Array:
        """`as_nan` if gaps are allowed, and else `check`."""
        if self.allowed:
            return self.as_nan(values)
        self.check(values, name, first_row, first_column)
        return values

    def mask(self, values: Array) -> Array:
        """True where a value is missing."""
        missing = np.zeros(values.shape, bool)
        for mask, _ in self._masks(values):
            missing |= mask
        return missing

    def find(self, values: Array) -> tuple[int, int, str] | None:
        """The row and column of the first missing value of a 2-D array, and why it counts as missing."""
        if not self.markers and not np.ma.is_masked(values):
            return None
        # In slabs, so that the comparisons take no memory to speak of.
        for rows in spans(len(values), MIB // max(1, values[:1].nbytes)):
            if (missing := self.mask(values[rows])).any():
                row, column = divmod(int(missing.argmax()), values.shape[1])
                reason = next(reason for mask, reason in self._masks(values[rows]) if mask[row, column])
                return rows.start + row, column, reason
        return None

    def check(self, values: Array, name: str, first_row: int = 0, first_column: int = 0) -> None:
        """Refuse a window of the array called `name` if a value in it is missing."""
        if found := self.find(values):
            row, column, reason = found
            raise missing_error(name, first_row + row, first_column + column, reason)

    def _masks(self, values: Array) -> Iterator[tuple[Array, str]]:
        if np.ma.is_masked(values):
            yield np.ma.getmaskarray(values), "is masked"
        values = np.asarray(to_host(values))
        if self.unpacked_by:
            scale, offset = self.unpacked_by
            values = np.rint((values.astype(np.float64) - offset) / scale)
        for marker in dict.fromkeys(self.markers):  # writers often declare one number in several ways
            # A Python number is rounded to the array's precision, as it was when the writer stored it.
            with np.errstate(over="ignore", under="ignore"):
                mask = marker.compare(values, marker.number)
            yield mask, marker.reason


def dtype_with_gaps(stored: DType) -> DType:
    """One that holds NaN, and gives results of the same dtype as `stored` does."""
    return stored if stored.kind == "f" else DOUBLE


def missing_error(name: str, row: int, column: int, reason: str) -> InputError:
    return MissingValueError(
        f"A value is missing: {row_name(row, name)}, column {column}, {reason}. {MissingValueError.REMEDY} If the "
        "value is data after all, pass the numbers as a plain NumPy array or .npy file."
    )


def fill_markers(value: Any, origin: str) -> tuple[Marker, ...]:
    """NaN needs no marker: every pass finds it."""
    markers = []
    for number in filter(math.isfinite, _numbers(value)):
        reason = f"holds {number:.10g}, {origin}"
        if math.isclose(abs(number), _LARGEST_FLOAT32, rel_tol=1e-3):  # often declared with too few digits to equal it
            markers.append(Marker(np.less if number < 0 else np.greater, 0.999 * number, reason))
        else:
            markers.append(Marker(np.equal, number, reason))
    return tuple(markers)


def declared_markers(attributes: Mapping[str, Any], stored: DType) -> tuple[Marker, ...]:
    """From the attributes of an array whose values are stored as `stored`."""
    markers: tuple[Marker, ...] = ()
    for key in attributes:
        if str(key).lower().replace("_", "") in _FILL_ATTRIBUTES:
            value = attributes[key]
            markers += fill_markers(value, f"the array's {key}")
            if stored == DOUBLE and np.asarray(value).dtype == SINGLE:  # 1e20 is another number in each precision
                markers += fill_markers(np.asarray(value).astype(str), f"the array's {key}")
    return markers + _range_markers(attributes, stored)


def netcdf_markers(attributes: Mapping[str, Any], stored: DType) -> tuple[Marker, ...]:
    """netCDF's default fill, which a declared one replaces."""
    if attributes.get("_FillValue") is not None:
        return ()
    return fill_markers(_NETCDF_FILLS.get(stored.str[1:]), "netCDF's default fill value")


def storage_markers(fill_value: Any, stored: DType) -> tuple[Marker, ...]:
    """HDF5 and zarr give every array a value for its unwritten cells.

    One that a byte can hold, such as 0, 1 or 255, is a background and is data. One such as -9999 is a marker.
    """
    markers = fill_markers(fill_value, "the array's fill value")
    return tuple(marker for marker in markers if stored.itemsize > 1 and not 0 <= marker.number <= 255)


def packing_of(attributes: Mapping[str, Any]) -> tuple[float, float] | None:
    """CF's scale and offset: a value is the stored number × scale + offset."""
    scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
    if not scale and not offset:
        return None
    return (scale[0] if scale and scale[0] else 1.0), (offset[0] if offset else 0.0)


def _range_markers(attributes: Mapping[str, Any], stored: DType) -> tuple[Marker, ...]:
    both, least, most = (_numbers(attributes.get(key)) for key in RANGE_ATTRIBUTES)
    low, high = both if len(both) == 2 else (min(least, default=-math.inf), max(most, default=math.inf))
    if low > high:  # unsigned limits that were stored as signed ones
        return ()
    reason = f"is outside the array's valid range, {low:.10g} to {high:.10g}"
    packing = packing_of(attributes)
    if packing and stored.kind in "iu" and any(isinstance(limit, float) for limit in both + least + most):
        # The limits of packed integers are meant to be integers too. Floats are in the unpacked units.
        low, high = sorted(float(np.rint((limit - packing[1]) / packing[0])) for limit in (low, high))
    if both + least + most and is_unsigned(attributes, stored):
        return (Marker(partial(_outside_as_unsigned, 256**stored.itemsize, low), high, reason),)
    limits = ((np.less, low), (np.greater, high))
    return tuple(Marker(compare, limit, reason) for compare, limit in limits if math.isfinite(limit))


def is_unsigned(attributes: Mapping[str, Any], stored: DType) -> bool:
    """netCDF-3 has no unsigned types, so it keeps 200 in a byte as 200 − 256, and says so in an attribute."""
    return stored.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()


def _outside_as_unsigned(wrap: int, low: float, values: Array, high: float) -> Array:
    values = np.where(values < 0, values + float(wrap), values)
    return (values < low) | (values > high)


def _numbers(attribute: Any) -> list[int | float]:
    numbers: list[int | float] = []
    for item in np.ravel(attribute).tolist():
        if isinstance(item, str | bytes):
            numbers += _parsed(item)
        elif isinstance(item, int | float) and not isinstance(item, bool):
            numbers.append(item)
    return numbers


def _parsed(text: str | bytes) -> list[float]:
    with suppress(ValueError):
        return [float(text)]
    with suppress(ValueError, struct.error):  # xarray writes a float into zarr 3 as its bytes in base64
        return list(struct.unpack("<d", base64.b64decode(text, validate=True)))
    return []


def checked_for_missing(source: Source, missing: MissingValues) -> Source:
    return _CheckedSource(source, missing, source.schema) if missing.markers else source


def with_gaps_allowed(source: Source) -> Source:
    """For a result of `checked_for_missing`."""
    if not isinstance(source, _CheckedSource) or source.missing.allowed:
        return source
    inner = copy.copy(source.source)
    inner.access = source.access
    return _CheckedSource(inner, replace(source.missing, allowed=True), source.schema)


class _CheckedSource(MappedSource):
    """Checks each block as it is read."""

    def __init__(self, source: Source, missing: MissingValues, schema: Schema) -> None:
        super().__init__(source, partial(_check, missing, schema.name))
        self.schema = schema
        self.missing = missing
        if missing.allowed:
            self.amend(dtype=dtype_with_gaps(self.dtype), in_memory=False)


def _check(missing: MissingValues, name: str, batch: Batch, window: Window) -> Batch:
    first_column = window.columns.start if window.columns else 0
    return replace(batch, values=missing.treated(batch.values, name, window.rows.start, first_column))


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


def widened(bits: Array) -> Array:
    with beside(bits):
        values = bits.astype(np.uint32)
        values <<= 16
        return values.view(SINGLE)


def coordinate_axes(dimensions: Sequence[tuple[str | None, Any]], sample_shape: tuple[int, ...]) -> FeatureAxes | None:
    """Each dimension of a sample is a name and a stored array of coordinates, either of which may be None."""
    if not any(name for name, _ in dimensions) or len(dimensions) != len(sample_shape):
        return None
    return tuple(
        LabelledAxis((name or f"dim_{axis}",), _labels(coordinates, length))
        for axis, ((name, coordinates), length) in enumerate(zip(dimensions, sample_shape, strict=True), 1)
    )


def _labels(coordinates: Any, length: int) -> tuple[Label, ...] | None:
    if getattr(coordinates, "shape", None) != (length,):
        return None
    values, attributes = coordinates[...], coordinates.attrs
    if packing := packing_of(attributes):
        values = values * packing[0] + packing[1]
    if " since " in (units := str(_decoded(attributes.get("units")))):
        values = _times(values, units, str(_decoded(attributes.get("calendar", "standard"))))
    return tuple(as_label(_decoded(value)) for value in values)


def _times(values: Array, units: str, calendar: str) -> list[Any]:
    """CF counts a unit from an origin that differs from file to file, as in "days since 2020-01-01"."""
    unit, _, origin = units.partition(" since ")
    if calendar.lower() in ("standard", "gregorian", "proleptic_gregorian"):
        with suppress(ValueError, TypeError, OverflowError):
            return [datetime.fromisoformat(origin) + timedelta(**{unit: value}) for value in values.tolist()]
    # These match only times that are stored in the same way.
    return [f"{value:.15g} {units}" for value in values.tolist()]


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
