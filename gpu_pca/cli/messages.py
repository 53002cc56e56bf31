"""Text for a terminal: safe to print, and with remedies spelt as flags."""

import re
import sys

from gpu_pca.errors import Message, Setting, printable

# The arguments of `PCA` that remedies name, and their flags.
FLAGS = {
    "n_components": "-k",
    "svd_solver": "--solver",
    **{name: f"--{name}" for name in ("scale", "whiten", "ddof", "tol", "precision", "device")},
    "iterated_power": "--iterated-power",
    "keep_sums": "--keep-sums",
    "n_oversamples": "--n-oversamples",
    "memory_limit": "--memory-limit",
    "device_memory_limit": "--device-memory-limit",
}
# A whole word, so that a path or a quoted column name is left alone: a name, or name=value.
_ARGUMENT = re.compile(r"(?<!\S)(?P<name>\w+)(?:=(?!False|None)(?P<value>[^\s/\\]+?))?(?=[,.;]?(?:\s|$))")


def _as_flag(setting: Setting) -> str:
    flag = FLAGS.get(setting.name, "--" + setting.name.replace("_", "-"))
    return flag if setting.value is None or setting.value is True else f"{flag} {setting.value}"


def with_flags(message: str) -> str:
    """Rewrites a remedy such as `use svd_solver="full"` for the command line, unless it names the flag already."""

    def flag_for(argument: re.Match[str]) -> str:
        name, value = argument["name"], argument["value"]
        is_ordinary_word = value is None and "_" not in name
        if name not in FLAGS or is_ordinary_word or f"({FLAGS[name]}" in message:
            return argument[0]
        return FLAGS[name] if value in (None, "True") else " ".join([FLAGS[name], value.strip('"')])

    return message.worded(_as_flag) if isinstance(message, Message) else _ARGUMENT.sub(flag_for, message)


def say(text: str) -> None:
    """On standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def say_warning(message: object) -> None:
    text = message.args[0] if isinstance(message, Warning) and message.args else message
    say(f"Warning: {with_flags(text if isinstance(text, str) else str(text))}")
