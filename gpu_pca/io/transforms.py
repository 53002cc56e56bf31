"""Sources and blocks that are made from others. A row transform is one function, given to `MappedSource`."""

import copy
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_pca.arrays import Array, from_host, gpu_of, module_of, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.fetch.ahead import FETCH_BYTES, ByteRange, ReadAhead
from gpu_pca.io.row_labels import Origin
from gpu_pca.io.source import Batch, Block, Source, with_origins


class Window(NamedTuple):
    """The part of a source that a batch holds."""

    rows: slice  # numbered by the sizes of the blocks
    columns: slice | None  # None unless it is a panel
    per_row: Mapping[str, Array]  # these rows' part of what was given for each row


# It goes to a worker with each block, so it is a plain function or a `partial` of one, and holds no source.
Step = Callable[[Batch, Window], Batch]
# From a window to the labels of its rows.
Labeller = Callable[[Window], dict[str, Sequence[str]]]


class MappedSource(Source):
    """Is like `source`, but for the `changes` to its records, and with `step` applied to whatever is read.

    `block_rows` shortens the blocks of a step that needs room. A source that a job adds, such as a cache, is
    `transparent`: messages and models speak of the one behind it.
    """

    def __init__(
        self,
        source: Source,
        step: Step | None = None,
        *,
        per_row: Mapping[str, Array] | None = None,
        block_rows: Callable[[int], int] = int,
        transparent: bool = False,
        **changes: Any,
    ) -> None:
        super().__init__(source.schema, source.access)
        self.source = source
        self.step = step
        self.per_row = per_row or {}
        self.block_rows = block_rows
        self.transparent = transparent
        self.amend(**changes)

    @property
    def estimated_rows(self) -> int:
        return self.source.estimated_rows if self.n_rows is None else self.n_rows

    @property
    def original(self) -> Source:
        return self.source.original if self.transparent else self

    def blocks(self, max_rows: int) -> Iterator[Block]:
        start = 0
        for block in self.source.blocks(max(1, self.block_rows(max_rows))):
            yield self._mapped(block, slice(start, start + block.size), None)
            start += block.size

    def panel(self, columns: slice) -> Block:
        return self._mapped(self.source.panel(columns), slice(0, self.n_rows), columns)

    def _mapped(self, block: Block, rows: slice, columns: slice | None) -> Block:
        if self.step is None:
            return block
        window = Window(rows, columns, {name: values[rows] for name, values in self.per_row.items()})
        return MappedBlock(block, self.step, window)

    def fingerprint(self) -> dict[str, str]:
        return self.source.fingerprint()

    def for_tasks(self, client: Any, decoder_bytes: int) -> Self:
        if (inner := self.source.for_tasks(client, decoder_bytes)) is self.source:
            return self
        other = copy.copy(self)
        other.source = inner
        return other.amend(
            n_rows=inner.n_rows if self.source.n_rows is None else self.n_rows,
            sequential=inner.access.sequential,
            costly=inner.access.costly,
            read_overhead=self.access.read_overhead + inner.access.read_overhead - self.source.access.read_overhead,
            own_placement=inner.access.own_placement,
        )


class MappedBlock(Block):
    """Reads as `step(block.read(), *arguments)`."""

    def __init__(self, block: Block, step: Callable[..., Batch], *arguments: Any) -> None:
        self.block = block
        self.step = step
        self.arguments = arguments
        self.size = block.size
        self.holds_rows = block.holds_rows
        self.origin = block.origin

    def read(self) -> Batch:
        return self.step(self.block.read(), *self.arguments)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return self.block.remote_ranges()


def with_labels(
    source: Source, names: tuple[str, ...], labeller: Labeller, per_row: Mapping[str, Array] | None = None
) -> Source:
    """Give the rows of an array the labels that its container has for them."""
    return MappedSource(source, partial(_labelled, labeller), per_row=per_row, label_names=names)


def _labelled(labeller: Labeller, batch: Batch, window: Window) -> Batch:
    return batch if window.columns else replace(batch, labels=labeller(window))


# Keys of a batch's labels. They are not among the source's `label_names`, so a file of scores does not get them.
INPUT, LINE = "\0input", "\0line"


