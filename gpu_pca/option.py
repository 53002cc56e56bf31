"""How an option is declared. Its keyword, its flag, its check and its line in the manual follow from one record.

Nothing heavy is imported here, since `--help` reads the tables.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from gpu_pca.errors import InputError


@dataclass(frozen=True)
class ValueType:
    """The values that an option takes."""

    text: str  # completes "It must be …", and describes the type in the manual
    convert: Callable[[Any], Any]  # to the plain value that is stored; raises TypeError or ValueError to refuse
    metavar: str = ""  # a flag with neither this nor `choices` is a switch
    choices: tuple[str, ...] = ()
    from_text: Callable[[str], Any] = str  # reads a flag's text, before `convert`
    repeats: bool = False  # the flag may be given again, and the lists that `from_text` returns are joined


@dataclass(frozen=True)
class Option:
    name: str
    type: ValueType
    default: Any
    help: str
    needs: str | None = None  # an option without which this one has no effect
    stored: bool = True  # a model keeps it
    flags: tuple[str, ...] = ()  # as click declares them, where they do not follow from the name

    @property
    def flag(self) -> str:
        return self.flags[0].partition("/")[0] if self.flags else "--" + self.name.replace("_", "-")

    def checked(self, value: Any) -> Any:
        """Return the value as it is stored, or refuse it."""
        if type(value) is type(self.default) and value == self.default:
            return value
        try:
            return self.type.convert(value)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"{self.name}={value!r:.200} is not valid. It must be {self.type.text}.") from None


def option(type: ValueType, default: Any, help: str, **rest: Any) -> Any:
    """Declare a field of a dataclass as an option. `rest` holds other fields of `Option`."""
    return field(default=default, metadata={Option: Option("", type, default, help, **rest)})


def options_of(record: Any) -> dict[str, Option]:
    """Return the table of the options among a dataclass's fields, by name."""
    declared = (one for one in fields(record) if Option in one.metadata)
    return {one.name: replace(one.metadata[Option], name=one.name) for one in declared}


def accepting(test: Callable[[Any], object], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make a `ValueType.convert` that refuses what fails the test."""

    def checked(value: Any) -> Any:
        if not test(value):
            raise ValueError(value)
        return convert(value)

    return checked


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _is_boolean(value: object) -> bool:
    return isinstance(value, bool) or (getattr(value, "dtype", None) == "bool" and not getattr(value, "shape", ()))


def whole_number(least: int) -> ValueType:
    convert = accepting(lambda value: is_integer(value) and value >= least, int)
    return ValueType(f"a whole number, at least {least}", convert, "N", from_text=int)


def one_of(*choices: str) -> ValueType:
    convert = accepting(lambda value: isinstance(value, str) and value in choices, str)
    return ValueType("one of " + ", ".join(choices), convert, choices=choices)


def text(metavar: str) -> ValueType:
    return ValueType("text, and not empty", accepting(lambda value: isinstance(value, str) and value, str), metavar)


def _is_not_negative(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


NOT_NEGATIVE = ValueType("a number, at least 0", accepting(_is_not_negative, float), "NUMBER", from_text=float)
SWITCH = ValueType("True or False", accepting(_is_boolean, bool))
