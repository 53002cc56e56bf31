"""What a report adds to a fit, how large it is, and how soon it opens."""

import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
import skimage.data
from oracle import ROOT
from report.browser import open_chromium, open_firefox
from report.strays import windows
from workloads import PHOTOS

COUNTS = {"tiny": 60, "quick": 1_000, "full": 10_000}
STORED_SIZE = (640, 480)
BROWSERS = {"chromium": open_chromium, "firefox-esr": open_firefox}
# Milliseconds from the start of the navigation until the explorer has drawn its points.
DRAWN = """new Promise(function look(done) {
    Bokeh.index.find_one(plot)?.has_finished() ? done(performance.now()) : setTimeout(look, 5, done);
})"""


@pytest.fixture(scope="module")
def photos(size, data_folder):
    folder = data_folder / f"report-photos-{size}"
    if not folder.exists():
        (unfinished := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        sources = [getattr(skimage.data, name)() for name in PHOTOS]
        for number, window in enumerate(windows(sources, COUNTS[size], STORED_SIZE)):
            window.save(unfinished / f"{number:05}.jpg", quality=90)
        unfinished.rename(folder)
    return folder


def fit_seconds(photos, resize, folder, *more):
    outputs = ["-o", folder / "m.npz", "--scores", folder / "z.csv", *more]
    began = time.perf_counter()
    command = [sys.executable, "-m", "gpu_pca", "fit", photos, "-k50", "-q", "--device=cpu", "--resize", resize]
    subprocess.run([*command, *outputs], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def test_what_a_report_adds(in_turns, figure, size, photos, tmp_path):
    page, resize = tmp_path / "page.html", "160x120"
    fit_seconds(photos, "8x6", tmp_path, "--report", page)  # or the first run alone would read from the disk
    runs = [partial(fit_seconds, photos, resize, tmp_path, *more) for more in ([], ["--report", page])]
    without, with_report = map(min, in_turns(*runs))
    added, megabytes = with_report / without - 1, page.stat().st_size / 1e6
    figure(
        f"What `--report` adds to `fit -k 50 --scores --resize {resize}` on {COUNTS[size]:,} JPEGs of 640×480",
        f"{added:.0%} ({with_report:.1f} s against {without:.1f} s), for a page of {megabytes:.1f} MB",
        "25%, and 15 MB",
        added <= 0.25 and megabytes < 15,
    )


@pytest.fixture(scope="module")
def page(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    fit_seconds(photos, "64x64", folder, "--report", folder / "page.html")
    return folder / "page.html"


@pytest.mark.extra
@pytest.mark.parametrize("program", BROWSERS)
def test_how_soon_a_report_opens(in_turns, figure, size, page, tmp_path, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with BROWSERS[program](program, tmp_path) as browser:

        def load():
            browser.load(page)
            return browser.evaluate(DRAWN) / 1000

        seconds = min(*in_turns(load))
    what = f"Opening the report of {COUNTS[size]:,} photos in headless {program}, until the explorer is drawn"
    figure(what, f"{seconds:.1f} s", "2 s", seconds <= 2)
