"""safetensors and PyTorch files. Only the place of a tensor is looked up; its values are read as an .npy file's are.

Both libraries would load the whole file, or map it, and mapped pages count towards the memory limit.
"""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from gpu_pca.arrays import SINGLE, DType
from gpu_pca.errors import InputError, require
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.encoding import converted, widened
from gpu_pca.io.arrays.raw import open_layout
from gpu_pca.io.fetch.streams import open_zip_member, reading, zip_members, zip_offset
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout, possible_shape
from gpu_pca.io.source import Source, checked_shape

# safetensors' own limit for its header. It is also the limit for the pickle that describes a PyTorch file.
MAX_HEADER_BYTES = 100_000_000
_MOST_NESTED = 8
# Named here, since a host program can add types to NumPy's own list, as JAX and TensorFlow do.
_NUMPY_TYPE = re.compile(r"bool|float(16|32|64)|u?int(8|16|32|64)|complex(64|128)")
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def open_safetensors(path: Location, name: str, dataset: str | None) -> Source:
    """Open a tensor of a file that is the length of a JSON header, that header, and the values."""
    with reading(name), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        if len(header := file.read(length)) < max(1, length):
            raise ValueError("it ends within its header")
        tensors = {key: one for key, one in json.loads(header).items() if key != "__metadata__"}
        kinds = {key: _SAFETENSORS_TYPES.get(one["dtype"], one["dtype"]) for key, one in tensors.items()}
        key = _choose({key: (one["shape"], kinds[key]) for key, one in tensors.items()}, dataset, name)
        name = f"{name}:{key}"
        start, stop = tensors[key]["data_offsets"]
        shape = possible_shape(tuple(tensors[key]["shape"]))
        dtype = _stored_dtype(kinds[key], name)
        if start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its header gives {key} the shape {shape} and {stop - start:,} bytes")
        return _open_tensor(Layout(path, 8 + length + start, shape, dtype), kinds[key], name)


def open_torch(path: Location, name: str, dataset: str | None) -> Source:
    torch = require("torch", "torch", f"Reading {name}")
    if torch.__version__ < "2.10":  # its versions compare as versions
        raise InputError(f"Before PyTorch 2.10, a file such as {name} can run code as it is loaded. Upgrade torch.")
    with reading(name), path.open("rb") as file:
        sizes = _storage_sizes(file, path, name)
        tensors = dict(_tensors_in(torch, _load_without_values(torch, file, name), ()))
        kinds = {key: str(one.dtype).removeprefix("torch.") for key, one in tensors.items()}
        key = _choose({key: (one.shape, kinds[key]) for key, one in tensors.items()}, dataset, name)
        tensor = tensors[key]
        name = name if key == "tensor" else f"{name}:{key}"
        if tensor.layout != torch.strided or tensor.is_neg():
            raise InputError(f"{name} is sparse or a negated view. Save tensor.to_dense().clone(), or SciPy's .npz.")
        dtype = _stored_dtype(kinds[key], name)
        # PyTorch has no public name for this. If it goes, every test of these files fails.
        start = tensor.untyped_storage()._checkpoint_offset
        strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
        offset = start + tensor.storage_offset() * dtype.itemsize
        layout = Layout(path, offset, possible_shape(tuple(tensor.shape)), dtype, strides)
        # PyTorch works out where it would have put the values, which another zip program may have moved.
        if layout.end > start + sizes.get(start, 0):
            raise _not_as_saved(name, "does not have its values where torch.save puts them")
        if math.prod(layout.shape) * dtype.itemsize > sizes.get(start, 0):
            raise InputError(f"{name} is an expanded view, with more values than it stores. Save tensor.contiguous().")
        return _open_tensor(layout, kinds[key], name)


def _storage_sizes(file: IO[bytes], path: Location, name: str) -> dict[int, int]:
    """Return the size of each run of values that lies uncompressed in the zip file, by its offset."""
    if file.read(1) == pickle.PROTO:
        raise _not_as_saved(name, "is a plain pickle, or in the format of PyTorch before 1.6")
    members = zip_members(path, name)
    for member in members:
        if "/data/" not in member.filename and member.file_size > MAX_HEADER_BYTES:
            raise InputError(
                f"{name} has {member.file_size:,} bytes of Python objects, and the limit is {MAX_HEADER_BYTES:,}. "
                "Save the numbers as one tensor."
            )
        if member.filename.endswith("/byteorder"):
            with open_zip_member(path, member) as stream:
                if stream.read() != b"little":
                    raise _not_as_saved(name, "was saved on a big-endian machine")
    return {zip_offset(file, one): one.file_size for one in members if one.compress_type == zipfile.ZIP_STORED}


def _load_without_values(torch: Any, file: IO[bytes], name: str) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        file.seek(0)
        found = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
        raise InputError(
            f"{name} holds more than tensors{found and f' ({found})'}, and loading that could run code. "
            "Where it was made, save the tensor alone: torch.save(torch.as_tensor(values), path)."
        ) from error


def _not_as_saved(name: str, fault: str) -> InputError:
    return InputError(f"{name} {fault}. Save it again: torch.save(torch.load(path, weights_only=True), new_path).")


def _tensors_in(
    torch: Any, item: Any, keys: tuple[str, ...], seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each tensor under the keys that lead to it, as in "train/features"."""
    seen = set() if seen is None else seen
    if isinstance(item, torch.Tensor):
        yield "/".join(keys) or "tensor", item
    elif isinstance(item, dict | list | tuple) and len(keys) < _MOST_NESTED and id(item) not in seen:
        seen.add(id(item))
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _tensors_in(torch, inner, (*keys, str(key)), seen)


def _choose(tensors: Mapping[str, tuple[Any, str]], dataset: str | None, name: str) -> str:
    """Choose a tensor. One of a type that NumPy lacks is listed as float32, which it is or must be turned into."""
    listed = {
        key: (tuple(shape), np.dtype(kind) if _NUMPY_TYPE.fullmatch(kind) else SINGLE)
        for key, (shape, kind) in tensors.items()
    }
    return choose(listed, dataset, name)


def _stored_dtype(kind: str, name: str) -> DType:
    if kind == "bfloat16":
        return np.dtype("<u2")
    if not _NUMPY_TYPE.fullmatch(kind) or kind.startswith("complex"):
        raise InputError(f"{name} holds {kind} values, which are not read. Save it as float32.")
    return np.dtype(kind).newbyteorder("<")


def _open_tensor(layout: Layout, kind: str, name: str) -> Source:
    checked_shape(layout.shape, name)
    source = open_layout(layout, name)
    return converted(source, SINGLE, widened) if kind == "bfloat16" else source