class LocatedSource(MappedSource):
    """Labels each row with its INPUT and its LINE. It must wrap a source before a job does, which may cache it.

    The line is the one that an editor or a spreadsheet shows. In other inputs it is the row's number, from 1. It is
    empty for an image, which has a "file" label, and for a row on a grid, which has its position.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source, transparent=True)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (MappedBlock(block, _located, origin) for block, origin in with_origins(self.source, max_rows))


def _located(batch: Batch, origin: Origin) -> Batch:
    count = batch.values.shape[0]
    lines = list(map(str, origin.lines)) if origin.has_lines and len(origin.lines) == count else [""] * count
    return replace(batch, labels={**batch.labels, INPUT: [origin.name] * count, LINE: lines})


def checked_weights(sample_weight: Any, n_rows: int) -> Array:
    if np.ma.is_masked(sample_weight):
        raise InputError("sample_weight has masked entries. To give those rows no weight, pass its filled(0).")
    try:
        weights = np.asarray(to_host(sample_weight), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must hold numbers, one for each row: {error}") from error
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}. Give one weight for each of the {n_rows} rows.")
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise InputError(f"sample_weight[{bad[0]}] is {weights[bad[0]]}. Weights must be finite and not negative.")
    if not weights.any():
        raise InputError("Every sample_weight is zero. Give at least some rows a non-zero weight.")
    return weights


def weighted(source: Source, weights: Array) -> Source:
    """Give each row its weight. Rows of weight zero are left out, so that a constant column cannot seem to vary."""
    in_memory = source.access.in_memory and bool(weights.all())
    return MappedSource(
        source, _weigh, per_row={"weights": weights}, transparent=True, weights=weights, in_memory=in_memory
    )


def _weigh(batch: Batch, window: Window) -> Batch:
    weights = window.per_row["weights"]
    if batch.values.shape[0] != len(weights):
        raise InputError("sample_weight cannot be matched to rows once files are skipped. Remove those files.")
    values, kept = batch.values, np.flatnonzero(weights)
    if len(kept) == len(weights):
        return Batch(values, weights=np.array(weights))
    with on_gpu(gpu_of(values)):
        return Batch(values[from_host(module_of(values), kept)], weights=weights[kept], kept=kept)


# The rows that each thread decoded last.
_latest = threading.local()


class SharedRows(ABC):
    """Decodes once for all the blocks that share it, and lets go when the last has had its rows.

    Subclasses pickle as their arguments, without the lock and the rows.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batch: Batch | None = None
        self._rows_left = 0
        self._takers: list[slice] = []  # waiting at the lock

    @abstractmethod
    def decode(self) -> Batch: ...

    def remote_ranges(self) -> Sequence[ByteRange]:
        return ()

    def count(self, batch: Batch) -> int:
        return len(batch.values)

    def part(self, batch: Batch, rows: slice) -> Batch:
        if rows.stop - rows.start == len(batch.values):
            return batch
        # A view would keep all the rows alive.
        return Batch(batch.values[rows].copy("K"), {name: texts[rows] for name, texts in batch.labels.items()})

    def blocks(self, parts: Iterable[slice]) -> list[Block]:
        return [_Share(self, rows) for rows in parts]

    def take(self, rows: slice) -> Batch:
        self._takers.append(rows)
        with self._lock:
            self._takers.remove(rows)
            batch = self._batch or self._decode_anew()
            self._rows_left -= rows.stop - rows.start
            self._batch = batch if self._rows_left > 0 or self._takers else None
        return self.part(batch, rows)

    def _decode_anew(self) -> Batch:
        # A sampling pass reads only some of the blocks, and must not keep all the rows that it touched.
        if (previous := getattr(_latest, "rows", lambda: None)()) not in (None, self):
            previous._let_go()
        _latest.rows = weakref.ref(self)
        batch = self.decode()
        self._rows_left = self.count(batch)
        return batch

    def _let_go(self) -> None:
        """Drop the rows at once, or after the threads that are waiting have had theirs."""
        self._rows_left = 0
        if not self._takers:
            self._batch = None


class _Share(Block):
    def __init__(self, shared: SharedRows, rows: slice) -> None:
        self.shared = shared
        self.rows = rows
        self.size = rows.stop - rows.start

    def read(self) -> Batch:
        return self.shared.take(self.rows)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return self.shared.remote_ranges()


def fetched_ahead(blocks: Iterable[Block], tasks: int) -> Iterator[Block]:
    """Fetch the remote bytes of later blocks, from now on. So many tasks, and one that waits, share the allowance."""
    ahead = ReadAhead(blocks, lambda block: block.remote_ranges(), 3 * FETCH_BYTES // (4 * (tasks + 1)))
    return (_Fetched(block, offering) if offering else block for block, offering in ahead)


class _Fetched(Block):
    def __init__(self, block: Block, offering: Callable[[], AbstractContextManager[None]]) -> None:
        self.block = block
        self.offering = offering
        self.size = block.size

    def read(self) -> Batch:
        with self.offering():
            return self.block.read()
