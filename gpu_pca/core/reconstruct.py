"""Rows as a model rebuilds, fills or whitens them: in the shape that they were cut from, and in files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, beside, result_dtype, spans, to_host
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.transform import stream_scores
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import distinct_names
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.grids.cut import CutSource, Patches, box_of, box_runs
from gpu_pca.io.grids.rows import patches_of
from gpu_pca.io.layout import Layout
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.io.outputs.images import open_images
from gpu_pca.io.outputs.rows import AxisWriter, open_rows
from gpu_pca.io.row_labels import runs_of
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves
from gpu_pca.reductions.scores import Scored
from gpu_pca.sizes import MIB, format_size

_PATCH_BYTES = 16 * MIB
# Rows are restored together up to this size, so that wide components are not read again for each of them.
RESTORED_BYTES = 64 * MIB
# In a whitened image, black and white lie this many standard deviations from zero.
WHITENED_RANGE = 4
# Only memory beyond this goes into longer runs of rows, so that a limit quoted as enough stays enough.
_AMPLE_BYTES = 128 * MIB
# For each column: a CSV's name and cell while a line is formatted; Parquet's schema and buffers.
_CSV_COLUMN_BYTES, _PARQUET_COLUMN_BYTES = 200, 3000
# Parquet also keeps a record of each column of each row group, of at least this size, until the file is closed.
_RECORD_BYTES, _GROUP_BYTES = 1000, 4 * MIB


# Makes a job's rows in the original units, and hands them to a writer with their labels.
_Write = Callable[[Array, dict[str, Sequence[str]]], None]
_Stream = Callable[[Job, Model, _Write], None]


def stored_axis(options: ReadOptions, ndim: int) -> int:
    """Return where the features belong in an array of so many axes. Rows that were flattened keep theirs last."""
    axis = options.feature_axis
    return axis % ndim if axis is not None and -ndim <= axis < ndim else ndim - 1


def restored_shape(model: Model, grid: tuple[int, ...]) -> tuple[int, ...]:
    if model.read_options.patches and len(grid) == 3:
        return (grid[0], *patches_of(model.read_options).extent(grid[1:]), *model.sample_shape[2:])
    axis = stored_axis(model.read_options, len(grid) + 1)
    return (*grid[:axis], model.n_features, *grid[axis:])


def restore_shaped(model: Model, scores: Array) -> Array:
    """Restore scores of shape (*grid, k) to the shape that their rows were cut from."""
    options, grid = model.read_options, scores.shape[:-1]
    if not options.cuts:
        return model.restore(scores)
    with beside(scores) as xp:
        flat = scores.reshape(math.prod(grid), scores.shape[-1])
        if not options.patches or len(grid) != 3:
            rows = model.restore(flat).reshape(*grid, model.n_features)
            return xp.moveaxis(rows, -1, stored_axis(options, rows.ndim))
        cutter, pictures = patches_of(options), xp.zeros(restored_shape(model, grid), result_dtype(scores.dtype))
        # Overlapping patches are many times as large as their pictures.
        for rows in box_runs(grid, max(1, _PATCH_BYTES // (8 * model.n_features))):
            _add(cutter, pictures, grid, rows, model.restore(flat[rows]))
        cutter.average(pictures, grid[1:])
        return pictures


def _add(cutter: Patches, pictures: Array, grid: tuple[int, ...], rows: slice, patches: Array) -> None:
    box = box_of(grid, rows)
    shape = (*(part.stop - part.start for part in box), *cutter.row_shape(pictures.shape[1:]))
    cutter.add(pictures[box[0]], patches.reshape(shape), box[1].start, box[2].start)


class PictureBuilder:
    """Takes the restored pixels or patches of a pass, and hands each finished picture to `write`, with its name."""

    def __init__(self, options: ReadOptions, stored: DType, write: Callable[[Array, str], None]) -> None:
        self.cutter = patches_of(options) if options.patches else Patches((1, 1), (1, 1))
        self.dtype, self.write = canvas_dtype(stored), write
        self.canvas: Array = None

    def __call__(self, values: Array, labels: Mapping[str, Sequence[str]]) -> None:
        at = 0
        for run in runs_of(labels):
            (height, width, *channels), grid = run.sample_shape, run.grid[1:]
            for part in run.by_sample():
                if part.start == 0:
                    self.canvas = np.zeros((1, *self.cutter.extent(grid), *channels), self.dtype)
                for rows in box_runs(part.grid, len(part), part.start, part.stop):
                    patches = values[at + rows.start - part.start : at + rows.stop - part.start]
                    _add(self.cutter, self.canvas, part.grid, rows, patches)
                if part.stop == math.prod(grid):
                    self.cutter.average(self.canvas, grid)
                    self.write(self.canvas[0, :height, :width], labels["file"][at] if "file" in labels else "")
                    self.canvas = None
                at += len(part)


def canvas_dtype(stored: DType) -> DType:
    return SINGLE if stored.itemsize == 1 else DOUBLE


def write_imputed(job: Job, model: Model, path: Location) -> None:
    write_rows(job, model, path, _stream_imputed)


def write_rows(job: Job, model: Model, path: Location, stream: _Stream) -> None:
    """Write the rows of `stream`. An .npy file keeps the samples' shape, and a table keeps the labels."""
    source, names, is_array = job.source, list(model.feature_names or ()), path.suffix.lower() == ".npy"
    schema, grid = source.schema, source.schema.grid or ()
    has_features_last = stored_axis(schema.options, len(grid) + 1) == len(grid)
    if grid and is_array and schema.options.patches:
        _write_picture_array(job, model, path)
    elif is_array and not has_features_last:
        with atomic_path(path) as partial:
            _write_along_axis(job, model, partial, stream)
    elif len(grid) == 1 and not has_features_last:
        _write_transposed_table(job, model, path, stream)
    else:
        if not is_array:
            _make_room_for_table(job, path, source.estimated_rows, source.n_features)
            names = names or [f"x{column}" for column in range(model.n_features)]
        dtype, types = result_dtype(source.dtype), schema.label_types
        with open_rows(path, names, dtype, schema.label_names, source.sample_shape, label_types=types) as writer:
            stream(job, model, writer.write)


