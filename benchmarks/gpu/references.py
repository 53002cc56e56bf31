"""What a fit is judged against: the card's own rates, the baseline, and residuals in float64."""

import os
import time
from importlib.util import find_spec

import cupy
import cupyx
import numpy as np
from scipy.sparse import issparse

from gpu_pca.arrays import spans
from gpu_pca.backends.cuda.checks import checked_paths

CHUNK_VALUES = 1 << 27
PROMISED_ERROR = 1e-5


def timed(work):
    """The seconds until the card has finished, and the result."""
    cupy.cuda.Device().synchronize()
    began = time.perf_counter()
    result = work()
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - began, result


def card_rates(order):
    """Operations a second in cuBLAS products of random data, and bytes a second from pinned memory."""
    paths, rates = checked_paths(cupy.cuda.Device().id), {}
    paths.check_all()
    values = cupy.random.default_rng(0).standard_normal((2, order, order), dtype=np.float32) * 20
    for dtype, result, products in (
        ("int8", "int32", paths.integers),
        ("float16", "float32", paths.halves),
        ("float32", "float32", paths.floats),
        ("float64", "float64", paths.floats),
    ):
        left, right, out = values[0].astype(dtype), values[1].astype(dtype).T, cupy.empty((order, order), result)
        rates[dtype] = 2 * order**3 / fastest(products.gemm, left, right, out, 0)
    pinned = cupyx.empty_pinned(values.shape, values.dtype)
    pinned.fill(1)
    rates["copy"] = pinned.nbytes / fastest(values.set, pinned)
    return rates


def fastest(function, *arguments):
    return min(timed(lambda: function(*arguments))[0] for _ in range(4))


def baselines():
    """By label, functions from data on the card and a count to variances, components and means."""
    found = {"cuML's recipe, written in CuPy": cuml_recipe}
    if find_spec("cuml"):
        found["cuML"] = cuml_itself
    if find_spec("torch"):
        found["torch.pca_lowrank"] = torch_lowrank
    return found


def cuml_recipe(data, count):
    """Column-major float32, centred in place; one full float32 GEMM; every eigenpair."""
    centred = data.astype(np.float32, order="F")
    mean = centred.mean(axis=0)
    centred -= mean
    covariance = centred.T @ centred
    covariance /= len(data) - 1
    values, vectors = cupy.linalg.eigh(covariance)
    return values[::-1][:count].get(), vectors.T[::-1][:count].get(), mean.get()


def cuml_itself(data, count):
    from cuml import PCA

    pca = PCA(n_components=count, output_type="numpy").fit(data)
    return pca.explained_variance_, pca.components_, pca.mean_


def torch_lowrank(data, count):
    """An approximation, here with ten spare vectors and its default of two iterations."""
    import torch

    rows = torch.from_numpy(data.get()) if "EMULATED_GPU" in os.environ else torch.from_dlpack(data)
    rows = rows.float()
    _, singular, vectors = torch.pca_lowrank(rows, q=count + 10)
    results = singular[:count] ** 2 / (len(rows) - 1), vectors.T[:count], rows.mean(dim=0)
    return tuple(result.cpu().numpy() for result in results)


def errors(data, variances, components, mean):
    """From one read of the data in plain CuPy and float64, which shares no code with the product.

    An eigenvalue lies within the residual of each variance, and within residual² / gap of each Rayleigh
    quotient. The error is the smaller of those bounds, with the gaps taken from the variances found.
    """
    variances, components = variances.astype(float), components.astype(float)
    vectors = cupy.asarray(components / np.linalg.norm(components, axis=1, keepdims=True))
    origin = cupy.asarray(mean.astype(float))
    images, sums = cupy.zeros(vectors.shape), cupy.zeros(len(origin))
    n, d = data.shape
    for rows in spans(n, CHUNK_VALUES // d):
        shifted = cupy.asarray(data[rows].toarray() if issparse(data) else data[rows]) - origin
        sums += shifted.sum(axis=0)
        images += (vectors @ shifted.T) @ shifted
    images = (images - (vectors @ sums)[:, None] * sums / n) / (n - 1)
    quotients = (images * vectors).sum(axis=1)
    lengths = cupy.sqrt(((images - quotients[:, None] * vectors) ** 2).sum(axis=1)).get()
    quotients = quotients.get()

    steps = np.pad(abs(np.diff(quotients)), 1, constant_values=np.inf)
    gaps = np.maximum(np.minimum(steps[:-1], steps[1:]), lengths + np.finfo(float).tiny)
    bounds = abs(quotients - variances) + lengths**2 / gaps
    return {"error": float((bounds / variances).max()), "residual": float((lengths / variances).max())}
