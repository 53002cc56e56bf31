"""Scores as basis functions for a linear model."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_pca.arrays import Array, beside, is_instance, is_on_gpu, result_dtype
from gpu_pca.errors import InputError
from gpu_pca.io.source import checked_dtype


class ScorePowers(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Maps scores z₁…zₘ to z₁…zₘ, z₁²…zₘ², and so on up to `degree`, with no constant and no cross terms.

    It follows `PCA` in a pipeline. NumPy, CuPy and Dask arrays stay what they are.
    """

    def __init__(self, degree: int = 2) -> None:
        self.degree = degree

    def fit(self, X: Any, y: Any = None) -> Self:
        """Note the number of scores and their names."""
        self._exponents()
        self._checked(X, reset=True)
        return self

    def transform(self, X: Any) -> Array:
        """An array of m × degree columns: every first power, then every square, and so on."""
        check_is_fitted(self)
        scores, exponents = self._checked(X, reset=False), self._exponents()
        dtype = result_dtype(checked_dtype(scores.dtype, "X"))
        if not is_instance(scores, "dask.array", "Array"):
            return _powers(scores, exponents, dtype)
        from dask.array.utils import meta_from_array

        chunks = (scores.chunks[0], (scores.shape[1] * len(exponents),))
        whole_rows = scores.rechunk({1: -1})
        return whole_rows.map_blocks(
            _powers, exponents, dtype, chunks=chunks, meta=meta_from_array(scores, dtype=dtype)
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Names such as pca0, pca1, pca0^2, pca1^2."""
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return np.array([name + f"^{n}" * (n > 1) for n in self._exponents() for name in names], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _exponents(self) -> range:
        if isinstance(self.degree, bool) or not isinstance(self.degree, Integral) or self.degree < 1:
            raise InputError(f"degree={self.degree!r} is not valid. It must be a whole number, at least 1.")
        return range(1, self.degree + 1)

    def _checked(self, X: Any, reset: bool) -> Array:
        if not (is_on_gpu(X) or is_instance(X, "dask.array", "Array")):
            return validate_data(self, X, dtype=[np.float64, np.float32], reset=reset)
        if X.ndim != 2:
            raise InputError(f"The scores have shape {X.shape}. Pass a 2-D array, as `PCA.transform` returns.")
        # Only the width is checked, so that the array is neither computed nor copied to the host.
        validate_data(self, np.empty((1, X.shape[1])), reset=reset, skip_check_array=True)
        return X


def _powers(scores: Array, exponents: range, dtype: np.dtype[Any]) -> Array:
    with beside(scores) as xp, np.errstate(over="ignore"):
        scores = scores.astype(dtype, copy=False)
        powers = xp.concatenate([scores**exponent for exponent in exponents], axis=1)
        if not bool(xp.isfinite(powers).all()):
            raise InputError(
                f"The scores' powers up to {len(exponents)} are not finite in {dtype}. "
                "Lower the degree, or use PCA(whiten=True), whose scores are near 1."
            )
        return powers
