"""What the command line prints about an input, as warnings for callers in Python."""

import sys
import warnings
from itertools import islice

from gpu_pca.core.model import Model
from gpu_pca.errors import keywords_note, printable
from gpu_pca.io.aligned import column_labels
from gpu_pca.io.source import Source

_FILES_NAMED = 5


def tell_omissions(source: Source, skipped: dict[str, str], model: Model | None = None) -> None:
    """Warn of the rows and columns that were left out, unless they were chosen by name or `model` told of them."""
    chosen = model is None and source.schema.options.columns is not None
    told = model.report.notes if model else ()
    lines = [] if chosen else [note for note in source.schema.notes if note not in told]
    if skipped:
        named = [f"{name} ({reason})" for name, reason in islice(skipped.items(), _FILES_NAMED)]
        more = f"; and {len(skipped) - len(named):,} more" if len(skipped) > len(named) else ""
        lines.append(f"Skipped {'; '.join(named)}{more}.")
    if lines:
        text = " ".join(lines)
        warn(f"{text} {keywords_note(text)}".rstrip())


def tell_unmatched_names(source: Source, model: Model) -> None:
    """scikit-learn's two warnings, in its words, so that callers' filters go on working."""
    if column_labels(source.schema) and column_labels(model):
        return  # they were matched
    if model.feature_names and not source.schema.feature_names:
        warn("X does not have valid feature names, but PCA was fitted with feature names")
    elif source.schema.feature_names and not model.feature_names:
        warn("X has feature names, but PCA was fitted without feature names")


def warn(text: str) -> None:
    """The warning points at the caller's line, above the frames of this package and of scikit-learn."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gpu_pca.", "sklearn.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(text), UserWarning, stacklevel=level)
