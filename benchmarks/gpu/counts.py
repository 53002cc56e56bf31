"""Count what full-sized fits ask of a GPU, on both emulated cards: scripts/emulate-gpu python benchmarks/gpu/counts.py

Nothing is timed, and nothing is saved. The estimates divide the counts by published rates.
"""

import argparse
import os
from collections import Counter

import numpy as np
from workloads import WORKLOADS

# Operations a second in large products, and bytes a second in the card's memory and over the bus.
RATES = {
    "h100": {"int8": 1.5e15, "float16": 7e14, "float32": 5e13, "float64": 6e13, "memory": 2.7e12, "bus": 5e10},
    "rtx4090": {"int8": 5e14, "float16": 1.6e14, "float32": 5e13, "float64": 1.2e12, "memory": 8e11, "bus": 2.5e10},
}
# Guesses at the host's seconds: to launch, to work on the small matrices that a stall brings, to allocate or free.
LAUNCH, STALL, ALLOCATION = 1e-5, 1e-3, 1e-4
# For the photo job: to start Python and list the files, to start CUDA, to decode one photo, and to write the outputs.
LISTING, CUDA_START, DECODING, WRITING = 1.0, 3.0, 1.1e-3, 1.5
MOVES = {"upload": "upload MB", "download": "download MB", "kernels": "kernels' MB"}
COLUMNS = ("launches", "waits", "stalls", "mallocs", "frees", *MOVES.values(), "estimated s")


def products(counts):
    return [operation for operation in counts.operations if operation.name in ("gemm", "syrk", "dot")]


def product_seconds(counts, rates):
    """Each product is bound by its arithmetic, or by reading its operands and writing its result."""
    seconds = 0.0
    for product in products(counts):
        size = np.dtype(product.dtype).itemsize
        operands = product.k * (product.m + (product.n if product.name == "gemm" else 0))
        traffic = product.batch * (size * operands + max(4, size) * product.m * product.n)
        seconds += max(2 * product.multiplications / rates[product.dtype], traffic / rates["memory"])
    return seconds


def eigen_seconds(counts, rates):
    """Half of a dense eigen-solve is bound by memory, so it gains little from a fast card."""
    return sum(10 * call.m**3 / min(rates["float64"], 5e12) for call in counts.operations if call.name == "syevd")


def estimate(counts, rates):
    """The seconds of one stage. The card, the uploads and the launches overlap, and nothing else does."""
    moved = counts.bytes_moved
    on_card = product_seconds(counts, rates) + eigen_seconds(counts, rates) + moved["kernels"] / rates["memory"]
    overlapped = max(on_card, moved["upload"] / rates["bus"], counts.launches * LAUNCH)
    on_host = counts.stalls * STALL + (counts.mallocs + counts.frees) * ALLOCATION
    return overlapped + on_host + moved["download"] / rates["bus"]


def seconds(fit, card):
    return fit.total(lambda counts: estimate(counts, RATES[card]))


def photo_seconds(fit, card):
    """Estimate the whole command. Photos are decoded while CUDA starts, and the card then has them all."""
    return LISTING + max(CUDA_START, DECODING * fit.decoded / fit.readers) + seconds(fit, card) + WRITING


def row(counts, rates):
    megabytes = (counts.bytes_moved[move] // 10**6 for move in MOVES)
    waits = counts.waits.total() - counts.waits["free"]
    return counts.launches, waits, counts.stalls, counts.mallocs, counts.frees, *megabytes, estimate(counts, rates)


def heading(workload, card):
    place = "on the card" if workload.on_card else "from the host"
    return f"{workload.name}: {workload.rows:,} × {workload.columns:,} {workload.dtype} {place}, emulated {card}"


def describe(card, fit):
    rates, report = RATES[card], fit.report
    yield f"  {report.plan.splitlines()[0]}"
    rows = {stage: row(counts, rates) for stage, counts in fit.stages.items()}
    rows["in all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    yield f"  {'':22}" + "".join(f"{title:>12}" for title in COLUMNS)
    for stage, (*numbers, seconds) in rows.items():
        yield f"  {stage:22}" + "".join(f"{number:12,}" for number in numbers) + f"{seconds:12.3f}"

    every = fit.total(products)
    for (name, dtype), calls in Counter((product.name, product.dtype) for product in every).most_common():
        alike = [product for product in every if (product.name, product.dtype) == (name, dtype)]
        work = np.array([2.0 * product.multiplications for product in alike])
        depth = np.average([product.k for product in alike], weights=work)
        yield f"  {name} {dtype}: {calls:,} calls, {work.sum():.2g} operations, mean depth {depth:,.0f}"
    kernels = fit.total(lambda counts: counts.kernels).most_common(6)
    yield f"  kernels launched most: {', '.join(f'{name} {number:,}' for name, number in kernels)}"
    multiplying = fit.total(lambda counts: product_seconds(counts, rates))
    copying = fit.total(lambda counts: counts.bytes_moved["upload"]) / rates["bus"]
    yield f"  estimates: {rows['in all'][-1]:.3f} s; products alone {multiplying:.2f} s, bus alone {copying:.2f} s"


def main():
    names = ["photos", *(workload.name for workload in WORKLOADS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="a workload; may be repeated")
    parser.add_argument("--card", action="append", choices=list(RATES), help="the default is both")
    parser.add_argument("--thin-passes", type=int, default=1, choices=(1, 2), help="that float16 sums turn out to need")
    parser.add_argument("--precision", default="auto", choices=("auto", "single", "double"))
    options = parser.parse_args()
    if "EMULATED_GPU" not in os.environ:
        parser.error("it needs the emulated GPU. Run it as: scripts/emulate-gpu python benchmarks/gpu/counts.py")
    from dry import Uncountable, dry_fit, dry_photos, dry_recipe

    for card in options.card or RATES if "photos" in (options.only or names) else ():
        print(f"photos: fit --scores of 50,000 JPEGs of 640×480, with 16 cores and 64 GB, emulated {card}")
        fit = dry_photos(card)
        whole = f"  {fit.readers} threads decode; estimate for the whole command: {photo_seconds(fit, card):.1f} s"
        print(*describe(card, fit), whole, "", sep="\n", flush=True)
    for workload in (workload for workload in WORKLOADS if workload.name in (options.only or names)):
        for card in options.card or RATES:
            print(heading(workload, card))
            try:
                fit = dry_fit(workload, card, options.thin_passes, precision=options.precision)
            except Uncountable as plan:
                print(f"  {plan}\n  An iteration's passes depend on the data, so they are not counted.\n")
                continue
            print(*describe(card, fit), sep="\n")
            if workload.is_mid_size:
                print(f"  estimate for cuML's recipe: {seconds(dry_recipe(workload, card), card):.3f} s")
            print(flush=True)


if __name__ == "__main__":
    main()
