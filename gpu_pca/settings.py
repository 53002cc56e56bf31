"""The table of the options that decide a fit's result. Flags, checks and the stored form follow from it.

Nothing heavy is imported here, since `--help` reads the table.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from gpu_pca.option import NOT_NEGATIVE, SWITCH, ValueType, is_integer, one_of, option, whole_number

if TYPE_CHECKING:
    from gpu_pca.arrays import Array, DType

_COUNT = whole_number(0)
_FLOATS = one_of("float16", "float32", "float64")


def _count_or_share(value: Any) -> int | float:
    if not is_integer(value) and isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    return int(_COUNT.convert(value))


def _count_or_share_in_flag(text: str) -> int | float:
    with suppress(ValueError):
        number = int(text) if text.strip().isdigit() else float(text)
        if 0 < number < 1 or (isinstance(number, int) and number > 0):
            return number
    raise ValueError(text)


def _float_type(value: Any) -> str:
    import numpy as np

    return str(_FLOATS.convert(np.dtype(value).name))


def _seed(value: Any) -> int:
    if value is None:
        return 0
    import numpy as np

    if isinstance(value, np.random.RandomState):
        return int(value.randint(2**31 - 1))
    if isinstance(value, np.random.Generator):
        return int(value.integers(2**31 - 1))
    return int(_COUNT.convert(value))


def _or_word(kind: ValueType, word: str) -> ValueType:
    def convert(value: Any) -> Any:
        return value if isinstance(value, str) and value == word else kind.convert(value)

    return replace(kind, text=f'{kind.text}, or "{word}"', convert=convert)


_COMPONENTS = ValueType(
    "a whole number of components (50), or a share of the variance between 0 and 1 (0.95)",
    _count_or_share,
    "N|FRACTION",
    from_text=_count_or_share_in_flag,
)


@dataclass(frozen=True)
class Settings:
    """The arguments of `PCA` that a model keeps. A checkpoint holds only for the same ones."""

    n_components: int | float | None = option(
        _COMPONENTS, None, "How many components, or the share of the variance to keep.", flags=("-k", "--n-components")
    )
    center: bool = option(SWITCH, True, "Subtract each column's mean.")
    scale: bool = option(SWITCH, False, "Divide each column by its standard deviation.")
    ddof: int = option(_COUNT, 1, "Variances divide by the number of rows less this.")
    whiten: bool | str = option(_or_word(SWITCH, "zca"), False, "Give the scores unit variance.")
    svd_solver: str = option(
        one_of("auto", "covariance_eigh", "gram_eigh", "randomized", "full", "arpack"),
        "auto",
        "The method; auto takes the cheapest that fits in memory and is accurate enough.",
        flags=("--solver",),
    )
    tol: float = option(NOT_NEGATIVE, 0.0, "The residual at which the randomized solver stops; 0 stands for 1e-5.")
    iterated_power: int | str = option(
        _or_word(_COUNT, "auto"), "auto", "The most passes that the randomized solver may take."
    )
    n_oversamples: int = option(whole_number(1), 10, "The randomized solver's extra vectors.")
    random_state: int = option(
        replace(_COUNT, text="a whole number, a NumPy generator or None", convert=_seed), 0, "The random seed."
    )
    precision: str = option(one_of("auto", "single", "double"), "auto", "The precision of the products.")
    keep_sums: bool = option(SWITCH, False, "Keep the d×d sums in the model, so that merges and updates are exact.")
    whiten_epsilon: float = option(NOT_NEGATIVE, 0.0, "Add this to each variance before whitening divides by its root.")
    missing: str = option(
        one_of("error", "drop-rows", "drop-columns", "mean", "impute"),
        "error",
        "What to do about missing values. A saved model does as its fit did.",
    )
    dtype: str | None = option(replace(_FLOATS, convert=_float_type), None, "The type of the scores.")
    normalize: bool = option(
        SWITCH, False, "Give each row of scores length 1, after whitening.", flags=("--normalize/--no-normalize",)
    )
    feature_weights: Any = None  # `FeatureWeights`, which a job has matched to its features

    @property
    def factors(self) -> "Array | None":
        """Return what each column is multiplied by, after it is centred and scaled."""
        return None if self.feature_weights is None else self.feature_weights.values.ravel()

    @property
    def rescales(self) -> bool:
        """Tell whether the columns are decomposed in other units than their own."""
        return self.scale or self.feature_weights is not None

    def expects_gaps(self, dtype: "DType") -> bool:
        """Tell whether rows of this dtype may have gaps. A gap is read as NaN, so integers have none."""
        return self.missing != "error" and dtype.kind == "f"

    @property
    def share(self) -> float | None:
        """Return the share of the variance, if that is asked for in place of a number of components."""
        return self.n_components if isinstance(self.n_components, float) else None

    @property
    def to_rounding(self) -> bool:
        """Tell whether an iteration runs on until rounding stops it, as ARPACK's does."""
        return self.svd_solver == "arpack"
