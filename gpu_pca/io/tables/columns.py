"""Which columns of a table are features, and which travel to the scores as labels."""

import copy
import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import distinct_names
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS
from gpu_pca.io.source import Access, Batch, Schema, Source
from gpu_pca.io.tables.cells import Kind, Notation, checked_length, is_number, listed, quoted, shape_of

# What pandas, readr, pyarrow and Dask call row names that had no header.
_PLACEHOLDER = re.compile(r"|Unnamed: 0(?:\.\d+)*|\.\.\.1|__index_level_\d+__|__null_dask_index__")
_IDENTIFIER = re.compile(
    r"(?i:(?:.*[\W_])?id|id[\W_].*|(?:sample|subject|patient|user|item|row|case|record|customer)[\W_]?(?:id|no|nr|number)"
    r")|.*[a-z0-9]I[dD]"
)
_ROW_NUMBER = re.compile(r"idx|index|rownames|no\.?|nr\.?|#", re.I)  # in the first column only, as NO is a gas too
_BETWEEN_ITEMS = re.compile(r"[\s,;|()[\]{}]+")
ROWS_WEIGHED = 32


class EmptyTableError(InputError):
    """An error in a lone file, but usual among the parts of a table."""


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]  # of every column in the table, each different
    features: Sequence[int]
    labels: dict[str, int]


