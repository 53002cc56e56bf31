"""Seeded tables in the layouts that people save: each is read as its author meant it, or is asked about."""

import numpy as np
import pytest
from table_helpers import read, saved

from gpu_pca import InputError

WORDS = ["Adams", "Baker", "Clark", "Dodge", "Essex", "Floyd", "Grant", "Henry", "Irwin", "Jones", "Knox", "Lake"]
BODIES = {
    "normal": lambda rng, n, d: rng.normal(rng.uniform(-5, 50, d), rng.uniform(0.5, 9, d), (n, d)).round(3),
    "shares": lambda rng, n, d: rng.random((n, d)).round(4),
    "counts": lambda rng, n, d: rng.poisson(rng.uniform(2, 300, d), (n, d)),
    "ratings": lambda rng, n, d: rng.integers(1, 6, (n, d)),
    "sizes": lambda rng, n, d: (rng.lognormal(10, 1.2, (n, 1)) * rng.normal(1.02, 0.04, (n, d)).cumprod(1)).round(),
    "spectra": lambda rng, n, d: (np.linspace(0.2, 0.8, d) * rng.uniform(0.5, 1, (n, 1))).round(4),
}
AXES = {
    "years": lambda rng, d: 1950 + rng.choice([1, 1, 5, 10] if d < 15 else [1]) * np.arange(d),
    "from 0": lambda rng, d: np.arange(d),
    "from 1": lambda rng, d: np.arange(d) + 1,
    "wavelengths": lambda rng, d: (400.5 + rng.uniform(5, 15, d).cumsum()).round(2),
    "doses": lambda rng, d: 1000 * rng.integers(1, 4, d).cumsum(),
}
SUMMARIES = {
    "Total": np.sum,
    "TOTAL:": np.sum,
    "All counties": np.sum,
    "": np.sum,
    "Mean": np.mean,
    "Average": np.mean,
    "Median": np.median,
    "SD": lambda values, axis: np.std(values, axis, ddof=1),
    "Max": np.max,
}


def random_layout(rng):
    """Return a table's text, the numbers that its author meant, and what is odd about it."""

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    n, d, body = pick([6, 8, 12, 30, 200]), pick([2, 3, 4, 6, 10, 40]), pick(BODIES)
    values = BODIES[body](rng, n, d).astype(float)
    separator, decimal = pick([",.", ",.", "\t.", ";,", "|."])
    header = pick(["words", "words", "words", "none", "numbers", "two lines"])
    key = pick(["names", "names", "names", "none", "id", "codes"])
    extra = pick(["none"] * 4 + ["first", "last", "several", "subtotals"]) if key == "names" else "none"
    if key == "id" and header in ("none", "numbers"):
        key = "codes"

    def line(name, row):
        cells = [cell if isinstance(cell, str) else f"{cell:.10g}".replace(".", decimal) for cell in row]
        return separator.join([name] * (key != "none") + cells)

    def summary(name, rows, kind=None):
        return line(name, SUMMARIES[kind or name](rows, axis=0).round(4))

    names = {"id": rng.permutation(n) + 101, "codes": [f"{i + 1:04}" for i in range(n)]}
    names = names.get(key, [f"{WORDS[i % 12]} {i // 12}" for i in range(n)])
    lines = [line(str(name), row) for name, row in zip(names, values, strict=True)]
    if extra in ("first", "last"):
        lines.insert(0 if extra == "first" else n, summary(name := pick(SUMMARIES), values))
        extra += f" {name!r}"
    elif extra == "several":
        lines += [summary(name, values) for name in pick([["Mean", "SD"], ["Total", "Mean"], ["Median", "Max"]])]
    elif extra == "subtotals":
        name, is_above = pick(["Subtotal", "North total", "Sum", ""]), rng.random() < 0.3
        for start in (n // 2, 0):
            stop = start + n // 2
            lines.insert(start if is_above else stop, summary(name, values[start:stop], "Total"))

    corner = pick(["id", "ID", "sample_id", "PatientId"]) if key == "id" else pick(["county", "name", "sample"])
    # An axis that lies among the data, and is no more orderly than they are, cannot be told from them.
    axis = pick(["years", "from 0", "from 1"] if body in ("counts", "sizes") else AXES)
    if header == "two lines" and axis.startswith("from"):
        axis = "years"
    above = {
        "words": [line(corner, [f"v{i}" for i in range(d)])],
        "numbers": [line(corner, AXES[axis](rng, d))],
        "two lines": [line(corner, [f"group {i // 2}" for i in range(d)]), line(corner, AXES[axis](rng, d))],
    }.get(header, [])
    title = pick([[], [], [], ["Survey of 2021", ""], ["# exported 1 May", "# rows: 12"]])
    odd = f"{header} header{f' ({axis})' * (header in ('numbers', 'two lines'))}, {key} keys, {extra} summary"
    return "\n".join([*title, *above, *lines]) + "\n", values, f"{body} {n}×{d}: {odd}"


def outcomes(folder, seed, count):
    """Yield "read", "asked" or "misread" for each table, with what is odd about it and its text."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        text, values, odd = random_layout(rng)
        try:
            found = read(saved(folder, text), max_rows=999)[1].values
        except InputError as error:
            yield "asked", odd, f"{error}\n{text}"
        else:
            yield "read" if np.array_equal(found, values) else "misread", odd, text


@pytest.mark.parametrize("count", [150, pytest.param(2500, marks=pytest.mark.slow)])
def test_no_layout_is_misread_and_plain_ones_are_seldom_asked_about(tmp_path, count):
    results = list(outcomes(tmp_path, 0, count))
    assert [(odd, text) for outcome, odd, text in results if outcome == "misread"] == []
    plain = [outcome for outcome, odd, _ in results if "words header" in odd and "none summary" in odd]
    assert plain.count("read") > 0.97 * len(plain)
