"""Matching new data to the features that a model was fitted on."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.core.model import Model
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import ReorderedSource, aligned, column_labels
from gpu_pca.io.feature_labels import Label, as_written
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Source


def open_like(model: Model, data: Any, whole_images: bool = False, **reading: Any) -> Source:
    """Open data as the fit read its own, with the model's features in the model's order.

    `reading` holds keywords of `open_data` that replace those of the fit.
    """
    source = as_source(data, _read_options(model, reading, whole_images))
    source = aligned(source, model, "the model", may_pick=True)
    if source.n_features != model.n_features:
        raise InputError(
            f"X has {source.n_features} features, but PCA is expecting {model.n_features} features as input: "
            f"{source.name} has samples of shape {source.sample_shape}, the model {model.sample_shape}. "
            + (_image_remedy(source, model) or "Pass the features that it was fitted on.")
        )
    if min(len(source.sample_shape), len(model.sample_shape)) > 1 and _long_axes(source) != _long_axes(model):
        raise InputError(
            f"{source.name} has samples of shape {source.sample_shape}, but the model was fitted on "
            f"{model.sample_shape}. Rotate or transpose them to match. {_image_remedy(source, model)}".rstrip()
        )
    return source


def in_component_order(scores: Source, model: Model) -> Source:
    """Put scores whose columns are labelled as components in the model's order. Others are taken as they come."""
    labels = column_labels(scores.schema)
    if labels is None or scores.n_features != model.n_components:
        return scores
    labels, numbers = [as_written(label) for label in labels], range(model.n_components)
    numberings: list[list[Label]] = [[*numbers], [number + 1 for number in numbers]]
    namings: list[list[Label]] = [[*model.score_names], [f"pca{number}" for number in numbers]]
    for names in namings + numberings:
        if set(labels) == set(names):
            order = np.array([labels.index(name) for name in names])
            return scores if labels == names else ReorderedSource(scores, order, scores.schema)
    for position, label in enumerate(labels):
        if re.fullmatch(r"(PC|pca)\d+", str(label)) and all(label != names[position] for names in namings):
            raise InputError(
                f"{scores.name} has the scores {label} where this model has {model.score_names[position]}. "
                f"Pass the columns PC1 to {model.score_names[-1]}, or the values alone, without labels."
            )
    return scores


def _read_options(model: Model, reading: dict[str, Any], whole_images: bool) -> ReadOptions:
    options = model.read_options.overridden(reading)
    if reading.get("exclude") and (
        needed := [one for one in options.exclude or () if one in (model.feature_names or ())]
    ):
        raise InputError(
            f"The model was fitted with the column {needed[0]!r}, and needs it. To do without it, fit again with "
            "--exclude."
        )
    # Transposed, a table's columns are samples, and new data has others.
    own_columns = None if options.feature_axis in (0, -2) else model.feature_names or options.columns
    return replace(
        options,
        columns=options.columns if reading.get("columns") else own_columns,
        model_dims=tuple(", ".join(axis.names) for axis in model.feature_axes or () if axis.names),
        model_features=model.n_features,
        model_size=_image_size(model),
        model_type=model.stored_dtype,
        unpacked=model.read_options.unpacked or not _may_be_of_the_first_release(model),
        whole_images=whole_images,
        gaps=model.missing != "error",
    )


def _may_be_of_the_first_release(model: Model) -> bool:
    """Tell whether packed files may have been fitted as they were stored. That release kept no column's variance."""
    return model.column_variances is None and model.report.versions.get("gpu-pca") == "0.1.0"


def _image_size(model: Model) -> tuple[int, int] | None:
    """Return (width, height), if the model's samples have the shape of grey or colour images."""
    shape = model.sample_shape
    return (shape[1], shape[0]) if len(shape) > 1 and shape[2:] in ((), (1,), (3,)) else None


def _image_remedy(source: Source, model: Model) -> str:
    size = _image_size(model)
    if not source.schema.is_image or size is None:
        return ""
    if model.read_options.patches and source.sample_shape[:2] != model.sample_shape[:2]:
        return f"Cut them as the model's were cut, with --patches {size[0]}x{size[1]} (patches={size})."
    if source.sample_shape[:2] != model.sample_shape[:2]:
        return f"To bring the images to the model's size, pass --resize {size[0]}x{size[1]} (resize={size})."
    if source.n_features > model.n_features:
        return "To read the images in grey, pass --gray (gray=True)."
    return "Pass images in colour, and read them without --gray (gray=True)."


def _long_axes(shaped: Source | Model) -> list[int]:
    """Return the shape without its axes of length 1."""
    return [length for length in shaped.sample_shape if length > 1]
