"""Making reports, and reading them back."""

import base64
import csv
import json
import re
from html import unescape
from xml.etree import ElementTree

import numpy as np
from click.testing import CliRunner
from oracle import planted
from PIL import Image

from gpu_pca.cli import main
from gpu_pca.core.features import open_like
from gpu_pca.core.options import Options
from gpu_pca.core.transform import open_scoring
from gpu_pca.report.row_summary import summarize_rows
from gpu_pca.runtime.progress import Progress

NAMES = [
    "</script><script>console.error(1)</script>",
    '"><img src=x>',
    "$\\nonsense$ {{ 7*7 }}",
    "温度  دما",
    "long " * 99 + "end",
]
TABLE = planted(40, 5, [9, 5, 3, 2, 1], offset=10) * [1, 10, 100, 1, 1]
KINDS = ["<u>$$^$$", "β<!--<script>"]


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def table_page(folder):
    rows = ([f"<i>{row}", KINDS[row % 2], *values] for row, values in enumerate(TABLE.tolist()))
    path = write_csv(folder / "<b>table.csv", [["", "<kind>", *NAMES], *rows])
    cli("fit", path, "-k", 2, "--scale", "-o", folder / "m.npz", "--report", folder / "page.html")
    return folder / "page.html"


def write_photos(folder):
    """Thirty small pictures in two folders, and a damaged one."""
    random = np.random.default_rng(0)
    X = (128 + planted(30, 12 * 16 * 3, [9e4, 6e4, 4e4])).reshape(30, 12, 16, 3)
    X += random.normal(size=X.shape) * random.uniform(1, 9, (30, 1, 1, 1))
    X = X.clip(0, 255).astype(np.uint8)
    for row, picture in enumerate(X):
        (place := folder / ["<cats>", "dogs"][row // 15]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(place / f"{row}.png")
    (place / "<hr>.png").write_bytes((place / "29.png").read_bytes()[:90])
    return X


def summary_of(pca, X, **options):
    model = pca._model
    with open_scoring(model, open_like(model, X), Options.checked(**options), Progress()) as job:
        return summarize_rows(job, model)


def markup_of(path):
    """Without the scripts."""
    return path.read_text(encoding="utf-8").partition('<script id="explorer-data"')[0]


def section(path, name):
    found = re.search(f'<section id="{name}">(.*?)</section>', markup_of(path), re.DOTALL)
    return found and found[1]


def explorer_of(path):
    return json.loads(re.search('"application/json">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def decoded(column):
    if "doubles" in column:
        return np.frombuffer(base64.b64decode(column["doubles"]), "<f8")
    return np.frombuffer(base64.b64decode(column["singles"]), "<f4").astype(float) * column["unit"]


def words(markup):
    return " ".join(unescape(re.sub("<[^>]*>", "", markup)).split())


def cells(markup):
    rows = (re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row, re.DOTALL) for row in markup.split("<tr>"))
    return [list(map(words, row)) for row in rows if row]


def captions(markup):
    return list(map(words, re.findall("<figcaption>(.*?)</figcaption>", markup, re.DOTALL)))


def number(text):
    return float(text.replace(",", "").rstrip("%"))


def embedded(markup, kind="[^;]+"):
    return [base64.b64decode(data) for data in re.findall(f'src="data:image/{kind};base64,([^"]+)"', markup)]


def plotted_texts(markup):
    svgs = map(ElementTree.fromstring, embedded(markup, r"svg\+xml"))
    return {text.text for svg in svgs for text in svg.iter("{http://www.w3.org/2000/svg}text")}
