"""The .npz archives of models and checkpoints: writing them, and reading them without trusting what they declare."""

import errno
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from gpu_pca.arrays import Array, spans, to_host
from gpu_pca.io.fetch.stores import StoreError
from gpu_pca.io.fetch.urls import Location
from gpu_pca.sizes import MIB, format_size

# We store arrays as they are. A copy that was compressed later may unpack to this, or to that multiple of its size.
_UNPACKED_BYTES, _UNPACKED_RATIO = 32 * MIB, 20
_SLAB_BYTES = 4 * MIB


class DamagedError(Exception):
    """Says what is wrong with an archive's contents."""


@contextmanager
def as_damage() -> Iterator[None]:
    """Report a failure to take a file apart as damage. zipfile, zlib, json and NumPy share no exception class."""
    try:
        yield
    except (DamagedError, MemoryError, StoreError):
        raise
    except KeyError as error:
        raise DamagedError(f"it has no {error}") from error
    except Exception as error:
        # A damaged offset gives EINVAL. Other codes are the disk's or the network's, and the file may be whole.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedError(str(error)[:200] or type(error).__name__) from error


def add_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Write an array in slabs, so that it is never copied whole, even from a GPU."""
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    array = array if array.ndim else array[None]
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for rows in spans(len(array), _SLAB_BYTES * len(array) // array.nbytes) if array.size else []:
            member.write(np.ascontiguousarray(to_host(array[rows])).reshape(-1).view(np.uint8).data)


def read_arrays(path: Location, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Array]:
    """Each `wanted` member, checked against its CRC. The memory taken is bounded by the file's size."""
    most = max(_UNPACKED_BYTES, _UNPACKED_RATIO * path.stat().st_size)
    with path.open("rb") as file, as_damage(), zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if wanted(member.filename)]
        if (unpacked := sum(member.file_size for member in members)) > most:
            raise DamagedError(f"it claims to unpack to {format_size(unpacked)}")
        return {member.filename.removesuffix(".npy"): _read_member(archive, member) for member in members}


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    # zipfile unpacks other methods without a bound.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DamagedError(f"{member.filename} is compressed by a method that NumPy does not use")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if not dtype.itemsize or stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise DamagedError(f"{member.filename} does not hold the {dtype} array of shape {shape} that it declares")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def typed_fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a dataclass's fields that were stored, each checked against its annotation."""
    return {name: typed(stored[name], hint, name) for name, hint in get_type_hints(kind).items() if name in stored}


def typed(value: Any, annotation: Any, name: str) -> Any:
    """A value from JSON as the annotation has it, with tuples for lists where it asks for them."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType) and NoneType in parts:
        return None if value is None else typed(value, parts[0], name)
    if origin is dict and isinstance(value, dict):
        return {key: typed(item, parts[1], name) for key, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        parts = parts[:1] * len(value) if origin is list or ... in parts else parts
        if len(parts) == len(value):
            return origin(typed(item, part, name) for item, part in zip(value, parts, strict=True))
    if annotation is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if annotation is Any or (annotation in (bool, int, str) and type(value) is annotation):
        return value
    raise DamagedError(f"its {name} cannot be {ascii(value)[:60]}")
