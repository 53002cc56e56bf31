"""The names that the first release wrote into pickles and checkpoints, and what they mean today."""

import sys
from abc import ABC
from dataclasses import replace
from types import ModuleType
from typing import Any

from gpu_pca.pickling import find_class

_SOURCE, _FIELDS = "io.released_pickles:ReleasedSource", "io.released_pickles:Fields"
# By old module, then old class: today's "module:class". A module with no classes is the parent of others.
_MOVED: dict[str, dict[str, str]] = {
    "api.request": {"Request": "api.estimator:Request"},
    "engine": {},
    "engine.running_sums": {"RunningSums": "compat:_RunningSums"},
    "engine.summing": {"Scatter": "compat:_Scatter"},
    "model": {"Model": "compat:_Model"},
    "options": {"Options": "core.options:Options"},
    "passes": {},
    "passes.moments": {"Moments": "compat:_Moments"},
    "record": {"FitReport": "core.model:FitReport"},
    "sources": {},
    "sources.base": {"ReadOptions": "io.options:ReadOptions"},
    "sources.chunked": {"ChunkedSource": _SOURCE},
    "sources.dask_arrays": {"DaskSource": _SOURCE},
    "sources.hdf5": {"_Dataset": _FIELDS},
    "sources.idx": {"_unpack": _FIELDS},
    "sources.images": {},
    "sources.images.decoding": {"PageIndex": _FIELDS, "Recipe": _FIELDS},
    "sources.images.source": {"ImageSource": _SOURCE},
    "sources.images.stores": {"Loose": _FIELDS, "Tar": _FIELDS, "Zip": _FIELDS},
    "sources.images.tiff": {"Page": _FIELDS},
    "sources.memory": {"ArraySource": _SOURCE},
    "sources.raw": {"Layout": _FIELDS, "RawSource": _SOURCE},
    "sources.sparse": {"SparseSource": _SOURCE},
    "sources.stacked": {"StackedSource": _SOURCE},
    "sources.streams": {"StreamSource": _SOURCE},
    "sources.tables": {},
    "sources.tables.arrow": {"ArrowSource": _SOURCE, "Decoder": _FIELDS},
    "sources.tables.cells": {"Kind": "io.released_pickles:Kind", "Notation": _FIELDS},
    "sources.tables.columns": {"Columns": _FIELDS},
    "sources.tables.files": {"_Waiting": _SOURCE},
    "sources.tables.frames": {"DaskFrameSource": _SOURCE, "FrameSource": _SOURCE, "_Converter": _FIELDS},
    "sources.tables.parquet": {"ParquetSource": _SOURCE},
    "sources.tables.text": {"TextSource": _SOURCE},
    "sources.zarr_arrays": {"_Array": _FIELDS, "_ZarrSource": _SOURCE},
    "sources.zips": {"open_member": _FIELDS},
}

# The class of a pass in checkpoint format 1, and its stored name since.
_PASSES = {
    "MomentsPass": "moments",
    "ScatterPass": "scatter",
    "ExactScatterPass": "byte scatter",
    "TrianglePass": "qr",
    "GramPass": "gram",
    "ExactGramPass": "byte gram",
    "ComponentsPass": "components",
    "ProductPass": "product",
}


class _MovedModule(ModuleType):
    """Imports nothing until pickle asks it for a class."""

    def __getattr__(self, name: str) -> Any:
        home = _MOVED[self.__name__.removeprefix("gpu_pca.")].get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return find_class(home)


def register_old_modules() -> None:
    for name in _MOVED:
        sys.modules[f"gpu_pca.{name}"] = _MovedModule(f"gpu_pca.{name}")


def upgraded_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a pickled `PCA` in today's form. Pickles 1 and 2 hold `set_output` under this other key."""
    output = state.get("_sklearn_output_config", {}).get("transform")
    return {"_transform_output": output, **state} if output else state


def restore_source(version: int, state: dict[str, Any]) -> Any:
    """Every pickle of an `open_data` result names this function, so it stays here when the code moves."""
    return find_class("io.opened:OpenedData").restored(version, state)


class _Moments(tuple[Any, ...]):
    """They were a named tuple, and occur only within a `_Scatter`."""

    def __new__(cls, *fields: Any) -> "_Moments":
        return super().__new__(cls, fields)


class _Scatter(ABC):  # noqa: B024 (`_become` needs the base class that today's has)
    def __setstate__(self, state: dict[str, Any]) -> None:
        moments = find_class("reductions.moments:Moments")(*state["moments"])
        _become(self, "reductions.scatter:ScatterStatistics", {**state, "moments": moments})


class _Model:
    def __setstate__(self, state: dict[str, Any]) -> None:
        sums = state["sums"] and find_class("reductions.scatter:ScatterStatistics").from_stored(state["sums"])
        _become(self, "core.model:Model", {**state, "sums": sums})


class _RunningSums:
    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, "core.accumulator:Accumulator", vars(running_sums(**state)))


def running_sums(outline: Any, total: Any, waiting: Any, treatment: Any = None, **counts: Any) -> Any:
    """Return the accumulator for what `partial_fit` kept in pickles 1 and 2, where it had sums."""
    return find_class("core.accumulator:Accumulator")(
        outline,
        total,
        treatment=treatment,
        waiting=waiting,
        waiting_rows=counts["waiting_rows"],
        waiting_weight=sum(float(weights.sum()) for _, weights in waiting),
    )


def running_components(outline: Any, carried: Any, result: Any) -> Any:
    """Return the accumulator for what `partial_fit` kept in pickles 2, where it had no sums."""
    accumulator = find_class("core.accumulator:Accumulator")
    if carried is None:
        return accumulator(outline)
    carried = find_class("core.accumulator:with_bound_stated")(carried, warns=False)
    return replace(accumulator.of(carried), result=result)


def _become(old: object, home: str, fields: dict[str, Any]) -> None:
    """Pickle has handed out references to `old` already, so it is turned into today's class in place."""
    vars(old).update(fields)
    old.__class__ = find_class(home)


def upgraded_checkpoint(record: dict[str, Any]) -> dict[str, Any]:
    """The record of a checkpoint of any format, in today's. The arrays beside it have kept their names."""
    if record["format_version"] > 1:
        return record
    record = {**record, "contents": None}
    if record["stage"] == "pass":
        attempt, tally = record.pop("attempt"), record.pop("tally")
        record["solver"], record["double"] = attempt["solver"], attempt["double"]
        record["report"] = {"notes": attempt["notes"], "warnings": attempt["doubts"], "skipped": attempt["skipped"]}
        record["pass"] = {"name": _PASSES[tally["kind"]], "passes_before": tally["passes"]}
        record["position"] = {name: tally[name] for name in ("done", "skipped", "complete")}
    return record
