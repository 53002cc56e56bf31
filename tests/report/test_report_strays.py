"""With default settings, the rows that do not belong lead the report."""

import numpy as np
import pytest
from oracle import planted
from pages import captions, cells, cli, explorer_of, plotted_texts, section, summary_of, write_csv
from strays import digits_and_photos, photos_and_strays

from gpu_pca import PCA
from gpu_pca.report.row_sections import Outliers


def leaders(ordinary, strays):
    X = np.array([*ordinary, *strays])
    summary = summary_of(PCA(min(50, len(X))).fit(X), X)
    listed = Outliers(summary).listed[: len(strays)]
    return {int(summary.sample.rows[one.place]) - len(ordinary) for one in listed if one.reason}


@pytest.mark.slow
def test_five_strays_among_300_photos(tmp_path):
    ordinary, strays = photos_and_strays()
    (folder := tmp_path / "photos").mkdir()
    for name, picture in [*enumerate(ordinary), *strays.items()]:
        picture.save(folder / f"{name}.jpg")
    cli("fit", folder, "--report", tmp_path / "page.html")
    first = dict(text.split(".jpg ") for text in captions(section(tmp_path / "page.html", "outliers"))[:5])
    assert first.keys() == strays.keys()
    assert "Unusual colours" in first["invoice"] and not any("Within" in reason for reason in first.values())
    assert {"chessboard.jpg", "magenta.jpg"} & plotted_texts(section(tmp_path / "page.html", "scores"))


def test_three_photos_among_200_digits():
    digits, photos = digits_and_photos()
    assert leaders(digits, list(photos.values())) == {0, 1, 2}
    assert leaders(digits[:28], list(photos.values())[:2]) == {0, 1}


def test_any_two_strays_among_30():
    ordinary, strays = photos_and_strays(28, (32, 24))
    strays = list(strays.values())
    for pair in zip(strays, strays[1:] + strays[:1], strict=True):
        assert leaders(ordinary, pair) == {0, 1}


@pytest.mark.slow
def test_twelve_gross_outliers_among_200_000_rows(tmp_path):
    X, odd = planted(200_000, 12, np.geomspace(9, 1, 12)).round(3), np.arange(12) * 16_001 + 7
    X[odd, np.arange(12)] += 100 * X.std(axis=0)
    header = [*(f"note{column}" for column in range(9)), "id", *(f"x{column}" for column in range(12))]
    rows = [[*"abcdefghi", f"S{row}", *values] for row, values in enumerate(X.tolist())]
    files = [write_csv(tmp_path / f"{part}.csv", [header, *rows[part * 100_000 :][:100_000]]) for part in (0, 1)]
    cli("fit", *files, "-k", 4, "--report", page := tmp_path / "page.html")
    listed = {row[0].split()[0]: row for row in cells(section(page, "outliers"))[1:13]}
    for column, row in enumerate(odd):
        assert f"{row // 100_000}.csv, line {row % 100_000 + 2:,};" in listed[f"S{row}"][0]
        assert f" x{column} is " in listed[f"S{row}"][3] and "e+" not in "".join(listed[f"S{row}"])
    data = explorer_of(page)
    assert {data["names"][row] for row in data["ringed"]} == listed.keys()
