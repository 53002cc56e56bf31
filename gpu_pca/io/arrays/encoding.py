"""How stored numbers stand for values: marks of missing ones, packing, and the coordinates that label them.

A format describes its array by an `Encoding` in its schema, and gives the stored numbers. `decoded` applies it.
"""

import base64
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
from gpu_pca.io.feature_labels import LabelledAxis, labelled_axis
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import Origin
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.transforms import MappedSource, Window
from gpu_pca.sizes import MIB

Attributes = Mapping[str, Any]

# The attributes of CF, HDF-EOS and GDAL that give a fill value, in lower case and without underscores.
_FILL_ATTRIBUTES = frozenset({"fillvalue", "missingvalue", "nodata", "nodatavalue", "nodatavals"})
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
_MEANINGFUL = frozenset({*RANGE_ATTRIBUTES, *PACKING_ATTRIBUTES, "units", "calendar"})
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
# A block of stored numbers is held beside the values that are made of it, so it is kept this small.
_STORED_BYTES = 4 * MIB


@dataclass(frozen=True)
class Marker:
    """A value is missing if `compare(stored number, number)`."""

    compare: Callable[[Array, Any], Array]
    number: int | float
    reason: str = field(compare=False)


@dataclass(frozen=True)
class Packing:
    """A value is the stored number × scale + offset."""

    scale: float = 1.0
    offset: float = 0.0
    # netCDF-3 has no unsigned types, so it keeps 200 in a byte as 200 − 256. This is the type that it means.
    meant: DType | None = None

    def as_meant(self, stored: Array) -> Array:
        return stored if self.meant is None else stored.astype(np.int64).astype(self.meant)

    def __call__(self, stored: Array) -> Array:
        # In float32, a large offset would round away the steps between the stored numbers.
        values = self.as_meant(stored).astype(DOUBLE)
        values *= self.scale
        values += self.offset
        return values


