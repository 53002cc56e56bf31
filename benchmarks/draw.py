"""Time a seeded random draw of calls on the CPU against scikit-learn's fastest way to make each.

    python benchmarks/draw.py --seed 1 --prepare        write the data and its float64 results
    python benchmarks/draw.py --seed 1 --seconds 25     time the calls that are still missing, for about that long
    python benchmarks/draw.py --named                   the same for a few common calls in place of a draw

Each side counts with its best round. The peer is given float32, and the cast is part of its time.
"""

import argparse
import json
import math
import pickle
import time
import warnings
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import workloads
from scipy import fft
from sklearn import decomposition

from gpu_pca import PCA
from gpu_pca.bench.contenders import sklearn_solvers

METHODS = {"fit": 0.45, "fit_transform": 0.15, "transform": 0.2, "inverse_transform": 0.1, "partial_fit": 0.1}
DTYPES = {"float32": 0.45, "float64": 0.2, "float16": 0.1, "uint8": 0.2, "int16": 0.05}
CONTAINERS = {"rows first": 0.6, "columns first": 0.15, "strided": 0.05, "frame": 0.12, "file": 0.08}
COMPONENTS = {"2": 0.2, "10": 0.15, "50": 0.25, "hundreds": 0.1, "share": 0.15, "all": 0.15}
# A draw is kept if its smaller square matrix, and that matrix's eigenvectors, take fewer multiplications than this.
MOST_WORK = 4e10
BATCHES = 4
# Rounds go on for this long, and the first few for up to ten times as long: page faults slow those on new memory.
ROUND_SECONDS, FEW_ROUNDS, MOST_ROUNDS = 0.4, 3, 30
# OpenBLAS's threads spin for about this long after a call, on the cores that the next contender needs.
PAUSE = 0.12
PROMISE = 1e-5
OURS, APPLYING = "gpu-pca", ("transform", "inverse_transform")


@dataclass(frozen=True)
class Call:
    n: int
    d: int
    k: int | float | None
    dtype: str = "float32"
    method: str = "fit"
    container: str = "rows first"
    data: float | str = 1.0  # the α of variances i^−α along shuffled cosines, or a real set

    def __str__(self):
        data = self.data if isinstance(self.data, str) else f"i^-{self.data:g}"
        return f"PCA({self.k}).{self.method} {self.n}×{self.d} {self.dtype}, {self.container}, {data}"

    def file(self, folder):
        return folder / f"{self.n}x{self.d}-{self.dtype}-{self.data}.npy"


NAMED = [
    Call(70_000, 784, 0.95, data="fashion"),
    Call(20_000, 1000, None),
    Call(1797, 64, 10, "float64", data="digits"),
    Call(10_000, 100, 10),
    Call(200_000, 384, 50, "float16"),
    Call(200_000, 768, 50),
    Call(4000, 12_288, 0.95, data="photos"),
    Call(20_000, 12_288, 50, "uint8", data="photos"),
    Call(10_000, 12_288, 300, data="photos"),
]


