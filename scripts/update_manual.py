"""Write the generated parts of the manual: all that stands between `<!-- generated: NAME -->` and `<!-- end -->`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from gpu_pca import PCA
from gpu_pca.cli import main
from gpu_pca.core.options import OPTIONS
from gpu_pca.io.options import READ_OPTIONS
from gpu_pca.option import Option

REFERENCE = Path(__file__).resolve().parents[1] / "docs" / "reference"
KEYWORDS = inspect.signature(PCA).parameters
FLAGS = {
    name: [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]
    for name, command in main.commands.items()
}


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])


def code(value: object) -> str:
    return f'`"{value}"`' if isinstance(value, str) else f"`{value}`"


def usage(flag: click.Option) -> str:
    """Spell a flag's names, and the value that it takes."""
    names = [*flag.opts, *flag.secondary_opts]
    if not flag.is_flag:
        choices = "|".join(flag.type.choices) if isinstance(flag.type, click.Choice) else ""
        names[-1] += f" {flag.metavar or choices or flag.type.name.upper()}"
    return ", ".join(f"`{name}`" for name in names)


def stands_for(flag: click.Option, options: dict[str, Option]) -> bool:
    """Tell whether a flag means what the table says. A command may give it a meaning of its own."""
    return flag.name in options and (flag.help or "").startswith(options[flag.name].help)


def flag_for(option: Option) -> str:
    return next((usage(flag) for flags in FLAGS.values() for flag in flags if flag.name == option.name), "")


def job_options() -> str:
    def row(name: str, option: Option) -> tuple[str, ...]:
        keyword, default = (f"`{name}`", KEYWORDS[name].default) if name in KEYWORDS else ("", option.default)
        return keyword, flag_for(option), code(default), option.help

    return table(["`PCA`", "Flag", "Default", "Meaning"], (row(*item) for item in OPTIONS.items()))


def reading_options() -> str:
    rows = ((f"`{name}`", flag_for(option), option.help) for name, option in READ_OPTIONS.items())
    return table(["`open_data`", "Flag", "Meaning"], rows)


def commands() -> str:
    """Describe each command, and then each flag that is in neither table of options."""
    takers: dict[tuple[str, str], list[str]] = defaultdict(list)
    rows = []
    for name, flags in FLAGS.items():
        command = main.commands[name]
        options = [f"`{flag.opts[-1]}`" for flag in flags if stands_for(flag, OPTIONS)]
        reading = [f"`{flag.opts[-1]}`" for flag in flags if stands_for(flag, READ_OPTIONS)]
        options += ["all for reading"] if len(reading) == len(READ_OPTIONS) else reading
        arguments = [one.metavar or one.name.upper() for one in command.params if isinstance(one, click.Argument)]
        summary = " ".join(inspect.cleandoc(command.help).partition("\n\n")[0].split())
        rows.append((f"`{' '.join([name, *arguments])}`", summary, ", ".join(options)))
        for flag in flags:
            if not stands_for(flag, OPTIONS | READ_OPTIONS):
                takers[usage(flag), flag.help or ""].append(name)
    others = [
        (flag, "all" if len(names) == len(FLAGS) else ", ".join(names), help) for (flag, help), names in takers.items()
    ]
    tables = table(["Command", "What it does", "[Options](options.md)"], rows), table(["Flag", "Of", "Meaning"], others)
    return "\n\n".join(tables)


PARTS = {"job options": job_options, "reading options": reading_options, "commands": commands}


def updated(text: str) -> str:
    return re.sub(
        r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{PARTS[found[2]]()}\n{found[3]}",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in REFERENCE.glob("*.md"):
        page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")
