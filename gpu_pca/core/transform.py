"""Applying a model to a source, in order and in bounded memory."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpu_pca.arrays import DOUBLE, Array, DType, from_host, gpu_of, spans, to_host
from gpu_pca.core.anomalies import probe_columns
from gpu_pca.core.filling import filling_of
from gpu_pca.core.job import Job
from gpu_pca.core.model import NARROW_DTYPES, Model
from gpu_pca.core.options import Options
from gpu_pca.errors import NonFiniteError, TooLargeError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.outputs.rows import open_rows
from gpu_pca.io.row_labels import joined_labels
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import LocatedSource
from gpu_pca.planner.passes import scoring_schedule
from gpu_pca.planner.planner import CHEAP_SECONDS
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.excerpt import Excerpt
from gpu_pca.reductions.scores import ErrorUnits, Finishing, PanelScoresPass, Projection, Scored, ScoresPass
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.runner import explain_non_finite
from gpu_pca.sizes import MIB

# Results that no pass has cut into batches are handed on this much at a time. So are ZCA's rows, which are wide.
BATCH_BYTES = 8 * MIB


def open_scoring(
    model: Model, source: Source, options: Options, progress: Progress, located: bool | None = False, threads: int = 0
) -> Job:
    """Open the job that applies a model to a source from `open_like`.

    `located` labels each row with its input and its line. None does so unless the rows were cut from samples.
    """
    if located or (located is None and source.schema.grid is None):
        source = LocatedSource(source)
    # A GPU wins little here, since it has to be sent every value: count the flops at a discount.
    return Job(source, options, progress, flops=0.5 * source.estimated_rows * model.components.size, threads=threads)


def stream_scores(
    job: Job,
    model: Model,
    consume: Callable[[Scored], None],
    errors: ErrorUnits | None = None,
    excerpt: Excerpt | None = None,
    keeps_rows: bool = False,
    final: bool = False,
) -> dict[str, str]:
    """Hand the scores of the job's source to `consume`. Returns the inputs that were skipped, with reasons.

    Scores and errors are on the device that holds the source, and an excerpt is on the host. They are NaN for a row
    that the model's `missing` drops. With `keeps_rows`, the filled rows come too. With `final`, the scores are
    normalised and cast as the model says, where they are computed; ZCA's are left for `Model.outputs`.
    """
    source = job.source
    final = final and not model.is_zca
    finishing = model.finishing(source.dtype, final)
    # A page shows errors to a few digits. For pictures, exact ones would take longer than all the rest of it.
    is_rough = excerpt is not None and source.dtype == "uint8" and source.schema.density is None
    working = _working_dtype(job, model, finishing.dtype) if is_rough or not errors else DOUBLE
    projection = Projection(
        model.components, model.mean, model.scale, working, DOUBLE if errors else finishing.takes(working)
    )
    has_gaps = source.dtype.kind == "f" or model.dropped_columns is not None or keeps_rows
    filling = filling_of(model, job.options.precision, for_values=keeps_rows) if has_gaps else None
    probe = probe_columns(model) if errors == "scaled" else None
    work = ScoresPass(projection, errors, excerpt, filling, keeps_rows or model.whitens_the_rest, probe, finishing)
    if model.is_zca:  # the rows, their product with a strip of the components, and a writer's copy
        job.reserve(3 * max(8 * model.n_features, min(BATCH_BYTES, 8 * model.n_features * source.estimated_rows)))

    def finish(part: Scored) -> None:
        if part.gaps is not None and part.dropped is not None:
            dropped = job.backend.xp.flatnonzero(part.dropped & (not keeps_rows))
            job.log.dropped += len(dropped)
            job.log.filled += int(part.gaps.sum() - part.gaps[dropped].sum())
            for results in (part.scores, part.errors):
                if results is not None:
                    results[dropped] = math.nan
        if part.rows is not None:
            part = replace(part, rows=_beside_source(source, part.rows.astype(finishing.dtype, copy=False)))
        squares = None if part.errors is None else _beside_source(source, part.errors)
        consume(replace(part, scores=_beside_source(source, part.scores), errors=squares, is_final=final))

    # A GPU may still hold the blocks of the fit. They are of use only under the fit's own schedule.
    held = job.executor.schedule if job.executor and job.executor.source is source else None
    held = held if held and held.allowance.resident_bytes else None
    # Neither eigenvectors nor panels show a row's errors or its gaps.
    wants_scores_only = not (errors or filling or work.keeps_rows) and _has_labels_at_hand(job)
    try:
        if wants_scores_only and job.own_scores is not None:
            _hand_on(job, job.own_scores[:, : model.n_components], finishing, finish)
        elif wants_scores_only and held and held.by_columns:
            _hand_on(job, job.runner(held).reduce_aside(PanelScoresPass(projection)).value, finishing, finish)
        else:
            schedule = held if held and not held.by_columns else scoring_schedule(source, job.machine, work)
            job.runner(schedule).stream(work, finish)
    except TooLargeError:
        if final and model.parameters.get("dtype") in NARROW_DTYPES:
            raise model.range_error() from None
        raise
    return job.log.skipped


def _has_labels_at_hand(job: Job) -> bool:
    return not job.source.schema.label_names or job.cluster is None


def _hand_on(job: Job, scores: Array, finishing: Finishing, finish: Callable[[Scored], None]) -> None:
    """Give `finish` the scores of all rows, which are known already, in batches with the rows' labels."""
    source, names = job.source, job.source.schema.label_names
    blocks = source.blocks(max(1, BATCH_BYTES // source.row_bytes)) if names else ()
    batches = job.cache.labelled() if names and job.cache else (block.read() for block in blocks)
    parts = [batch.labels for batch in batches if batch.values.shape[0]]
    labels = {name: joined_labels([part[name] for part in parts]) for name in names}
    finishing = map_arrays(finishing, job.backend.to_device)
    try:
        for rows in spans(len(scores), BATCH_BYTES // max(1, scores[0].nbytes)):
            with job.backend.activate():
                own = finishing.apply(job.backend.to_device(scores[rows].copy()))
                job.backend.check_finite(own)
                finish(Scored(own, {name: texts[rows] for name, texts in labels.items()}))
    except NonFiniteError:
        raise explain_non_finite(source.original, 0) from None


@contextmanager
def scores_file(
    source: Source, model: Model, path: Location, list_column: str | None = None
) -> Iterator[Callable[[Scored], None]]:
    """A consumer for `stream_scores` that writes what `transform` returns to `path`."""
    shape = (model.n_features,) if model.is_zca else None
    with open_rows(
        path,
        model.output_names,
        model.output_dtype(source.dtype),
        source.schema.label_names,
        shape,
        label_types=source.schema.label_types,
        list_column=list_column,
        signature=model.signature,
    ) as writer:

        def write(scored: Scored) -> None:
            scores = to_host(scored.scores)
            for rows in spans(len(scores), BATCH_BYTES // (8 * model.n_features) if model.is_zca else len(scores)):
                given = None if scored.rows is None else to_host(scored.rows[rows])
                outputs = scores[rows] if scored.is_final else model.outputs(scores[rows], given)
                writer.write(outputs, {name: texts[rows] for name, texts in scored.labels.items()})

        yield write


def write_scores(job: Job, model: Model, path: Location, list_column: str | None = None) -> None:
    with scores_file(job.source, model, path, list_column) as write:
        stream_scores(job, model, write, final=True)


def _beside_source(source: Source, array: Array) -> Array:
    """`array` on the device that holds the source."""
    if gpu_of(array) == source.access.gpu:
        return array
    # Between cards too it goes by way of the host, since CuPy's own copy does not wait for the first card's queue.
    array = to_host(array)
    with on_gpu(source.access.gpu):
        return array if source.access.gpu is None else from_host(sys.modules["cupy"], array)


def _working_dtype(job: Job, model: Model, result: DType) -> DType:
    """Choose the precision of a pass's products. As in a fit, digits are given up only where they cost time."""
    seconds = 2.0 * job.source.estimated_rows * model.components.size / job.machine.hardware.double_rate
    if result == DOUBLE and job.options.precision == "auto" and seconds <= CHEAP_SECONDS:
        return DOUBLE
    return model.least_precision(job.source.dtype, result, job.options.precision)
