"""Arrays that the caller holds, of whichever library. No library is imported that the caller has not."""

import re
import sys
from collections import UserList, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, is_instance, is_on_gpu, is_sparse, to_host
from gpu_pca.errors import InputError, require
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays import anndata
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.encoding import (
    PACKING_ATTRIBUTES,
    RANGE_ATTRIBUTES,
    Encoding,
    converted,
    joint_encoding,
    netcdf_fills,
    storage_fills,
    widened,
    with_encoding,
)
from gpu_pca.io.arrays.hdf5 import from_h5py, hdf5_encoding, open_hdf5
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.io.arrays.raw import RawSource
from gpu_pca.io.arrays.sparse import SparseSource
from gpu_pca.io.arrays.zarr import from_zarr, zarr_encoding
from gpu_pca.io.layout import layout_on_disk
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Source
from gpu_pca.io.tables import is_frame, open_frame
from gpu_pca.io.transforms import Window, with_labels

# DLPack's device types.
_HOST, _CUDA = (1, 3), (2, 13)
_SEQUENCES = (list, tuple, deque, UserList)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
# Dask has no public way to ask what a graph reads or does, so tests pin these names of its layers.
# It puts an array that it wraps in a layer of this prefix, beside the layer that cuts it into chunks.
_WRAPPED = "original-"
# Dask's names for the operations that move values without changing them.
_MOVES = re.compile(r"(getitem|rechunk|reshape|transpose|concatenate|stack|astype)-")
# Those for arithmetic, which cannot tell a mark of a missing value from a number.
_ARITHMETIC = re.compile(r"(add|sub|mul|truediv|pow|neg|abs|_?sqrt|log(1p|2|10)?|exp|sum|var|mean(_\w+)?)-")
_AS_COMPUTED = "If the computation sees to that itself, pass dask.optimize(array)[0], which is taken as it is."


def is_container(data: object) -> bool:
    return is_instance(data, "h5py", "Group") or is_instance(data, "zarr", "Group")


def open_object(data: Any, dataset: str | None) -> Source:
    if is_instance(data, "h5py", "Dataset") or is_instance(data, "h5py", "Group"):
        return from_h5py(data, dataset)
    if is_instance(data, "zarr", "Array") or is_instance(data, "zarr", "Group"):
        return from_zarr(data, dataset)
    if is_instance(data, "anndata", "AnnData"):
        return _open_anndata(data, dataset)
    source = _open_values(data.data if is_xarray(data) else data)
    return with_encoding(source, encoding_of(data)).add_notes(*_unchecked_notes(data))


def _open_values(data: Any) -> Source:
    if is_sparse(data):
        return SparseSource(data)
    if is_instance(data, "dask.array", "Array"):
        from gpu_pca.io.arrays.dask import DaskSource

        return DaskSource(data.astype(SINGLE) if data.dtype.name == "bfloat16" else data)
    if (bits := _bits_of(data)) is not None:
        return converted(_open_values(bits), SINGLE, widened)
    array = as_array(data)
    if isinstance(array, np.ndarray) and not np.ma.is_masked(array) and (layout := layout_on_disk(array)):
        # Writing through a map need not change the file's time.
        return RawSource(layout).amend(identifiable=not array.flags.writeable, is_borrowed=True)
    if array.dtype.kind == "O":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise NotNumbersError(f"The array holds more than numbers: {error}. Remove or encode those.") from error
    return ArraySource(array)


def _open_anndata(data: Any, dataset: str | None) -> Source:
    """Open X, or the matrix that `dataset` names, under the names of its observations and variables."""
    name = "the AnnData"
    held = {f"{group}/{key}": one for group in anndata.ALIGNED for key, one in getattr(data, group).items() if key}
    shapes = {key: one.shape for key, one in held.items()}
    shapes |= {"X": data.shape} if data.isbacked or data.X is not None else {}
    shapes |= {"raw/X": data.raw.shape} if data.raw is not None else {}
    wanted = dataset or ("X" if "X" in shapes else None)
    key = choose({key: (shape, DOUBLE) for key, shape in shapes.items()}, wanted, name)
    owner = data.raw if key == "raw/X" else data
    if key in held or not data.isbacked:
        matrix = owner.X if key in ("X", "raw/X") else held[key]
        source = open_frame(matrix, ReadOptions()) if is_frame(matrix) else open_object(matrix, None)
    elif data.is_view:
        raise InputError(
            f"{name} is a view of a backed one, which can only be read whole. Pass its to_memory(), or write it to a "
            "file of its own with copy(filename=...) and pass that."
        )
    else:
        source = open_hdf5(Path(data.filename).absolute(), name, key)
    source.amend(name=f"{name}'s {key}")
    if not key.startswith("obs"):
        source.amend(feature_names=tuple(map(str, owner.var_names)))
    columns = {data.obs_names.name or "row": data.obs_names.to_numpy()}
    columns |= {str(title): one.array for title, one in data.obs.items() if one.dtype.name == "category"}
    return with_labels(source, tuple(columns), _row_texts, per_row=columns)


