"""The settings that decide a fit's result."""

from dataclasses import dataclass
from typing import Any

from gpu_pca.arrays import Array, DType


@dataclass(frozen=True)
class Settings:
    """Named as the arguments of `PCA`. A model keeps them, and a checkpoint holds only for the same ones."""

    n_components: int | float | None = None
    center: bool = True
    scale: bool = False
    ddof: int = 1
    whiten: bool | str = False  # or "zca"
    svd_solver: str = "auto"
    tol: float = 0.0
    iterated_power: int | str = "auto"
    n_oversamples: int = 10
    random_state: int = 0
    precision: str = "auto"
    keep_sums: bool = False
    whiten_epsilon: float = 0.0
    missing: str = "error"
    dtype: str | None = None
    normalize: bool = False
    feature_weights: Any = None  # `FeatureWeights`, which a job has matched to its features

    @property
    def factors(self) -> Array | None:
        """What each column is multiplied by, after it is centred and scaled."""
        return None if self.feature_weights is None else self.feature_weights.values.ravel()

    @property
    def rescales(self) -> bool:
        """Whether the columns are decomposed in other units than their own."""
        return self.scale or self.feature_weights is not None

    def expects_gaps(self, dtype: DType) -> bool:
        """A gap is read as NaN, so a source of integers has none."""
        return self.missing != "error" and dtype.kind == "f"

    @property
    def share(self) -> float | None:
        """Of the variance, if that is asked for in place of a number of components."""
        return self.n_components if isinstance(self.n_components, float) else None

    @property
    def to_rounding(self) -> bool:
        """An iteration runs on until rounding stops it, as ARPACK's does."""
        return self.svd_solver == "arpack"
