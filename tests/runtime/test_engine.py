"""Plans, passes on Dask, the cache, and bad data."""

import re
import threading
import time
import traceback
from dataclasses import replace

import dask
import dask.array as da
import dask.local
import numpy as np
import pytest
from dask.callbacks import Callback
from oracle import SOLVERS, assert_matches, planted, planted_bytes, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, open_data
from gpu_pca.backends.base import Hardware
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.core import finalize
from gpu_pca.core.options import Options
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.planner.plan import Machine
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.scatter import ScatterPass
from gpu_pca.runtime.executor import TaskPool, ThreadExecutor
from gpu_pca.sizes import format_size, parse_size

falling = 1 / np.arange(1, 31)
WORKSTATION = Machine(cpu_hardware(8), 8, 32 * 10**9, 32 * 10**9, 10**12)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)


def plan(n, d, dtype, k=50, machine=WORKSTATION, **options):
    source = ArraySource(np.broadcast_to(np.zeros(1, dtype), (n, d)))
    return Planner(source, Options(k, **options), machine).choose()


@pytest.mark.parametrize(
    ("n", "d", "dtype", "solver"),
    [
        (70_000, 784, "u1", "covariance_eigh"),
        (10**7, 768, "f4", "covariance_eigh"),
        (1000, 921_600, "u1", "gram_eigh"),
        (20_000, 12_288, "u1", "randomized"),
        (10**6, 200_000, "f2", "randomized"),
    ],
)
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_the_plan_follows_the_shape(n, d, dtype, solver, threads):
    chosen = plan(n, d, dtype, machine=replace(WORKSTATION, hardware=cpu_hardware(threads), threads=threads))
    assert chosen.solver.name == solver and chosen.host_bytes <= WORKSTATION.memory_limit
    assert all(name in chosen.describe() for name in SOLVERS)


def test_the_plan_follows_the_device_and_the_memory():
    card = Hardware("cuda:0", 40e12, 0.8e12, 400e12, 20e9, 128 << 20, memory=16 * 10**9, bandwidth=8e11)
    on_card = plan(500_000, 12_288, "u1", machine=replace(WORKSTATION, hardware=card))
    assert on_card.solver.name == "covariance_eigh" and on_card.cost.exact and on_card.device_bytes <= card.memory
    assert not plan(10**6, 2048, "f4", machine=replace(WORKSTATION, hardware=card)).double
    assert plan(10**6, 4000, "f4", k=400).solver.name == "covariance_eigh"
    assert plan(10**6, 4000, "f4", k=20, machine=replace(WORKSTATION, memory_limit=10**8)).solver.name == "randomized"


@pytest.mark.parametrize("solver", [*SOLVERS, "auto"])
def test_a_job_that_cannot_fit_is_refused_with_a_size_that_is_enough(solver):
    X = planted(400, 300, falling)
    with pytest.raises(InputError, match=r"cannot fit.*needs .*memory_limit is 100kB") as refusal:
        PCA(3, svd_solver=solver, memory_limit="100kB", device="cpu").fit(X)
    needed = re.search(r"needs (\S+) of memory", str(refusal.value))[1]
    assert_matches(PCA(3, svd_solver=solver, memory_limit=needed, device="cpu").fit(X), X)


def test_components_too_large_for_the_limit_are_refused():
    with pytest.raises(InputError, match=r"1,000 components of 921,600 features alone take 7\.39GB"):
        plan(1000, 921_600, "u1", k=None, machine=replace(WORKSTATION, memory_limit=10**9))


@pytest.mark.parametrize(
    ("text", "count"), [("8GB", 8 * 10**9), ("512 MiB", 512 << 20), ("1.5g", 15 * 10**8), ("1e6", 10**6), (7, 7)]
)
def test_sizes(text, count):
    assert parse_size(text) == count
    assert count + 1 <= parse_size(format_size(count + 1)) <= 1.01 * count + 1


@pytest.mark.parametrize("text", ["lots", "-1GB", "0", "8 GB please", True, float("nan")])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match=r"memory_limit=.*must be a size"):
        PCA(1, memory_limit=text).fit(np.eye(3))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_file_is_streamed_through_dask_tasks(device, solver, tmp_path, monkeypatch):
    shape = (120, 20_000) if solver == "gram_eigh" else (40_000, 60)
    X = planted(*shape, falling, offset=4, dtype=np.float32)
    np.save(tmp_path / "x.npy", X)
    tasks, passes, run_pass = [], [], ThreadExecutor.map

    def counted(executor, run):
        passes.append(run.work.title != "scores" and not run.segmenter.sampled)
        run_pass(executor, run)

    monkeypatch.setattr(ThreadExecutor, "map", counted)
    with Callback(pretask=lambda key, *_: tasks.append(key[0])):
        pca = PCA(5, svd_solver=solver, memory_limit="6MB", device=device)
        scores = pca.fit_transform(tmp_path / "x.npy")
    assert "fold" in tasks
    assert_matches(pca, X)
    np.testing.assert_allclose(scores, svd_pca(X, 5).scores, atol=2e-3)
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-5)
    assert pca.report_.passes == passes.count(True)
    assert pca.report_.passes in {"gram_eigh": [2], "randomized": range(3, 12)}.get(solver, [1])


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_same_job_gives_the_same_bits(solver):
    X = planted(*((100, 9000) if solver == "gram_eigh" else (30_000, 30)), falling[:20], dtype=np.float32)
    first, second = (PCA(4, svd_solver=solver, memory_limit="4MB", device="cpu").fit(X) for _ in range(2))
    assert np.array_equal(first.components_, second.components_)


