"""What the package raises and warns with, and the remedies that those messages name."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from string import Formatter
from types import ModuleType
from typing import Self


@dataclass(frozen=True)
class Setting:
    """An option that a message names, with the value that it advises, if any."""

    name: str
    value: object = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        return f'{self.name}="{self.value}"' if isinstance(self.value, str) else f"{self.name}={self.value}"


class Message(str):
    """Text that names options. It reads as Python's keywords, and the command line words it with flags.

    `+` keeps the options in it. An f-string or `join` leaves plain text.
    """

    parts: tuple[str | Setting, ...]

    def __new__(cls, *parts: object) -> Self:
        flat = [one for part in parts for one in (part.parts if isinstance(part, Message) else [part])]
        message = super().__new__(cls, "".join(map(str, flat)))
        message.parts = tuple(part if isinstance(part, Setting) else str(part) for part in flat)
        return message

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)

    def worded(self, spell: Callable[[Setting], str]) -> str:
        return "".join(spell(part) if isinstance(part, Setting) else part for part in self.parts)


def advice(template: str, *values: object) -> Message:
    """Make a message from a literal such as 'Raise {memory_limit}, use {device="cpu"}, or leave out {}.'

    Each `{}` takes the next of `values`: a user's text, which is never parsed, a `Setting` or another message.
    """
    parts: list[object] = []
    remaining = iter(values)
    for text, field, _, _ in Formatter().parse(template):
        parts.append(text)
        if field:
            name, _, value = field.partition("=")
            parts.append(Setting(name, ast.literal_eval(value) if value else None))
        elif field is not None:
            parts.append(next(remaining))
    return Message(*parts)


def printable(text: str) -> str:
    """Escape the control characters in users' names, which a terminal would obey."""
    return "".join(sign if sign.isprintable() or sign == "\n" else ascii(sign)[1:-1] for sign in text)


# The keywords of `open_data`, which their table in io/options.py enters here. Messages name their flags.
READ_KEYWORDS: list[str] = []


def keywords_note(message: str) -> str:
    """Say how a caller in Python gives the reading flags that a message names, if it names any."""
    named = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([a-z-]+)", message)}
    keywords = ", ".join(f"{keyword}=..." for keyword in READ_KEYWORDS if keyword in named)
    return keywords and f"In Python, such flags are keywords: the data becomes gpu_pca.open_data(data, {keywords})."


class InputError(ValueError):
    """Bad data or arguments. The message names the cause and the remedy."""

    added_flags: tuple[str, ...] = ()  # with these, the same command gets past every fault that the message names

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
    """Keep the errors of a function to which `missing=` does not apply from advising that."""
    try:
        yield
    except MissingValueError as error:
        remedy = f"{function} takes only complete rows. Drop the others, or use PCA(missing=...).fit on all the rows."
        raise InputError(str(error).replace(error.REMEDY, remedy)) from None


class AccuracyWarning(UserWarning):
    """Some variances may be further than 1e-5, relative, from those of a float64 SVD."""


class TooLargeError(InputError):
    """Finite values gave a result that is not."""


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
