"""What every source offers: a description of its rows, and small references that read them."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_pca.arrays import Array, DType, dtype_name, gpu_of, is_sparse, module_of, to_host
from gpu_pca.errors import InputError, MissingValueError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.feature_labels import FeatureAxes, LabelledAxis
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.listing import version_of
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.options import AS_STORED, ReadOptions
from gpu_pca.io.row_labels import LabelTypes, Origin, RowKind, joined_labels
from gpu_pca.sizes import MIB


@dataclass(frozen=True)
class Batch:
    """What a block reads. `values` may be a view of the user's array: never write to it."""

    values: Array  # 2-D, in the source's dtype, with any strides; it may have no rows
    labels: dict[str, Sequence[str]] = field(default_factory=dict)  # a text for each row, by label name
    skipped: dict[str, str] = field(default_factory=dict)  # inputs left out on request, each with the reason
    weights: Array | None = None  # positive, one for each row
    host_weights: Array | None = None  # the same, where `weights` has been sent to a GPU: reading these needs no wait
    kept: Array | None = None  # the rows' positions in their block, where a row transform has left some out


class Block(ABC):
    """A small picklable reference to consecutive rows, or to a panel of consecutive columns."""

    # Rows, or a panel's columns. An estimate where the source's `n_rows` is None.
    size: int
    # Names the same values in every pass of a job, so that a GPU can keep them. Set by the runner.
    key: Hashable = None
    # It has its rows in memory, and not only their address.
    holds_rows: bool = False
    # Unless its rows are simply the next ones of its source. `with_origins` gives every block's.
    origin: Origin | None = None

    @abstractmethod
    def read(self) -> Batch:
        """Read the values. It is called from several threads, and again on a retry."""

    def read_into(self, rows: Array) -> Batch:
        """Read the values, straight into the first of `size` contiguous rows if the format can do that."""
        return self.read()

    def remote_ranges(self) -> Sequence[ByteRange]:
        """Say what `read` will need of remote files, so that it can be fetched ahead. Wrappers pass it on."""
        return ()


class LoadedBlock(Block):
    """Rows that are in memory already."""

    holds_rows = True

    def __init__(self, batch: Batch, size: int | None = None) -> None:
        self.batch = batch
        self.size = batch.values.shape[0] if size is None else size

    def read(self) -> Batch:
        return self.batch


@dataclass
class SingleRead:
    """The state of rows that cannot be read again."""

    is_spent: bool = False
    # What `refusal_of` found first, by `takes_gaps`, since it cannot be looked for afterwards.
    refusals: dict[bool, InputError] = field(default_factory=dict)


class Placement(NamedTuple):
    """How a source's rows reach the workers of a cluster."""

    through_driver: bool  # only the driver has, or can decode, some of them
    holds_rows: bool  # a task holds all its rows at once
    files: tuple[Location, ...] = ()  # those that workers may open
    stretches: tuple[tuple[int, int], ...] = ()  # rows, from a start to a stop, that are decoded or computed as one
    streams: tuple[Any, ...] = ()  # a `StreamedFile` for each file that one worker must read from its start

    @classmethod
    def in_stretches(cls, heights: Sequence[int], holds_rows: bool, files: tuple[Location, ...] = ()) -> Placement:
        return cls(False, holds_rows, files, tuple(pairwise(accumulate(heights, initial=0))))