def _row_texts(window: Window) -> dict[str, Sequence[str]]:
    # A missing category is NaN, which differs from itself.
    return {title: [str(one) if one == one else "" for one in values] for title, values in window.per_row.items()}


def unpacked_series(data: Any) -> Any:
    """Turn a series of vectors into a frame with one list column, and one of matrices into a list."""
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
    """Return a NumPy or CuPy array, with any mask."""
    if (bits := _bits_of(data)) is not None:
        return widened(as_array(bits))
    if isinstance(data, np.ndarray) or is_on_gpu(data):
        return data
    if is_instance(data, "netCDF4", "Variable"):
        return _netcdf4_values(data)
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
        array = np.asanyarray(values_of(data) if isinstance(data, _SEQUENCES) else data)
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


def values_of(item: Any) -> Any:
    """Unpack a sample, or a list of them, and mask what is missing. NumPy would drop their masks and attributes."""
    if type(item) is np.ndarray:
        return item
    if isinstance(item, _SEQUENCES):
        if all(issubclass(kind, np.ScalarType) for kind in set(map(type, item))):
            return item
        parts = [to_host(as_array(one)) if is_instance(one, "torch", "Tensor") else values_of(one) for one in item]
        return np.ma.stack(parts) if any(map(np.ma.is_masked, parts)) else parts
    encoding = encoding_of(item)
    item = item.compute() if is_instance(item, "dask.array", "Array") else item
    if not encoding.markers and not encoding.unpacks:
        return item
    stored = as_array(item)
    return np.ma.masked_array(encoding.values(stored), encoding.mask(stored))


def _share(data: Any) -> Array | None:
    """View another library's memory as a NumPy or CuPy array, with no copy."""
    if is_instance(data, "torch", "Tensor"):
        data = data.detach()  # a tensor that records gradients refuses to be exported
    try:
        if hasattr(data, "__dlpack_device__"):
            kind, number = data.__dlpack_device__()
            if kind in _HOST:
                return np.from_dlpack(data)
            if kind not in _CUDA:
                raise BufferError("it is neither in host memory nor on a CUDA device")
            cupy = _cupy()
            with on_gpu(number):  # CuPy selects that card and then the one before, which would start card 0
                return cupy.from_dlpack(data)
        if not hasattr(data, "__cuda_array_interface__"):
            return None
        cupy = _cupy()
        number = cupy.cuda.runtime.pointerGetAttributes(data.__cuda_array_interface__["data"][0]).device
        with on_gpu(number if number >= 0 else None):  # or CuPy would copy it to the current card
            return cupy.asarray(data)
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


def _bits_of(data: Any) -> Any:
    """View a bfloat16 tensor or array as 16-bit integers. Returns None for anything else."""
    if not str(getattr(data, "dtype", "")).endswith("bfloat16"):
        return None
    if is_instance(data, "torch", "Tensor"):
        return data.detach().view(sys.modules["torch"].int16)
    return data.view(np.int16)


def encoding_of(data: Any) -> Encoding:
    """Read what an object says of its stored numbers, in the way of its own library."""
    if is_instance(data, "h5py", "Dataset"):
        return hdf5_encoding(data)
    if is_instance(data, "zarr", "Array"):
        return zarr_encoding(data)
    if is_instance(data, "dask.array", "Array"):
        return joint_encoding(_stored_encodings(data), "The Dask array") if _only_has(data, _MOVES) else Encoding()
    if is_xarray(data):
        own = _xarray_encoding(data)
        inner = encoding_of(data.data)
        return own if own.packing else replace(inner, markers=own.markers + inner.markers)
    if is_instance(data, "netCDF4", "Variable"):
        return replace(_netcdf_encoding(vars(data), data.dtype), unpacked_from=data.dtype if data.scale else None)
    if is_instance(data, "h5netcdf.core", "BaseVariable"):
        return _netcdf_encoding(data.attrs, data.dtype)
    return Encoding()


def is_xarray(data: object) -> bool:
    return is_instance(data, "xarray", "DataArray") or is_instance(data, "xarray", "Variable")


def _netcdf4_values(variable: Any) -> Array:
    """Read a variable. netCDF4 masks 255 among bytes as a default fill, and netCDF's own rules do not."""
    values = variable[...]
    if np.dtype(variable.dtype).itemsize == 1 and not encoding_of(variable).markers:
        return np.ma.getdata(values)
    return values