@dataclass(frozen=True)
class Encoding:
    """Says which stored numbers are missing, beside those under a NumPy mask, and what the others stand for."""

    markers: tuple[Marker, ...] = ()
    packing: Packing | None = None
    # Where the array's library has applied the packing already, the type of the numbers that the markers are for.
    unpacked_from: DType | None = None
    gaps: bool = False  # a missing value becomes NaN, and is not refused

    @classmethod
    def declared(cls, attributes: Attributes, stored: DType, fills: tuple[Marker, ...] = ()) -> "Encoding":
        """Read an array's attributes. `fills` are the marks that its container has besides."""
        packing = _packing(attributes, stored)
        markers = _declared_fills(attributes, stored) + fills + _range_markers(attributes, stored, packing)
        if packing and packing.meant is not None:
            limits = np.iinfo(stored)
            markers = tuple(
                replace(one, number=packing.as_meant(np.array(one.number)).item())
                if one.compare is np.equal and limits.min <= one.number <= limits.max
                else one
                for one in markers
            )
        return cls(tuple(dict.fromkeys(markers)), packing)  # writers often declare one number in several ways

    @property
    def unpacks(self) -> bool:
        return self.packing is not None and self.unpacked_from is None

    def dtype(self, stored: DType) -> DType:
        """Return the type of the decoded values."""
        return DOUBLE if self.unpacks else dtype_with_gaps(stored) if self.gaps else stored

    def decode(self, stored: Array, name: str = "", first_row: int = 0, first_column: int = 0) -> Array:
        """Return the values as a plain array. To refuse one, `stored` must be a 2-D window of the array `name`."""
        if not self.gaps and (found := self.find(stored)):
            row, column, reason = found
            place = Origin(name, [first_row + row + 1], "row").place(0)
            raise MissingValueError(
                f"A value is missing: {place}, column {first_column + column}, {reason}. "
                f"{MissingValueError.REMEDY} If the value is data after all, pass the numbers as a plain NumPy array "
                "or .npy file."
            )
        with beside(stored) as xp:
            values = self.values(xp.asarray(stored)).astype(self.dtype(stored.dtype), copy=False)
            if self.gaps and (self.markers or np.ma.is_masked(stored)) and (mask := self.mask(stored)).any():
                return xp.where(xp.asarray(mask), values.dtype.type(np.nan), values)
        return values

    def values(self, stored: Array) -> Array:
        return self.packing(stored) if self.packing and self.unpacks else stored

    def mask(self, stored: Array) -> Array:
        """Return True where a value is missing."""
        missing = np.zeros(stored.shape, bool)
        for mask, _ in self._masks(stored):
            missing |= mask
        return missing

    def find(self, stored: Array) -> tuple[int, int, str] | None:
        """Return the row and column of the first missing value of a 2-D array, and why it counts as missing."""
        if not self.markers and not np.ma.is_masked(stored):
            return None
        # In slabs, so that the comparisons take no memory to speak of.
        for rows in spans(len(stored), MIB // max(1, stored[:1].nbytes)):
            if (missing := self.mask(stored[rows])).any():
                row, column = divmod(int(missing.argmax()), stored.shape[1])
                reason = next(reason for mask, reason in self._masks(stored[rows]) if mask[row, column])
                return rows.start + row, column, reason
        return None

    def _masks(self, stored: Array) -> Iterator[tuple[Array, str]]:
        if np.ma.is_masked(stored):
            yield np.ma.getmaskarray(stored), "is masked"
        numbers = np.asarray(to_host(stored))
        if self.packing and self.unpacked_from is None:
            numbers = self.packing.as_meant(numbers)
        for marker in self.markers:
            # A Python number is rounded to the array's precision, as it was when the writer stored it.
            with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                mask = marker.compare(self._as_stored(numbers, marker), marker.number)
            yield mask, marker.reason

    def _as_stored(self, values: Array, marker: Marker) -> Array:
        """Undo a library's unpacking. Of the numbers that may round to a value, take that nearest the marker."""
        if not self.packing or self.unpacked_from is None:
            return values
        numbers = (values.astype(DOUBLE) - self.packing.offset) / self.packing.scale
        is_whole = self.unpacked_from.kind != "f"
        if values.dtype.kind == "f" and not (is_whole and marker.compare is np.equal):
            epsilon = max(np.finfo(one).eps for one in (values.dtype, self.unpacked_from) if one.kind == "f")
            doubt = 2 * epsilon * np.nan_to_num(abs(numbers) + abs(self.packing.offset / self.packing.scale))
            numbers = np.clip(marker.number, numbers - doubt, numbers + doubt)
        return np.rint(numbers) if is_whole else numbers


def meaningful(attributes: Attributes) -> dict[str, Any]:
    """Copy the attributes that say what the numbers mean. HDF5 is slow to look one up, and above all an absent one."""
    return {key: attributes[key] for key in attributes if key in _MEANINGFUL or _gives_a_fill(key)}


def _gives_a_fill(key: object) -> bool:
    return str(key).lower().replace("_", "") in _FILL_ATTRIBUTES


def dtype_with_gaps(stored: DType) -> DType:
    """Return a type that holds NaN, and gives results of the same type as `stored` does."""
    return stored if stored.kind == "f" else DOUBLE


def joint_encoding(parts: Sequence[Encoding], name: str) -> Encoding:
    """Describe an array that is put together from the stored numbers of others."""
    packings = {part.packing for part in parts}
    if len(packings) > 1:
        raise InputError(
            f"{name} joins arrays that are packed in different ways (scale_factor, add_offset), so equal numbers "
            "stand for different values. Pass those arrays, or their files, as inputs of their own."
        )
    markers = dict.fromkeys(one for part in parts for one in part.markers)
    return Encoding(tuple(markers), packings.pop() if packings else None)


def with_encoding(source: Source, encoding: Encoding) -> Source:
    """Put an encoding into a source's schema, unless it would change nothing."""
    return source.amend(encoding=encoding) if encoding.markers or encoding.unpacks else source


def decoded(source: Source, options: ReadOptions) -> Source:
    """Return the values of a source that has just been opened. If it has an encoding, it can be decoded again."""
    if source.schema.encoding is None:
        return source.amend(options=options)
    encoding: Encoding = replace(source.schema.encoding, gaps=options.gaps)
    dtype = encoding.dtype(source.dtype)
    values = MappedSource(source, partial(_decode, encoding, source.name), encoding=None, options=options, dtype=dtype)
    values.amend(in_memory=source.access.in_memory and not options.gaps)
    if not encoding.unpacks:
        return values
    fitted = np.dtype(options.model_type) if options.model_type and not options.unpacked else None
    if fitted is not None and (fitted.kind != "f" or fitted == source.dtype):
        raise InputError(
            f"{source.name} is packed (it has a scale_factor, add_offset or _Unsigned), and the model does not say "
            f"whether its {fitted} numbers were values or packed ones, which the first release did not unpack. Fit "
            "it again, or pass the numbers that it needs as a NumPy array or .npy file."
        )
    # A checkpoint of the stored numbers is not of these.
    return _in_short_blocks(values).amend(
        options=replace(options, unpacked=True), window=f"{source.access.window}, unpacked"
    )


def _decode(encoding: Encoding, name: str, batch: Batch, window: Window) -> Batch:
    first_column = window.columns.start if window.columns else 0
    return replace(batch, values=encoding.decode(batch.values, name, window.rows.start, first_column))


def converted(source: Source, dtype: DType, convert: Callable[[Array], Array]) -> Source:
    """Make new values of each block's. `convert` goes to workers, so it must pickle."""
    return _in_short_blocks(MappedSource(source, partial(_convert, convert), dtype=dtype))


def _convert(convert: Callable[[Array], Array], batch: Batch, _window: Window) -> Batch:
    return replace(batch, values=convert(batch.values))


def _in_short_blocks(values: MappedSource) -> Source:
    stored = values.source
    values.block_rows = partial(min, _STORED_BYTES // stored.row_bytes)
    overhead = stored.access.read_overhead + max(_STORED_BYTES, stored.row_bytes)
    return values.amend(in_memory=False, read_overhead=overhead)


def widened(bits: Array) -> Array:
    """Turn the bits of bfloat16, which NumPy and CuPy lack, into the float32 whose upper half they are."""
    with beside(bits):
        values = bits.astype(np.uint32)
        values <<= 16
        return values.view(SINGLE)


def fill_markers(value: Any, origin: str) -> tuple[Marker, ...]:
    """Mark each number in `value`. NaN needs no marker, since every pass finds it."""
    markers = []
    for number in filter(math.isfinite, _numbers(value)):
        reason = f"holds {number:.10g}, {origin}"
        if math.isclose(abs(number), _LARGEST_FLOAT32, rel_tol=1e-3):  # often declared with too few digits to equal it
            markers.append(Marker(np.less if number < 0 else np.greater, 0.999 * number, reason))
        else:
            markers.append(Marker(np.equal, number, reason))
    return tuple(markers)


def netcdf_fills(attributes: Attributes, stored: DType) -> tuple[Marker, ...]:
    """Mark netCDF's default fill, unless another is declared, or it would lie amid the numbers that are meant."""
    if attributes.get("_FillValue") is not None or _meant_type(attributes, stored) is not None:
        return ()
    return fill_markers(_NETCDF_FILLS.get(stored.str[1:]), "netCDF's default fill value")


def storage_fills(fill_value: Any, stored: DType) -> tuple[Marker, ...]:
    """Mark the value that HDF5 or zarr gives unwritten cells, if it is one such as -9999.

    One that a byte can hold, such as 0, 1 or 255, is a background and is data.
    """
    markers = fill_markers(fill_value, "the array's fill value")
    return tuple(marker for marker in markers if stored.itemsize > 1 and not 0 <= marker.number <= 255)


def _declared_fills(attributes: Attributes, stored: DType) -> tuple[Marker, ...]:
    markers: tuple[Marker, ...] = ()
    for key in filter(_gives_a_fill, attributes):
        value = attributes[key]
        markers += fill_markers(value, f"the array's {key}")
        if stored == DOUBLE and np.asarray(value).dtype == SINGLE:  # 1e20 is another number in each precision
            markers += fill_markers(np.asarray(value).astype(str), f"the array's {key}")
    return markers


def _packing(attributes: Attributes, stored: DType) -> Packing | None:
    if not any(key in attributes for key in PACKING_ATTRIBUTES):
        return None
    numbers = []
    for key, unset in (("scale_factor", 1.0), ("add_offset", 0.0)):
        number, *others = set(_numbers(attributes.get(key, unset))) or [math.nan]
        if others or not math.isfinite(number) or (unset and not number):
            raise InputError(
                f"The array's {key} is {attributes[key]}, and its values cannot be unpacked with that. Make it one "
                "number, or save the values themselves as an .npy file."
            )
        numbers.append(float(number))
    packing = Packing(numbers[0], numbers[1], _meant_type(attributes, stored))
    return None if packing == Packing() else packing


def _meant_type(attributes: Attributes, stored: DType) -> DType | None:
    said = str(attributes.get("_Unsigned")).lower()
    kind = "u" if "true" in said else "i" if "false" in said else stored.kind
    return np.dtype(f"{kind}{stored.itemsize}") if stored.kind in "iu" and kind != stored.kind else None


def _range_markers(attributes: Attributes, stored: DType, packing: Packing | None) -> tuple[Marker, ...]:
    both, least, most = (_numbers(attributes.get(key)) for key in RANGE_ATTRIBUTES)
    limits = both if len(both) == 2 else [min(least, default=-math.inf), max(most, default=math.inf)]
    are_floats = any(isinstance(limit, float) for limit in both + least + most)
    if packing and packing.meant is not None and packing.meant.kind == "u" and not are_floats:
        limits = [limit + 256**stored.itemsize * (limit < 0) for limit in limits]
    low, high = limits
    if low > high:  # unsigned limits that were stored as signed ones, with nothing to say so
        return ()
    reason = f"is outside the array's valid range, {low:.10g} to {high:.10g}"
    if packing and stored.kind in "iu" and are_floats:
        # The limits of packed integers are meant to be integers too. Floats are in the unpacked units.
        low, high = sorted(float(np.rint((limit - packing.offset) / packing.scale)) for limit in limits)
    sides = ((np.less, low), (np.greater, high))
    return tuple(Marker(compare, limit, reason) for compare, limit in sides if math.isfinite(limit))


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


def with_coordinates(source: Source, dimensions: Sequence[tuple[str | None, Any]]) -> Source:
    """Label an array's axes as xarray would. Each has a name and a stored array, either of which may be None."""
    shape = (source.n_rows, *source.sample_shape)
    if not any(name for name, _ in dimensions) or len(dimensions) != len(shape):
        return source
    axes = []
    for number, ((name, stored), length) in enumerate(zip(dimensions, shape, strict=True)):
        values = None
        attributes = {}
        if getattr(stored, "shape", None) == (length,):
            values = stored[...]
            attributes = meaningful(stored.attrs)
        axes.append(partial(_labelled_axis, name or f"dim_{number}", values, attributes))
    feature_axes = tuple(axis() for axis in axes[1:]) if any(name for name, _ in dimensions[1:]) else None
    return source.amend(row_axis=axes[0], feature_axes=feature_axes)


def _labelled_axis(name: str, values: Array | None, attributes: Attributes) -> LabelledAxis:
    if values is None:
        return LabelledAxis((name,), None)
    if packing := _packing(attributes, values.dtype):
        values = packing(values)
    if " since " in (units := str(as_text(attributes.get("units")))):
        values = _times(values, units, str(as_text(attributes.get("calendar", "standard"))))
    elif values.dtype.kind in "SO":
        values = list(map(as_text, values))
    return labelled_axis((name,), values)


def _times(values: Array, units: str, calendar: str) -> list[Any]:
    """Turn CF's counts of a unit from an origin, as in "days since 2020-01-01", into times."""
    unit, _, origin = units.partition(" since ")
    if calendar.lower() in ("standard", "gregorian", "proleptic_gregorian"):
        with suppress(ValueError, TypeError, OverflowError):
            return [datetime.fromisoformat(origin) + timedelta(**{unit: value}) for value in values.tolist()]
    # These match only times that are stored in the same way.
    return [f"{value:.15g} {units}" for value in values.tolist()]


def as_text(value: Any) -> Any:
    """Decode bytes, in which HDF5 may hold a text, and leave any other value as it is."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