def drawn(seed, count):
    """Return calls whose sizes and ratios of rows to columns are uniform on a logarithmic scale."""
    rng, calls = np.random.default_rng(seed), []

    def pick(shares):
        return str(rng.choice(list(shares), p=list(shares.values())))

    while len(calls) < count:
        values, ratio = 10 ** rng.uniform(3.5, 7.7), 10 ** rng.uniform(-2.5, 4)
        n, d = int(math.sqrt(values * ratio)), int(math.sqrt(values / ratio))
        side, method, size = min(n, d), pick(METHODS), pick(COMPONENTS)
        k = {"hundreds": int(rng.integers(100, 500)), "share": 0.9, "all": None}.get(size, size.isdigit() and int(size))
        most = min(n // BATCHES, d) if method == "partial_fit" else side
        if side < 4 or n * d * side + 10 * side**3 > MOST_WORK or (k or 0) >= most:
            continue
        if method != "partial_fit" or isinstance(k, int):
            calls.append(Call(n, d, k, pick(DTYPES), method, pick(CONTAINERS), round(rng.uniform(0.5, 2), 1)))
    return calls


def make_rows(call):
    n, d, rng = call.n, call.d, np.random.default_rng(0)
    if call.data == "digits":
        from sklearn.datasets import load_digits

        return load_digits().data
    if isinstance(call.data, str):
        rows = workloads.tall_bytes((n, d)) if call.data == "fashion" else workloads.photo_windows((n, 64, 64, 3))
        return rows.reshape(n, d) if call.dtype == "uint8" else (rows.reshape(n, d) / np.float32(255))
    unit, spreads = {"uint8": 30, "int16": 1000}.get(call.dtype, 1), np.arange(1, d + 1) ** (-call.data / 2)
    spreads, order = (spreads * unit * math.sqrt(d) / np.linalg.norm(spreads)).astype("f4"), rng.permutation(d)
    mean, rows = rng.normal(128 if call.dtype == "uint8" else 0, unit, d), np.empty((n, d), call.dtype)
    for part in np.array_split(rows, 1 + n * d // 10**7):
        values = fft.dct(rng.standard_normal(part.shape, dtype="f4") * spreads, norm="ortho")[:, order] + mean
        part[:] = values.clip(0, 255).round() if call.dtype == "uint8" else values
    return rows


def prepared(call, folder):
    """Return the path of the call's data, and its variances in float64."""
    path = call.file(folder)
    known = path.with_stem(f"{path.stem}-variances")
    if not known.exists():
        np.save(path, rows := make_rows(call))
        side = min(rows.shape)
        np.save(known, workloads.float64_variances(rows, side if side <= 3000 else max(320, call.k)))
    for name, make in contenders(call).items() if call.method in APPLYING else ():
        fitted(call, name, make, path)
    return path, np.load(known)


def contained(call, path):
    rows = np.load(path)
    if call.container == "strided":
        return np.concatenate([rows, rows[:, :3]], axis=1)[:, :-3]
    if call.container == "file" and call.method in ("fit", "fit_transform", "transform"):
        return path
    return {"columns first": np.asfortranarray, "frame": pd.DataFrame}.get(call.container, np.asarray)(rows)


def as_single(data):
    return np.asarray(np.load(data) if isinstance(data, Path) else data, np.float32)


def peers(call):
    """Return makers of those of scikit-learn's estimators that may be the fastest."""
    k = call.k
    if call.method == "partial_fit":
        return {"IncrementalPCA": partial(decomposition.IncrementalPCA, k)}
    # The solver makes no difference to applying a model.
    names = sklearn_solvers(call.n, call.d, k)[: 1 if call.method in APPLYING else None]
    return {name: partial(decomposition.PCA, k, svd_solver=name, random_state=0) for name in names}


def fitted(call, name, make, path):
    """Return the model that a call applies, which is fitted once and kept beside the data."""
    kept = path.with_name(f"{path.stem}-{call.k}-{name}.pickle")
    if not kept.exists():
        rows = np.load(path)
        kept.write_bytes(pickle.dumps(make().fit(rows if name == OURS else as_single(rows))))
    return pickle.loads(kept.read_bytes())


def contenders(call):
    return {OURS: partial(PCA, call.k, device="cpu"), **peers(call)}


def as_function(call, name, path):
    """Return a function that makes the call, and gives back the estimator and its result."""
    make, data, cast = contenders(call)[name], contained(call, path), (lambda X: X) if name == OURS else as_single
    if call.method == "partial_fit":
        batches = [data[at : at + call.n // BATCHES + 1] for at in range(0, call.n, call.n // BATCHES + 1)]

        def in_batches():
            pca = make()
            for batch in batches:
                pca.partial_fit(cast(batch))
            return pca, pca.components_

        return in_batches
    if call.method in ("fit", "fit_transform"):
        return lambda: (pca := make(), getattr(pca, call.method)(cast(data)))
    pca = fitted(call, name, make, path)
    given = data if call.method == "transform" else pca.transform(cast(data))
    return lambda: (pca, getattr(pca, call.method)(cast(given)))


def best_round(function):
    time.sleep(PAUSE)
    rounds = []
    while len(rounds) < MOST_ROUNDS and sum(rounds) < ROUND_SECONDS * (10 if len(rounds) < FEW_ROUNDS else 1):
        result = None
        began = time.perf_counter()
        result = function()
        rounds.append(time.perf_counter() - began)
    return min(rounds), *result


def errors(call, pca, result, rows, variances):
    """Return the worst relative error of a variance, and that of the first rows' results beside their largest."""
    found, expected = pca.explained_variance_[: len(variances)], variances[: pca.n_components_]
    is_real = expected > 1e-9 * variances[0]
    of_variances = float(abs(found[is_real] / expected[is_real] - 1).max())
    if call.method in ("fit", "partial_fit"):
        return of_variances, 0.0
    components = pca.components_.astype(float)
    exact = (rows[:100].astype(float) - pca.mean_) @ components.T
    exact = exact @ components + pca.mean_ if call.method == "inverse_transform" else exact
    return of_variances, float(abs(np.asarray(result)[:100] - exact).max() / abs(exact).max())


def measure(call, folder, known_peer):
    path, variances = prepared(call, folder)
    rows = np.load(path, mmap_mode="r")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seconds, pca, result = best_round(as_function(call, OURS, path))
    error, report = max(errors(call, pca, result, rows, variances)), pca.report_
    how = f"{report.solver}, {report.precision}, {report.passes}{', warned' if caught else ''}"
    timings = [known_peer] if known_peer else []
    for name in () if known_peer else peers(call):
        taken, peer, result = best_round(as_function(call, name, path))
        timings.append((taken, name, max(errors(call, peer, result, rows, variances))))
    return {**asdict(call), "seconds": seconds, "how": how, "error": error, "peer": min(timings)}


def line(call, found):
    taken, name, error = found["peer"]
    ours = f"{1e3 * found['seconds']:.1f} ms ({found['how']}; {found['error']:.0e})"
    return f"{taken / found['seconds']:5.2f}× {call}: {ours}, {1e3 * taken:.1f} ms ({name}; {error:.0e})"


def summary(results):
    lines = []
    for method in (*METHODS, None):
        if own := [found for found in results if method in (found["method"], None)]:
            ratios = np.array([found["peer"][0] / found["seconds"] for found in own])
            behind = sum(found["seconds"] > found["peer"][0] + 1e-3 for found in own)
            wrong = sum(found["error"] > PROMISE for found in own)
            lines.append(
                f"{method or 'all'}: {len(own)} calls, geometric mean {np.exp(np.log(ratios).mean()):.2f}×, least "
                f"{ratios.min():.2f}×, {behind} behind by over 1 ms, {wrong} off by over {PROMISE:g}"
            )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--named", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", help="the calls to time again, by number")
    parser.add_argument("--keep-peer", action="store_true", help="with --only, keep the peer's earlier time")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--folder", type=Path, default=Path(".benchmarks/draw"))
    parser.add_argument("--label", default="results", help="names the file of results")
    options, began = parser.parse_args(), time.perf_counter()
    options.folder.mkdir(parents=True, exist_ok=True)
    calls = NAMED if options.named else drawn(options.seed, options.count)
    record = options.folder / f"{options.label}.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for number in options.only or range(len(calls)):
        call, earlier = calls[number], results.get(str(calls[number]))
        if options.prepare:
            prepared(call, options.folder)
        elif (options.only or not earlier) and time.perf_counter() - began < options.seconds:
            results[str(call)] = measure(call, options.folder, options.keep_peer and earlier and tuple(earlier["peer"]))
            record.write_text(json.dumps(results))
            print(f"{number:2} {line(call, results[str(call)])}", flush=True)
    print(summary([results[str(call)] for call in calls if str(call) in results]))


if __name__ == "__main__":
    main()
