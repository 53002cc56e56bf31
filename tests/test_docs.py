"""The manual's examples run, its tables are current, and what it links to or names exists.

CONTRIBUTING.md explains the words that may follow a block's language.
"""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
from markdown_it import MarkdownIt
from oracle import ROOT, assert_matches, planted, svd_pca
from PIL import Image
from store_server import confine_s3

import gpu_pca
from gpu_pca.cli import main

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
SLOW = {"slow", "s3", "slurm"}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

# First on PATH. The stand-ins for Slurm run each task here, in turn, on loopback. test_slurm.py has the real one.
PROGRAMS = {
    "python": f'exec "{sys.executable}" "$@"',
    "gpu-pca": 'exec python -m gpu_pca "$@"',
    "dask": 'exec python -m dask "$@"',
    "scontrol": "exit 1",
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "sbatch": """
        last=0
        while [[ $1 == --* ]]; do [[ $1 == --array=0-* ]] && last=${1#--array=0-}; shift; done
        export INTERFACE=lo SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_ARRAY_JOB_ID=$$
        export SLURM_ARRAY_TASK_MIN=0 SLURM_ARRAY_TASK_MAX=$last SLURM_ARRAY_TASK_COUNT=$((last + 1))
        for task in $(seq 0 $last); do SLURM_ARRAY_TASK_ID=$task bash "$@" || exit; done""",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@cache
def tokens_of(page):
    """Return a page's tokens, with those within its lines."""
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [one for token in tokens for one in (token, *(token.children or []))]


def blocks_of(page):
    """Return the language, the need and the code of each block that is not plain text."""
    fences = [token for token in tokens_of(page) if token.type == "fence" and token.info != "text"]
    return [(*fence.info.partition(" ")[::2], fence.content) for fence in fences]


def spans_of(page):
    return [token.content for token in tokens_of(page) if token.type == "code_inline"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Make the files that the guides speak of as the reader's own."""
    import xarray
    from sklearn.datasets import load_sample_image, load_wine

    folder, random = tmp_path_factory.mktemp("samples"), np.random.default_rng(0)
    for place, name in (("photos/china", "china"), ("photos/flower", "flower"), ("more-photos", "china")):
        (folder / place).mkdir(parents=True)
        photo = Image.fromarray(load_sample_image(f"{name}.jpg")).reduce(8)
        for number, (left, top) in enumerate(random.integers(0, 24, (30, 2))):
            photo.crop((left, top, left + 32, top + 24)).save(folder / place / f"{number}.jpg")
    (folder / "embeddings").mkdir()
    for number, part in enumerate(np.split(planted(800, 32, 1 / np.arange(1, 33), dtype=np.float32), 4)):
        np.save(folder / f"embeddings/part-{number}.npy", part)
    wine = load_wine(as_frame=True)
    table = wine.data.assign(cultivar=wine.target_names[wine.target])
    table.to_csv(folder / "wine.csv", index=False)
    table[::4].to_csv(folder / "later.csv", index=False)
    wine.data.mask(random.random(wine.data.shape) < 0.1).to_csv(folder / "gappy.csv", index=False)
    field = xarray.DataArray(random.normal(size=(24, 5, 6)), dims=("time", "lat", "lon"), name="sst")
    field = field.assign_coords(time=np.arange(24), lat=np.linspace(-60, 60, 5), lon=np.arange(0, 360, 60))
    field.where((field.lat < 0) | (field.lon > 0)).to_netcdf(folder / "sst.nc")
    (folder / "scripts").symlink_to(ROOT / "scripts")
    return folder


@pytest.fixture
def follow(request, tmp_path, monkeypatch):
    """Give a function that runs a page's blocks in order, if their needs are among those given."""
    (tmp_path / "bin").mkdir()
    for name, code in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)

    def run(page, needs, edited=str):
        if page.parent.name != "tutorials":
            shutil.copytree(request.getfixturevalue("samples"), work, symlinks=True, dirs_exist_ok=True)
        names = {"__name__": "example"}
        for number, (language, need, code) in enumerate(blocks_of(page), 1):
            if need and need not in needs:
                continue
            if need == "s3":
                serve_bucket(stack, monkeypatch)
            if language == "python":
                exec(compile(edited(code), f"{name_of(page)}, block {number}", "exec"), names)
            else:
                subprocess.run(["bash", "-euxo", "pipefail", "-c", code], check=True)
        return names

    with ExitStack() as stack:
        yield run


def serve_bucket(stack, monkeypatch):
    """Put the sample embeddings in a bucket of a moto server on loopback, to which s3:// then goes."""
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    stack.callback(server.stop)
    confine_s3(monkeypatch, "http://{}:{}".format(*server.get_host_and_port()))
    S3FileSystem().mkdir("corpus")
    S3FileSystem().put("embeddings", "corpus/embeddings", recursive=True)


def runs():
    for page in PAGES:
        needs = {need for _, need, _ in blocks_of(page)}
        if "" in needs:
            yield pytest.param(page, set(), id=name_of(page))
        if needs & SLOW and page.name != "tokens.md":
            yield pytest.param(page, SLOW, id=f"{name_of(page)} whole", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "needs"), list(runs()))
