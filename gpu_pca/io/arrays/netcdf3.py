"""Classic netCDF (CDF-1, 2 and 5): a header, and then each variable at a fixed place.

The header is parsed here. The netCDF library reads zeros past the end of a cut file, and SciPy's reader refuses CDF-5
and any lone record variable whose records are not a multiple of four bytes.
"""

import math
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.io.arrays.containers import choose, without_auxiliaries
from gpu_pca.io.arrays.encoding import Encoding, netcdf_fills, with_coordinates, with_encoding
from gpu_pca.io.arrays.raw import open_layout
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout, c_strides, possible_shape
from gpu_pca.io.source import Source

SIGNATURE = rb"CDF[\x01\x02\x05]"
MAX_HEADER_BYTES = 16 << 20
_TYPES = dict(enumerate(map(np.dtype, ["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"]), 1))


@dataclass(frozen=True)
class _Variable:
    layout: Layout
    dimensions: list[str]
    attrs: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def __getitem__(self, everything: object) -> Array:
        """Read the values of a coordinate."""
        values = self.layout.read(slice(0, self.shape[0]), slice(0, 1)).ravel()
        return values.astype(values.dtype.newbyteorder("="))


def open_netcdf3(path: Location, name: str, dataset: str | None) -> Source:
    with reading(name), path.open("rb") as file:
        variables = _Header(file).variables(path)
        arrays = {key: (one.shape, one.layout.dtype) for key, one in variables.items()}
        key = choose(without_auxiliaries(arrays, [one.attrs for one in variables.values()], dataset), dataset, name)
        variable = variables[key]
        source = open_layout(variable.layout, f"{name}:{key}")
        source = with_coordinates(source, [(one, variables.get(one)) for one in variable.dimensions])
    fills = netcdf_fills(variable.attrs, source.dtype)
    return with_encoding(source, Encoding.declared(variable.attrs, source.dtype, fills))


class _Header:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        version = self._bytes(4)[3]
        self.count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def variables(self, path: Location) -> dict[str, _Variable]:
        records = self._count()
        dimensions = [(self._name(), self._count()) for _ in self._list()]
        self._attributes()
        variables = {}
        by_record = {}
        for _ in self._list():
            key = self._name()
            axes = [dimensions[self._count()] for _ in range(self._count())]
            attributes = self._attributes()
            dtype = _TYPES[self._number(4)]
            self._count()  # its size, which overflows past 4 GiB
            shape = tuple(length for _, length in axes)
            if shape[:1] == (0,):  # the unlimited dimension
                shape, by_record[key] = (records, *shape[1:]), math.prod(shape[1:]) * dtype.itemsize
            layout = Layout(path, self._number(self.offset_bytes), possible_shape(shape), dtype)
            variables[key] = _Variable(layout, [name for name, _ in axes], attributes)
        # Several variables along the unlimited dimension are interleaved, each padded to four bytes.
        record_bytes = sum(size + -size % 4 for size in by_record.values())
        for key in by_record if len(by_record) > 1 else ():
            layout = variables[key].layout
            strides = (record_bytes, *c_strides(layout.shape, layout.dtype)[1:])
            variables[key] = replace(variables[key], layout=replace(layout, strides=strides))
        return variables

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for _ in self._list():
            key = self._name()
            dtype = _TYPES[self._number(4)]
            data = self._bytes(self._count() * dtype.itemsize)
            if dtype.kind == "S":
                attributes[key] = data.rstrip(b"\0").decode(errors="replace")
            else:
                attributes[key] = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return attributes

    def _list(self) -> range:
        self._number(4)  # a tag that says what it lists
        return range(self._count())

    def _name(self) -> str:
        return self._bytes(self._count()).decode(errors="replace")

    def _count(self) -> int:
        return self._number(self.count_bytes)

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "big")

    def _bytes(self, size: int) -> bytes:
        padded = size + -size % 4
        if self.file.tell() + padded > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if len(data := self.file.read(padded)) < padded:
            raise ValueError("it ends within its header")
        return data[:size]