class TableSource(Source):
    columns: Columns
    converter: Any  # a `Converter`, whose module loads Arrow
    # Columns of numbers that are neither features nor labels.
    unused: tuple[str, ...] = ()
    has_tokens = False  # each cell holds a list of vectors, and every vector is to be a row
    codes: Sequence[int] = ()  # the columns of numbers that were set aside as identifiers or dates

    def __init__(self, name: str, options: ReadOptions, access: Access, n_rows: int | None = None) -> None:
        """Begin a schema, which is filled in as the columns are chosen."""
        super().__init__(Schema(name, DOUBLE, (), n_rows, options=options), access)

    @property
    def options(self) -> ReadOptions:
        return self.schema.options

    def follow_converter(self) -> None:
        """Give the schema the shape and the dtype of the rows that `converter` makes."""
        self.amend(sample_shape=self.converter.sample_shape, dtype=self.converter.dtype)

    def with_gaps(self, allowed: bool) -> Source | None:
        other = copy.copy(self).amend(options=replace(self.options, gaps=allowed))
        other.converter = replace(self.converter, gaps=allowed)
        other.follow_converter()
        return other

    def named_as_identifiers(self, headers: Sequence[str]) -> list[int]:
        """Return the columns whose names, such as id, sample_id or PassengerId, say that they are no measurements."""
        return [
            i
            for i, header in enumerate(headers)
            if _IDENTIFIER.fullmatch(header) or (i == 0 and _ROW_NUMBER.fullmatch(header))
        ]

    def find_vectors(
        self, headers: Sequence[str], kinds: list[Kind], first_values: Callable[[int], Sequence[object]]
    ) -> dict[int, tuple[int, ...]]:
        """Mark in `kinds` the texts and nested values that are the table's vectors, and return their shapes.

        Unless they are named, they must outweigh the columns of numbers: a bounding box is not the data.
        """
        named = [i for i in positions_of(self.options.columns or (), headers) if i is not None]
        excluded = set(positions_of(self.options.exclude or (), headers))
        offered = named if self.options.columns else array("q", (i for i in range(len(kinds)) if i not in excluded))
        if not named and any(kinds[i] is Kind.VECTOR for i in offered):
            return {}
        numbers = -1 if named else sum(kinds[i] is Kind.NUMBER for i in offered)
        shapes = {}
        for i in (i for i in offered if kinds[i] in (Kind.TEXT, Kind.OTHER)):
            values = [value for value in first_values(i)[:ROWS_WEIGHED] if value is not None]
            found = [shape for value in values if (shape := shape_of(value))]
            if found and 2 * len(found) >= len(values) and _usual_weight(values) > numbers:
                kinds[i], shapes[i] = Kind.VECTOR, checked_length(found[0], headers[i])
        return shapes

    def choose_columns(
        self, headers: Sequence[str], kinds: Sequence[Kind], named: bool, codes: Collection[int] = ()
    ) -> None:
        """Apply the options. `named` is false where the headers are only the columns' numbers.

        The columns in `codes` hold numbers that identify something. They are labels, unless there are no others.
        """
        # Row names are named last, so that a column called "row" keeps its name.
        row_names = [i for i, kind in enumerate(kinds) if kind is Kind.ROW_NAMES]
        others = (header or f"column {i + 1}" for i, header in enumerate(headers) if kinds[i] is not Kind.ROW_NAMES)
        distinct = list(distinct_names([*others, *(_row_label(headers[i]) for i in row_names)]))
        for count, i in enumerate(row_names):
            distinct.insert(i, distinct.pop(count - len(row_names)))
        names = tuple(distinct)
        excluded = self._excluded(names)
        has_others = any(kind is Kind.NUMBER and i not in codes and i not in excluded for i, kind in enumerate(kinds))
        self.codes = sorted(set(codes) - excluded) if has_others and Kind.VECTOR not in kinds else []
        excluded = self.excluded = excluded.union(self.codes)
        features = array("q", self._features(names, kinds, excluded, named))
        rest = np.delete(np.arange(len(names)), features).tolist()
        self.codes = [i for i in self.codes if i in rest]
        by_kind = {kind: [i for i in rest if kinds[i] is kind] for kind in Kind}
        has_vector = any(kinds[i] is Kind.VECTOR for i in features)
        spare = [i for i in by_kind[Kind.NUMBER] if i not in excluded]
        # Beside embeddings, a column of numbers is an identifier or a class.
        beside, unused = (spare, []) if has_vector else ([], spare)
        text = sorted(by_kind[Kind.TEXT] + by_kind[Kind.FLAG])
        empty = [i for i in by_kind[Kind.EMPTY] if headers[i]]
        left_out = [i for i in by_kind[Kind.NUMBER] if i in excluded]
        labels = by_kind[Kind.ROW_NAMES] + sorted(text + empty + beside + left_out)

        self.columns = Columns(
            names,
            features,
            {names[i] if named or kinds[i] is Kind.ROW_NAMES else f"column {names[i]}": i for i in labels},
        )
        counted = (Kind.NUMBER, Kind.ROW_NAMES)
        self.amend(
            label_names=tuple(self.columns.labels),
            label_types={name: NUMBERS for name, i in self.columns.labels.items() if kinds[i] in counted},
        )
        self.unused = tuple(names[i] for i in unused)
        if named and not has_vector:
            self.amend(feature_names=tuple(self.options.columns or (names[i] for i in features)))
        for what, positions in (
            ("Text columns set aside as labels", text),
            ("Identifiers and dates set aside as labels (--columns overrides)", self.codes),
            ("Columns with no values set aside", empty),
            ("Columns set aside as labels, beside the list column", beside),
            ("Columns not chosen", unused),
            (
                "Saved row numbers or names set aside",
                [i for i in by_kind[Kind.ROW_NAMES] if _is_saved(headers[i])],
            ),
            ("Columns of bytes or nested values left out", by_kind[Kind.OTHER] + by_kind[Kind.VECTOR]),
        ):
            if positions:
                self.add_notes(f"{what}: {listed([names[i] for i in positions])}.")

    def refuse_lost_data(self, kinds: Sequence[Kind], first_values: Callable[[int], Sequence[object]]) -> None:
        """Stop if columns that cannot be used hold more than the features, which are then likely ids or classes."""
        features = self.columns.features
        if self.options.columns or kinds[features[0]] is Kind.VECTOR:
            return
        unusable = (i for i, kind in enumerate(kinds) if kind in (Kind.TEXT, Kind.OTHER) and i not in self.excluded)
        weights = {i: _usual_weight(first_values(i)[:ROWS_WEIGHED]) for i in unusable}
        if sum(weights.values()) > len(features):
            heavy = listed([self.columns.names[i] for i, weight in weights.items() if weight])
            raise InputError(
                f"Most of the data in {self.name} lie in {heavy}, as bytes, nested values or text, which cannot be "
                "features. Store the numbers in columns of numbers, or in one column of lists; save pictures "
                f"as files. To fit only {listed([self.columns.names[i] for i in features], 5)}, leave those out with "
                "--exclude."
            )

    def _excluded(self, names: Sequence[str]) -> set[int]:
        found = positions_of(self.options.exclude or (), names)
        # With `columns` the features are settled, as in a transform, whose input need not have the rest.
        if self.options.columns is None and not self.options.for_model:
            self._check_found(self.options.exclude or (), found, names)
        return {position for position in found if position is not None}

    def _features(self, names: Sequence[str], kinds: Sequence[Kind], excluded: set[int], named: bool) -> Sequence[int]:
        numbers, vectors = (
            array("q", (i for i, kind in enumerate(kinds) if kind is wanted and i not in excluded))
            for wanted in (Kind.NUMBER, Kind.VECTOR)
        )
        wanted = self.options.columns
        if wanted is None:
            if len(vectors) > 1:
                choices = listed([names[i] for i in vectors])
                raise InputError(f"{self.name} has several list columns: {choices}. Choose with --columns.")
            if not vectors and not numbers:
                raise InputError(
                    f"{self.name} has 0 feature(s): no column of numbers{' is left' if excluded else ''}. "
                    f"Its columns are: {listed(names) or 'none'}. "
                    "If a text file was split wrongly, give --delimiter."
                )
            return vectors or numbers
        found = positions_of(wanted, names)
        if not named and len(wanted) == len(numbers) > 0 and not any(map(str.isdigit, wanted)):
            if self.options.skip_rows and self.options.header is None:
                raise InputError(
                    f"{self.name} has no column names after --skip-rows {self.options.skip_rows}, which may "
                    "have skipped its header and some rows. Give this file's own --skip-rows (0 for none), or "
                    "--no-header."
                )
            self.add_notes(f"{self.name} has no column names, so its columns are taken in order.")
            return numbers
        self._check_found(wanted, found, names)
        features = [position for position in found if position is not None]
        if not features or len(set(features)) < len(features):
            raise InputError(f"--columns must name each column once, and at least one: got {listed(wanted)}.")
        for position in features:
            if kinds[position] is Kind.OTHER:
                raise InputError(f"Column {quoted(names[position])} of {self.name} does not hold numbers.")
        return features

    def _check_found(self, wanted: Sequence[str], found: list[int | None], names: Sequence[str]) -> None:
        if missing := [name for name, position in zip(wanted, found, strict=True) if position is None]:
            raise InputError(f"{self.name} has no column {listed(missing)}. Its columns are: {listed(names, 30)}.")


