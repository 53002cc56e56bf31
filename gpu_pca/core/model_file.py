"""Model files: .npz archives that hold no pickle. docs/reference/model-files.md describes the format."""

import json
import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, result_dtype
from gpu_pca.core.model import FitReport, Model
from gpu_pca.core.options import OPTIONS, Options
from gpu_pca.errors import InputError
from gpu_pca.io.checked_npz import DamagedError, add_array, as_damage, read_arrays, typed, typed_fields
from gpu_pca.io.feature_labels import Label, LabelledAxis
from gpu_pca.io.feature_weights import FeatureWeights
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import RESIZE_MODES, ReadOptions
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.reductions.scatter import ScatterStatistics

# Each version adds entries to the one before, and an entry that an older file lacks has a default.
FORMAT_VERSION = 3
# Before the names of the arrays that hold the sums.
_SUMS = "sums_"
# Arrays that a file may lack.
_OPTIONAL_ARRAYS = ("column_variances", "column_means", "deficits")
_PLAIN_FIELDS = (
    *("n_samples", "divisor", "total_variance", "sample_shape"),
    *("feature_names", "is_image", "stored_dtype", "spread_range"),
)
# These are written only where they are set.
_HISTORY = ("shortfall", "parts", "input_marks", "filled_weight")
# A file must not be able to choose these for whoever loads it.
_SETTINGS_OF_A_RUN = [name for name, one in OPTIONS.items() if not one.stored]


def describe_model(model: Model) -> dict[str, Any]:
    """Return all but the arrays, as JSON."""
    meta = {
        "format_version": FORMAT_VERSION,
        "options": model.parameters
        | ({"feature_weights": repr(model.feature_weights)} if model.feature_weights else {}),
        **{name: getattr(model, name) for name in _PLAIN_FIELDS},
        "whiten": model.whiten,
        "scaled": model.scale is not None,
        "tail": model.tail,
        "read_options": model.read_options.stored(),
        "report": model.report.to_json(),
    }
    meta |= {name: value for name in _HISTORY if (value := getattr(model, name))}
    if model.feature_axes:
        meta["feature_axes"] = [vars(axis) for axis in model.feature_axes]
    return meta


def _stored_sums(model: Model) -> dict[str, Array]:
    if model.sums is None or not model.keeps_sums:
        return {}
    return {_SUMS + name: value for name, value in {**model.sums.stored(), "whole": model.sums.whole}.items()}


def stored_bytes(model: Model) -> int:
    """Return about how large a model's file is."""
    sums = model.sums.matrix.nbytes if model.sums and model.keeps_sums else 0
    return int(model.narrowed().components.nbytes + 3 * model.mean.nbytes + sums)


