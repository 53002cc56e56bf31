"""Some of a source's rows: those at given positions, or all but those of given names."""

import csv
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from typing import Any, Self

import numpy as np

from gpu_pca.arrays import Array, beside, from_host, lazy_spans
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import LabelledAxis, listed
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.row_labels import Origin
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source, concatenate, origin_of, with_origins
from gpu_pca.io.transforms import MappedSource
from gpu_pca.sizes import MIB

# What may be read for the sake of one row, where rows are taken out of order.
_PIECE_BYTES = MIB // 16
# Decoding more would keep progress and cancellation waiting.
_IMAGES_IN_A_BLOCK = 32

_PAIRED_LABELS = 8
_PLACE = re.compile(r"(?:Row|(.+), (?:row|line)) ([0-9][0-9,]*)")
# macOS spells accents in file names in the second way.
_FORMS: tuple[Any, ...] = ("NFC", "NFD")

# A block, after the position of its first row.
_Placed = tuple[int, Block]


class Subset(MappedSource):
    """The rows at `positions`, in that order. A block that holds none of them is not read, nor is any other image."""

    def __init__(self, source: Source, positions: Array, may_skip: bool = False) -> None:
        """Choose the rows. With `may_skip`, the positions also count images that turn out to be damaged."""
        if source.n_rows is None and source.schema.options.skip_bad and not _is_whole_images(source):
            raise InputError(
                f"Rows of {source.name} cannot be chosen while --skip-bad may drop some. Leave out the damaged files."
            )
        self.positions = positions
        self.is_ascending = bool((np.diff(positions) > 0).all())
        super().__init__(
            source,
            n_rows=None if may_skip else len(positions),
            grid=source.schema.grid and (len(positions),),
            costly=source.access.costly or not self.is_ascending,
            row_axis=source.schema.row_axis and partial(_axis_at, source.schema.row_axis, positions),
            has_panels=False,
            in_memory=False,
            dask_array=None,
            own_placement=None,
        )

    @property
    def estimated_rows(self) -> int:
        return len(self.positions)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        source = self.source
        # The rows that are read, and those that are taken from them, are held together.
        max_rows = piece_rows = max(1, max_rows // 2)
        if _is_whole_images(source):
            max_rows, piece_rows = min(max_rows, _IMAGES_IN_A_BLOCK), 1
        elif not (self.is_ascending or source.access.costly or source.access.sequential):
            piece_rows = max(1, min(max_rows, _PIECE_BYTES // source.row_bytes))
        return (self._in_order if self.is_ascending else self._shuffled)(max_rows, piece_rows)

    def _in_order(self, max_rows: int, piece_rows: int) -> Iterator[Block]:
        """Give each piece a block of its own, unless the pieces are single rows."""
        group: list[_Placed] = []
        for placed in _holding(self.source.blocks(piece_rows), self.positions):
            group.append(placed)
            if len(group) * piece_rows >= max_rows:
                yield self._block_of(group)
                group = []
        if group:
            yield self._block_of(group)

    def _block_of(self, pieces: list[_Placed]) -> Block:
        (first, block), (last, last_block) = pieces[0], pieces[-1]
        rows = self.positions[slice(*np.searchsorted(self.positions, [first, last + last_block.size]))]
        origin = block.origin if len(pieces) == 1 else None
        if origin:
            return _Taken(pieces, rows, origin._replace(lines=np.asarray(origin.lines)[rows - first].tolist()))
        return _Taken(pieces, rows, origin_of(self.source, rows.tolist()))

    def _shuffled(self, max_rows: int, piece_rows: int) -> Iterator[Block]:
        is_sequential = self.source.access.sequential
        pieces = [] if is_sequential else list(_holding(self.source.blocks(piece_rows), np.sort(self.positions)))
        starts = np.array([start for start, _ in pieces], int)
        for part in lazy_spans(len(self.positions), max_rows):
            rows = self.positions[part]
            if is_sequential:  # its blocks hold their rows, so it is gone through again for each of ours
                yield LoadedBlock(_gathered(_holding(self.source.blocks(piece_rows), np.sort(rows)), rows))
            else:
                needed = np.unique(np.searchsorted(starts, rows, "right") - 1)
                yield _Taken([pieces[number] for number in needed], rows, origin_of(self.source, rows.tolist()))

    def row_labels(self) -> dict[str, list[str]]:
        positions = self.positions.tolist()
        return {name: [texts[at] for at in positions] for name, texts in self.source.row_labels().items()}

    def fingerprint(self) -> dict[str, str]:
        digest = hashlib.sha256(self.positions.astype("<i8").data).hexdigest()[:16]
        return {**super().fingerprint(), f"the rows chosen from {self.name}": digest}

    def on_cluster(self, client: Any, decoder_bytes: int) -> Self:
        """Keep the source as it is, since positions cannot be found in files that workers read side by side."""
        return self


def _axis_at(axis_of: Callable[[], LabelledAxis], positions: Array) -> LabelledAxis:
    axis = axis_of()
    return replace(axis, labels=axis.labels and tuple(axis.labels[at] for at in positions.tolist()))


def _is_whole_images(source: Source) -> bool:
    return source.schema.is_image and not source.schema.grid


def _holding(blocks: Iterable[Block], ascending: Array) -> Iterator[_Placed]:
    """Yield the blocks that hold any of the positions."""
    start = 0
    for block in blocks:
        following = np.searchsorted(ascending, start)
        if following < len(ascending) and ascending[following] < start + block.size:
            yield start, block
        start += block.size


class _Taken(Block):
    def __init__(self, pieces: list[_Placed], rows: Array, origin: Origin) -> None:
        self.pieces = pieces
        self.rows = rows
        self.size = len(rows)
        self.origin = origin
        self.holds_rows = any(block.holds_rows for _, block in pieces)

    def read(self) -> Batch:
        return _gathered(self.pieces, self.rows)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return [one for _, block in self.pieces for one in block.remote_ranges()]


def _gathered(pieces: Iterable[_Placed], rows: Array) -> Batch:
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    batches, places = [], []
    for start, block in pieces:
        batch = block.read()  # it has no rows if it is an image that was skipped
        part = slice(*np.searchsorted(ascending, [start, start + batch.values.shape[0]]))
        batches.append(_taken(batch, ascending[part] - start))
        places.append(order[part])
    return _taken(concatenate(batches), np.argsort(np.concatenate(places)))


def _taken(batch: Batch, rows: Array) -> Batch:
    if np.array_equal(rows, np.arange(batch.values.shape[0])):
        return batch
    positions = rows.tolist()
    columns = {name: list(texts) for name, texts in batch.labels.items()}
    with beside(batch.values) as xp:
        values = batch.values[from_host(xp, rows)]
    return replace(batch, values=values, labels={name: [one[at] for at in positions] for name, one in columns.items()})


def readable_rows(source: Source) -> Any:
    """Return the positions of the rows, as a range or an array. A source that cannot count them is read through."""
    if source.n_rows is None and _is_whole_images(source) and source.schema.options.skip_bad:
        return np.flatnonzero([len(block.read().values) for block in source.blocks(1)])
    return range(_count(source))


def _count(source: Source) -> int:
    if source.n_rows is not None:
        return source.n_rows
    return sum(block.size for block in source.blocks(max(1, 4 * MIB // source.row_bytes)))


def positions_of(key: Any, length: int) -> Array:
    """Turn a slice, an integer, integers or a mask into positions from 0."""
    if isinstance(key, tuple) and len(key) == 2 and (key[1] is ... or key[1] == slice(None)):  # as scikit-learn asks
        key = key[0]
    if isinstance(key, slice):
        return np.arange(*key.indices(length))
    rows = np.atleast_1d(key)
    if isinstance(key, tuple) or rows.ndim > 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError("Choose rows by a slice, by integers or by a mask. For features, give open_data columns=.")
    if rows.dtype == bool:
        if len(rows) != length:
            raise IndexError(f"The mask has {len(rows):,} values, and the data has {length:,} rows.")
        return np.flatnonzero(rows)
    if len(outside := rows[(rows < -length) | (rows >= length)]):
        raise IndexError(f"There is no row {outside[0]}: the data has {length:,}, counted from 0.")
    return rows.astype(np.int64) % max(1, length)


def spellings(name: str, folders: Sequence[str] = ()) -> list[str]:
    """Return what a line of a list may stand for, the likeliest first. A path may lead into one of `folders`."""
    found = [name, name.strip()]
    with suppress(csv.Error, ValueError):  # a spreadsheet adds quotes, and commas for empty cells
        (cell,) = filter(None, next(csv.reader([name.strip()])))
        found += [cell.strip(), cell.removeprefix("'")]
    found.append(name.strip().removesuffix(" 00:00:00"))  # as a date is written in a label
    found += [os.path.normpath(one.replace("\\", "/")) for one in found if one]
    for path in map(os.path.abspath, dict.fromkeys(found)):
        found += [path.removeprefix(os.path.join(folder, "")) for folder in folders]
    return list(dict.fromkeys(chain(found, *(map(partial(unicodedata.normalize, form), found) for form in _FORMS))))


def matched(
    names: Sequence[str], present: set[str], folders: Sequence[str], heading: str = "file"
) -> tuple[set[str], list[str]]:
    """Return those of `present` that the names stand for, and the other names. The first may be the `heading`."""
    meanings = {name: [name] if name in present else spellings(name, folders) for name in names}
    found = {name: next((one for one in each if one in present), None) for name, each in meanings.items()}
    others = [name for name in found if found[name] is None and not (name == names[0] and heading in meanings[name])]
    return {one for one in found.values() if one is not None}, others


def without_rows(source: Source, names: Sequence[str], folders: Sequence[str]) -> Source:
    """Leave out the rows that have these names, as the scores or the report give them."""
    if source.access.once:
        raise InputError(f"{source.name} can be read only once, so its rows cannot be chosen. Leave out exclude_rows=.")
    labels = source.row_labels() or {"number from 0": list(map(str, range(_count(source))))}
    placed = _by_place(source, names, len(next(iter(labels.values()))))
    failures = []
    for title, texts in _namings(labels):
        excluded, others = matched(names, set(texts), folders, title)
        if not (unknown := [name for name in others if name not in placed]):
            is_kept = np.array([text not in excluded for text in texts])
            is_kept[[placed[name] for name in others if name in placed]] = False
            return _with_only(source, is_kept, title if excluded else "place")
        failures.append((unknown, title, texts[:3]))
    unknown, title, examples = min(failures, key=lambda failure: len(failure[0]))
    raise InputError(
        f"No row of {source.name} is named {listed(unknown)}. Its rows are named by their {title}, as in "
        f"{listed(examples)}. Correct or remove such names in --exclude-rows, whose file has one on each line."
    )


def _namings(labels: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Yield each label, with those that tell most rows apart first, and then pairs such as "Ohio, 1990"."""
    yield from sorted(labels.items(), key=lambda label: 2 * len(set(label[1])) <= len(label[1]))
    for pair in combinations(list(labels)[:_PAIRED_LABELS], 2):
        yield (
            " and ".join(pair),
            [", ".join(filter(str.strip, texts)) for texts in zip(*map(labels.__getitem__, pair), strict=True)],
        )


def _by_place(source: Source, names: Sequence[str], n_rows: int) -> dict[str, int]:
    """Find the rows that the report calls "Row 7" or "a.csv, line 7", for want of a name."""
    matches = {name: _PLACE.fullmatch(name.strip(' \t",')) for name in names}
    places = {name: (match[1], int(match[2].replace(",", ""))) for name, match in matches.items() if match}
    found = {name: number - 1 for name, (file, number) in places.items() if not file and 0 < number <= n_rows}
    lines: dict[str, dict[int, list[str]]] = {}
    for name, (file, number) in places.items():
        if file:
            lines.setdefault(f"/{file}", {}).setdefault(number, []).append(name)
    start = 0
    for block, origin in with_origins(source, max(1, 4 * MIB // source.row_bytes)) if lines else ():
        for wanted in (lines[file] for file in lines if f"/{origin.name}".endswith(file)):
            found |= {name: at for at, line in enumerate(origin.lines, start) for name in wanted.get(line, ())}
        start += block.size
    return found


def _with_only(source: Source, is_kept: Array, title: str) -> Source:
    if not is_kept.any():
        raise InputError(f"--exclude-rows names every row of {source.name}. List only those to leave out.")
    subset = Subset(source, np.flatnonzero(is_kept), may_skip=source.n_rows is None and source.schema.options.skip_bad)
    return subset.add_notes(f"Left out {np.count_nonzero(~is_kept):,} of {len(is_kept):,} rows, by their {title}.")
