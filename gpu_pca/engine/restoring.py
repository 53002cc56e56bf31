"""Writing a source's rows as a model reconstructs them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpu_pca.arrays import Array, result_dtype, spans, to_host
from gpu_pca.engine.job import Job
from gpu_pca.engine.scoring import Scored, stream_scores
from gpu_pca.model import Model
from gpu_pca.outputs.images import open_images
from gpu_pca.outputs.rows import open_rows
from gpu_pca.sizes import MIB

# Rows are restored together up to this size, so that wide components are not read again for each of them.
RESTORED_BYTES = 64 * MIB
# What Python takes for one cell of a table's line while formatting it, and for its column's name.
_CELL_BYTES = 200


def write_restored_rows(job: Job, model: Model, path: Path) -> None:
    """An .npy file keeps the samples' shape; a table keeps the labels."""
    source, names = job.source, list(model.feature_names or ())
    if path.suffix.lower() != ".npy":
        names = names or [f"x{column}" for column in range(model.n_features)]
        job.set_aside(_CELL_BYTES * model.n_features)
    with open_rows(path, names, result_dtype(source.dtype), source.label_names, source.sample_shape) as writer:
        _stream_restored(job, model, writer.write)


def write_restored_images(job: Job, model: Model, folder: Path) -> list[tuple[str, str]]:
    """Returns the images that had to be renamed."""
    source = job.source
    with open_images(folder, source.sample_shape, source.dtype, job.machine.threads) as writer:
        _stream_restored(job, model, lambda rows, labels: writer.write(rows, labels["file"]))
    return writer.renamed


def _stream_restored(job: Job, model: Model, write: Callable[[Array, dict[str, list[str]]], None]) -> None:
    model, row_bytes = replace(model, whiten=False), 8 * model.n_features
    step = max(1, min(RESTORED_BYTES, job.machine.memory_limit // 16) // row_bytes)
    job.set_aside(2 * step * row_bytes)  # the rows, and a writer's copy of them

    def restore(scored: Scored) -> None:
        scores = to_host(scored.scores)
        for rows in spans(len(scores), step):
            write(model.restore(scores[rows]), {name: texts[rows] for name, texts in scored.labels.items()})

    stream_scores(job, model, restore)
