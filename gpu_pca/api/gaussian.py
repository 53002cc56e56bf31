"""A model as a linear layer, and as a Gaussian: probabilistic PCA (Tipping and Bishop, 1999), with Minka's (2000)
choice of its dimension.

After scaling, the Gaussian has each component's variance along that component, and the noise variance in every
other direction.
"""

import math

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE, Array, beside
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError
from gpu_pca.runtime.resources import available_memory
from gpu_pca.sizes import format_size


def log_densities(model: Model, scores: Array, errors: Array) -> Array:
    """Return log-densities in the original units, from unwhitened scores and squared errors in the scaled units."""
    # A variance of 0 has no density. At rounding level, it gives a finite one that still rules out rows off the span.
    floor = float(np.finfo(model.components.dtype).eps) * (model.total_variance or 1.0)
    noise, others = model.noise_variance, model.n_used - model.n_components
    variances = np.maximum(model.variances, noise)
    variances[variances == 0] = floor
    noise = noise or floor
    log_volume = float(np.log(variances).sum()) + others * math.log(noise) + model.n_used * math.log(2 * math.pi)
    if model.scale is not None:
        log_volume += 2 * float(np.log(model.scale).sum())
    with beside(scores) as xp:
        standard = scores / xp.asarray(np.sqrt(variances))
        distances = (standard * standard).sum(axis=1)
        if others:
            distances += errors / noise
        return -0.5 * (distances + log_volume)


def covariance_matrix(model: Model, inverse: bool, memory_limit: int | None) -> Array:
    """Return the covariance in the original units, or its inverse, which leaves out directions of no variance."""
    k, d = model.components.shape
    needed, limit = 8 * d * (d + 2 * k), min(memory_limit or math.inf, available_memory())
    if needed > limit:
        raise InputError(
            f"A {d:,} × {d:,} matrix needs {format_size(needed)}, and {format_size(limit)} may be used. Raise "
            "memory_limit, or work from components_ and noise_variance_. score_samples needs no such matrix."
        )
    noise = model.noise_variance
    spectrum = np.append(np.maximum(model.variances, noise), noise)
    if inverse:
        spectrum = np.divide(1, spectrum, np.zeros(k + 1), where=spectrum > 0)
    components = model.components.astype(np.float64, copy=False)
    matrix = (components.T * (spectrum[:-1] - spectrum[-1])) @ components
    matrix.flat[:: d + 1] += spectrum[-1] * (1 if model.dropped_columns is None else ~model.dropped_columns)
    if model.scale is not None:
        factors = 1 / model.scale if inverse else model.scale
        matrix *= factors
        matrix *= factors[:, None]
    return matrix


def check_mle_shape(n_samples: int, n_features: int) -> None:
    if n_samples < n_features:
        raise InputError(
            f"n_components='mle' is only supported if n_samples >= n_features, and the data has {n_samples} samples "
            f"of {n_features} features. Give a number of components, or a share of the variance."
        )


def most_likely_count(model: Model) -> int:
    """Return the dimension of greatest evidence, by Laplace's approximation, of a model with every component."""
    n, d = model.n_samples, model.n_used
    check_mle_shape(n, d)
    if d == 1 or not model.variances.all():  # nothing is likelier than a fit that leaves no noise
        return max(1, int(np.count_nonzero(model.variances)))
    spectrum = model.variances / model.variances[0]
    logs, tails = np.log(spectrum), np.cumsum(spectrum[::-1])[::-1]
    evidence, prior, curvature = [], 0.0, 0.0
    for k in range(1, d):
        kept, last, noise = spectrum[:k], spectrum[k - 1], tails[k] / (d - k)
        prior += math.lgamma((d - k + 1) / 2) - math.log(math.pi) * (d - k + 1) / 2 - math.log(2)
        # The Hessian has a factor for each pair of directions. Those free of the noise carry over to the next k.
        curvature += _log_gaps(last, spectrum[k:]) + _log_gaps(1 / last, 1 / kept[:-1])
        angles = d * k - k * (k + 1) / 2
        hessian = curvature + (d - k) * _log_gaps(1 / noise, 1 / kept) + angles * math.log(n)
        fit = -n / 2 * (logs[:k].sum() + (d - k) * math.log(noise))
        evidence.append(prior + fit + ((angles + k) * math.log(2 * math.pi) - hessian - k * math.log(n)) / 2)
    return int(np.argmax(evidence)) + 1


def _log_gaps(larger: float, smaller: Array) -> float:
    """Return Σ log(larger − smaller), with ties kept a rounding error apart."""
    return float(np.log(np.maximum(larger - smaller, EPS_DOUBLE * larger)).sum())


def linear_layer(model: Model, memory_limit: int | None) -> tuple[Array, Array]:
    """Return centring, scaling, projection and whitening as X @ weight.T + bias."""
    if model.normalizes:
        raise InputError("Normalising is not linear. Take the layer with normalize=False, and normalise its output.")
    components, d = model.components.astype(np.float64), model.n_features
    weight = model.whitened(components.copy().T).T if model.is_zca else model.whitened(components.T).T
    if model.scale is not None:
        weight /= model.scale
    if model.is_zca:
        if (needed := 8 * d * d * (1 + 3 * model.whitens_the_rest)) > (
            limit := min(memory_limit or math.inf, available_memory())
        ):
            raise InputError(
                f"ZCA as one layer is a {d:,} × {d:,} matrix of {format_size(needed)}, and {format_size(limit)} may be "
                "used. Make it two layers: linear() after set_params(whiten=True), then the weight components_.T."
            )
        weight = components.T @ weight
    if model.whitens_the_rest:
        rest = np.diag(np.ones(d) if model.dropped_columns is None else 1.0 - model.dropped_columns)
        weight += (rest - components.T @ components) / (
            model.least_spread * (1 if model.scale is None else model.scale)
        )
    return np.ascontiguousarray(weight), -(weight @ model.mean)
