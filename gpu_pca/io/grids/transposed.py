"""Features along the first axis, as in genes × samples or bands × height × width."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from gpu_pca.arrays import Array, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays.raw import Layout, RawSource
from gpu_pca.io.arrays.sparse import PIECE, Entries, SparseSource, sorted_source
from gpu_pca.io.feature_labels import distinct_names
from gpu_pca.io.grids.boxes import BoxSource, has_boxes
from gpu_pca.io.grids.cut import Labelling
from gpu_pca.io.row_labels import Axis, Run
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import Window, with_labels
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

_PIECE_BYTES = 2 * MIB


def transposed(source: Source, axes: dict[str, Axis]) -> Source:
    """The source's first label that tells most of its rows apart names the features: a gene, not its chromosome."""
    if source.n_rows == 0:
        raise _no_features(source)
    labels: dict[str, list[str]] = {}
    result: Source
    if source.schema.density is not None:
        result = _sparse(source, labels, Labelling(source.name, axes))
    else:
        result = BoxSource(source if has_boxes(source, 0) else ScratchCopy(source, labels), 0, axes)
    telling = (texts for texts in labels.values() if 2 * len(set(texts)) > len(texts))
    names = next(telling, next(iter(labels.values()), []))
    are_files = len(source.sample_shape) > 1 and names is labels.get("file")
    result.amend(feature_names=distinct_names(names) if any(names) else None, features_are_files=are_files)
    return result


def _pieces(source: Source, rows: int, labels: dict[str, list[str]]) -> Iterator[Array]:
    for block in source.blocks(max(1, rows)):
        batch = block.read()
        for name in source.schema.label_names:
            labels.setdefault(name, []).extend(batch.labels[name])
        yield to_host(batch.values)


def _no_features(source: Source) -> InputError:
    return InputError(f"{source.name} has no rows, so transposed it has 0 feature(s). Pass data that has some.")


class ScratchCopy(RawSource):
    """A source in a scratch file, since no new row is whole before the last of its own has been read."""

    def __init__(self, source: Source, labels: dict[str, list[str]], order: Sequence[int] | None = None) -> None:
        """`labels` is filled with those of the rows. `order` is that of the axes, as the copy gives them."""
        self.source = source
        self.scratch = ScratchArray.lasting(source.dtype, _pieces(source, _PIECE_BYTES // source.row_bytes, labels))
        if not (rows := self.scratch.shape[0] // source.n_features):
            raise _no_features(source)
        layout = Layout(self.scratch.path, 0, (rows, *source.sample_shape), source.dtype)
        super().__init__(layout.transposed(order) if order else layout, source.name)
        self.amend(sequential=True)  # a cluster's workers cannot see the copy
        self.amend(
            files=source.access.files,
            window=source.access.window,
            notes=source.schema.notes,
            options=source.schema.options,
            identifiable=source.access.identifiable,
        )

    def fingerprint(self) -> dict[str, str]:
        return self.source.fingerprint()


def _sparse(source: Source, labels: dict[str, list[str]], labelling: Labelling) -> Source:
    result: Source
    if isinstance(source, SparseSource):
        with on_gpu(source.access.gpu):
            result = SparseSource(source.matrix.T, source.name)
    else:
        shape = (source.n_features, source.estimated_rows)
        result = sorted_source(_entries(source, labels), shape, source.dtype, Path(), source.name)
        result.amend(files=source.access.files)
    result.amend(
        notes=source.schema.notes,
        options=source.schema.options,
        window=source.access.window,
        grid=(source.n_features,),
        label_types=labelling.types(),
    )
    return with_labels(result, tuple(labelling.axes), partial(_row_labels, labelling))


def _entries(source: Source, labels: dict[str, list[str]]) -> Iterator[Entries]:
    first = 0
    for values in _pieces(source, int(PIECE / max(1, source.n_features * source.schema.peak_density)), labels):
        entries = values.tocoo()
        yield entries.col, first + entries.row, entries.data
        first += values.shape[0]


def _row_labels(labelling: Labelling, window: Window) -> dict[str, Sequence[str]]:
    count = window.rows.stop - window.rows.start
    return labelling.labels(Run((count,), 0, count), window.rows.start, {})