@dataclass(frozen=True)
class Schema:
    """What the rows are."""

    name: str  # for messages: a path, or "the array"
    dtype: DType  # real, in native byte order
    sample_shape: tuple[int, ...]
    n_rows: int | None  # None until the rows have been read
    guessed_rows: int = 0  # for plans and progress bars, where `n_rows` is None

    feature_names: tuple[str, ...] | None = None
    feature_axes: FeatureAxes | None = None  # labels that `feature_names` cannot hold
    features_are_files: bool = False  # they are named by files, such as bands, whose names differ from scene to scene
    label_names: tuple[str, ...] = ()  # the keys of each batch's labels; the row's own name comes first
    label_types: LabelTypes = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the user should be told, such as columns that were set aside
    options: ReadOptions = AS_STORED
    is_image: bool = False  # the rows are pictures, of `sample_shape`

    # The share of stored entries, where blocks are CSR matrices.
    density: float | None = None
    peak_density: float = 1.0  # the same in the densest run of rows, for sizing blocks
    weights: Array | None = None  # one for each row; blocks leave out the rows whose weight is 0
    # The `Encoding` that turns the stored numbers into values, until `decoded` has applied it.
    encoding: Any = None
    # Gives the name and the coordinates of a stored array's first dimension, which may be long.
    row_axis: Callable[[], LabelledAxis] | None = None
    # The shape in which the rows lie, where they were cut from samples, such as (images, tokens). It has one axis if
    # the samples differ. Its first length is an estimate where `n_rows` is None.
    grid: tuple[int, ...] | None = None

    @classmethod
    def of_array(cls, name: str, shape: Sequence[int], dtype: DType, **rest: Any) -> Schema:
        """Describe a stored array whose first axis runs over samples, or refuse one that cannot be rows of numbers."""
        sample_shape = checked_shape(shape, name)
        return cls(name, checked_dtype(dtype, name), sample_shape, shape[0], **rest)


@dataclass(frozen=True)
class Access:
    """How the rows can be read."""

    files: tuple[Location, ...] = ()  # the files and folders that blocks open
    # Which slice of a memory map, or which array of a container, is meant. A file's size and time do not tell.
    window: str | None = None
    # An unchanged `fingerprint` means unchanged values. That of a Dask graph, for one, says nothing of its data.
    identifiable: bool = True
    # What `stacked.file_versions` gave at opening, so that a job can tell that no file changed under it.
    versions: dict[str, str] | None = None
    is_growing: bool = False  # a writer may add rows, of which none is read
    # Reading takes far longer than copying, so a job that reads twice keeps the decoded rows.
    costly: bool = False
    # `blocks` does the reading itself, in order, and yields blocks that hold their rows.
    sequential: bool = False
    # `blocks` can be called only once, and from the caller's own thread.
    once: SingleRead | None = None
    # `panel` works, at about the speed of `blocks`.
    has_panels: bool = False
    # Blocks are views of an array that the caller holds, and take no memory.
    in_memory: bool = False
    # The files are behind a caller's memory map, which is an array to the caller and may be filled anew.
    is_borrowed: bool = False
    # Bytes that reading one block needs beside its result: a stored chunk, a decoder's buffers.
    read_overhead: int = 0
    # The GPU that holds the rows.
    gpu: int | None = None
    # The Dask array behind the rows, whose chunks may be on a cluster already.
    dask_array: Any = None
    # Where the one that follows from `files` and `sequential` would not do.
    own_placement: Placement | None = None

    @property
    def is_remote(self) -> bool:
        return any(isinstance(path, Url) for path in self.files)

    @property
    def placement(self) -> Placement:
        through_driver = self.sequential or not self.files
        return self.own_placement or Placement(through_driver, through_driver, () if through_driver else self.files)


_OF_ACCESS = frozenset(one.name for one in fields(Access))


