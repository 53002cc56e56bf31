"""A model as one linear layer, for other libraries."""

import math

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError
from gpu_pca.runtime.resources import available_memory
from gpu_pca.sizes import format_size


def linear_layer(model: Model, memory_limit: int | None) -> tuple[Array, Array]:
    """Centring, scaling, projection and whitening as X @ weight.T + bias."""
    if model.normalizes:
        raise InputError("Normalising is not linear. Take the layer with normalize=False, and normalise its output.")
    components, d = model.components.astype(np.float64), model.n_features
    weight = model.whitened(components.copy().T).T if model.is_zca else model.whitened(components.T).T
    if model.scale is not None:
        weight /= model.scale
    if model.is_zca:
        if (needed := 8 * d * d) > (limit := min(memory_limit or math.inf, available_memory())):
            raise InputError(
                f"ZCA as one layer is a {d:,} × {d:,} matrix of {format_size(needed)}, and {format_size(limit)} may be "
                "used. Make it two layers: linear() after set_params(whiten=True), then the weight components_.T."
            )
        weight = components.T @ weight
    return np.ascontiguousarray(weight), -(weight @ model.mean)
