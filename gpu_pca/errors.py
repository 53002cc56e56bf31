"""What the package raises and warns with."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

# The keywords of `open_data`. Each has a flag of the same name, and messages name the flag.
READ_KEYWORDS = (
    *("resize", "gray", "skip_bad", "columns", "exclude", "dataset"),
    *("delimiter", "decimal", "header", "skip_rows", "encoding"),
    *("resize_mode", "feature_axis", "transpose", "patches", "patch_stride"),
    *("sample_dim", "exclude_rows", "files_from", "keep_totals"),
)


def keywords_note(message: str) -> str:
    """How a caller in Python gives the reading flags that a message names. Empty if it names none."""
    named = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([a-z-]+)", message)}
    keywords = ", ".join(f"{keyword}=..." for keyword in READ_KEYWORDS if keyword in named)
    return keywords and f"In Python, such flags are keywords: the data becomes gpu_pca.open_data(data, {keywords})."


class InputError(ValueError):
    """Bad data or arguments. The message names the cause and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # A traceback shows notes, and the command line does not.
        if note := keywords_note(str(self)):
            self.add_note(note)


class MissingValueError(InputError):
    """A value is missing, and `missing=` does not allow that."""

    REMEDY = 'To go on with gaps, set missing= (--missing) to "drop-rows", "drop-columns", "mean" or "impute".'


@contextmanager
def complete_rows_only(function: str) -> Iterator[None]:
    """For a function to which `missing=` does not apply, so that its errors do not advise that."""
    try:
        yield
    except MissingValueError as error:
        remedy = f"{function} takes only complete rows. Drop the others, or use PCA(missing=...).fit on all the rows."
        raise InputError(str(error).replace(error.REMEDY, remedy)) from None


class AccuracyWarning(UserWarning):
    """Some variances may be further than 1e-5, relative, from those of a float64 SVD."""


class NonFiniteError(ArithmeticError):
    """A sum over the data is NaN or infinite. The runner turns it into an InputError that names the row."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). Install it with: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    return f'pip install "gpu-pca[{extra}]" (in a clone: pip install ".[{extra}]")'