class Source(ABC):
    """Rows of equal length, in a fixed order. Opening one reads only what is needed to describe it.

    A format gives its `schema`, its `access` and its `blocks`. Every other method has a default.
    """

    def __init__(self, schema: Schema, access: Access) -> None:
        self.schema = schema
        self.access = access

    @abstractmethod
    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Cover the rows in order, with the same blocks on each call, none longer than `max_rows`.

        Progress and cancellation act between blocks, so a slow decoder yields shorter ones; passes join them.
        """

    def panel(self, columns: slice) -> Block:
        """Refer to every row of a range of columns, where `access.has_panels` is set."""
        raise TypeError(f"{self.name} cannot be read by columns")

    def shape_counts(self) -> dict[tuple[int, ...], int]:
        """Count the samples of each shape. They can differ only where they are to be cut into rows."""
        return {self.sample_shape: self.estimated_rows}

    def shaped_blocks(self, most: Callable[[tuple[int, ...]], int]) -> Iterator[tuple[Block, tuple[int, ...]]]:
        """Yield the blocks, each with the shape of its samples. `most` gives the limit for a shape."""
        return ((block, self.sample_shape) for block in self.blocks(most(self.sample_shape)))

    def row_labels(self) -> dict[str, list[str]]:
        """Return every label of every row or, if they have none, their coordinates."""
        if not self.schema.label_names and self.schema.row_axis and (axis := self.schema.row_axis()).labels:
            return {", ".join(axis.names): list(map(str, axis.labels))}
        labels: dict[str, list[str]] = {name: [] for name in self.schema.label_names}
        for block in self.blocks(max(1, 4 * MIB // self.row_bytes)) if labels else ():
            batch = block.read()
            for name, texts in labels.items():
                texts.extend(batch.labels[name])
        return labels

    def with_gaps(self, allowed: bool) -> Source | None:
        """Return the rows with missing values read as NaN, or refused. None asks for the input to be opened again.

        An array needs none of this: its `schema.encoding` is applied after it is opened.
        """
        return self if self.schema.options.gaps == allowed else None

    def for_faults(self) -> Source:
        """Return the same rows from the source that best names a bad value among them."""
        return self

    def fingerprint(self) -> dict[str, str]:
        """Return what must be unchanged for a checkpoint to be resumed, under names that a message can quote."""
        return {str(path.resolve()): version_of(path) for path in self.access.files}

    def for_tasks(self, client: Any, decoder_bytes: int) -> Source:
        """Return the same rows as tasks read them, where each has so much memory for its decoder.

        The tasks are those of a Dask client, or with None, this process's. The result's `access.placement` says how
        the rows reach a cluster's workers.
        """
        return self

    def amend(self, **changes: Any) -> Self:
        """Replace fields of either record, by name, as more becomes known. Returns this source."""
        if of_access := {name: changes.pop(name) for name in _OF_ACCESS.intersection(changes)}:
            self.access = replace(self.access, **of_access)
        if changes:
            self.schema = replace(self.schema, **changes)
        return self

    def add_notes(self, *notes: str) -> Self:
        return self.amend(notes=self.schema.notes + notes) if notes else self

    @property
    def original(self) -> Source:
        """The user's own data, behind any cache or weights."""
        return self

    @property
    def name(self) -> str:
        return self.schema.name

    @property
    def dtype(self) -> DType:
        return self.schema.dtype

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.schema.sample_shape

    @property
    def n_rows(self) -> int | None:
        return self.schema.n_rows

    @property
    def estimated_rows(self) -> int:
        return self.schema.guessed_rows if self.n_rows is None else self.n_rows

    @property
    def n_features(self) -> int:
        return math.prod(self.sample_shape)

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize

    def describe(self, counted: int | None = None) -> str:
        known = counted if self.n_rows is None else self.n_rows
        rows = f"about {self.estimated_rows:,}" if known is None else f"{known:,}"
        shape = f" ({'×'.join(map(str, self.sample_shape))})" if len(self.sample_shape) > 1 else ""
        return f"{self.name}: {rows} rows × {self.n_features:,} features{shape}, {dtype_name(self.dtype)}"


def origin_of(source: Source, positions: Sequence[int]) -> Origin:
    """Say where the rows at these positions are, in a source that is one input."""
    is_named_image = source.schema.is_image and "file" in source.schema.label_names
    kind: RowKind = "position" if source.schema.grid else "image" if is_named_image else "row"
    is_range = isinstance(positions, range)
    lines = range(positions[0] + 1, positions[-1] + 2) if is_range and positions else [at + 1 for at in positions]
    return Origin(source.name, lines, kind)


def with_origins(source: Source, max_rows: int) -> Iterator[tuple[Block, Origin]]:
    start = 0
    for block in source.blocks(max_rows):
        yield block, block.origin or origin_of(source, range(start, start + block.size))
        start += block.size


