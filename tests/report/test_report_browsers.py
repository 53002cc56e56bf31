"""The report in real browsers: on a screen, on a phone, by keyboard and on paper."""

import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from browser import open_chromium, open_firefox
from numpy.testing import assert_allclose
from oracle import svd_pca
from pages import KINDS, NAMES, TABLE, cells, cli, markup_of, number, section, table_page, words, write_photos
from PIL import Image

pytestmark = pytest.mark.slow

# Where the explorer has drawn a point, in the window's pixels.
ON_SCREEN = """(() => {{
    const view = Bokeh.index.get_one(plot), {{ left, top }} = view.el.getBoundingClientRect();
    return [left + view.frame.x_scale.compute({}), top + view.frame.y_scale.compute({})].map(Math.round);
}})()"""
SPANS = "ranges.map(range => range.end - range.start)"


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not on PATH")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with open_chromium(installed("chromium"), tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """In dark mode, which it cannot leave while it runs."""
    with open_firefox(installed("firefox-esr", "firefox"), tmp_path_factory.mktemp("profile"), dark=True) as opened:
        yield opened


@pytest.fixture(params=["chromium", "firefox"])
def browser(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return table_page(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    X = write_photos(folder / "in")
    cli("fit", folder / "in", "-k", 20, "--skip-bad", "--report", folder / "page.html")
    return folder / "page.html", X


def explore(browser, page, width=1100):
    visit = browser.visit(page, width)
    assert (visit.complaints, visit.requests) == ([], [])
    browser.wait_for("Bokeh.index.find_one(plot)?.has_finished()")
    browser.evaluate("byId('plot').scrollIntoView({ block: 'center' })")


def choose(browser, control, title):
    index = browser.evaluate(f"[...byId('{control}').options].findIndex(option => option.text.startsWith({title!r}))")
    browser.evaluate(
        f"Object.assign(byId('{control}'), {{ selectedIndex: {index} }}).dispatchEvent(new Event('change'))"
    )
    browser.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 100)))")


def wait_for_row(browser, name):
    browser.wait_for(f"document.querySelector('#row h3').textContent === {name!r}")
    return dict(
        browser.evaluate(
            "[...document.querySelectorAll('#row dt')].map(dt => [dt.innerText, dt.nextSibling.innerText])"
        )
    )


def brightness(browser, selector, tmp_path):
    """Of the corner of an element, and the range of all its pixels."""
    browser.screenshot(tmp_path / "shot.png")
    box = browser.evaluate(f"(scrollTo(0, 0), document.querySelector({selector!r}).getBoundingClientRect())")
    with Image.open(tmp_path / "shot.png") as shot:
        pixels = np.asarray(shot.convert("L").crop([box[side] for side in ("left", "top", "right", "bottom")]))
    return np.median(pixels), np.ptp(pixels)


def test_the_pages_fit_a_phone(browser, table, photos):
    for page in (table, photos[0]):
        explore(browser, page, 360)
        browser.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert browser.evaluate("document.documentElement.scrollWidth") <= 360
        sizes = browser.evaluate("[...document.images].map(image => Math.min(image.naturalWidth, image.width))")
        assert len(sizes) >= 5 and min(sizes) > 0
        # A plot's text is 10 points at its natural size.
        shrunk = "[...document.querySelectorAll('[src*=svg]')].map(image => image.width / image.naturalWidth)"
        assert min(browser.evaluate(shrunk)) * 10 * 96 / 72 >= 10.5
        assert browser.evaluate("document.querySelectorAll('b, i, u, hr, kind, img[src=x]').length") == 0
        assert browser.evaluate("document.scripts.length") == 4


def test_hovering_shows_a_row_whole_and_as_text(browser, table):
    explore(browser, table)
    scores = svd_pca(TABLE, 2, scale=True).scores
    for row in (scores[:, 0].argmin(), scores[:, 1].argmax()):
        browser.hover(*browser.evaluate(ON_SCREEN.format(*scores[row])))
        facts = wait_for_row(browser, f"<i>{row}")
        assert facts["<kind>"] == KINDS[row % 2]
        assert_allclose([number(facts[name]) for name in NAMES], TABLE[row], rtol=1e-6)
    assert browser.evaluate("[...byId('legend').children].map(key => key.innerText.trim())") == KINDS
    assert browser.evaluate("document.querySelectorAll('b, i, u, kind, img[src=x]').length") == 0
    assert browser.complaints() == []


def test_tapping_on_another_plane_shows_the_picture(browser, photos):
    page, X = photos
    explore(browser, page, 360)
    choose(browser, "across", "PC3")
    choose(browser, "up", "PC17")
    scores = svd_pca(X, 17).scores[:, [2, 16]]
    row = scores[:, 1].argmax()
    browser.tap(*browser.evaluate(ON_SCREEN.format(*scores[row])))
    wait_for_row(browser, f"{['<cats>', 'dogs'][row // 15]}/{row}.png")
    pixels = "[...document.querySelector('#row canvas').getContext('2d').getImageData(0, 0, 16, 12).data]"
    browser.wait_for(f"{pixels}.some(Boolean)")
    shown = np.reshape(browser.evaluate(pixels), (12, 16, 4))[..., :3]
    assert np.abs(X - shown).mean(axis=(1, 2, 3)).argmin() == row
    span = browser.evaluate(SPANS)[0]
    browser.wheel(*browser.evaluate(ON_SCREEN.format(0, 0)), -200)
    browser.wait_for(f"{SPANS}[0] < {0.95 * span}")


def test_the_explorer_works_by_keyboard(browser, table):
    explore(browser, table)
    browser.evaluate("byId('across').focus()")
    browser.press("Tab", "Tab", "ArrowDown")  # to the colour, and on from <kind> to the first feature
    values = browser.evaluate("[...byId('legend').children].map(key => key.textContent)")
    assert_allclose([number(values[0]), number(values[2])], [TABLE[:, 0].min(), TABLE[:, 0].max()], rtol=1e-4)
    browser.press("Tab", *"<I>3")
    wait_for_row(browser, "<i>3")
    assert browser.evaluate("byId('found').textContent") == "11 found among the 40 rows"
    spans, start = browser.evaluate(f"[{SPANS}, ranges[0].start]")
    browser.press(*["Tab"] * 4, "ArrowRight")
    assert browser.evaluate("ranges[0].start") == pytest.approx(start + spans[0] / 10)
    browser.press("+")
    assert_allclose(browser.evaluate(SPANS), np.divide(spans, 1.5))
    browser.wheel(*browser.evaluate(ON_SCREEN.format(0, 0)), -200)
    browser.wait_for(f"{SPANS}[0] < {spans[0] / 1.6}")
    browser.press(*["Tab"] * 8)  # past the row's panel and the selection's controls, to a later match
    assert re.fullmatch(r"<i>3\d", browser.evaluate("document.querySelector('#row h3').textContent"))


def on_screen(browser, *points):
    return [browser.evaluate(ON_SCREEN.format(*point)) for point in points]


def selected(browser):
    return set(browser.evaluate("[...byId('matches').children].map(button => button.innerText.trim())"))


def test_a_click_holds_a_row_and_a_search_that_finds_nothing_shows_none(browser, table):
    explore(browser, table)
    scores = svd_pca(TABLE, 2, scale=True).scores
    left, right = scores[:, 0].argmin(), scores[:, 0].argmax()
    browser.drag(*on_screen(browser, scores[left]))
    browser.wait_for("isHeld")
    browser.hover(*on_screen(browser, scores[right])[0])
    browser.evaluate("new Promise(done => setTimeout(done, 400))")
    wait_for_row(browser, f"<i>{left}")
    browser.drag(*on_screen(browser, scores[right]))
    wait_for_row(browser, f"<i>{right}")
    browser.evaluate("byId('search').focus()")
    browser.press(*"zzz")
    assert browser.evaluate("byId('row').innerText.trim()") == "Nothing is selected."


@pytest.mark.parametrize("tool", ["box", "lasso"])
def test_a_dragged_selection_is_saved_as_a_list_that_the_next_fit_leaves_out(browser, photos, tool, tmp_path):
    page, X = photos
    explore(browser, page)
    scores = svd_pca(X, 2).scores
    ordered, (low, high) = np.sort(scores[:, 0]), 1.05 * np.array([scores.min(axis=0), scores.max(axis=0)])
    edge = ordered[10:20][at := np.diff(ordered[10:21]).argmax()] / 2 + ordered[11 + at] / 2
    corners = [(edge, low[1]), (high[0], low[1]), high, (edge, high[1])]
    browser.evaluate(f"document.querySelector('[value={tool}]').click()")
    browser.drag(*on_screen(browser, corners[0], *corners[1 : 3 if tool == "box" else 4]))
    inside = scores[:, 0] > edge
    names = {f"{['<cats>', 'dogs'][row // 15]}/{row}.png" for row in np.flatnonzero(inside)}
    browser.wait_for(f"matches.length === {len(names)}")
    assert selected(browser) == names and browser.evaluate("document.querySelectorAll('#matches canvas').length") > 8
    browser.evaluate(
        "void (HTMLAnchorElement.prototype.click = () => 0, URL.createObjectURL = blob => window.saved = blob)"
    )
    (tmp_path / "selected.txt").write_text(browser.evaluate("(byId('save').click(), saved.text())"))
    assert set((tmp_path / "selected.txt").read_text().splitlines()) == names and browser.complaints() == []
    outputs = ["--exclude-rows", tmp_path / "selected.txt", "--scores", tmp_path / "z.npy"]
    cli("fit", page.parent / "in", "-k", 2, "--skip-bad", *outputs)
    assert_allclose(np.load(tmp_path / "z.npy"), svd_pca(X[~inside], 2).scores, atol=1e-2)


def test_a_key_of_the_legend_selects_its_whole_group(browser, photos):
    explore(browser, photos[0])
    browser.evaluate("byId('legend').children[1].click()")
    assert selected(browser) == {f"dogs/{row}.png" for row in range(15, 30)}


def test_the_page_and_its_plots_follow_dark_mode(chromium, firefox, table, tmp_path):
    def looks(browser):
        explore(browser, table)
        return [brightness(browser, part, tmp_path) for part in ("#variance img", "#plot")]

    assert all(paper > 240 and contrast > 180 for paper, contrast in looks(chromium))
    chromium.prefer("dark")
    try:
        assert all(paper < 40 and contrast > 180 for paper, contrast in looks(chromium) + looks(firefox))
    finally:
        chromium.prefer("light")


def test_without_scripts_the_page_still_answers(chromium, photos):
    with chromium.without_scripts():
        chromium.load(photos[0])
    assert chromium.evaluate("typeof Bokeh") == "undefined"
    shown = chromium.evaluate("[...document.querySelectorAll('section')].filter(s => s.offsetHeight).map(s => s.id)")
    assert {"outliers", "variance", "scores", "ends"} <= set(shown) and "explorer" not in shown


def test_print_holds_every_number_and_keeps_headings_with_their_rows(browser, table, photos, tmp_path):
    for page in (table, photos[0]):
        explore(browser, page)
        browser.print_to(tmp_path / "page.pdf")
        text = subprocess.check_output([installed("pdftotext"), "-layout", tmp_path / "page.pdf", "-"], text=True)
        for row in cells(section(page, "variance")):
            assert not re.fullmatch(r"PC\d+", row[0]) or re.search(r"\s+".join(map(re.escape, row[:6])), text), row
        assert all(re.search(r"\s+".join(map(re.escape, row[1:3])), text) for row in cells(section(page, "outliers")))
        assert "Explore" not in text and "Components needed" in text
        headings = set(map(words, re.findall("<h[23]>(.*?)</h[23]>", markup_of(page)))) - {"Explore"}
        assert all(heading in text for heading in headings)
        for sheet in filter(str.strip, text.split("\f")):
            last = re.split(r"\s{2,}", sheet.strip().splitlines()[-1].strip())
            assert not headings.intersection(last)


def test_the_policy_keeps_the_page_off_the_network(browser, table, tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/pixel.png"
        planted_markup = f'<img src="{url}"><script>console.error(window.ran = "planted")</script>'
        page = table.read_text(encoding="utf-8").replace("<header>", planted_markup + "<header>", 1)
        (tmp_path / "guarded.html").write_text(page, encoding="utf-8")
        (tmp_path / "bare.html").write_text(planted_markup)
        try:
            browser.visit(tmp_path / "guarded.html")
            assert asked == [] and browser.evaluate("window.ran") is None
            visit = browser.visit(tmp_path / "bare.html")  # the same markup does get out without the policy
        finally:
            server.shutdown()
    assert url in visit.requests and set(asked) == {"/pixel.png"}
    assert any("planted" in complaint for complaint in visit.complaints)