def test_examples_run(page, needs, follow):
    follow(page, needs)


@pytest.mark.any_card
@pytest.mark.parametrize("page", [page for page in PAGES if " gpu\n" in page.read_text(encoding="utf-8")], ids=name_of)
def test_examples_run_on_a_card(page, follow, cupy):
    follow(page, {"gpu"})


@pytest.mark.slow
def test_photos_become_tokens_and_then_colours(follow):
    """The tutorial runs at a small size, with the real DINOv2, which it downloads."""
    pytest.importorskip("transformers")
    names = follow(DOCS / "tutorials/tokens.md", SLOW, lambda code: code.replace("SIDE = 448", "SIDE = 140"))
    tokens = np.load("tokens.npy")
    assert tokens.shape == (8, 100, 384) and Image.open("tokens.png").width > 400
    assert_matches(names["pca"], tokens.reshape(-1, 384))
    expected = svd_pca(tokens.reshape(-1, 384), 3).scores.reshape(8, 100, 3)
    np.testing.assert_allclose(np.load("scores.npy"), expected, atol=1e-2)

    # A mirrored photo has the mirrored picture, which it would not if the tokens were laid out by columns.
    tiles = np.array([image.get_array() for image in names["plots"].score_images(names["pca"], tokens).images], float)
    assert np.abs(tiles[:4, :, ::-1] - tiles[4:]).mean() < 0.5 * np.abs(tiles[:4, ::-1] - tiles[4:]).mean()


@every_page
def test_every_block_is_of_a_kind_that_is_tested(page):
    for language, need, code in blocks_of(page):
        assert language in ("python", "sh") and need in {"", "gpu", "setup", *SLOW}, code
        if need == "setup":
            assert all(re.match(r"(\w+=\S+ )?(pip |scripts/|\.ci/run)", line) for line in code.splitlines()), code
            assert all(os.access(ROOT / script, os.X_OK) for script in re.findall(r"(?:scripts|\.ci)/\S+", code))
            assert {extra for named in re.findall(r"\[(.+?)\]", code) for extra in named.split(",")} <= EXTRAS.keys()


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    tokens = tokens_of(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yield the file and the anchor of each link within the repository."""
    for token in tokens_of(page):
        if (target := token.attrs.get("href") or token.attrs.get("src")) and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, *(ROOT / "benchmarks").glob("*.md")], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    assert [path for path, _ in links_of(page) if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links_of(page) if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in links_of(ROOT / "README.md")} <= {ROOT / "README.md"}


def test_the_paths_and_names_in_contributing_exist():
    page = ROOT / "CONTRIBUTING.md"
    words = [word for text in [*spans_of(page), *(code for *_, code in blocks_of(page))] for word in text.split()]
    paths = {word for word in words if re.fullmatch(r"[\w./-]+\.py|[\w.-]+/[\w./-]*", word)} - {"results/"}
    assert [path for path in paths if not (ROOT / path).exists() and not any(ROOT.glob(f"gpu_pca/**/{path}"))] == []
    for path, name in re.findall(r"`([\w/]+\.py)`: `(?:\w+\.)?(\w+)`", page.read_text(encoding="utf-8")):
        assert re.search(rf"(def|class) {name}\b", (ROOT / "gpu_pca" / path).read_text(encoding="utf-8")), (path, name)


def test_code_names_only_pages_that_exist():
    files = [path for folder in ("gpu_pca", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    files += [path for path in (ROOT / "scripts").iterdir() if path.is_file()]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_names_only_flags_that_exist():
    flags = {name for command in main.commands.values() for one in command.params for name in one.opts}
    flags |= {name for command in main.commands.values() for one in command.params for name in one.secondary_opts}
    spans = [span for page in PAGES if page.name != "CONTRIBUTING.md" for span in spans_of(page)]
    assert {flag for span in spans for flag in re.findall(r"--[a-z-]+", span)} - flags <= {"--local-directory"}


def test_the_reference_names_every_function_argument_method_and_extra():
    text = " ".join(span for page in (DOCS / "reference").glob("*.md") for span in spans_of(page))
    methods = [name for name, _ in inspect.getmembers(gpu_pca.PCA, inspect.isfunction)]
    ours = [name for name in methods if getattr(gpu_pca.PCA, name).__module__.startswith("gpu_pca")]
    public = {name for name in [*gpu_pca.__all__, *inspect.signature(gpu_pca.PCA).parameters, *ours] if name[0] != "_"}
    assert public <= set(re.findall(r"\w+", text))
    assert EXTRAS.keys() - {"dev", "slow"} <= set(spans_of(DOCS / "installing.md"))


def test_the_generated_tables_are_current():
    updated = runpy.run_path(str(ROOT / "scripts/update_manual.py"))["updated"]
    texts = {page.name: page.read_text(encoding="utf-8") for page in (DOCS / "reference").glob("*.md")}
    assert [name for name, text in texts.items() if updated(text) != text] == [], "Run scripts/update-manual."
    assert "`--memory-limit SIZE`" in texts["options.md"] and "`--scores FILE`" in texts["command-line.md"]
