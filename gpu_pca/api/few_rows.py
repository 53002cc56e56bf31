"""Scoring a few rows at once, as a server does. Planning a pass would take several times as long as the product."""

from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, result_dtype
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.io.options import ReadOptions

# The most values of the rows and of the components, which are both copied to float64, and the most multiplications.
MOST_VALUES, MOST_COMPONENT_VALUES, MOST_PRODUCTS = 1 << 17, 1 << 20, 1 << 23
_AS_STORED = ReadOptions()


def few_scores(model: Model, rows: Any, options: Options) -> Array | None:
    """None if there is anything to match, read, fill in, place or report. A pass then does the work."""
    if not (_are_few(rows, model) and _is_plain(model) and options.device in ("auto", "cpu")):
        return None
    if options.client or options.memory_limit:
        return None
    with np.errstate(all="ignore"):
        deviations = rows - model.mean
        if model.scale is not None:
            deviations /= model.scale
        scores = model.whitened(deviations @ model.components.astype(DOUBLE, copy=False).T)
        scores = scores.astype(result_dtype(rows.dtype), copy=False)
    return scores if np.isfinite(scores).all() else None


def _are_few(rows: Any, model: Model) -> bool:
    if type(rows) is not np.ndarray or rows.shape[1:] != (model.n_features,):
        return False
    is_small = rows.size <= MOST_VALUES and model.components.size <= MOST_COMPONENT_VALUES
    is_numeric = rows.dtype.kind in "fiu" and rows.itemsize <= 8 and rows.dtype.isnative
    return is_small and is_numeric and 0 < rows.size * model.n_components <= MOST_PRODUCTS


def _is_plain(model: Model) -> bool:
    is_labelled = model.feature_names or model.feature_axes
    takes_gaps = model.parameters.get("missing", "error") != "error"
    return not (is_labelled or takes_gaps or model.is_zca) and model.read_options == _AS_STORED