def notation_of(options: ReadOptions) -> Notation:
    """Return the notation of numbers stored as text, where it is not worked out from a file."""
    if options.decimal not in (None, ".", ","):
        raise InputError(f"--decimal {options.decimal!r} is not a decimal mark. Give '.' or ','.")
    return Notation(options.decimal or ".", grouped=options.decimal is not None)


def rows_of(batch: Batch, rows: slice) -> Batch:
    return Batch(batch.values[rows], {name: texts[rows] for name, texts in batch.labels.items()})


def is_placeholder(header: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(header))


def _usual_weight(values: Sequence[object]) -> float:
    weights = [_weight(value) for value in values if value is not None]
    return sum(weights) // max(1, len(weights))


def _weight(value: object) -> int:
    """Return about how many numbers a value stands for. A name, a code, a date or a list of tags stands for none."""
    if isinstance(value, bytes):
        return len(value) // 8 if len(value) > 32 else 0  # a hash is a name
    if isinstance(value, dict):
        return sum(_weight(item) or 1 for item in value.values())
    if isinstance(value, list | tuple | np.ndarray):
        return sum(map(_weight, value))
    if not isinstance(value, str):
        return isinstance(value, int | float | np.number)
    items = _BETWEEN_ITEMS.split(value)
    numbers = sum(map(is_number, items))
    if numbers >= 8 or value.startswith("[") or shape_of(value):
        return numbers
    # Prose, or bytes and objects that were written out as text, outweigh only a lone feature.
    return 2 if len(items) > 30 or value.startswith(("{", "b'")) else int(is_number(value) and "." in value)


def _is_saved(header: str) -> bool:
    """Say whether a library read these row names as an ordinary column, which the user may expect to stay."""
    return header.startswith(("Unnamed: 0", "...1"))


def _row_label(header: str) -> str:
    return "row" if is_placeholder(header) else header


def positions_of(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Match exactly or, where one column alone fits, regardless of case, spacing and Unicode form."""
    exact = {name: position for position, name in enumerate(names)} if wanted else {}
    loose: dict[str, int | None] = {}
    if not all(name in exact for name in wanted):
        taken = set(wanted)
        for position, name in enumerate(names):
            if name not in taken:
                loose[_folded(name)] = None if _folded(name) in loose else position
    return [exact[name] if name in exact else loose.get(_folded(name)) for name in wanted]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name.removeprefix("'")).casefold().split())
