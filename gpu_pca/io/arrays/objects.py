"""Arrays that the caller holds, of whichever library. No library is imported that the caller has not."""

import sys
from collections import UserList, deque
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np

from gpu_pca.arrays import SINGLE, Array, is_instance, is_on_gpu, is_sparse, to_host
from gpu_pca.errors import InputError, require
from gpu_pca.io.arrays.encoding import (
    RANGE_ATTRIBUTES,
    Marker,
    MissingValues,
    checked_for_missing,
    converted,
    declared_markers,
    netcdf_markers,
    packing_of,
    storage_markers,
    widened,
)
from gpu_pca.io.arrays.memory import ArraySource, MaskedSource
from gpu_pca.io.arrays.raw import RawSource, layout_on_disk
from gpu_pca.io.source import Source
from gpu_pca.io.tables import is_frame

# DLPack's device types.
_HOST, _CUDA = (1, 3), (2, 13)
_SEQUENCES = (list, tuple, deque, UserList)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
# Dask puts an array that it wraps in a layer of this prefix, beside the layer that cuts it into chunks.
_WRAPPED = "original-"
# Dask's names for the operations that move values without changing them.
_MOVES = ("getitem-", "rechunk-", "reshape-", "transpose-", "concatenate-", "stack-", "astype-")


def is_container(data: object) -> bool:
    return is_instance(data, "h5py", "Group") or is_instance(data, "zarr", "Group")


def open_object(data: Any, dataset: str | None, gaps: bool = False) -> Source:
    if is_instance(data, "h5py", "Dataset") or is_instance(data, "h5py", "Group"):
        from gpu_pca.io.arrays.hdf5 import from_h5py

        return from_h5py(data, dataset)
    if is_instance(data, "zarr", "Array") or is_instance(data, "zarr", "Group"):
        from gpu_pca.io.arrays.zarr import from_zarr

        return from_zarr(data, dataset)
    missing = missing_values_of(data)
    values = data.data if is_xarray(data) else data
    if values is not data:
        missing = replace(missing, markers=missing.markers + missing_values_of(values).markers)
    source = _open_values(values, replace(missing, allowed=gaps))
    source.add_notes(*unchecked_notes(data))
    return source


def _open_values(data: Any, missing: MissingValues) -> Source:
    if is_sparse(data):
        from gpu_pca.io.arrays.sparse import SparseSource

        return SparseSource(data)
    if is_instance(data, "dask.array", "Array"):
        from gpu_pca.io.arrays.dask import DaskSource

        return DaskSource(data.astype(SINGLE) if data.dtype.name == "bfloat16" else data, missing)
    if (bits := bits_of(data)) is not None:
        return converted(_open_values(bits, missing), SINGLE, widened)
    array = as_array(_with_nan(data) if missing.allowed and isinstance(data, _SEQUENCES) else data)
    if missing.allowed and np.ma.is_masked(array):
        return checked_for_missing(MaskedSource(array), missing)
    if isinstance(array, np.ndarray) and not np.ma.is_masked(array) and (layout := layout_on_disk(array)):
        source = RawSource(layout)
        # Writing through a map need not change the file's time.
        source.amend(identifiable=not array.flags.writeable)
        return checked_for_missing(source, missing)
    if array.dtype.kind == "O":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise NotNumbersError(f"The array holds more than numbers: {error}. Remove or encode those.") from error
    return checked_for_missing(ArraySource(array), missing)


def unpacked_series(data: Any) -> Any:
    """A series of vectors as a frame with one list column, and one of matrices as a list."""
    if is_instance(data, "polars", "Series") and data.dtype.is_nested():
        return data.to_frame(data.name or "vector")
    if is_instance(data, "pandas", "Series") and data.dtype.kind == "O":
        first = next((item for item in data if not is_scalar(item)), None)
        if isinstance(first, np.ndarray | list | tuple):
            return data.to_frame("vector") if np.ndim(first) == 1 else list(map(np.asanyarray, data))
        if is_array(first):
            return list(data)
    if (is_instance(data, "pyarrow", "Array") or is_instance(data, "pyarrow", "ChunkedArray")) and data.type.num_fields:
        return sys.modules["pyarrow"].table({"vector": data})
    return data


