"""The saved results as one page, with a plot beside it."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from statistics import geometric_mean

from gpu_pca.bench.comparison import PROMISED_ERROR, draw, hardware_text, table_rows
from gpu_pca.bench.contenders import OURS

COMMANDS = {"tiny": " --tiny", "quick": "", "full": " --full"}
# The heading of each file's figures, in the order of the page. Any other file's come last.
HEADINGS = {
    "test_photo_job": "The photo job, from files to scores",
    "test_tables": "Tables to scores",
    "test_shards": "Scores for shards",
    "test_dry_run": "Estimates of a dry run",
}
# A call that is behind by less is not counted as a loss.
NOTICEABLE_SECONDS = 1e-3
LONGER_SECONDS = 0.01

METHOD = """\
Every time is the best round's, on both sides. An error is the worst relative error of the variances, against LAPACK or
ARPACK in float64; for a call that gives scores or rows, theirs counts too. A missed target fails no benchmark.

- **Fits beside the peers** are `gpu-pca bench`'s, with k = 50. Each call has a process of its own, with the same rows
  in memory and the same threads, and warms up on a corner of them. No round begins after 10 s of rounds. A peer's row
  is its fastest call, the cast to float32 included. Where that call errs by over 1e-5 and a slower one does not, both
  are shown. Memory is the process's peak resident size, with the interpreter and the rows.
- **The draw** (`draw.py`) picks shapes, dtypes, containers, methods and k at random, on a seed that is not used for
  tuning. Its mean depends on how many tiny calls a seed draws. Both sides run in one process. The peer is
  scikit-learn's fastest solver, on float32, whatever its error.

| Command | Runs |
|---|---|
| `gpu-pca bench INPUT -k N` | the comparison with the peers, on your own data |
| `scripts/benchmark` | everything at smaller sizes, and prints the page |
| `scripts/benchmark --full` | the full sizes, and rewrites this page. It needs 16 GB of memory and 20 GB of disk |
| `scripts/benchmark --full --extra` | also the planner, imputing, scaling, object stores, browsers and more workloads |

