"""Generators, data loaders and data sets. They may shuffle or augment, so a job goes through them only once."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, beside, is_sparse, module_of, spans, to_host
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import aligned
from gpu_pca.io.arrays import kinds
from gpu_pca.io.arrays.items import batches_of
from gpu_pca.io.arrays.raw import row_name
from gpu_pca.io.arrays.streamed import LoadedRows
from gpu_pca.io.label_types import NUMBERS
from gpu_pca.io.source import Access, Batch, Block, ReadOptions, Schema, SingleRead, Source
from gpu_pca.io.tables import is_frame
from gpu_pca.sizes import MIB

Shape = tuple[int, ...]
Opener = Callable[[Any, ReadOptions], Source]

# A stream that ends within this is held in memory, where it can be read as often as a solver likes.
HELD_BYTES = 8 * MIB
_BATCH_BYTES = 1000  # Python's own, for each batch
_GUESSED_BATCHES = 1000


class BatchSource(Source):
    def __init__(self, data: Any, options: ReadOptions, open_batch: Opener) -> None:
        """`open_batch` opens an array or a frame, so a batch may be anything that a whole input may be."""
        self._state = SingleRead()
        super().__init__(
            Schema(f"the {type(data).__name__}", DOUBLE, (), None, options=options),  # until the first batch tells
            Access(sequential=True, identifiable=False, once=self._state),
        )
        self._open_batch = open_batch
        self._first: Source | None = None
        self._rows = 0  # that have been drawn
        notes: list[str] = []
        self._rest = self._batches(batches_of(data, options.dataset, self.name, notes))
        self._held: deque[tuple[Batch, Shape]] = deque()
        held_bytes = largest = 0
        for batch, shape in self._rest:
            self._held.append((batch, shape))
            size = (3 * batch.values.data.nbytes if is_sparse(batch.values) else batch.values.nbytes) + _BATCH_BYTES
            held_bytes, largest = held_bytes + size, max(largest, size)
            if held_bytes > HELD_BYTES:
                break
        else:
            self.amend(once=None)
        if self._first is None:
            remedy = "It can be used only once: make a new one" if kinds.is_one_shot(data) else "Pass one that has rows"
            raise InputError(f"{self.name} has 0 sample(s). {remedy}.")
        self.add_notes(*notes)
        self.amend(read_overhead=2 * largest)
        self._example: Array = self._held[0][0].values[:1].copy()
        self._count(data)

    def _count(self, data: Any) -> None:
        self.amend(n_rows=self._rows if not self.access.once else len(data) if kinds.is_dataset(data) else None)
        batches = len(self._held) + _GUESSED_BATCHES
        with suppress(TypeError):  # a loader's length may be that of an IterableDataset, which has none
            batches = len(data)
        self.amend(guessed_rows=max(self._rows, self._rows * batches // len(self._held)))

    def shape_counts(self) -> dict[Shape, int]:
        if self.access.once:
            return super().shape_counts()
        counts: dict[Shape, int] = {}
        for batch, shape in self._held:
            counts[shape] = counts.get(shape, 0) + batch.values.shape[0]
        return counts

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (block for block, _ in self.shaped_blocks(lambda shape: max_rows))

    def shaped_blocks(self, most: Callable[[Shape], int]) -> Iterator[tuple[Block, Shape]]:
        first_row = 0
        for batch, shape in self._once_only() if self.access.once else self._held:
            for rows in spans(batch.values.shape[0], most(shape)):
                block = LoadedRows(batch.values[rows], first_row + rows.start, self.name)
                block.batch.labels.update({name: texts[rows] for name, texts in batch.labels.items()})
                yield block, shape
            first_row += batch.values.shape[0]

    def _once_only(self) -> Iterator[tuple[Batch, Shape]]:
        if self._state.is_spent:
            raise InputError(
                f"{self.name} can be read only once, and has been. Make a new one, or pass something that can start "
                "again, such as a DataLoader. fit_transform gives the scores from the same reading as the fit."
            )
        self._state.is_spent = True
        while self._held:
            yield self._held.popleft()
        while True:
            # What the stream allocates on a GPU is the caller's, and not the job's.
            with beside(self._example):
                drawn = next(self._rest, None)
            if drawn is None:
                return
            yield drawn

    def fingerprint(self) -> dict[str, str]:
        raise InputError(
            f"A checkpoint cannot resume {self.name}, which may give other rows the next time. Leave out "
            "`checkpoint`, or save the batches as .npy files and fit their folder."
        )

    def _batches(self, given: Iterator[Any]) -> Iterator[tuple[Batch, Shape]]:
        for number, values in enumerate(given):
            if getattr(values, "shape", (1,))[0] == 0 or (isinstance(values, list | tuple) and not values):
                continue
            options = self.schema.options
            if self._first and self._first.schema.feature_names:
                options = replace(options, columns=self._first.schema.feature_names, exclude=None)
            try:
                part = self._open_batch(values, options)
                part.amend(name=f"batch {number} (counting from 0) of {self.name}")
                part = self._matched(part) if self._first else self._describe(part, is_frame(values))
                batches = [block.read() for block in part.blocks(part.estimated_rows)]
            except InputError as error:
                raise type(error)(f"In batch {number} (counting from 0) of {self.name}: {error}") from error
            for batch in batches:
                yield self._own(batch), part.sample_shape

    def _describe(self, first: Source, is_table: bool) -> Source:
        if (
            not is_table
            and not self.schema.options.for_model
            and (self.schema.options.columns or self.schema.options.exclude)
        ):
            raise InputError("columns= and exclude= are for tables, and it is an array. Leave them out.")
        self._first = first
        self.schema = replace(first.schema, name=self.name, n_rows=None, options=self.schema.options)
        self.amend(gpu=first.access.gpu)
        # Later batches may have other types.
        self.amend(
            label_types={name: NUMBERS for name, kind in first.schema.label_types.items() if kind is not None},
            peak_density=min(1.0, 2 * first.schema.peak_density),
        )
        # Whole numbers often turn into fractions later in a table, or in lists.
        is_guess = first.dtype.kind != "f" and first.dtype.itemsize > (1 if is_table else 4)
        self.amend(dtype=DOUBLE if is_guess else first.dtype)
        return first

    def _matched(self, part: Source) -> Source:
        assert self._first is not None
        part, shape, options = (
            aligned(part, self._first.schema, "the first batch"),
            self.sample_shape,
            self.schema.options,
        )
        axis = (options.feature_axis or 0) % (len(shape) + 1)
        fixed = slice(2, None) if options.patches else slice(axis - 1, axis) if axis else slice(None)
        if len(part.sample_shape) != len(shape) or part.sample_shape[fixed] != shape[fixed]:
            raise InputError(
                f"Its samples have the shape {part.sample_shape}, and those before it {shape}. Give all the same "
                "shape. Tokens may differ in number with gpu_pca.open_data(data, feature_axis=-1)."
            )
        if options.patches and len(shape) > 1 and np.less(part.sample_shape[1::-1], options.patches).any():
            raise InputError(f"Its samples have the shape {part.sample_shape}, and hold no patch. Give a smaller one.")
        if (part.schema.density is None) != (self.schema.density is None) or part.access.gpu != self.access.gpu:
            raise InputError("Batches must be all dense or all sparse, and all on one device.")
        if not np.can_cast(part.dtype, self.dtype):
            raise InputError(f"It holds {part.dtype}, and those before it {self.dtype}. Give all the same dtype.")
        return part

    def _own(self, batch: Batch) -> Batch:
        """A copy, since the stream may fill the same buffer again."""
        with beside(batch.values) as xp:
            values = batch.values.astype(self.dtype, copy=True)
            if self.access.once and self._state.bad_value is None and self.dtype.kind == "f":
                self._note_bad_value(values)
            if xp is not np:
                xp.cuda.get_current_stream().synchronize()
        rows = values.shape[0]
        self._rows += rows
        return Batch(values, {name: batch.labels.get(name, [""] * rows) for name in self.schema.label_names})

    def _note_bad_value(self, values: Array) -> None:
        """It could not be looked for afterwards."""
        if not module_of(values).isfinite(values.data if is_sparse(values) else values).all():
            host = to_host(values)
            if is_sparse(host):
                entries = host.tocoo()
                at = np.isfinite(entries.data).argmin()
                row, column = entries.row[at], entries.col[at]
            else:
                row, column = np.unravel_index(np.isfinite(host).argmin(), host.shape)
            kind = "NaN" if np.isnan(host[row, column]) else "infinity"
            name = repr(self.schema.feature_names[column]) if self.schema.feature_names else column
            self._state.bad_value = f"{kind}: {row_name(self._rows + int(row), self.name)}, column {name}"