def as_array(data: Any) -> Array:
    """A NumPy or CuPy array, with any mask."""
    if (bits := bits_of(data)) is not None:
        return widened(as_array(bits))
    if isinstance(data, np.ndarray) or is_on_gpu(data):
        return data
    if is_instance(data, "netCDF4", "Variable"):
        return netcdf4_values(data)
    if is_instance(data, "netCDF4", "Dataset") or is_instance(data, "h5netcdf", "Group"):
        raise InputError(f"Pass the netCDF file's path, or one of its variables: {', '.join(data.variables)}.")
    if is_instance(data, "xarray", "Dataset"):
        names = ", ".join(map(str, data.data_vars))
        raise NotNumbersError(f"An xarray Dataset is not one array. Pass one of its variables: {names}.")
    if (shared := _share(data)) is not None:
        return shared
    if data is None or isinstance(data, Iterator | Mapping | Set | bytes):
        raise _not_data(data)
    try:
        if isinstance(data, _SEQUENCES):
            data = [_checked_row(row, number) for number, row in enumerate(data)]
        array = np.asanyarray(data)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"The input is not a rectangular array ({error}). Give rows of one length. If it is a list of batches, "
            "pass iter(batches); if of tokens or images of several sizes, give --feature-axis -1 or --patches."
        ) from error
    if array.dtype.kind == "O" and array.size and not is_array(data):
        if not array.ndim:
            raise _not_data(data)
        if not is_scalar(array.flat[0]):
            raise NotNumbersError(
                f"The {type_name(data)} holds items of type {type_name(array.flat[0])}, and not numbers. Pass rows of "
                "numbers, or a data frame."
            )
    return array


def _not_data(data: object) -> InputError:
    remedy = "Pass one of its values." if isinstance(data, Mapping) else "Convert it to one of these."
    return NotNumbersError(
        f"Expected an array, a data frame, a path, a data set or an iterable of batches, got {type_name(data)}. "
        + remedy
    )


def _with_nan(item: Any) -> Any:
    """An item of a list, with NaN for what its mask or its attributes mark."""
    if isinstance(item, _SEQUENCES):
        return list(map(_with_nan, item))
    if type(item) is np.ndarray or isinstance(item, np.ScalarType):
        return item
    missing = missing_values_of(item)
    item = item.compute() if is_instance(item, "dask.array", "Array") else item
    return missing.as_nan(as_array(item)) if missing.markers or np.ma.is_masked(item) else item


def _checked_row(row: Any, number: int, first_column: int = 0) -> Any:
    """An item of a list, whose mask and attributes NumPy would drop."""
    if type(row) is np.ndarray:
        return row
    if is_instance(row, "torch", "Tensor"):
        return to_host(as_array(row))
    if isinstance(row, _SEQUENCES):
        if all(issubclass(kind, np.ScalarType) for kind in set(map(type, row))):
            return row
        return [_checked_row(part, number, first_column + at * np.size(part)) for at, part in enumerate(row)]
    missing = missing_values_of(row)
    if is_instance(row, "dask.array", "Array"):
        row = row.compute()
    if missing.markers or np.ma.is_masked(row):
        row = as_array(row)
        missing.check(row.reshape(1, -1), "the list", number, first_column)
    return row


def _share(data: Any) -> Array | None:
    """Another library's memory as a NumPy or CuPy array, with no copy."""
    if is_instance(data, "torch", "Tensor"):
        data = data.detach()  # a tensor that records gradients refuses to be exported
    try:
        if hasattr(data, "__dlpack_device__"):
            device = data.__dlpack_device__()[0]
            if device not in _HOST + _CUDA:
                raise BufferError("it is neither in host memory nor on a CUDA device")
            return (np if device in _HOST else _cupy()).from_dlpack(data)
        return _cupy().asarray(data) if hasattr(data, "__cuda_array_interface__") else None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        held = f" of {data.dtype}" if hasattr(data, "dtype") else ""
        raise InputError(
            f"The {type(data).__name__}{held} cannot be shared with NumPy or CuPy ({error}). Pass a dense array of "
            "float32, on the CPU or a CUDA device."
        ) from error


def _cupy() -> Any:
    return require("cupy", "cuda12", "Reading an array on a GPU")


class NotNumbersError(InputError, TypeError):
    """Callers of scikit-learn expect a TypeError for objects that are not numbers."""


def type_name(value: object) -> str:
    library = type(value).__module__.partition(".")[0]
    return type(value).__name__ if library in ("builtins", "__main__") else f"{library}'s {type(value).__name__}"


def is_array(value: object) -> bool:
    return is_sparse(value) or is_frame(value) or any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)


def is_scalar(value: object) -> bool:
    return isinstance(value, Number | str | bytes) or value is None or getattr(value, "ndim", None) == 0


def bits_of(data: Any) -> Any:
    """A bfloat16 tensor or array as 16-bit integers, in the same memory. None for anything else."""
    if not str(getattr(data, "dtype", "")).endswith("bfloat16"):
        return None
    if is_instance(data, "torch", "Tensor"):
        return data.detach().view(sys.modules["torch"].int16)
    return data.view(np.int16)