Results are kept in `.benchmarks/`, so a part can be run again (`-k wide`), or a run that was cut short can go on
(`--resume`). `--minutes M` begins nothing after that long. Peers are no dependency: to include them, run
`.venv/bin/pip install dask-ml faiss-cpu torch`, and install cuML as RAPIDS describes."""


def table(header, *rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def verdict(met):
    return "" if met is None else "met" if met else "**missed**"


def timed(comparison):
    return [result for result in comparison["results"] if "skipped" not in result]


def fastest(comparison, prefix=""):
    peers = [one for one in timed(comparison) if one["name"].startswith(prefix) and not one["name"].startswith(OURS)]
    return min(peers, key=lambda one: one["seconds"], default=None)


def headline_rows(comparisons):
    for comparison in comparisons:
        ours, target = comparison["results"][0], comparison.get("target")
        cells = [comparison["title"], f"{ours['seconds']:.3g} s (error {ours['error']:.0e})"]
        for peer in (sklearn := fastest(comparison, "scikit-learn"), fastest(comparison)):
            name = f"{peer['name']}, " if peer and len(cells) == 3 else ""
            cells.append(f"{peer['seconds'] / ours['seconds']:.2f}× ({name}error {peer['error']:.0e})" if peer else "")
        is_met = sklearn["seconds"] >= target * ours["seconds"] if target and sklearn else None
        yield *cells, f"{target:g}×, {verdict(is_met)}" if is_met is not None else ""


def comparison_section(comparison):
    reasons = defaultdict(list)
    for result in comparison["results"]:
        if "skipped" in result and not re.search("no GPU|not installed", result["skipped"]):
            reasons[result["skipped"]].append(result["name"])
    skipped = "".join(f" Skipped {', '.join(names)}: {reason}." for reason, names in reasons.items())
    return f"**{comparison['title']}**: {comparison['about']}.{skipped}\n\n{table(*table_rows(comparison['results']))}"


def ratio(call):
    return call["peer"][0] / call["seconds"]


def is_behind(call):
    return call["seconds"] > call["peer"][0] + NOTICEABLE_SECONDS


def draw_rows(calls):
    by_method = defaultdict(list)
    for call in calls:
        by_method[f"`{call['method']}`"].append(call)
    longer = [call for call in calls if call["peer"][0] >= LONGER_SECONDS]
    groups = {**dict(sorted(by_method.items())), "all that take scikit-learn 10 ms or more": longer, "**all**": calls}
    for name, own in filter(lambda group: group[1], groups.items()):
        ratios = list(map(ratio, own))
        wrong = sum(call["error"] > PROMISED_ERROR for call in own)
        peer_wrong = sum(call["peer"][2] > PROMISED_ERROR for call in own)
        speeds = f"{geometric_mean(ratios):.2f}×", f"{min(ratios):.2f}× to {max(ratios):.1f}×"
        yield name, len(own), *speeds, sum(map(is_behind, own)), f"{wrong}; {peer_wrong}"


def call_table(calls):
    rows = [
        (
            f"`{call['call']}`",
            f"{ratio(call):.2f}×",
            f"{1e3 * call['seconds']:,.1f} ms ({call['how']}; {call['error']:.0e})",
            "{:,.1f} ms ({}; {:.0e})".format(1e3 * call["peer"][0], *call["peer"][1:]),
        )
        for call in calls
    ]
    return table(("Call", "Our speed", "gpu-pca (solver, precision, passes; error)", "scikit-learn"), *rows)


def loss_lines(comparisons):
    for comparison in comparisons:
        ours, peer = comparison["results"][0], fastest(comparison)
        if peer and peer["seconds"] < ours["seconds"]:
            speed = f"{ours['seconds'] / peer['seconds']:.2f}× as fast"
            yield f"On {comparison['title']}, {peer['name']} is {speed}, with an error of {peer['error']:.0e}."


def plot(comparisons, path):
    from matplotlib.figure import Figure

    heights = [len(timed(comparison)) + 0.5 for comparison in comparisons]
    figure = Figure((7.5, 0.24 * sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for ax, comparison in zip(axes, comparisons, strict=True):
        draw(comparison["results"], ax)
        ax.set_title(f"{comparison['title']}: {comparison['about'].split(', ')[0]}", loc="left", fontsize=10)
        ax.xaxis.label.set_visible(ax is axes[-1])
    figure.savefig(path, dpi=100)


def introduction(records, size, hardware):
    done = [record for record in records.values() if record]
    dates, rounds = (sorted({str(record[field]) for record in done}) for field in ("date", "rounds"))
    versions = ", ".join(f"{name} {version}" for name, version in hardware["versions"].items())
    text = (
        f"Generated by `scripts/benchmark{COMMANDS[size]}` on {' and '.join(dates)}, with up to {' or '.join(rounds)} "
        f"round{'s' * (rounds != ['1'])}. {hardware_text(hardware)}. Versions: {versions}."
    )
    if size != "full":
        text += f"\n\n**These are the {size} sizes**, which check the suite and are not the figures to quote."
    if absent := [name for name, record in records.items() if not record]:
        files = ", ".join(dict.fromkeys(f"`{PurePosixPath(name.split('::')[0]).name}`" for name in absent))
        text += f"\n\n**This run is partial**: {len(absent)} of {len(records)} benchmarks have no result, in {files}."
    return text


def write(records, size, hardware, path):
    """Write the page of `records`, which has each benchmark's record, or None, under its name."""
    found, figures = defaultdict(list), {heading: [] for heading in (*HEADINGS.values(), "Other figures")}
    for name, record in records.items():
        for kind, part in record["parts"] if record else ():
            found[kind].append(part)
            if kind == "figure":
                heading = HEADINGS.get(PurePosixPath(name.split("::")[0]).stem, "Other figures")
                figures[heading].append((*part[:3], verdict(part[3])))
    comparisons, drawn, named = found["comparison"], found["drawn"], found["named"]

    parts = ["# Benchmarks", introduction(records, size, hardware)]
    if comparisons:
        plot(comparisons, picture := path.with_suffix(".png"))
        header = ("Workload", "gpu-pca on the CPU", "Against scikit-learn", "Against the fastest peer", "Target")
        parts += ["## Fits beside the peers", table(header, *headline_rows(comparisons))]
        parts.append(f"![Each contender's time and error on each workload]({picture.name})")
    if drawn:
        header = ("Method", "Calls", "Geometric mean", "Range", "Behind by over 1 ms", "Off by over 1e-5: ours; theirs")
        text = "Our speed as a multiple of scikit-learn's. The targets are 2× for the mean, and no call behind."
        parts += ["## A random draw of calls", text, table(header, *draw_rows(drawn))]
    if named:
        parts += ["## Common calls", call_table(named)]
    if comparisons or drawn or named:
        behind = sorted(filter(is_behind, drawn + named), key=ratio)
        losses = [*loss_lines(comparisons), *([call_table(behind)] if behind else [])]
        parts += ["## Where we lose", *(losses or ["In none of the fits and calls above."])]
    for heading, rows in figures.items():
        parts += [f"## {heading}", table(("What", "Measured", "Target", ""), *rows)] if rows else []
    if comparisons:
        parts += ["## Every contender", *map(comparison_section, comparisons)]
    path.write_text("\n\n".join([*parts, "## Method", METHOD]) + "\n", encoding="utf-8")
