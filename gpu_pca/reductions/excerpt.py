"""The parts of the rows that a report may show. Only these leave the worker that reads the rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, is_sparse, largest, to_host
from gpu_pca.backends.base import Backend


class Extract(NamedTuple):
    """Of one batch, on the host."""

    rows: Array  # positions in the batch, in order
    examples: Array  # those of them that were chosen for their position alone
    values: Array  # the excerpt's `columns` of those rows
    previews: Array  # of every row
    column_gaps: Array  # the number of NaNs in each of the excerpt's `columns`


@dataclass(frozen=True)
class Excerpt:
    """Asks for a few columns of every row, and for more columns of the rows that lead their batch.

    A row that leads all the data by some measure leads its own batch too, so these rows include the overall leaders.
    """

    variances: Array  # of the components that T² and the errors are measured with
    columns: Array
    outliers: int  # rows with the largest T², and as many with the largest error
    ends: tuple[int, int]  # of how many components, and how many rows at each end
    examples: int
    preview_columns: Array  # a preview is the mean over the first axis, which smooths a thumbnail

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def most_rows(self) -> int:
        return 2 * self.outliers + 2 * self.ends[0] * self.ends[1] + self.examples

    def extract(self, backend: Backend, values: Array, scores: Array, errors: Array) -> Extract:
        """Takes the parts of `values`, which still have their gaps."""
        scores, length = to_host(scores), len(errors)
        t2 = (np.square(scores[:, : self.rank], dtype=DOUBLE) / to_host(self.variances)).sum(axis=1)
        step = max(1, -(-length // self.examples))
        examples = np.arange(step // 2, length, step)
        leaders = [largest(measure, self.outliers) for measure in (t2, to_host(errors))]
        leaders += [largest(sign * along, self.ends[1]) for along in scores.T[: self.ends[0]] for sign in (1, -1)]
        rows = np.unique(np.concatenate([examples, *leaders]))
        kept = take_columns(backend, values[backend.xp.asarray(rows)], self.columns)
        previews = to_host(self._previews(backend, values))
        return Extract(rows, examples, to_host(kept), previews, to_host(self._column_gaps(backend, values)))

    def _column_gaps(self, backend: Backend, values: Array) -> Array:
        if is_sparse(values) or values.dtype.kind != "f":
            return np.zeros(len(self.columns), int)
        return backend.xp.isnan(values).sum(axis=0)[backend.xp.asarray(self.columns)]

    def _previews(self, backend: Backend, values: Array) -> Array:
        first, *others = self.preview_columns
        previews = take_columns(backend, values, first)
        if not others:
            return previews
        total = previews.astype(np.uint16 if values.dtype == np.uint8 else DOUBLE)
        for columns in others:
            total += take_columns(backend, values, columns)
        count = len(self.preview_columns)
        return (total / count if values.dtype.kind == "f" else (total + count // 2) // count).astype(values.dtype)


def take_columns(backend: Backend, values: Array, columns: Array) -> Array:
    columns = backend.xp.asarray(columns)
    return backend.dense(values[:, columns]) if is_sparse(values) else values.take(columns, axis=1)