def _unchecked_notes(data: Any) -> tuple[str, ...]:
    """Say what is not applied because the caller has computed with the array. Refuse a result that this spoils."""
    if is_xarray(data) and not data.encoding and any(key in data.attrs for key in RANGE_ATTRIBUTES):
        return (
            "The array's valid range is not applied, because it was not read straight from a file and arithmetic "
            "leaves such attributes out of date. To apply it, use the array's `where` method.",
        )
    array = data.data if is_xarray(data) and not data.encoding else data
    if not is_instance(array, "dask.array", "Array") or _only_has(array, _MOVES):
        return ()
    stored = [(one, encoding_of(one)) for one in _stored_arrays(array).values()]
    if any(encoding.unpacks for _, encoding in stored):
        raise InputError(
            "The Dask array is computed from packed numbers (they have a scale_factor, add_offset or _Unsigned), and "
            f"not from their values. Open the file with xarray, which unpacks them, and use that. {_AS_COMPUTED}"
        )
    marked = [(one, encoding.markers[0]) for one, encoding in stored if encoding.markers and not encoding.packing]
    if marked and not _only_has(array, _MOVES, _ARITHMETIC):
        return (
            f"The Dask array is computed from one in which a value is missing if it {marked[0][1].reason}. The "
            "result is not checked for such values, so make sure that the computation fills them in or omits them.",
        )
    for one, marker in marked:
        lazy = sys.modules["dask.array"].from_array(one, "4MiB", name=False, lock=True, meta=np.ndarray)
        if lazy.map_blocks(encoding_of(one).mask, dtype=bool).any().compute(scheduler="synchronous"):
            raise InputError(
                f"The Dask array is computed from one with missing values: a value is missing if it {marker.reason}. "
                f"Open the file with xarray, which reads them as NaN, or fill them in first. {_AS_COMPUTED}"
            )
    return ()


def _netcdf_encoding(attributes: Any, stored: Any) -> Encoding:
    return Encoding.declared(attributes, np.dtype(stored), netcdf_fills(attributes, np.dtype(stored)))


def _xarray_encoding(data: Any) -> Encoding:
    """Combine `attrs` with `encoding`, into which xarray moves what it has applied, and which arithmetic drops.

    It applies neither valid ranges nor netCDF's default fill.
    """
    if is_instance(data.data, "dask.array", "Array") and Encoding.declared(data.attrs, data.dtype).unpacks:
        layers = data.data.__dask_graph__().layers
        if any(str(name).startswith("concatenate-") for name in layers):
            raise InputError(
                "The xarray joins arrays that are still packed, and has kept only the first one's scale_factor and "
                "add_offset. Open the files with mask_and_scale=True, or pass their paths."
            )
    if not data.encoding:
        attributes = {key: value for key, value in data.attrs.items() if key not in RANGE_ATTRIBUTES}
        # No measurement equals the default fill of floats. Looking for it on a GPU would copy every row back.
        has_fill = data.dtype.kind == "f" and not is_on_gpu(_example_of(data.data))
        encoding = Encoding.declared(attributes, data.dtype, netcdf_fills({}, data.dtype) if has_fill else ())
        if encoding.packing and data.dtype.kind == "f":
            raise InputError(
                "The array has a scale_factor or add_offset, but holds floats that were not read straight from a file, "
                "so it may be unpacked already. If it is, pass its drop_attrs(); if not, use xarray.decode_cf."
            )
        return encoding
    stored = np.dtype(data.encoding.get("dtype", data.dtype))
    applied = {key: data.encoding[key] for key in PACKING_ATTRIBUTES if key in data.encoding}
    fills = netcdf_fills({**data.encoding, **data.attrs}, stored)
    if "compressors" in data.encoding:  # from zarr
        fills = storage_fills(data.encoding.get("fill_value"), stored)
    encoding = Encoding.declared({**data.attrs, **applied}, stored, fills)
    return replace(encoding, unpacked_from=stored) if applied else encoding


def _example_of(values: Any) -> Any:
    is_lazy = is_instance(values, "dask.array", "Array")
    return sys.modules["dask.array.utils"].meta_from_array(values) if is_lazy else values


def _stored_encodings(array: Any) -> list[Encoding]:
    """List those of the arrays that a Dask graph reads, but for any that their own library decodes."""
    found = map(encoding_of, _stored_arrays(array).values())
    return [Encoding() if one.packing and not one.unpacks else one for one in found]


def _only_has(array: Any, *operations: re.Pattern[str]) -> bool:
    """Tell whether a Dask graph does nothing but these operations to the arrays that it reads."""
    reads = _stored_arrays(array)
    others = (str(key) for key in array.__dask_graph__().layers if key not in reads)
    return all(key.startswith(_WRAPPED) or any(one.match(key) for one in operations) for key in others)


def _stored_arrays(array: Any) -> dict[str, Any]:
    """Find the arrays that a graph reads, by the name of the layer that cuts each into chunks."""
    layers = array.__dask_graph__().layers
    stored = {}
    for key, layer in layers.items():
        if (wrapped := f"{_WRAPPED}{key}") in layers:
            stored[key] = layers[wrapped][wrapped]
        elif any(is_instance(one, "dask.layers", "ArraySliceDep") for one in getattr(layer, "io_deps", {}).values()):
            stored[key] = layer.indices[0][0]  # with inline_array=True, it is the layer's first argument
    return stored
