"""Some of a source's rows: those at given positions, or all but those of given names."""

import csv
import hashlib
import os
import pickle
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice
from typing import Any, Self

import numpy as np

from gpu_pca.arrays import Array, beside, from_host, lazy_spans
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import LabelledAxis, listed
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.row_labels import Origin, position_name
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source, concatenate, origin_of, with_origins
from gpu_pca.io.transforms import MappedSource
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

# What may be read for the sake of one row, where the rows lie far apart.
_PIECE_BYTES = MIB // 16
# Rows that are out of order are sorted this many bytes at a time.
_SORTED_BYTES = 8 * MIB
# Decoding more would keep progress and cancellation waiting.
_IMAGES_IN_A_BLOCK = 32

_PAIRED_LABELS = 8
_PLACE = re.compile(r"(?:(Row)|line|(.+), (?:row|line)) ([0-9][0-9,]*)")
# macOS spells accents in file names in the second way.
_FORMS: tuple[Any, ...] = ("NFC", "NFD")

# A block, after the position of its first row.
_Placed = tuple[int, Block]
Names = tuple[str | int, ...]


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
            row_axis=source.schema.row_axis and partial(_axis_at, source.schema.row_axis, positions),
            has_panels=False,
            in_memory=False,
            dask_array=None,
            own_placement=None,
        )
        if not self.is_ascending and (source.access.sequential or not _is_whole_images(source)):
            held = 3 * min(_SORTED_BYTES, source.estimated_rows * _stored_row_bytes(source))
            self.amend(sequential=True, costly=True, read_overhead=source.access.read_overhead + held)

    @property
    def estimated_rows(self) -> int:
        return len(self.positions)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        max_rows = max(1, max_rows // 2)  # the rows that are read, and those that are taken from them, are both held
        if _is_whole_images(self.source):
            max_rows = min(max_rows, _IMAGES_IN_A_BLOCK)
        if self.is_ascending:
            return self._in_order(max_rows)
        return self._through_scratch(max_rows) if self.access.sequential else self._shuffled_images(max_rows)

    def _piece_rows(self, max_rows: int) -> int:
        """Return how many rows to read at a time: few, where reading the rows between would take longer."""
        source = self.source
        if _is_whole_images(source):
            return 1
        are_far_apart = source.estimated_rows * source.row_bytes > 4 * _PIECE_BYTES * len(self.positions)
        if are_far_apart and not (source.access.costly or source.access.sequential or self.is_ascending):
            return max(1, min(max_rows, _PIECE_BYTES // source.row_bytes))
        return max_rows

    def _in_order(self, max_rows: int) -> Iterator[Block]:
        piece_rows = self._piece_rows(max_rows)
        pieces = _holding(self.source.blocks(piece_rows), self.positions)
        while group := list(islice(pieces, max_rows // piece_rows)):
            (first, _), (last, block) = group[0], group[-1]
            yield self._taken(
                group, self.positions[slice(*np.searchsorted(self.positions, [first, last + block.size]))]
            )

    def _shuffled_images(self, max_rows: int) -> Iterator[Block]:
        images = dict(_holding(self.source.blocks(1), np.sort(self.positions)))
        for part in lazy_spans(len(self.positions), max_rows):
            rows = self.positions[part]
            yield self._taken([(row, images[row]) for row in np.unique(rows).tolist()], rows)

    def _taken(self, pieces: list[_Placed], rows: Array) -> Block:
        first, origin = pieces[0][0], pieces[0][1].origin
        if origin and len(pieces) == 1:
            return _Taken(pieces, rows, origin._replace(lines=np.asarray(origin.lines)[rows - first].tolist()))
        return _Taken(pieces, rows, origin_of(self.source, rows.tolist()))

    def _through_scratch(self, max_rows: int) -> Iterator[Block]:
        """Read the source once, and put each row aside with those that are to be its neighbours."""
        run_rows = max(1, _SORTED_BYTES // _stored_row_bytes(self.source))
        order = np.argsort(self.positions, kind="stable")
        ascending = self.positions[order]
        runs: list[list[slice]] = [[] for _ in range(0, len(order), run_rows)]
        with closing(ScratchArray(np.dtype(np.uint8))) as scratch:
            for start, block in _holding(self.source.blocks(self._piece_rows(run_rows)), ascending):
                batch = block.read()
                batch = replace(batch, labels={name: list(texts) for name, texts in batch.labels.items()})
                places = np.sort(order[slice(*np.searchsorted(ascending, [start, start + batch.values.shape[0]]))])
                for own in filter(len, np.split(places, np.flatnonzero(np.diff(places // run_rows)) + 1)):
                    piece = own, _rows_of(batch, self.positions[own] - start)
                    runs[own[0] // run_rows].append(scratch.append(pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)))
            for run in filter(None, runs):
                each, batches = zip(*(pickle.loads(scratch[part].data) for part in run), strict=True)
                places, batch = np.concatenate(each), concatenate(batches)
                del batches
                for rows in np.array_split(np.argsort(places), -(-len(places) // max_rows)):
                    block = LoadedBlock(_rows_of(batch, rows))
                    block.origin = origin_of(self.source, self.positions[places[rows]].tolist())
                    yield block

    def row_labels(self) -> dict[str, list[str]]:
        positions = self.positions.tolist()
        return {name: [texts[at] for at in positions] for name, texts in self.source.row_labels().items()}

    def fingerprint(self) -> dict[str, str]:
        digest = hashlib.sha256(self.positions.astype("<i8").data).hexdigest()[:16]
        return {**super().fingerprint(), f"the rows chosen from {self.name}": digest}

    def for_tasks(self, client: Any, decoder_bytes: int) -> Self:
        """Keep the source as it is, since positions cannot be found in files that workers read side by side."""
        return self


def _axis_at(axis_of: Callable[[], LabelledAxis], positions: Array) -> LabelledAxis:
    axis = axis_of()
    return replace(axis, labels=axis.labels and tuple(axis.labels[at] for at in positions.tolist()))


def _stored_row_bytes(source: Source) -> int:
    return source.row_bytes if source.schema.density is None else int(3 * source.row_bytes * source.schema.density) + 8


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
        order = np.argsort(self.rows, kind="stable")
        ascending = self.rows[order]
        batches, places = [], []
        for start, block in self.pieces:
            batch = block.read()  # it has no rows if it is an image that was skipped
            part = slice(*np.searchsorted(ascending, [start, start + batch.values.shape[0]]))
            batches.append(_rows_of(batch, ascending[part] - start))
            places.append(order[part])
        return _rows_of(concatenate(batches), np.argsort(np.concatenate(places)))

    def remote_ranges(self) -> Sequence[ByteRange]:
        return [one for _, block in self.pieces for one in block.remote_ranges()]


def _rows_of(batch: Batch, rows: Array) -> Batch:
    if len(rows) == batch.values.shape[0] and np.array_equal(rows, np.arange(len(rows))):
        return batch
    columns = {name: texts if isinstance(texts, list) else list(texts) for name, texts in batch.labels.items()}
    with beside(batch.values) as xp:
        values = batch.values[from_host(xp, rows)]
    return replace(
        batch, values=values, labels={name: [one[at] for at in rows.tolist()] for name, one in columns.items()}
    )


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


def without_rows(source: Source, given: Names, folders: Sequence[str]) -> Source:
    """Leave out the rows that have these names, as the scores, the diagnostics or the report give them."""
    if source.access.once:
        raise InputError(f"{source.name} can be read only once, so its rows cannot be chosen. Leave out exclude_rows=.")
    names = list(map(str, given))
    own = source.row_labels()
    labels = own or {"index": list(map(str, range(_count(source))))}
    heading = next((one for one in spellings(names[0]) if one in labels or one == "line"), None)
    if heading == "line" and heading not in labels and all(name.strip().isdecimal() for name in names[1:]):
        names = [f"line {name.strip()}" for name in names[1:]]
    placed = _by_place(source, names, len(next(iter(labels.values()))))
    found: dict[str, Array] = {}
    failures = []
    for title, texts in _namings(labels, heading, is_cut=bool(source.schema.grid)):
        if found and (title not in labels or not _tells_apart(texts)):
            break
        excluded, others = matched(names, set(texts), folders, title)
        if unknown := [name for name in others if name not in placed]:
            failures.append((unknown, title, texts[:3]))
            continue
        found[title] = is_kept = np.array([text not in excluded for text in texts])
        is_kept[[placed[name] for name in others]] = False
        if not excluded or title == heading or all(isinstance(name, int) for name in given):
            return _with_only(source, is_kept, title if excluded else "place")
        if not own:
            raise InputError(
                f"The rows of {source.name} have no names, and the numbers in --exclude-rows may count from 0 or from "
                "1. Put a heading above them: `line` for those of a file of diagnostics, or `index` to count from 0."
            )
    if len({one.tobytes() for one in found.values()}) > 1:
        raise InputError(
            f"The names in --exclude-rows stand for different rows of {source.name} under the labels "
            f"{listed(list(found))}. Put the label that is meant above them, as a heading."
        )
    if found:
        return _with_only(source, found[title := next(iter(found))], title)
    unknown, title, examples = min(failures, key=lambda failure: len(failure[0]))
    raise InputError(
        f"No row of {source.name} is named {listed(unknown)}. Its rows are named by their {title}, as in "
        f"{listed(examples)}. Correct or remove such names in --exclude-rows, whose file has one on each line."
    )


def _tells_apart(texts: list[str]) -> bool:
    return 2 * len(set(texts)) > len(texts)


def _namings(labels: dict[str, list[str]], heading: str | None, is_cut: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each label, the likeliest first, then pairs such as "Ohio, 1990", and then whole positions."""
    yield from sorted(labels.items(), key=lambda label: (label[0] != heading, not _tells_apart(label[1])))
    for titles in [*combinations(list(labels)[:_PAIRED_LABELS], 2), *[tuple(labels)] * is_cut]:
        rows = zip(*map(labels.__getitem__, titles), strict=True)
        yield " and ".join(titles), [", ".join(filter(str.strip, texts)) for texts in rows]
    if is_cut:
        yield "position", [position_name(labels, row) for row in range(len(next(iter(labels.values()))))]


def _by_place(source: Source, names: Sequence[str], n_rows: int) -> dict[str, int]:
    """Find the rows that the report calls "Row 7" or "a.csv, line 7", for want of a name."""
    found: dict[str, int] = {}
    lines: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if match := _PLACE.fullmatch(name.strip(' \t"').rstrip('",')):
            number = int(match[3].replace(",", ""))
            if not match[1]:
                lines.setdefault(f"/{match[2]}" if match[2] else "", {}).setdefault(number, []).append(name)
            elif 0 < number <= n_rows:
                found[name] = number - 1
    # The report leaves out the folder that the inputs share, so of x.npy and a/x.npy, "x.npy" is the former.
    candidates: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for block, origin in with_origins(source, max(1, 4 * MIB // source.row_bytes)) if lines else ():
        for file in (file for file in lines if f"/{origin.name}".endswith(file)):
            for at, line in enumerate(origin.lines, start):
                for name in lines[file].get(line, ()):
                    candidates.setdefault(name, []).append((origin.name.count("/") if file else 0, at))
        start += block.size
    for name, rows in candidates.items():
        (depth, found[name]), *others = sorted(rows)
        if others and others[0][0] == depth:
            raise InputError(
                f"Several inputs of {source.name} have a {name}. In --exclude-rows, name such a row "
                "with its input's whole path, as in: data/a.csv, line 7."
            )
    return found


def _with_only(source: Source, is_kept: Array, title: str) -> Source:
    if not is_kept.any():
        raise InputError(f"--exclude-rows names every row of {source.name}. List only those to leave out.")
    subset = Subset(source, np.flatnonzero(is_kept), may_skip=source.n_rows is None and source.schema.options.skip_bad)
    return subset.add_notes(f"Left out {np.count_nonzero(~is_kept):,} of {len(is_kept):,} rows, by their {title}.")
