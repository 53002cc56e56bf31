"""What a pickled estimator holds, under names that stay the same when the code's change."""

from importlib import import_module
from typing import Any, Self

from gpu_pca.errors import InputError

FORMAT_VERSION = 3
# Each stored name, with today's "module:class".
_CLASSES = {
    "model": "core.model:Model",
    "fit report": "core.model:FitReport",
    "options": "core.options:Options",
    "request": "api.estimator:Request",
    "running sums": "compat:running_sums",
    "running components": "compat:running_components",
    "accumulator": "core.accumulator:Accumulator",
    "low-rank scatter": "reductions.scatter:LowRankScatter",
    "scatter": "reductions.scatter:ScatterStatistics",
    "moments": "reductions.moments:Moments",
    "read options": "io.options:ReadOptions",
    "feature weights": "io.feature_weights:FeatureWeights",
    "labelled axis": "io.feature_labels:LabelledAxis",
}
_STORED_NAMES = {home.partition(":")[2]: name for name, home in _CLASSES.items()}


class StablePickle:
    """A dataclass that is pickled as its stored name and its fields. A new field needs a default."""

    def having(self, **changes: Any) -> Self:
        """Do as `dataclasses.replace`, in a tenth of its time, for calls that take microseconds."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (_STORED_NAMES[type(self).__name__], FORMAT_VERSION, vars(self))


def unpickle(name: str, version: int, fields: dict[str, Any]) -> Any:
    """Pickles name this function, so it stays here."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"The pickle has format version {version}, and this gpu-pca reads up to {FORMAT_VERSION}. Upgrade gpu-pca."
        )
    return find_class(_CLASSES[name])(**fields)


def find_class(home: str) -> Any:
    module, _, name = home.partition(":")
    return getattr(import_module(f"gpu_pca.{module}"), name)
