"""Scoring a plain array that is in memory, without a job.

For the few rows that a server gets, planning a pass would take several times as long as the product. For many rows on
the CPU, handing on each block's results in order would add a third to it.
"""

import sys
import weakref
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, even_spans, gpu_of, is_instance, to_host
from gpu_pca.backends.base import Backend
from gpu_pca.backends.cpu.backend import SHARED_SIZE, CpuBackend, cpu_hardware
from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.backends.cpu.native import READING_COST, NativeBackend
from gpu_pca.backends.selection import select_backend
from gpu_pca.backends.threads import blas_limit
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import NonFiniteError
from gpu_pca.gpus import current_gpu
from gpu_pca.io.options import ReadOptions
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scores import Finishing, Projection
from gpu_pca.runtime.resources import available_threads

MOST_VALUES = 1 << 20
MOST_COMPONENT_VALUES = 1 << 20
MOST_PRODUCTS = 1 << 27
# Up to this many values, a call of BLAS is over before one of the native kernels has been prepared.
MOST_BLAS_VALUES = 1 << 16
# For rows that are on a GPU, the limits on the values and the products are this many times as high.
GPU_FACTOR = 64
LEAST_BLOCK_ROWS = 64  # in fewer, packing the components anew for each block costs too much
_AS_STORED = ReadOptions()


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
    is_limited = options.client or options.memory_limit or options.device_memory_limit
    if not is_limited and _has_only_the_features(rows, model):
        rows, model = rows.to_numpy(), replace(model, feature_names=None, feature_axes=None)
    if is_limited or not _are_plain(rows, model) or not (device := _device(rows, options)):
        return None
    finishing = model.finishing(rows.dtype, final=True)
    is_exact = finishing.dtype == DOUBLE and options.precision == "auto" and rows.size <= MOST_VALUES
    working = DOUBLE if is_exact else model.least_precision(rows.dtype, finishing.dtype, options.precision)
    projection = Projection(model.components, model.mean, model.scale, working, finishing.takes(working))
    recipe = _Recipe(projection, finishing, rows.dtype, device)
    size = rows.size / (1 if gpu_of(rows) is None else GPU_FACTOR)
    is_few = size <= MOST_VALUES and size * model.n_components <= MOST_PRODUCTS
    with suppress(NonFiniteError, MemoryError):
        if device != "cpu":
            return _kept_on_card(recipe)(rows) if is_few else None
        if is_few and (size <= MOST_BLAS_VALUES or not chosen_kernels().kernels):
            return _Prepared(recipe, CpuBackend(1))(rows)
        if is_few or size > MOST_VALUES:
            return _in_bulk(recipe, rows, replace(options, device="cpu", client=False) if is_few else options)
    return None


def _in_bulk(recipe: _Recipe, rows: Array, options: Options) -> Array | None:
    """Let each thread score blocks straight into the result, unless a GPU or a cluster may be the better place."""
    if options.client is None and "distributed" in sys.modules:
        return None
    components = recipe.projection.components
    products = rows.size * (len(components) + READING_COST)
    threads = min(available_threads(), max(1, products // SHARED_SIZE))
    most_rows = min(MOST_VALUES // max(components.shape), -(-len(rows) // threads))
    blocks = even_spans(len(rows), max(most_rows, LEAST_BLOCK_ROWS))
    seconds = 0.5 * products / cpu_hardware(threads).single_rate
    if not isinstance(backend := select_backend(options.device, threads, None, None, seconds), NativeBackend):
        return None
    with blas_limit(1) if components.size > MOST_BLAS_VALUES else nullcontext():  # or its threads spin on the cores
        scorer = _Prepared(recipe, backend.slot())
    scores = np.empty((len(rows), len(components)), recipe.finishing.dtype)

    def score(block: slice) -> None:
        if scores.dtype == recipe.projection.result:
            scorer(rows[block], scores[block])
        else:
            scores[block] = scorer(rows[block])

    with backend.job(replace(backend.allowance, threads=threads)):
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


def _has_only_the_features(rows: Any, model: Model) -> bool:
    """Tell whether these are a few rows of a pandas frame, with the model's columns, in order and of one float type."""
    if not is_instance(rows, "pandas", "DataFrame") or rows.size > MOST_VALUES:
        return False
    axes = model.feature_axes
    labels: Any = model.feature_names or (axes[0].labels if axes else tuple(range(model.n_features)))
    return labels == tuple(rows.columns.tolist()) and set(rows.dtypes.tolist()) in ({SINGLE}, {DOUBLE})


def _are_plain(rows: Any, model: Model) -> bool:
    if not (type(rows) is np.ndarray or is_instance(rows, "cupy", "ndarray")) or rows.shape[1:] != (model.n_features,):
        return False
    is_numeric = rows.dtype.kind in "fiu" and rows.itemsize <= 8 and rows.dtype.isnative
    needs_more = model.feature_names or model.feature_axes or model.missing != "error" or model.is_zca
    is_small = 0 < model.components.size <= MOST_COMPONENT_VALUES
    return is_numeric and is_small and rows.size > 0 and not needs_more and model.read_options == _AS_STORED