def write_model(model: Model, path: Path) -> None:
    arrays = {
        "components": model.narrowed().components,
        "mean": model.mean,
        "scale": np.broadcast_to(1.0, model.n_features) if model.scale is None else model.scale,
        "explained_variance": model.variances,
        "explained_variance_ratio": model.ratios,
        "meta": np.array(json.dumps(describe_model(model))),
        **_stored_sums(model),
        "feature_weights": model.feature_weights.values if model.feature_weights else None,
        **{name: getattr(model, name) for name in ("dropped_columns", *_OPTIONAL_ARRAYS, "uncentred")},
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if array is not None:
                add_array(archive, name, np.asarray(array))


def save_model(model: Model, path: Location) -> None:
    with atomic_path(path) as partial:
        write_model(model, partial)


def load_model(path: Location, with_sums: bool = False) -> Model:
    """Read a model file. Kept sums are by far the largest part, and only merging and updating need them."""
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. Check the path, or write one with `gpu-pca fit -o`.")
    try:
        arrays = read_arrays(path, wanted=lambda name: with_sums or not name.startswith(_SUMS))
        with as_damage():
            meta = json.loads(str(arrays["meta"]))
            version = typed(meta["format_version"], int, "format_version")
            if version <= FORMAT_VERSION:
                model = _checked(_model(arrays, meta), arrays)
                return replace(model, sums=_sums(arrays, model)) if with_sums and model.keeps_sums else model
    except DamagedError as error:
        raise InputError(
            f"{path} is not a whole gpu-pca model file ({error}). Copy it again, or write one with `gpu-pca fit -o`."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read the model file {path}: {error.strerror}.") from error
    except MemoryError:
        raise InputError(f"The model in {path} does not fit in the free memory. Load it where there is more.") from None
    raise InputError(
        f"{path} has format version {version}, and this gpu-pca reads up to {FORMAT_VERSION}. Upgrade gpu-pca."
    )


def _model(arrays: dict[str, Array], meta: dict[str, Any]) -> Model:
    read_options = typed_fields(ReadOptions, meta["read_options"])
    if unknown := meta["read_options"].keys() - read_options.keys():
        raise DamagedError(f"it has the unknown reading option {min(unknown)!r}")
    return Model(
        components=_numbers(arrays, "components"),
        variances=_numbers(arrays, "explained_variance"),
        mean=_numbers(arrays, "mean"),
        scale=_numbers(arrays, "scale") if typed(meta["scaled"], bool, "scaled") else None,
        whiten="zca" if meta["whiten"] == "zca" else typed(meta["whiten"], bool, "whiten"),
        tail=typed(meta.get("tail"), tuple[float, float] | None, "tail"),
        read_options=ReadOptions(**read_options),
        parameters=typed(meta["options"], dict[str, Any], "options"),
        report=FitReport.from_json(typed_fields(FitReport, meta["report"])),
        feature_axes=tuple(map(_axis, meta.get("feature_axes", ()))) or None,
        **{name: _numbers(arrays, name) for name in _OPTIONAL_ARRAYS if name in arrays},
        dropped_columns=arrays.get("dropped_columns"),
        uncentred=_numbers(arrays, "uncentred") if "uncentred" in arrays else None,
        **typed_fields(Model, {name: meta[name] for name in (*_PLAIN_FIELDS, *meta.keys() & _HISTORY)}),
    )


def _sums(arrays: dict[str, Array], model: Model) -> ScatterStatistics | None:
    """Return the sums, or None if a release that keeps the option and not the sums has saved the file again."""
    names = [name for name in arrays if name.startswith(_SUMS)]
    if not names:
        return None
    whole, d = bool(arrays[_SUMS + "whole"]), model.n_features
    stored = {name.removeprefix(_SUMS): _numbers(arrays, name) for name in names if name != _SUMS + "whole"}
    sums = replace(ScatterStatistics.from_stored(stored), whole=whole)
    moments = sums.moments
    shapes = moments.origin.shape, moments.offset.shape, moments.squares.shape, sums.matrix.shape
    counts = max(moments.rows, int(moments.weight)), moments.weight - model.parameters["ddof"]
    if shapes != ((d,), (d,), (d,), (d, d)) or counts != (model.n_samples, model.divisor) or moments.rows < 1:
        raise DamagedError("its sums do not agree with the rest")
    return sums


def _numbers(arrays: dict[str, Array], name: str) -> Array:
    array = arrays[name]
    # NaN and infinity both show in the extremes, which take no memory to find.
    if array.dtype.kind not in "fiu" or not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise DamagedError(f"its {name} holds values that are not finite numbers")
    return array.astype(result_dtype(array.dtype) if name == "components" else DOUBLE, copy=False)


def _axis(stored: dict[str, Any]) -> LabelledAxis:
    labels = typed(stored["labels"], list[Any] | None, "labels")
    return LabelledAxis(
        typed(stored["names"], tuple[str, ...], "names"),
        labels and tuple(map(_label, labels)),
        typed(stored.get("dtype"), str | None, "dtype"),
        typed(stored.get("place"), tuple[float, float, float, float, float, float] | None, "place"),
    )


def _label(stored: Any) -> Label:
    if isinstance(stored, list):
        return tuple(map(_label, stored))
    return stored if type(stored) in (str, int) else typed(stored, float, "label")  # type: ignore[no-any-return]


def _checked(model: Model, arrays: dict[str, Array]) -> Model:
    """Components need not be orthonormal, nor variances in order: a caller may have assigned to them before saving."""
    (k,), (d,), shape = model.variances.shape, model.mean.shape, model.sample_shape
    scale, ratios = _numbers(arrays, "scale"), _numbers(arrays, "explained_variance_ratio")
    if (model.components.shape, scale.shape, ratios.shape) != ((k, d), (d,), (k,)):
        raise DamagedError("the shapes of its arrays do not agree")
    if "feature_weights" in model.parameters:
        weights = FeatureWeights.checked(_numbers(arrays, "feature_weights").reshape(shape))
        model.parameters["feature_weights"] = weights and weights.matched(model)
    given = {name: value for name, value in model.parameters.items() if name in OPTIONS}
    Options.checked(**{name: value for name, value in given.items() if (name, value) != ("n_components", "mle")})
    axes, residuals, options = model.feature_axes, model.report.residuals, model.read_options
    lengths = [None if axis.labels is None else len(axis.labels) for axis in axes or ()]
    variances, dropped = model.column_variances, model.dropped_columns
    is_sound = {
        "sample_shape": min(shape, default=0) > 0 and math.prod(shape) == d,
        "is_image": not model.is_image or (len(shape) > 1 and shape[2:] in ((), (3,), (options.channels,))),
        "feature_names": model.feature_names is None or len(model.feature_names) == d,
        "feature_axes": axes is None or all(n in (None, side) for n, side in zip(lengths, shape, strict=True)),
        "n_samples": 0 < model.n_samples < 1e300 and model.divisor > 0,
        "explained_variance": model.total_variance >= 0 and (model.variances >= 0).all(),
        "explained_variance_ratio": np.allclose(ratios, model.ratios, rtol=1e-6, atol=0),
        "scale": (scale == 1).all() if model.scale is None else (scale > 0).all(),
        "column_variances": variances is None or (variances.shape == (d,) and variances.min() >= 0),
        "column_means": model.column_means is None or model.column_means.shape == (d,),
        "dropped_columns": dropped is None or (dropped.shape == (d,) and dropped.dtype == bool and not dropped.all()),
        "deficits": model.deficits is None or model.deficits.shape == (model.n_components + 1,),
        "filled_weight": model.filled_weight >= 0,
        "shortfall": model.shortfall >= 0,
        "uncentred": model.uncentred is None or model.uncentred.shape == (2, d),
        "spread_range": all(0 <= column < d and spread >= 0 for column, spread in model.spread_range or ()),
        "stored_dtype": all(np.dtype(name).kind in "iuf" for name in (model.stored_dtype, options.pixel_type or "u1")),
        "read_options": (options.channels in (None, 1, 3, *shape[-1:]) or options.cuts)
        and (options.cuts or math.prod(options.resize or ()) <= d),
        "resize_mode": options.resize_mode in (None, *RESIZE_MODES[1:]),
        "patches": options.patches in (None, shape[1::-1]) and min(options.patch_stride or (1,)) > 0,
        "resize": min(options.resize or (1,)) > 0,
        "options": given.keys() >= {"center", "ddof"} and given.keys().isdisjoint(_SETTINGS_OF_A_RUN),
        "whiten and scaled": (given["whiten"], given["scale"] or "feature_weights" in given)
        == (model.whiten, model.scale is not None),
        "report": residuals.ndim == 1 and len(residuals) >= k and model.report.seconds["total"] >= 0,
    }
    for name, sound in is_sound.items():
        if not sound:
            raise DamagedError(f"its {name} does not agree with the rest")
    return model
