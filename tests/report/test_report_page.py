"""The report: its numbers and its bounds."""

import io
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ROOT, planted, run_cli, svd_pca
from pages import (
    KINDS,
    NAMES,
    TABLE,
    captions,
    cells,
    cli,
    decoded,
    embedded,
    explorer_of,
    markup_of,
    number,
    plotted_texts,
    section,
    summary_of,
    table_page,
    words,
    write_csv,
    write_photos,
)
from PIL import Image
from scipy import sparse

from gpu_pca import PCA, open_data
from gpu_pca.report.page import write_report
from gpu_pca.report.row_sections import Outliers
from gpu_pca.runtime.runner import Runner


def pictures(markup):
    return np.array([Image.open(io.BytesIO(data)) for data in embedded(markup, "png")])


def photo_numbers(markup):
    return list(map(int, re.findall(r"(\d+)\.png", words(markup))))


def distances(X, rank, **how):
    """T² and Q by the oracle."""
    expected = svd_pca(X, **how)
    squares = expected.scores**2
    return (squares[:, :rank] / expected.variances[:rank]).sum(axis=1), squares[:, rank:].sum(axis=1)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return table_page(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The page, the pictures, and the titles of the passes that were run."""
    folder = tmp_path_factory.mktemp("photos")
    X = write_photos(folder / "in")
    outputs = ["--scores", folder / "z.npy", "--report", folder / "page.html", "-o", folder / "m.npz"]
    streams, stream = [], Runner.stream
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Runner, "stream", lambda self, work, *more: streams.append(work.title) or stream(self, work, *more)
        )
        cli("fit", folder / "in", "-k", 3, "--skip-bad", "--whiten", *outputs)
    return folder / "page.html", X, streams


def test_the_variance_table_is_the_oracles(table):
    expected = svd_pca(TABLE, 2, scale=True)
    rows = [row for row in cells(section(table, "variance")) if re.fullmatch(r"PC\d", row[0])]
    shown = np.array([list(map(number, row[1:5])) for row in rows]).T
    assert_allclose(shown[:2], [100 * expected.ratios, 100 * np.cumsum(expected.ratios)], atol=0.00501)
    assert_allclose(shown[2:], [expected.variances, np.sqrt(expected.variances)], rtol=1e-5)
    assert "40 rows × 5 features" in words(section(table, "input"))
    assert re.search("Solver.*covariance_eigh.*cpu.*1, and 1 for this page.*Converged", words(section(table, "method")))


def test_a_share_that_the_model_does_not_reach_gets_a_bound_and_a_remedy(table):
    totals = np.cumsum(svd_pca(TABLE, scale=True).ratios)
    bounds = dict(re.findall(r"(\d+)% ?at least (\d+)", words(section(table, "variance"))))
    assert bounds.keys() == {str(share) for share in (50, 80, 90, 95, 99) if share > 100 * totals[1]}
    assert all(2 < int(bound) <= np.searchsorted(totals, int(share) / 100) + 1 for share, bound in bounds.items())
    assert "-k 0.99 to find them all" in words(section(table, "variance"))


def test_the_outliers_of_a_table_are_the_oracles(tmp_path):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 2)) @ [[1, 1, 1, 1, 1], [2, 1, 0, -1, -2]] + 0.05 * random.normal(size=(200, 5))
    X[[30, 7], [3, 1]] += [1.5, 1]
    X = (X + 10) * [1, 10, 100, 1, 1]
    path = write_csv(
        tmp_path / "table.csv", [["", "kind", *NAMES], *([f"r{at}", "a", *row] for at, row in enumerate(X))]
    )
    cli("fit", path, "-k", 2, "--scale", "--report", tmp_path / "page.html")
    expected, (t2, q) = svd_pca(X, 2, scale=True), distances(X, 2, scale=True)
    rows, listed = cells(section(tmp_path / "page.html", "outliers"))[1:], np.argsort(-q)[:2]
    assert [row[0].split()[0] for row in rows] == [f"r{row}" for row in listed]
    assert all(f"table.csv, line {row + 2}; kind" in shown[0] for row, shown in zip(listed, rows, strict=True))
    assert_allclose([list(map(number, row[1:3])) for row in rows], np.c_[t2, q][listed], rtol=1e-3)
    residuals = (X - expected.mean) / expected.scale - expected.scores @ expected.components
    for row, (*_, why) in zip(listed, rows, strict=True):
        column = np.abs(residuals[row]).argmax()
        value, rebuilt = re.search(r"^Poorly.* is (\S+), and is rebuilt as (\S+)\.", why).groups()
        assert " ".join(NAMES[column].split()) in why and number(value) == pytest.approx(X[row, column], rel=1e-5)
        assert number(rebuilt) == pytest.approx((X - residuals * expected.scale)[row, column], rel=1e-3)


def test_the_explorer_holds_the_oracles_numbers(table):
    data, expected = explorer_of(table), svd_pca(TABLE, 2, scale=True)
    rows = [int(name.removeprefix("<i>")) for name in data["names"]]
    assert sorted(rows) == list(range(40))
    assert_allclose(np.transpose(list(map(decoded, data["components"]))), expected.scores[rows], rtol=1e-6)
    assert_allclose(list(map(decoded, data["distances"])), np.array(distances(TABLE, 2, scale=True))[:, rows], 1e-6)
    assert_array_equal(np.transpose(list(map(decoded, data["features"]))), TABLE[rows])
    kinds = next(label for label in data["labels"] if label["title"] == "<kind>")
    assert [kinds["texts"][rank] for rank in kinds["ranks"]] == [KINDS[row % 2] for row in rows]


def test_the_ends_of_the_components_are_the_oracles(table, photos):
    order = np.argsort(svd_pca(TABLE, 2, scale=True).scores, axis=0).T
    ends = np.c_[order[:, :4], order[:, :-5:-1]].ravel()
    assert [row[0] for row in cells(section(table, "ends"))] == [f"<i>{row}" for row in ends]
    page, X, _ = photos
    order = np.argsort(svd_pca(X, 3).scores, axis=0).T
    ends = np.c_[order[:, :4], order[:, :-5:-1]].ravel()
    assert photo_numbers(section(page, "ends")) == list(ends)
    assert_array_equal(pictures(section(page, "ends")), X[ends])


def test_names_stay_text_in_the_page_and_its_plots(table):
    assert not re.search("<(script|b|i|u|kind)>|<img src=x", markup_of(table))
    assert "<" not in re.search('"application/json">(.*?)</script>\n', table.read_text(encoding="utf-8"))[1]
    assert all(" ".join(name.split()) in words(section(table, "input")) for name in [*NAMES, "<b>table.csv"])
    assert {*NAMES[1:4], "<kind>", *KINDS} <= plotted_texts(section(table, "loadings"))
    assert f"Names in full {NAMES[4]}" in words(section(table, "loadings")).replace(NAMES[0] + " ", "")
    assert any(text.startswith("<i>") for text in plotted_texts(section(table, "scores")))


def test_pictures_are_shown_with_their_reconstructions(photos):
    page, X, _ = photos
    expected = svd_pca(X, 3)
    rebuilt = (expected.scores @ expected.components + expected.mean).reshape(X.shape)
    listed, shown = photo_numbers(section(page, "outliers")), pictures(section(page, "outliers"))
    assert len(listed) >= 4
    assert_array_equal(shown[::2], X[listed])
    assert_allclose(shown[1::2], rebuilt[listed].clip(0, 255), atol=0.501)

    markup, totals = section(page, "reconstructions"), np.cumsum(expected.ratios)
    examples, shown = photo_numbers(markup), pictures(markup).reshape(4, -1, *X.shape[1:])
    assert_array_equal(shown[:, 0], X[examples])
    assert_allclose(shown[:, -1], rebuilt[examples].clip(0, 255), atol=0.501)
    needed = sorted({3, *(np.searchsorted(totals[:2], [0.5, 0.8, 0.9, 0.95]) + 1)})
    assert captions(markup)[1 : shown.shape[1]] == [f"k = {k} ({totals[k - 1]:.1%})" for k in needed]
    assert {"folder", "<cats>", "dogs"} <= plotted_texts(section(page, "scores"))
    assert "1 file skipped" in words(section(page, "input")) and "<hr>.png" in words(section(page, "input"))


def test_scores_and_report_share_one_pass(photos):
    page, X, streams = photos
    expected = svd_pca(X, 3)
    assert streams == ["scores"]
    assert_allclose(np.load(page.parent / "z.npy"), expected.scores / np.sqrt(expected.variances), atol=1e-6)


def test_report_from_a_model_alone_and_on_other_data(photos, tmp_path):
    folder, page = photos[0].parent, tmp_path / "page.html"
    cli("report", folder / "m.npz", "-o", page)
    assert embedded(section(page, "eigenimages")) == embedded(section(photos[0], "eigenimages"))
    assert not any(section(page, name) for name in ("scores", "reconstructions", "outliers"))
    assert "script" not in page.read_text(encoding="utf-8")
    cli("report", folder / "m.npz", folder / "in" / "dogs", "-o", page)
    assert re.search("Fitted on.* 30 rows.*Rows shown.* 15 rows", words(section(page, "input")))
    assert min(photo_numbers(section(page, "outliers"))) >= 15


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_the_outliers_are_found_across_batches_and_threads(kind, device, monkeypatch):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)
    X, worst = planted(30_000, 20, 1 / np.arange(1, 21) ** 2), 1499 * np.arange(20, 0, -1)
    X[worst] += np.outer(np.geomspace(12, 2.5, 20), svd_pca(X).components[-1])
    expected = svd_pca(X)
    # With every component kept, rows are judged by those that reach 90%.
    rank = int(np.searchsorted(np.cumsum(expected.ratios), 0.9)) + 1
    t2, q = distances(X, rank)
    summary = summary_of(PCA().fit(X), kind(X), memory_limit="4MB", device=device)
    excess = np.maximum(t2 / summary.limits.t2, q / summary.limits.q)
    places = [one.place for one in Outliers(summary).listed]
    assert_array_equal(summary.sample.rows[places], worst)
    assert_allclose([summary.t2[places], summary.q[places]], [t2[worst], q[worst]])
    assert_array_equal([summary.detail(place).values for place in places], X[worst])
    assert summary.beyond_limits == np.count_nonzero(excess > 1)
    assert len(summary.sample.rows) <= 11_104


@pytest.mark.parametrize("colour_by", ["date", "grade", "input"])
def test_the_command_line_chooses_the_colour(colour_by, tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_pca.report.page.feature_section", lambda *_: None)  # for speed
    X = planted(56, 2, [2, 1])
    rows = [[f"2024-01-{1 + row % 28:02}", row % 3, *values] for row, values in enumerate(X.tolist())]
    files = [write_csv(tmp_path / f"{part}.csv", [["date", "grade", "a", "b"], *rows[part::2]]) for part in (0, 1)]
    cli("fit", *files, "-k", 2, "--report", tmp_path / "page.html", "--color-by", colour_by)
    legend = {"date": {"2024-01-01", "2024-01-28"}, "grade": {"0", "1", "2"}, "input": {"0.csv", "1.csv"}}[colour_by]
    assert {colour_by, *legend} <= plotted_texts(section(tmp_path / "page.html", "scores"))
    data = explorer_of(tmp_path / "page.html")
    assert data["colour"] == colour_by
    # No column tells the rows apart, so each goes by its file and its line.
    assert set(data["names"]) == {f"{part}.csv, line {line}" for part in (0, 1) for line in range(2, 30)}


def test_a_colour_that_cannot_be_given_is_refused_before_the_fit(table, tmp_path):
    data, outputs = table.parent / "<b>table.csv", ["-o", tmp_path / "m.npz"]
    wrong = cli("fit", data, *outputs, "--report", tmp_path / "page.html", "--color-by", "Kind", status=2)
    assert "names no label or column" in wrong.stderr and "'<kind>'" in wrong.stderr
    assert "Add --report" in cli("fit", data, *outputs, "--color-by", "<kind>", status=2).stderr
    alone = cli("report", table.parent / "m.npz", "-o", tmp_path / "page.html", "--color-by", "<kind>", status=2)
    assert "Name the data too" in alone.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [2, 3], ids=["by difference", "where the difference cancels"])
def test_q_of_bytes_has_four_digits(rank, device):
    X = np.rint(128 + planted(60, 3072, [9e5, 6e5, 4e5])).clip(0, 255).astype(np.uint8).reshape(60, 32, 32, 3)
    summary = summary_of(PCA(rank).fit(X), X, device=device)
    assert_allclose(summary.q, distances(X, rank)[1], rtol=1e-4)


@pytest.mark.parametrize(
    ("missing", "said", "rows"),
    [
        ("drop-rows", "2 rows with a gap were dropped", 38),
        ("drop-columns", "Dropped columns b, e", 40),
        ("mean", "3 values were filled with the mean", 40),
        ("impute", "3 values were filled from the components", 40),
    ],
)
def test_the_page_says_what_was_missing_and_what_was_done(missing, said, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_pca.report.row_sections.RowSections.score_plots", lambda _: [])  # for speed
    monkeypatch.setattr("gpu_pca.report.page.feature_section", lambda *_: None)
    lines = [[f"r{row}", *values] for row, values in enumerate(planted(40, 5, [90, 40, 1, 1, 1]).tolist())]
    lines[3][2] = lines[3][5] = lines[20][2] = ""
    path, page = write_csv(tmp_path / "x.csv", [["id", *"abcde"], *lines]), tmp_path / "page.html"
    cli("fit", path, "-k", 2, "--missing", missing, "--report", page)
    assert "3 of 200 values (1.5%)" in words(section(page, "missing")) and said in words(section(page, "missing"))
    data = explorer_of(page)
    assert len(data["names"]) == data["seen"] == rows and not re.search(r"\bnan\b", words(markup_of(page)))
    assert dict(zip(data["names"], data["places"], strict=True))["r21"] == "x.csv, line 23"
    filled = next((label for label in data["labels"] if label["title"] == "values filled in"), {"ranks": [0] * rows})
    counts = {name: rank for name, rank in zip(data["names"], filled["ranks"], strict=True) if rank}
    assert counts == ({} if missing.startswith("drop") else {"r3": 2, "r20": 1})
    assert "Columns with gaps b (2), e (1)" in words(section(page, "missing"))
    assert ("include the filled values" in words(section(page, "missing"))) == (not missing.startswith("drop"))
    values = {feature["title"]: decoded(feature) for feature in data["features"]}
    gaps = {(data["names"][row], name) for name in values for row in np.flatnonzero(np.isnan(values[name]))}
    assert gaps == (set() if missing == "drop-rows" else {("r3", "b"), ("r3", "e"), ("r20", "b")})


def test_a_filled_value_is_neither_blamed_nor_a_class(tmp_path):
    X = planted(200, 3, [9, 0.1, 0.1]) + np.array([0, 0, 50])
    lines = [[f"r{row}", *values, row % 3] for row, values in enumerate(X.tolist())]
    lines[5][1:], lines[9][4] = [40, "", 50, 1], ""
    path, page = write_csv(tmp_path / "x.csv", [["id", *"abc", "grade"], *lines]), tmp_path / "page.html"
    cli("fit", path, "-k", 1, "--missing", "mean", "--report", page, "--color-by", "grade")
    assert " b is " not in (why := cells(section(page, "outliers"))[1][3]) and re.search(" [ac] is ", why)
    grades = next(label for label in explorer_of(page)["labels"] if label["title"] == "grade")
    assert grades["legend"] == ["(blank)", "0", "1", "2"]


def test_two_labels_name_a_row_together_and_thirty_classes_are_all_named(tmp_path):
    places = [(f"State {state}", f"Y{year}") for state in range(30) for year in range(4)]
    lines = [[*place, *values] for place, values in zip(places, planted(120, 2, [2, 1]).tolist(), strict=True)]
    path, page = write_csv(tmp_path / "x.csv", [["state", "year", "a", "b"], *lines]), tmp_path / "page.html"
    cli("fit", path, "--report", page, "--color-by", "state")
    data, states = explorer_of(page), {state for state, _ in places}
    assert set(data["names"]) == set(map(", ".join, places))
    label = next(label for label in data["labels"] if label["title"] == "state")
    assert set(label["legend"]) == states <= plotted_texts(section(page, "scores"))
    assert len(set(zip(label["colours"], label["markers"], strict=True))) == 30


def test_a_page_of_patches_says_what_a_row_is(photos, tmp_path):
    cli("fit", photos[0].parent / "in" / "<cats>", "--resize", "32x16", "--patches", 8, "--report", tmp_path / "p.html")
    said = words(markup_of(tmp_path / "p.html"))
    assert "A patch of 8×8 pixels" in said and "first resized to 32×16" in said and "Patches that stand out" in said


def test_a_model_of_pixels_gets_colour_maps(photos, tmp_path):
    folder, X, page = photos[0].parent / "in" / "<cats>", photos[1][:15], tmp_path / "page.html"
    cli("fit", folder, "--feature-axis", -1, "--report", page)
    scores = svd_pca(X.reshape(-1, 3)).scores.reshape(X.shape)[:12]
    low, high = np.quantile(scores, [0.01, 0.99], axis=(0, 1, 2))
    assert photo_numbers(section(page, "maps")) == list(range(12))
    assert_allclose(pictures(section(page, "maps")), 255 * ((scores - low) / (high - low)).clip(0, 1), atol=0.51)
    file, y, x = np.unravel_index(svd_pca(X.reshape(-1, 3)).scores[:, 0].argmin(), X.shape[:3])
    assert cells(section(page, "ends"))[0][0] == f"{file}.png, y {y}, x {x}"
    assert "One pixel of a picture" in words(section(page, "input"))
    assert {"red", "green", "blue"} <= plotted_texts(section(page, "loadings"))


def test_tokens_that_lie_in_no_picture_get_no_colour_maps():
    tokens = open_data(planted(42, 4, [4, 3, 2, 1]).reshape(1, 2, 3, 7, 4), feature_axis=-1)
    summary = summary_of(PCA(2).fit(tokens), tokens)
    assert summary.painter is None and summary.sample.seen == 42


@pytest.mark.parametrize(
    ("X", "flags"),
    [(np.ones((5, 3)), []), (TABLE[:, :1], ["--whiten"]), (np.zeros((3, 8, 8), np.uint16), ["--no-center"])],
    ids=["constant", "one feature", "black pictures"],
)
def test_data_with_next_to_nothing_to_show(X, flags, tmp_path):
    np.save(tmp_path / "x.npy", X)
    result = cli("fit", tmp_path / "x.npy", *flags, "--report", tmp_path / "page.html")
    assert "Warning" not in result.stderr
    assert "Rows" in plotted_texts(section(tmp_path / "page.html", "scores"))
    assert not re.search(r"\b(nan|inf)\b", words(markup_of(tmp_path / "page.html")))


def test_the_page_stays_small_whatever_the_model_holds(tmp_path):
    # Black and white noise is the picture that compresses worst, and an apostrophe the sign that grows most.
    X = np.random.default_rng(0).integers(0, 2, (20, 256, 256, 3), np.uint8) * np.uint8(255)
    pca = PCA(18).fit(X)
    summary, long = summary_of(pca, X), "'" * 5000
    summary.skipped = skipped = {f"{long}{file}": long for file in range(3000)}
    summary.notes = notes = [long] * 3000
    record = replace(pca.report_, skipped=skipped, notes=notes, warnings=notes, input=long, converged=False)
    write_report(page := tmp_path / "page.html", replace(pca._model, report=record), summary)
    assert page.stat().st_size < 15_000_000
    assert "3,000 files skipped" in words(section(page, "input")) and "2,800 more" in words(section(page, "input"))
    assert "Not converged" in section(page, "method") and 'class="warnings"' in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_page_stays_small_whatever_the_rows_hold(tmp_path):
    random = np.random.default_rng(0)
    X = random.integers(0, 2, (12_000, 32, 32, 3), np.uint8) * np.uint8(255)
    write_report(page := tmp_path / "page.html", (pca := PCA(50).fit(X[:300]))._model, summary_of(pca, X))
    assert page.stat().st_size < 15_000_000 and len(explorer_of(page)["names"]) >= 10_000

    X = planted(12_000, 3, [3, 2, 1])
    X[77] = 100
    rows = ([f"{row}" + "<" * 700, f"{row}" + "温" * 700, *values] for row, values in enumerate(X.tolist()))
    cli("fit", write_csv(tmp_path / "x.csv", [["id", "text", *"abc"], *rows]), "--report", page)
    assert 12_000_000 < page.stat().st_size < 15_000_000 and explorer_of(page)["names"][0].startswith("77<")


def test_thumbnails_are_the_pictures_reduced(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_pca.report.row_summary.MAX_THUMBNAIL_SIDE", 10)
    X = np.random.default_rng(0).integers(0, 256, (70, 12, 20, 3), np.uint8)
    summary = summary_of(PCA(1).fit(X), X)
    reduced = X.reshape(70, 6, 2, 10, 2, 3).mean(axis=(2, 4))
    assert_allclose([summary.thumbnail(row) for row in range(70)], reduced, atol=0.5)


def test_thousands_of_components_are_thinned_in_the_table(tmp_path):
    model, variances = PCA(1).fit(TABLE)._model, np.r_[1.0, np.zeros(4999)]
    record = replace(model.report, residuals=np.zeros(5000))
    model = replace(model, components=model.components.repeat(5000, axis=0), variances=variances, report=record)
    write_report(tmp_path / "page.html", model, None)
    markup = section(tmp_path / "page.html", "variance")
    listed = re.findall(r'"row">PC(\d+)', markup)
    assert (len(listed), listed[499], listed[-1]) == (600, "500", "5000") and "only some are listed" in markup


@pytest.mark.parametrize(
    ("name", "absent", "message"),
    [
        ("page.html", "matplotlib", "gpu-pca[plots]"),
        ("page.html", "jinja2", "gpu-pca[plots]"),
        ("page.html", "bokeh", "gpu-pca[plots]"),
        ("nowhere/page.html", None, "does not exist"),
        ("page.pdf", None, "End its name in .html"),
    ],
)
def test_a_report_that_cannot_be_written_is_refused_before_the_fit(name, absent, message, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", TABLE)
    if absent:
        monkeypatch.setitem(sys.modules, absent, None)
    result = cli("fit", tmp_path / "x.npy", "-o", tmp_path / "m.npz", "--report", tmp_path / name, status=2)
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_a_report_never_replaces_its_model(table, tmp_path):
    model = shutil.copy(table.parent / "m.npz", tmp_path / "model.html")
    assert "never written to" in cli("report", model, "-o", model, status=2).stderr


def test_the_command_needs_neither_pyplot_nor_scikit_learn(photos, tmp_path):
    listing = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    result = run_cli("report", photos[0].parent / "m.npz", "-o", tmp_path / "page.html", env=listing)
    imported = set(re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE))
    assert result.returncode == 0 and "matplotlib.figure" in imported
    assert not imported & {"matplotlib.pyplot", "sklearn.base", "bokeh"}


@pytest.mark.slow
def test_the_demo_ends_with_a_report(tmp_path):
    output = subprocess.check_output([sys.executable, "scripts/demo.py", tmp_path], cwd=ROOT, text=True)
    assert str(tmp_path / "report.html") in output.splitlines()[-1]
    assert {"china", "flower"} <= plotted_texts(section(tmp_path / "report.html", "scores"))
    assert dict(cells(section(tmp_path / "report.html", "variance"))[:6])["90%"].isdigit()