def refusal_of(
    batch: Batch, origin: Origin, schema: Schema, takes_gaps: bool = False, remedy: str = MissingValueError.REMEDY
) -> InputError | None:
    """Return an error that names the first infinity in a batch or, unless gaps are taken, the first NaN."""
    values = batch.values
    xp, numbers = module_of(values), values.data if is_sparse(values) else values
    if not (is_bad := xp.isinf(numbers) if takes_gaps else ~xp.isfinite(numbers)).any():
        return None
    at = int(is_bad.argmax())
    if is_sparse(values):
        row, column = int(to_host(values.indptr).searchsorted(at, "right")) - 1, int(values.indices[at])
    else:
        row, column = divmod(at, values.shape[1])
    name = repr(schema.feature_names[column]) if schema.feature_names else str(column)
    place = f"{origin.place(row, batch.labels)}, column {name}"
    if xp.isnan(numbers.ravel()[at]):
        return MissingValueError(f"Input contains NaN: {place}. " + remedy)
    return InputError(f"Input contains infinity: {place}. PCA needs finite values; drop such rows or correct them.")


def fingerprint_of_values(source: Source) -> dict[str, str]:
    """Hash all the rows, where no file's size and time can stand for them."""
    blocks = source.blocks(max(1, 4 * MIB // source.row_bytes))
    return fingerprint_of((block.read().values for block in blocks), source.name)


def fingerprint_of(arrays: Iterable[Array], name: str) -> dict[str, str]:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(to_host(array)).data)
        if np.ma.is_masked(array):
            digest.update(np.ascontiguousarray(array.mask).data)
    return {f"the values of {name}": digest.hexdigest()}


def checked_dtype(dtype: DType, name: str) -> DType:
    """Return the dtype in which a source hands out values stored as `dtype`."""
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} is {dtype}. Pass its real part or its modulus.")
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype} values, not numbers. Convert it to a numeric dtype.")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def checked_shape(shape: Sequence[int], name: str) -> tuple[int, ...]:
    """Return the shape of one sample of an array whose first axis runs over samples."""
    if len(shape) < 2:
        raise InputError(
            f"Expected 2D array, got {len(shape)}D array instead: {name} has shape {tuple(shape)}. Reshape your "
            "data with reshape(-1, 1) if it is one feature, or reshape(1, -1) if it is one sample."
        )
    if 0 in shape[1:]:
        raise InputError(f"{name} has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required.")
    return tuple(int(length) for length in shape[1:])


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Stack batches by rows. Those that follow one another in one array, as kept rows do, are not copied."""
    if len(batches) == 1:
        return batches[0]
    first = batches[0]
    stack = _sparse_stack if is_sparse(first.values) else module_of(first.values).concatenate
    parts = [batch.values for batch in batches]
    if (values := _as_one_view(parts)) is None:
        with on_gpu(gpu_of(first.values)):
            values = stack(parts)
    return Batch(
        values,
        {name: joined_labels([batch.labels[name] for batch in batches]) for name in first.labels},
        {name: reason for batch in batches for name, reason in batch.skipped.items()},
        None if first.weights is None else np.concatenate([batch.weights for batch in batches]),
    )


def _as_one_view(parts: list[Array]) -> Array | None:
    whole = getattr(parts[0], "base", None)
    if type(whole) is not np.ndarray or whole.ndim != 2 or not whole.flags.c_contiguous or not parts[0].size:
        return None
    start, within = divmod(parts[0].ctypes.data - whole.ctypes.data, whole[:1].nbytes)
    stop = start
    for part in parts:
        if within or part.__array_interface__ != whole[stop : stop + len(part)].__array_interface__:
            return None
        stop += len(part)
    return whole[start:stop]


def _sparse_stack(matrices: list[Array]) -> Array:
    library = "scipy.sparse" if module_of(matrices[0]) is np else "cupyx.scipy.sparse"
    return import_module(library).vstack(matrices, format="csr")
