"""Scoring a plain array that is in memory, without a job.

For the few rows that a server gets, planning a pass would take several times as long as the product. For many rows on
the CPU, handing on each block's results in order would add a third to it.
"""

import math
import sys
import weakref
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pca.arrays import (
    DOUBLE,
    SHORT_ROW,
    Array,
    DType,
    even_spans,
    gpu_of,
    is_instance,
    subtract_row,
    to_host,
)
from gpu_pca.backends.base import Allowance, Backend, exact_in
from gpu_pca.backends.cpu.backend import SHARED_SIZE, CpuBackend, cpu_hardware
from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.backends.cpu.native import READING_COST, NativeBackend
from gpu_pca.backends.selection import select_backend
from gpu_pca.backends.threads import blas_limit
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import NonFiniteError
from gpu_pca.gpus import current_gpu
from gpu_pca.io.options import AS_STORED
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scores import Finishing, Projection
from gpu_pca.runtime.resources import available_threads

MOST_VALUES = 1 << 20
MOST_COMPONENT_VALUES = 1 << 22
MOST_PRODUCTS = 1 << 27
# Up to this many multiplications, float64 scores are worked out in double precision, which then costs next to nothing.
MOST_DOUBLE_PRODUCTS = 1 << 22
# Up to this size, BLAS has scored a shifted copy before one of the native kernels has been prepared.
MOST_COPIED_BYTES = 1 << 19
# For rows that are on a GPU, the limits on the values and the products are this many times as high.
GPU_FACTOR = 64
MOST_UNTHREADED = 1 << 16  # values in a matrix that BLAS multiplies by a vector on one thread
ROW_COST = 24  # a row takes as long as this many more values would
LEAST_BLOCK_ROWS = 64  # in fewer, packing the components anew for each block costs too much


@dataclass(frozen=True, eq=False)
class _Recipe:
    """All that decides the scores of some rows, and where they are computed."""

    projection: Projection
    finishing: Finishing
    stored: DType
    device: str

    def is_same(self, other: "_Recipe") -> bool:
        """Compare by value, since a caller may have written into the fitted attributes."""
        mine, theirs = ([*vars(one.projection).values(), *vars(one.finishing).values()] for one in (self, other))
        return (self.stored, self.device) == (other.stored, other.device) and all(map(np.array_equal, mine, theirs))


class _Prepared:
    """A recipe made ready on a backend."""

    def __init__(self, recipe: _Recipe, backend: Backend) -> None:
        self.recipe, self.backend = recipe, backend
        with backend.activate():
            own = map_arrays(recipe, backend.to_device) if backend.hardware.is_gpu else recipe
            self._project, self._finishing = own.projection.dense_scorer(backend, recipe.stored), own.finishing

    def __call__(self, rows: Array, out: Array | None = None) -> Array:
        with self.backend.activate():
            scores = self._finishing.apply(self._project(self.backend.to_device(rows), out))
            self.backend.check_finite(scores)
            return to_host(scores) if gpu_of(rows) is None else scores


# By the identity of a model's components, with which each is freed. Its arrays are in the caller's pool.
_on_cards: dict[int, _Prepared] = {}


def few_scores(model: Model, rows: Any, options: Options) -> Array | None:
    """Return the scores, or None if there is anything to match, read, fill in or report. A pass then does the work."""
    if type(rows) is np.ndarray or is_instance(rows, "cupy", "ndarray"):
        is_matched = not (model.feature_names or model.feature_axes)
    else:
        is_matched = (rows := _values_in_order(rows, model)) is not None
    is_plain = is_matched and rows.shape[1:] == (model.n_features,) and model.read_options == AS_STORED
    is_numeric = is_plain and rows.dtype.kind in "fiu" and rows.itemsize <= 8 and rows.dtype.isnative
    return scores_of_rows(model, rows, options) if is_numeric else None


def scores_of_rows(model: Model, rows: Array, options: Options, known: Array | None = None) -> Array | None:
    """Score rows that have the model's features, or return None as `few_scores` does. A fit may have `known` scores."""
    if options.client or options.memory_limit or options.device_memory_limit or model.missing != "error":
        return None
    if model.is_zca or not (rows.size and 0 < model.components.size <= MOST_COMPONENT_VALUES):
        return None
    if not (device := _device(rows, options)):
        return None
    finishing, count = model.finishing(rows.dtype, final=True), model.n_components
    size = rows.size / (1 if gpu_of(rows) is None else GPU_FACTOR)
    is_few = size <= MOST_VALUES and size * count <= MOST_PRODUCTS
    if finishing.dtype == DOUBLE and options.precision == "auto" and rows.size * count <= MOST_DOUBLE_PRODUCTS:
        working = DOUBLE
    else:
        working = model.least_precision(rows.dtype, finishing.dtype, options.precision)
    with suppress(NonFiniteError, MemoryError):
        if known is not None:
            return _finished(known[:, :count], finishing)
        if device == "cpu" and is_few and _suits_blas(rows, working, count) and model.may_shift_last(working):
            return _by_blas(model, rows, working, finishing, shifts_first=False)
        if device == "cpu" and is_few and size * working.itemsize <= MOST_COPIED_BYTES:
            return _by_blas(model, rows, exact_in(rows.dtype, working), finishing, shifts_first=True)
        projection = Projection(model.components, model.mean, model.scale, working, finishing.takes(working))
        recipe = _Recipe(projection, finishing, rows.dtype, device)
        if device != "cpu":
            return _kept_on_card(recipe)(rows) if is_few else None
        if is_few and not chosen_kernels().kernels:
            return _Prepared(recipe, CpuBackend(1))(rows)
        return _in_bulk(recipe, rows, options.having(device="cpu", client=False) if is_few else options)
    return None


