"""Scoring a few rows at once, as a server does. Planning a pass would take several times as long as the product."""

import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType, gpu_of, is_instance, to_host
from gpu_pca.backends.base import Backend
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.backends.selection import select_backend
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import NonFiniteError
from gpu_pca.gpus import current_gpu
from gpu_pca.io.options import ReadOptions
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scores import Finishing, Projection

MOST_VALUES = 1 << 20
MOST_COMPONENT_VALUES = 1 << 20
MOST_PRODUCTS = 1 << 27
# For rows that are on a GPU, the limits on the values and the products are this many times as high.
GPU_FACTOR = 64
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


class _Scorer:
    """A recipe made ready on a backend."""

    def __init__(self, recipe: _Recipe, backend: Backend) -> None:
        self.recipe, self.backend = recipe, backend
        with backend.activate():
            self._project = map_arrays(recipe.projection, backend.to_device).dense_scorer(backend, recipe.stored)
            self._finishing = map_arrays(recipe.finishing, backend.to_device)

    def __call__(self, rows: Array) -> Array:
        with self.backend.activate():
            scores = self._finishing.apply(self._project(self.backend.to_device(rows)))
            self.backend.check_finite(scores)
            return to_host(scores) if gpu_of(rows) is None else scores


# By the identity of a model's components, with which each is freed. Its arrays are in the caller's pool.
_on_cards: dict[int, _Scorer] = {}


def few_scores(model: Model, rows: Any, options: Options) -> Array | None:
    """Return the scores, or None if there is anything to match, read, fill in or report. A pass then does the work."""
    is_limited = options.client or options.memory_limit or options.device_memory_limit
    if is_limited or not (_are_few(rows, model) and _is_plain(model)) or not (device := _device(rows, options)):
        return None
    finishing = model.finishing(rows.dtype, final=True)
    is_exact = finishing.dtype == DOUBLE and options.precision == "auto"
    working = DOUBLE if is_exact else model.least_precision(rows.dtype, finishing.dtype, options.precision)
    recipe = _Recipe(Projection(model.components, model.mean, model.scale, working), finishing, rows.dtype, device)
    with suppress(NonFiniteError, MemoryError):
        return (_Scorer(recipe, CpuBackend(1)) if device == "cpu" else _kept_on_card(recipe))(rows)
    return None


def _device(rows: Array, options: Options) -> str | None:
    """Return the device that is to score the rows; None if they would have to leave a card."""
    home, asked = gpu_of(rows), options.device
    if asked == "cuda" and "cupy" in sys.modules:
        asked = f"cuda:{current_gpu()}"
    if home is None:
        return "cpu" if asked == "auto" else asked
    return f"cuda:{home}" if asked in ("auto", f"cuda:{home}") else None


def _kept_on_card(recipe: _Recipe) -> _Scorer:
    components = recipe.projection.components
    if (scorer := _on_cards.get(id(components))) is None or not scorer.recipe.is_same(recipe):
        backend = select_backend(recipe.device, 1, None, None, 0)
        backend.uses_callers_pool = True
        if scorer is None:
            weakref.finalize(components, _on_cards.pop, id(components), None)
        scorer = _on_cards[id(components)] = _Scorer(map_arrays(recipe, np.copy), backend)
    return scorer


def _are_few(rows: Any, model: Model) -> bool:
    is_on_card = is_instance(rows, "cupy", "ndarray")
    if not (type(rows) is np.ndarray or is_on_card) or rows.shape[1:] != (model.n_features,):
        return False
    size = rows.size / (GPU_FACTOR if is_on_card else 1)
    is_small = size <= MOST_VALUES and model.components.size <= MOST_COMPONENT_VALUES
    is_numeric = rows.dtype.kind in "fiu" and rows.itemsize <= 8 and rows.dtype.isnative
    return is_small and is_numeric and 0 < size * model.n_components <= MOST_PRODUCTS


def _is_plain(model: Model) -> bool:
    is_labelled = model.feature_names or model.feature_axes
    return not (is_labelled or model.missing != "error" or model.is_zca) and model.read_options == _AS_STORED