def missing_values_of(data: Any) -> MissingValues:
    if is_instance(data, "h5py", "Dataset"):
        from gpu_pca.io.arrays.hdf5 import hdf5_markers

        return MissingValues(hdf5_markers(data))
    if is_instance(data, "zarr", "Array"):
        from gpu_pca.io.arrays.zarr import zarr_markers

        return MissingValues(zarr_markers(data))
    if is_instance(data, "dask.array", "Array"):
        return MissingValues(_stored_markers(data) if _only_moves(data) else ())
    if is_xarray(data):
        return _of_xarray(data)
    if is_instance(data, "netCDF4", "Variable"):
        return _of_netcdf(vars(data), data.dtype, unpacked=data.scale)
    if is_instance(data, "h5netcdf.core", "BaseVariable"):
        return _of_netcdf(data.attrs, data.dtype, unpacked=False)
    return MissingValues()


def is_xarray(data: object) -> bool:
    return is_instance(data, "xarray", "DataArray") or is_instance(data, "xarray", "Variable")


def netcdf4_values(variable: Any) -> Array:
    """netCDF4 masks 255 among bytes as a default fill. netCDF's own rules do not, nor does reading by path."""
    values = variable[...]
    if np.dtype(variable.dtype).itemsize == 1 and not missing_values_of(variable).markers:
        return np.ma.getdata(values)
    return values


def unchecked_notes(data: Any) -> tuple[str, ...]:
    """Where the caller has computed with an array, what it declared may no longer hold."""
    if is_xarray(data) and not data.encoding and any(key in data.attrs for key in RANGE_ATTRIBUTES):
        return (
            "The array's valid range is not applied, because it was not read straight from a file and arithmetic "
            "leaves such attributes out of date. To apply it, use the array's `where` method.",
        )
    if is_instance(data, "dask.array", "Array") and not _only_moves(data) and (markers := _stored_markers(data)):
        return (
            f"The Dask array is computed from one in which a value is missing if it {markers[0].reason}. The result "
            "is not checked for such values, so make sure that the computation fills them in or leaves them out.",
        )
    return ()


def _of_netcdf(attributes: Any, stored: Any, unpacked: bool) -> MissingValues:
    stored = np.dtype(stored)
    markers = declared_markers(attributes, stored) + netcdf_markers(attributes, stored)
    return MissingValues(markers, packing_of(attributes) if unpacked else None)


def _of_xarray(data: Any) -> MissingValues:
    """xarray moves the attributes that it has applied into `encoding`, which arithmetic drops.

    It applies neither valid ranges nor netCDF's default fill.
    """
    if not data.encoding:
        attributes = {key: value for key, value in data.attrs.items() if key not in RANGE_ATTRIBUTES}
        markers = declared_markers(attributes, data.dtype)
        # No measurement equals the default fill of floats. Looking for it on a GPU would copy every row back.
        if data.dtype.kind == "f" and not is_on_gpu(getattr(data.data, "_meta", data.data)):
            markers += netcdf_markers({}, data.dtype)
        return MissingValues(markers)
    stored = np.dtype(data.encoding.get("dtype", data.dtype))
    packing = {key: data.encoding[key] for key in ("scale_factor", "add_offset") if key in data.encoding}
    markers = declared_markers({**data.attrs, **packing}, stored)
    if "compressors" in data.encoding:  # from zarr
        markers += storage_markers(data.encoding.get("fill_value"), stored)
    else:
        markers += netcdf_markers({**data.encoding, **data.attrs}, stored)
    return MissingValues(markers, packing_of(packing) if stored.kind in "iu" else None)


def _stored_markers(array: Any) -> tuple[Marker, ...]:
    """Those of the stored arrays that a Dask graph reads."""
    found = map(missing_values_of, _stored_arrays(array).values())
    return tuple(marker for one in found if not one.unpacked_by for marker in one.markers)


def _only_moves(array: Any) -> bool:
    """Whether a Dask graph leaves the stored values as they are. If it computes, it may have filled them in."""
    reads = _stored_arrays(array)
    return all(key in reads or str(key).startswith((_WRAPPED, *_MOVES)) for key in array.__dask_graph__().layers)


def _stored_arrays(array: Any) -> dict[str, Any]:
    """By the name of the layer that cuts each into chunks."""
    layers, stored = array.__dask_graph__().layers, {}
    for key, layer in layers.items():
        if (wrapped := f"{_WRAPPED}{key}") in layers:
            stored[key] = layers[wrapped][wrapped]
        elif any(is_instance(one, "dask.layers", "ArraySliceDep") for one in getattr(layer, "io_deps", {}).values()):
            stored[key] = layer.indices[0][0]  # with inline_array=True, it is the layer's first argument
    return stored
