"""Decoding is the host's work: it has every core on any device, and the rows are kept where they are decoded."""

import itertools
import threading

import numpy as np
import pytest
from oracle import assert_matches, planted_bytes, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, open_data
from gpu_pca.backends.base import Hardware
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.core import job
from gpu_pca.core.options import Options
from gpu_pca.io.images.blocks import ImageBlock
from gpu_pca.io.source import Access, Schema, Source
from gpu_pca.planner.passes import reading_schedule
from gpu_pca.planner.plan import Machine
from gpu_pca.planner.planner import Planner
from gpu_pca.sizes import MIB

GB = 10**9
X = planted_bytes(96, 256).reshape(96, 16, 16)


class Photos(Source):
    """Describes a folder that is far too large to make."""

    def __init__(self, count, width, height):
        schema = Schema("photos", np.dtype(np.uint8), (height, width, 3), count, label_names=("file",), is_image=True)
        super().__init__(schema, Access(costly=True, read_overhead=24 * width * height + MIB))

    def blocks(self, max_rows):
        raise AssertionError("a plan reads nothing")


def card(gigabytes, double_rate):
    memory = gigabytes * GB
    return Hardware("cuda:0", 50e12, double_rate, 500e12, 10e9, min(256 * MIB, memory // 16), memory, bandwidth=8e11)


CARDS = {"cpu": None, "8 GB": card(7, 0.3e12), "24 GB": card(23, 1.2e12), "80 GB": card(79, 50e12)}


def machine_of(device, cores, host, limit=None):
    free = int(0.9 * host * GB)
    return Machine(CARDS[device] or cpu_hardware(cores), cores, limit * GB if limit else free, free, 10**12)


@pytest.mark.parametrize("device", CARDS)
@pytest.mark.parametrize(
    "photos", [(50_000, 640, 480), (200_000, 64, 64), (1_000_000, 32, 32), (2_000, 224, 224)], ids=str
)
def test_every_core_decodes_within_the_limit_on_every_machine(device, photos):
    source = Photos(*photos)
    for cores, host, limit in itertools.product([4, 16, 64], [16, 64, 512], [None, 2, 8]):
        if device == "cpu" and limit and 6000 * source.n_features > limit * GB:
            continue  # the solver's own vectors do not fit
        machine = machine_of(device, cores, host, limit)
        plan = Planner(source, Options(50), machine, later_reads=1).choose()
        assert plan.host_bytes <= machine.usable_memory
        schedule = plan.schedule
        if plan.cost.by_columns:
            schedule = reading_schedule(source, machine.reserving(plan.cache_bytes))
        allowance = schedule.allowance
        decoders = allowance.tasks * schedule.readers
        # 64 decoders of 640×480 need more than a quarter of 2 GB for their own buffers.
        assert decoders == cores or (cores * source.access.read_overhead > machine.usable_memory / 4 and decoders >= 16)
        assert allowance.tasks * max(1, allowance.read_ahead) * schedule.parts >= decoders or not allowance.read_ahead


@pytest.mark.parametrize("device", ["24 GB", "80 GB"])
def test_46_gb_of_photos_stay_in_64_gb_of_memory(device):
    assert (
        Planner(Photos(50_000, 640, 480), Options(50), machine_of(device, 16, 64), later_reads=1).choose().cache
        == "memory"
    )


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(X):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    return tmp_path


@pytest.fixture
def decoded(monkeypatch):
    """Every array that images are decoded into, in blocks of 8 images."""
    arrays, read_into = [], ImageBlock.read_into
    monkeypatch.setattr("gpu_pca.io.images.source._images_in_a_block", lambda pixels: 8)
    monkeypatch.setattr(ImageBlock, "read_into", lambda block, rows: arrays.append(rows) or read_into(block, rows))
    return arrays


@pytest.mark.any_card
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
def test_four_threads_decode_at_once_into_one_array(folder, decoded, monkeypatch, device, solver):
    meeting, read_into, turns = threading.Barrier(4, timeout=60), ImageBlock.read_into, itertools.count()

    def read_together(block, rows):
        if next(turns) < 4:
            meeting.wait()
        return read_into(block, rows)

    monkeypatch.setattr(job, "available_threads", lambda: 4)
    monkeypatch.setattr(ImageBlock, "read_into", read_together)
    scores = PCA(3, svd_solver=solver, device=device).fit_transform(folder)
    np.testing.assert_allclose(scores, svd_pca(X, 3).scores, atol=1e-3)
    assert sum(map(len, decoded)) == len(X)
    assert len({id(rows.base) for rows in decoded}) == 1 and decoded[0].base is not None


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
def test_skipped_files_leave_no_holes_in_the_kept_rows(folder, decoded, solver):
    bad = [0, 9, *range(16, 24), 95]
    for number in bad:
        (folder / f"{number}.png").write_bytes(b"?")
    pca = PCA(3, svd_solver=solver, device="cpu")
    with pytest.warns(UserWarning):
        scores = pca.fit_transform(open_data(folder, skip_bad=True))
    assert_matches(pca, np.delete(X, bad, axis=0))
    np.testing.assert_allclose(scores, svd_pca(np.delete(X, bad, axis=0), 3).scores, atol=1e-3)


@pytest.fixture
def slow_start(monkeypatch, device):
    """The card's start ends only once a block of images has been decoded."""
    if device == "cpu":
        pytest.skip("only a GPU has a start")
    select, read_into, done = job.select_backend, ImageBlock.read_into, threading.Event()
    monkeypatch.setattr(job, "takes_time_to_start", lambda *_: True)
    monkeypatch.setattr(job, "select_backend", lambda *arguments: done.wait(60) and select(*arguments))
    monkeypatch.setattr(ImageBlock, "read_into", lambda block, rows: (done.set(), read_into(block, rows))[1])


@pytest.mark.any_card
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_rows_that_are_decoded_while_a_card_starts_are_not_decoded_again(folder, decoded, slow_start, device, solver):
    assert_matches(PCA(3, svd_solver=solver, device=device).fit(folder), X)
    assert sum(map(len, decoded)) == len(X)


@pytest.mark.any_card
def test_damage_that_is_met_while_a_card_starts_is_reported(folder, decoded, slow_start, device):
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"1\.png .* cannot be read"):
        PCA(3, device=device).fit(folder)