def _suits_blas(rows: Array, working: DType, count: int) -> bool:
    """Tell whether BLAS can take the rows as they are. For a few scores of long rows, a kernel is faster."""
    is_as_fast = count > 4 or rows.shape[1] < SHORT_ROW or rows.nbytes <= MOST_COPIED_BYTES
    return bool(is_as_fast and rows.dtype == working and rows.flags.forc)


@np.errstate(all="ignore")
def _by_blas(model: Model, rows: Array, working: DType, finishing: Finishing, shifts_first: bool) -> Array:
    """Score as `Projection` does. What is not subtracted of the mean at first is subtracted from the scores."""
    components, rest = model.components.astype(working, copy=False), model.mean
    if shifts_first:
        subtract_row(rows := rows.astype(working), shift := rest.astype(working))
        rest = None if working == DOUBLE else rest - shift
        if model.scale is not None:
            rows /= model.scale
            rest = None if rest is None else rest / model.scale
    scores = CpuBackend.matmul(rows, components.T).astype(finishing.takes(working), copy=False)
    if rest is not None:
        subtract_row(scores, (components @ rest.astype(working)).astype(scores.dtype, copy=False))
    return _finished(scores, finishing)


@np.errstate(all="ignore")
def _finished(scores: Array, finishing: Finishing) -> Array:
    scores = np.ascontiguousarray(finishing.apply(scores))
    if not np.isfinite(scores).all():
        raise NonFiniteError
    return scores


def _in_bulk(recipe: _Recipe, rows: Array, options: Options) -> Array | None:
    """Let each thread score blocks straight into the result, unless a GPU or a cluster may be the better place."""
    if options.client is None and "distributed" in sys.modules:
        return None
    components = recipe.projection.components
    values = (rows.size + len(rows) * ROW_COST) * recipe.projection.dtype.itemsize // 4
    products = values * (len(components) + READING_COST)
    threads = min(available_threads(), products // SHARED_SIZE) if products >= 3 * SHARED_SIZE else 1
    # Each block packs the components anew, and each thread gets as many blocks as the others.
    turns = math.ceil(len(rows) / threads / max(MOST_VALUES // max(components.shape), len(components)))
    blocks = even_spans(len(rows), max(math.ceil(len(rows) / threads / turns), LEAST_BLOCK_ROWS))
    seconds = 0.5 * products / cpu_hardware(threads).single_rate
    if not isinstance(backend := select_backend(options.device, threads, None, None, seconds), NativeBackend):
        return None
    with blas_limit(1) if components.size > MOST_UNTHREADED else nullcontext():  # or its threads spin on the cores
        scorer = _Prepared(recipe, backend if len(blocks) == 1 else backend.slot())
    job = backend.job(Allowance(1, threads, 0, backend.allowance.work_bytes))
    if len(blocks) == 1:  # the threads share its product
        with job:
            return scorer(rows)
    scores = np.empty((len(rows), len(components)), recipe.finishing.dtype)

    def score(block: slice) -> None:
        if scores.dtype == recipe.projection.result:
            scorer(rows[block], scores[block])
        else:
            scores[block] = scorer(rows[block])

    with job:
        backend.share(score, blocks)
    return scores


def _device(rows: Array, options: Options) -> str | None:
    """Return the device that is to score the rows; None if they would have to leave a card."""
    home, asked = gpu_of(rows), options.device
    if asked == "cuda" and "cupy" in sys.modules:
        asked = f"cuda:{current_gpu()}"
    if home is None:
        return "cpu" if asked == "auto" else asked
    return f"cuda:{home}" if asked in ("auto", f"cuda:{home}") else None


def _kept_on_card(recipe: _Recipe) -> _Prepared:
    components = recipe.projection.components
    if (scorer := _on_cards.get(id(components))) is None or not scorer.recipe.is_same(recipe):
        backend = select_backend(recipe.device, 1, None, None, 0)
        backend.uses_callers_pool = True
        if scorer is None:
            weakref.finalize(components, _on_cards.pop, id(components), None)
        scorer = _on_cards[id(components)] = _Prepared(map_arrays(recipe, np.copy), backend)
    return scorer


def _values_in_order(frame: Any, model: Model) -> Array | None:
    """Return the values of a pandas frame that has just the model's columns, in order, and is plain."""
    if not is_instance(frame, "pandas", "DataFrame"):
        return None
    from gpu_pca.io.tables.frames import plain_values

    axes = model.feature_axes
    labels: Any = model.feature_names or (axes[0].labels if axes else tuple(range(model.n_features)))
    return plain_values(frame) if labels == tuple(frame.columns.tolist()) else None