def _write_along_axis(job: Job, model: Model, path: Path, stream: _Stream, names: list[str] | None = None) -> Layout:
    """Write an .npy file whose features do not come last. The rows' first label is added to `names`."""
    source, grid = job.source, job.source.schema.grid or ()
    axis, dtype = stored_axis(source.schema.options, len(grid) + 1), result_dtype(source.dtype)
    with path.open("wb") as file:
        writer = AxisWriter(file, (*grid[:axis], model.n_features, *grid[axis:]), axis, dtype)

        def write(rows: Array, labels: dict[str, Sequence[str]]) -> None:
            writer.write(rows)
            if names is not None:
                names.extend(labels[source.schema.label_names[0]])

        stream(job, model, write)
        writer.finish()
    return Layout(path, writer.offset, writer.shape, dtype)


def _write_transposed_table(job: Job, model: Model, path: Location, stream: _Stream) -> None:
    """Write a table through a scratch file, since none of its lines is whole before the last row is restored."""
    _make_room_for_table(job, path, job.source.n_features, job.source.estimated_rows)
    features, names = model.feature_names, list[str]()
    with temporary(scratch_path()) as scratch:
        scratch.touch(0o600)
        table = _write_along_axis(job, model, scratch, stream, names)
        with open_rows(path, distinct_names(names), table.dtype, ["row"] if features else [], (len(names),)) as writer:
            for lines in spans(model.n_features, MIB // (8 * len(names))):
                writer.write(
                    table.read(lines, slice(0, len(names))), {"row": list(features[lines])} if features else {}
                )


def _write_picture_array(job: Job, model: Model, path: Location) -> None:
    source = job.source
    shape, *others = _picture_shapes(source)
    if others:
        raise InputError(
            f"The pictures of {source.name} differ in size, so they are not one array. Write image files to a "
            "folder, or rebuild each size by itself."
        )
    with open_rows(path, [], result_dtype(source.dtype), [], shape) as writer:
        _stream_pictures(job, model, lambda picture, name: writer.write(picture[None], {}))


def _picture_shapes(source: Source) -> set[tuple[int, ...]]:
    return {shape for part in leaves(source) if isinstance(part, CutSource) for shape in part.source.shape_counts()}


def _stream_pictures(job: Job, model: Model, write: Callable[[Array, str], None]) -> None:
    source = job.source
    largest = max(map(math.prod, _picture_shapes(source)))
    job.reserve(2 * largest * canvas_dtype(source.dtype).itemsize)  # the picture, and its writer's copies
    stream_restored(job, model, PictureBuilder(source.schema.options, source.dtype, write))


def write_images(job: Job, model: Model, folder: Location, stream: _Stream) -> list[tuple[str, str]]:
    """Write the pictures of `stream`, and return those that had to be renamed."""
    source = job.source
    shape = min(_picture_shapes(source)) if source.schema.grid else source.sample_shape
    with open_images(folder, shape, source.dtype, job.machine.threads) as writer:
        gain, grey = _pixel_units(model, source.dtype)

        def write(pictures: Array, names: Sequence[str]) -> None:
            if grey:
                pictures *= gain
                pictures += grey
            writer.write(pictures, names)

        if source.schema.grid:
            _stream_pictures(job, model, lambda picture, name: write(picture[None], [name]))
        else:
            stream(job, model, lambda rows, labels: write(rows, labels["file"]))
    return writer.renamed


def _pixel_units(model: Model, dtype: DType) -> tuple[float, float]:
    """Return one gain and offset that bring the whitened values of all images into the range of integer pixels."""
    if not model.is_zca or dtype.kind == "f":
        return 1.0, 0.0
    spread = np.sqrt(model.whitened(model.whitened(model.variances.copy())).sum() / model.n_features) or 1.0
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return float((most - least) / (2 * WHITENED_RANGE * spread)), (most + least) / 2


def _make_room_for_table(job: Job, path: Location, n: int, d: int) -> None:
    groups = min(n, 1 + 8 * n * d // _GROUP_BYTES)
    needed = d * (
        _CSV_COLUMN_BYTES if path.suffix.lower() == ".csv" else _PARQUET_COLUMN_BYTES + groups * _RECORD_BYTES
    )
    if needed > job.machine.usable_memory:
        raise InputError(
            f"The job cannot fit: a {path.suffix} table of {d:,} columns needs {format_size(needed)} of memory for "
            "its bookkeeping alone. Write an .npy file, or raise --memory-limit."
        )
    job.reserve(needed)


def _stream_imputed(job: Job, model: Model, write: _Write) -> None:
    stream_scores(job, model, lambda scored: write(to_host(scored.rows), scored.labels), keeps_rows=True)


def _rows_at_once(job: Job, model: Model) -> int:
    """Return how many rows are restored together, and set their memory aside."""
    row_bytes = 8 * model.n_features
    step = max(1, min(RESTORED_BYTES, max(MIB, (job.machine.memory_limit - _AMPLE_BYTES) // 16)) // row_bytes)
    job.reserve(2 * step * row_bytes)  # the rows, and a writer's copy of them
    return step


def stream_stored(job: Job, model: Model, write: _Write) -> None:
    """Hand on the rows of a source that restores them itself, from stored scores."""
    with job.progress.stage("restoring", job.source.estimated_rows) as advance:
        for block in job.source.blocks(_rows_at_once(job, model)):
            batch = block.read()
            write(batch.values, batch.labels)
            advance(block.size)


def stream_restored(job: Job, model: Model, write: _Write) -> None:
    """Score the job's rows, and hand on what the model restores from those scores."""
    model, step = model if model.is_zca else replace(model, whiten=False), _rows_at_once(job, model)

    def restore(scored: Scored) -> None:
        scores = to_host(scored.scores)
        for rows in spans(len(scores), step):
            given = None if scored.rows is None else to_host(scored.rows[rows])
            rebuilt = model.rotated(scores[rows], given) if model.is_zca else model.restore(scores[rows])
            write(rebuilt, {name: texts[rows] for name, texts in scored.labels.items()})

    stream_scores(job, model, restore)