def test_tasks_in_flight_are_bounded_and_consumed_in_order():
    drawn, consumed, ahead = [], [], []

    def tasks():
        for number in range(60):
            drawn.append(number)
            ahead.append(len(drawn) - len(consumed))
            yield [number]

    def work(task):
        time.sleep(0.004 * (task[0] % 7 == 0))
        return task[0]

    with TaskPool(3) as pool:
        pool.ordered_map(work, tasks(), consumed.append, 5, threading.Event())
    assert consumed == list(range(60)) and 1 < max(ahead) <= 4


@pytest.mark.parametrize("stage", ["draw", "work", "consume"])
def test_an_error_ends_a_map_and_nothing_past_it_is_consumed(stage):
    consumed, stop = [], threading.Event()

    def step(name, number):
        if (name, number) == (stage, 9):
            time.sleep(0.02)  # while the others run out of room
            raise KeyError(name)
        return number

    tasks = (step("draw", number) for number in range(60))
    with TaskPool(3) as pool, pytest.raises(KeyError, match=stage):
        pool.ordered_map(lambda n: step("work", n), tasks, lambda n: consumed.append(step("consume", n)), 60, stop)
    assert consumed == list(range(len(consumed))) and len(consumed) <= 9 and stop.is_set()


def test_many_cores_parse_a_long_table_to_the_same_rows_and_notes(tmp_path, monkeypatch):
    X = planted(12_000, 30, falling).round(6)
    lines = [",".join(map(repr, row)) for row in X.tolist()]
    (path := tmp_path / "x.csv").write_text("\n".join([*lines[:9000], "," * 29, *lines[9000:]]))
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 8)
    monkeypatch.setattr("gpu_pca.io.tables.text._PARSING_BYTES", 1)
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)
    with pytest.warns(UserWarning, match="no values, the first at line 9001"):
        scores = PCA(3, device="cpu").fit_transform(path)
    np.testing.assert_allclose(scores, svd_pca(X, 3).scores, atol=1e-9)


def test_tasks_stay_on_the_same_threads_from_pass_to_pass():
    used = set()
    with TaskPool(2) as pool:
        for _ in range(3):
            pool.ordered_map(lambda _: threading.current_thread(), iter(range(20)), used.add, 20, threading.Event())
    assert len(used) <= 2 and not any(thread.is_alive() for thread in used)


def test_the_tasks_of_dask_do_the_arithmetic_themselves(monkeypatch):
    stacks, fold = [], ScatterPass.fold

    def watched(*arguments):
        stacks.append([frame.filename for frame in traceback.extract_stack()])
        return fold(*arguments)

    monkeypatch.setattr(ScatterPass, "fold", watched)
    monkeypatch.setattr("gpu_pca.planner.memory.ONE_BLOCK_BYTES", 1 << 20)
    before = threading.active_count()
    PCA(3, svd_solver="covariance_eigh", device="cpu").fit(planted(40_000, 30, falling))
    assert len(stacks) > 1 and all(dask.local.__file__ in stack for stack in stacks)
    assert threading.active_count() <= before


@pytest.mark.parametrize("solver", [*SOLVERS, "auto"])
@pytest.mark.parametrize("known", [True, False])
def test_a_dask_array_is_computed_once(device, solver, known):
    X, computed = planted(300, 30, falling[:20]), []

    def chunk(start, rows):
        computed.append(start)
        return X[start : start + rows]

    pieces = [(0, 1), (1, 0), (1, 130), (131, 9), (140, 160)]
    lazy = da.concatenate(
        [da.from_delayed(dask.delayed(chunk)(*piece), (piece[1] if known else np.nan, 30), float) for piece in pieces]
    )
    assert_matches(PCA(4, svd_solver=solver, device=device).fit(lazy), X)
    assert [start for start in sorted(computed) if start != 1] == [0, 131, 140]


def test_what_all_chunks_share_is_computed_once():
    X, reads = planted(20_000, 30, falling, offset=9), []

    def counted(chunk):
        reads.append(len(chunk))
        return chunk

    lazy = da.from_array(X, chunks=(1000, 30)).map_blocks(counted, meta=X[:0])
    assert_matches(PCA(3, memory_limit="3MB", device="cpu").fit(lazy - lazy.mean(axis=0) + 1), X - 8)
    assert sum(reads) <= 2 * len(X)


