"""Dask arrays of any chunking. A band is the rows that share their chunks.

On threads, a few bands are computed at a time, in rounds. On a cluster, each band is a task.
"""

import math
import os
import sys
import uuid
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from operator import getitem
from typing import Any

import dask
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten, get_dependencies
from dask.task_spec import DataNode, TaskRef
from dask.threaded import get

from gpu_pca.arrays import Array, DType, gpu_of, is_instance, is_on_gpu, is_sparse, module_of, spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.chunked import Tile, rows_through_scratch
from gpu_pca.io.arrays.encoding import Encoding
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Placement, Schema, Source
from gpu_pca.sizes import MIB

# A round holds this many blocks' worth of chunks, so that small chunks are computed in parallel.
_ROUND_BLOCKS = 2
_GUESSED_CHUNK_ROWS = 10_000
# A band of several chunks that is larger than this, and than a round, goes through a scratch file.
_SMALL_BAND_BYTES = 4 * MIB
_CLUSTER_BAND_BYTES = 32 * MIB
Graph = dict[Hashable, Any]


class DaskSource(Source):
    def __init__(self, array: Any, name: str = "the Dask array") -> None:
        if any(math.isnan(length) for length in array.shape[1:]):
            array = array.copy().compute_chunk_sizes()
        self.array = array
        meta = meta_from_array(array)
        gpu = None if is_sparse(meta) else gpu_of(meta)
        self._is_masked = isinstance(meta, np.ma.MaskedArray)
        access = Access(costly=True, sequential=True, identifiable=False, gpu=gpu, dask_array=array)
        super().__init__(Schema.of_array(name, array.shape, array.dtype), access)
        self.amend(encoding=Encoding())  # any chunk may turn out to have a mask
        if math.isnan(array.shape[0]):
            self.amend(n_rows=None, guessed_rows=array.numblocks[0] * _GUESSED_CHUNK_ROWS)
        # Chunks that exist already, or that are made on a GPU, take none of the host memory that a job may use.
        self._makes_chunks = self.n_rows is not None and gpu is None and not holds_its_chunks(array)
        if self._makes_chunks:
            self.amend(read_overhead=math.prod(array.chunksize) * array.dtype.itemsize)

    def fingerprint(self) -> dict[str, str]:
        return {f"the graph of {self.name}": tokenize(self.array)}

    def blocks(self, max_rows: int) -> Iterator[Block]:
        round_rows = _ROUND_BLOCKS * max_rows
        may_spill = self._makes_chunks and not self._is_masked  # a mask would not survive a scratch file
        array = self.array if may_spill else self._in_short_bands(round_rows)
        bands = array.__dask_keys__()
        graph = optimised_graph(array)
        # The bands that were cut from a single one share all the chunks, which must not be held together.
        if self.array.numblocks[0] > 1 and (keys := shared_keys(graph, bands)):
            graph.update({key: DataNode(key, value) for key, value in zip(keys, compute(graph, keys), strict=True)})
        room = max(round_rows * self.row_bytes, _SMALL_BAND_BYTES)
        if may_spill and math.prod(array.numblocks[1:]) > 1 and array.chunksize[0] * self.row_bytes > room:
            runs = self._through_scratch(graph, bands, max_rows, room)
        else:
            runs = self._in_rounds(graph, bands, array.chunks[0], max_rows)
        return (LoadedBlock(Batch(values)) for values in runs)

    def _in_rounds(self, graph: Graph, bands: list[Any], heights: tuple[float, ...], max_rows: int) -> Iterator[Array]:
        position = 0
        count = 1
        while position < len(bands):
            computed = compute(graph, bands[position : position + count])
            position += len(computed)
            tallest = 1
            for chunks in computed:
                values = self._assembler(chunks)
                tallest = max(tallest, len(values))
                yield from (values[rows] for rows in spans(len(values), max_rows))
            del computed, chunks, values
            count = _bands_in_round(heights[position:], tallest, count, _ROUND_BLOCKS * max_rows)

    def _through_scratch(self, graph: Graph, bands: list[Any], max_rows: int, room: int) -> Iterator[Array]:
        """Compute each chunk once, and hold no more of them together than fit in `room` bytes."""
        places = list(product(*(_slices(lengths) for lengths in self.array.chunks[1:])))
        for band, rows in zip(bands, _slices(self.array.chunks[0]), strict=True):
            tiles = self._tiles(graph, list(flatten(band)), rows, places, room // self.access.read_overhead)
            parts = spans(rows.stop - rows.start, max_rows)
            yield from rows_through_scratch(tiles, parts, self.sample_shape, self.dtype)

    def _tiles(self, graph: Graph, keys: list[Any], rows: slice, places: list[Any], together: int) -> Iterator[Tile]:
        for group in spans(len(keys), together):
            for place, chunk in zip(places[group], map(_dense, compute(graph, keys[group])), strict=True):
                self._assembler.check_dtype(chunk)
                if np.ma.is_masked(chunk):
                    raise InputError(
                        f"{self.name} has masked chunks, and does not say so. Tell Dask, with "
                        "array.map_blocks(numpy.ma.asarray)."
                    )
                yield (rows, *place), chunk
            del chunk  # before the next ones are computed

    def _in_short_bands(self, rows: int) -> Any:
        """Cut tall, narrow chunks across, so that a band is about as large as one chunk was."""
        array = self.array
        across = math.prod(array.numblocks[1:])
        if self.n_rows is None or across == 1:
            return array
        height = max(rows, max(array.chunks[0]) // across)
        cuts = tuple(part.stop - part.start for length in array.chunks[0] for part in spans(length, height))
        return array.rechunk({0: cuts}, method="tasks") if cuts else array

    @property
    def _assembler(self) -> "_Assembler":
        return _Assembler(self.name, self.array.ndim, self.n_features, self.array.dtype, self.dtype)

    def for_tasks(self, client: Any, decoder_bytes: int) -> Source:
        return self if client is None else ClusterDaskSource(self, client)


def _slices(lengths: tuple[int, ...]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _bands_in_round(heights: tuple[float, ...], tallest: int, last_count: int, rows: int) -> int:
    """Count the next bands that make up `rows` rows. Unknown heights are guessed from the last round's tallest."""
    if heights and math.isnan(heights[0]):
        return max(1, min(2 * last_count, rows // tallest, thread_count()))
    return max(1, int(np.searchsorted(np.cumsum(heights[:4096]), rows, side="right")))


class ClusterDaskSource(DaskSource):
    """Its blocks refer to bands that workers compute, so no row reaches the driver."""

    def __init__(self, source: DaskSource, client: Any) -> None:
        array = source.array
        if source.n_rows is None:
            with dask.config.set(scheduler=client):
                array = array.copy().compute_chunk_sizes()
        super().__init__(array, source.name)
        self.client = client
        self.amend(read_overhead=0)  # the chunks are tasks of the cluster, whose scheduler accounts for them
        banded = self._in_short_bands(_ROUND_BLOCKS * max(1, _CLUSTER_BAND_BYTES // self.row_bytes))
        self.band_heights: tuple[int, ...] = banded.chunks[0]
        self._bands = banded.__dask_keys__()
        self.graph = optimised_graph(banded)
        self.amend(
            costly=not all(isinstance(self.graph[key], TaskRef) for key in flatten(self._bands)),
            sequential=False,
            own_placement=Placement.in_stretches(self.band_heights, holds_rows=True),
        )
        self._prepared = False

    def blocks(self, max_rows: int) -> Iterator[Block]:
        if not self._prepared and (keys := shared_keys(self.graph, self._bands)):
            self.graph.update(zip(keys, self.client.get(subgraph(self.graph, keys), keys, sync=False), strict=True))
        self._prepared = True
        for chunks, place in zip(self._bands, _slices(self.band_heights), strict=True):
            band = LazyRows(self, chunks)
            yield from (_BandRows(band, rows) for rows in spans(place.stop - place.start, max_rows))


class LazyRows:
    """A band of whole rows. On its way to a worker, it is replaced by the result of `future`."""

    def __init__(self, source: ClusterDaskSource, chunks: Any) -> None:
        self.source = source
        self.chunks = chunks

    def future(self) -> Any:
        source = self.source
        key = f"gpu-pca-rows-{uuid.uuid4().hex}"
        graph = {**subgraph(source.graph, list(flatten(self.chunks))), key: (source._assembler, self.chunks)}
        return source.client.get(graph, key, sync=False)

    def __getitem__(self, rows: slice) -> Array:
        """Fetch rows for the driver, which reads them only to name a bad value."""
        return self.source.client.submit(getitem, self.future(), rows, pure=False).result()


class _BandRows(Block):
    def __init__(self, band: Any, rows: slice) -> None:
        self.band = band
        self.rows = rows
        self.size = rows.stop - rows.start

    def read(self) -> Batch:
        return Batch(self.band[self.rows])


@dataclass(frozen=True)
class _Assembler:
    """Makes a band's chunks into rows."""

    name: str
    ndim: int
    n_features: int
    claimed: DType
    dtype: DType

    def __call__(self, chunks: Any) -> Array:
        band = _joined(chunks, axis=1, ndim=self.ndim)
        self.check_dtype(band)
        band = band if np.ma.is_masked(band) else module_of(band).asarray(band)
        return band.reshape(len(band), self.n_features).astype(self.dtype, copy=False)

    def check_dtype(self, chunk: Array) -> None:
        if not np.can_cast(chunk.dtype, self.dtype) and chunk.dtype != self.claimed:
            raise InputError(
                f"{self.name} claims to hold {self.claimed}, but a chunk holds {chunk.dtype}. "
                "Correct the dtype that was given to Dask."
            )


def _dense(chunk: Any) -> Array:
    if is_sparse(chunk):
        return chunk.toarray()
    return chunk if is_on_gpu(chunk) else np.asanyarray(chunk)


def _joined(chunks: Any, axis: int, ndim: int) -> Array:
    """Make one array from chunks nested by axis."""
    if axis == ndim:
        return _dense(chunks)
    parts = [_joined(part, axis + 1, ndim) for part in chunks]
    if len(parts) == 1:
        return parts[0]
    masked = any(np.ma.is_masked(part) for part in parts)
    return (np.ma if masked else module_of(parts[0])).concatenate(parts, axis=axis)


def holds_its_chunks(array: Any) -> bool:
    """Tell whether the chunks exist already, as after `persist` or `from_array` of a NumPy array."""
    first = array.__dask_graph__()[next(flatten(array.__dask_keys__()))]
    return isinstance(first, DataNode | TaskRef) or hasattr(first, "shape")


def optimised_graph(array: Any) -> Graph:
    """Return the graph, with an entry for each chunk that a cluster holds, which Dask's optimiser leaves out."""
    graph = dict(array.__dask_optimize__(array.__dask_graph__(), array.__dask_keys__()))
    if distributed := sys.modules.get("distributed"):
        graph.update({future.key: future for future in distributed.futures_of(array)})
    return graph


def compute(graph: Graph, keys: list[Any]) -> Any:
    """Compute on threads, unless some of the chunks are held by a cluster."""
    needed = subgraph(graph, list(flatten(keys)))
    if held := next((task for task in needed.values() if is_instance(task, "distributed", "Future")), None):
        return held.client.get(needed, keys)
    return get(needed, keys, num_workers=thread_count())


def subgraph(graph: Graph, keys: list[Hashable]) -> Graph:
    return {key: graph[key] for key in _ancestors(graph, keys)}


def thread_count() -> int:
    return min(8, os.cpu_count() or 1)


def _ancestors(graph: Graph, keys: list[Hashable]) -> set[Hashable]:
    """Return the keys and all that they need."""
    found: set[Hashable] = set()
    pending = list(keys)
    while pending:
        if (key := pending.pop()) not in found:
            found.add(key)
            pending.extend(get_dependencies(graph, key))
    return found


def shared_keys(graph: Graph, bands: list[Any]) -> list[Hashable]:
    """Find what every round would compute again, such as the mean in `X - X.mean(0)`.

    That is whatever the first and the last band both use directly. A chunk that a band also needs for itself
    is left out, since it is only an ancestor of the shared result.
    """
    if len(bands) < 3:
        return []
    first, last = (_ancestors(graph, list(flatten(band))) for band in (bands[0], bands[-1]))
    common = first & last

    def used_by(own: set[Hashable]) -> set[Hashable]:
        return {key for task in own - common for key in get_dependencies(graph, task) if key in common}

    return list(used_by(first) & used_by(last))