@pytest.mark.parametrize("chunks", [(-1, 7, 2), (50, 3, -1), (1, -1, -1)])
def test_a_dask_array_of_images_in_any_chunks(device, chunks):
    X = planted_bytes(120, 70).reshape(120, 10, 7)
    pca = PCA(4, device=device).fit(da.from_array(X, chunks=chunks))
    assert pca.sample_shape_ == (10, 7)
    assert_matches(pca, X, rtol=1e-11)


@pytest.mark.parametrize("solver", SOLVERS[:3])
@pytest.mark.parametrize("limit", [None, "scratch"])
def test_images_are_decoded_once(solver, limit, tmp_path, monkeypatch):
    X = planted_bytes(90, 256).reshape(90, 16, 16)
    (tmp_path / "images").mkdir()
    for number, image in enumerate(X):
        Image.fromarray(image).save(tmp_path / "images" / f"{number}.png")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    if limit:
        monkeypatch.setattr("gpu_pca.io.cache.LABEL_BYTES", 10**12)  # no batch fits in memory
    source, rows, spilled = open_data(tmp_path / "images"), [], []
    kind = type(next(source.blocks(10)))
    read = kind.read_into
    monkeypatch.setattr(kind, "read_into", lambda block, out: (rows.append(block.size), read(block, out))[1])
    fix_signs = finalize.fix_signs
    monkeypatch.setattr(finalize, "fix_signs", lambda rows: spilled.extend(scratch.rglob("*.bin")) or fix_signs(rows))
    pca = PCA(3, svd_solver=solver, device="cpu")
    scores = pca.fit_transform(source)
    assert sum(rows) == len(X) and bool(spilled) == bool(limit) and not list(scratch.iterdir())
    assert_matches(pca, X)
    np.testing.assert_allclose(scores, svd_pca(X, 3).scores, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.any_card
def test_a_bad_value_is_named(device, solver, value, word, tmp_path):
    X = planted(*((300, 4000) if solver == "gram_eigh" else (30_000, 40)), falling, dtype=np.float32)
    model = PCA(2, svd_solver=solver, device=device, memory_limit="6MB").fit(X)
    row = len(X) - 23
    np.save(tmp_path / "good.npy", X)
    X[row, 17] = value
    np.save(tmp_path / "bad.npy", X)
    with pytest.raises(InputError, match=rf"{word}: row {row} .*bad\.npy, column 17"):
        model.transform([tmp_path / "good.npy", tmp_path / "bad.npy"])
    with pytest.raises(InputError, match=rf"{word}: row {row} .*the array, column 17"):
        model.fit(X)


@pytest.mark.parametrize(
    ("X", "settings", "message"),
    [
        (np.ones((1, 4)), {}, "1 sample.*at least two rows"),
        (np.ones((0, 4)), {}, "0 sample"),
        (np.ones(4), {}, "Expected 2D array"),
        (np.eye(3), {"n_components": 4}, "n_components=4.*at most 3"),
        (np.eye(3), {"n_components": 1.5}, "n_components=1.5"),
        (np.eye(3), {"ddof": 3}, "ddof=3"),
        (np.eye(3), {"svd_solver": "lanczos"}, "one of auto, covariance_eigh"),
        (np.eye(3), {"device": "cuda:99"}, "cuda:99"),
        (np.eye(3) * 1j, {}, "Complex"),
    ],
)
def test_bad_arguments(X, settings, message):
    with pytest.raises(InputError, match=message):
        PCA(**settings).fit(X)


def test_too_few_rows_are_found_when_their_number_was_unknown():
    lazy = da.from_array(planted(50, 30, falling), chunks=10)
    for solver in [*SOLVERS, "auto"]:
        with pytest.raises(InputError, match=r"n_components=9.*at most 5"):
            PCA(9, svd_solver=solver).fit(lazy[da.arange(50, chunks=10) < 5])


def test_verbose_tells_the_plan_and_the_progress(capsys):
    PCA(3, verbose=True, device="cpu").fit(planted(200, 30, falling))
    out, err = capsys.readouterr()
    assert not out and "Plan: covariance_eigh on cpu" in err and "why: " in err and "100%" in err


def test_a_job_with_scores_is_refused_before_its_fit_or_not_at_all():
    source, outcomes = ArraySource(planted_bytes(6, 40_000)), set()
    source.amend(costly=True, in_memory=False, read_overhead=3_000_000)
    for limit in range(3_400_000, 12_000_000, 300_000):
        pca = PCA(2, memory_limit=limit, device="cpu")
        try:
            outcomes.add(pca.fit_transform(source).shape)
        except InputError as refusal:
            outcomes.add("refused")
            assert not hasattr(pca, "components_") and "cannot fit" in str(refusal)
    assert outcomes == {(6, 2), "refused"}
    source.amend(read_overhead=10**8)
    with pytest.raises(InputError, match="smaller chunks or images: reading one takes 100MB"):
        PCA(2, memory_limit="50MB").fit(source)
