"""What the plots draw is what a float64 SVD gives."""

import io
import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal
from oracle import planted, svd_pca
from sklearn.datasets import load_digits, load_wine

from gpu_pca import PCA, InputError, plots
from gpu_pca.plots.sampling import ScoreSample
from gpu_pca.plots.style import shorten, shorten_distinctly

WINE = load_wine(as_frame=True)
DIGITS = load_digits().images[:300]


@pytest.fixture(scope="module")
def wine():
    return PCA(6, scale=True).fit(WINE.data)


def points(ax):
    return next(drawn for drawn in ax.collections if type(drawn).__name__ == "PathCollection")


def by_first_column(rows):
    rows = np.asarray(rows)
    return rows[np.argsort(rows[:, 0])]


def legend_of(ax):
    legend = ax.get_legend()
    return {to_hex(key.get_color()): t.get_text() for key, t in zip(legend.legend_handles, legend.texts, strict=True)}


def point_labels(ax):
    """What the legend calls each point, from left to right."""
    dots, names = points(ax), legend_of(ax)
    return [names[to_hex(colour)] for colour in dots.get_facecolor()[np.argsort(dots.get_offsets()[:, 0])]]


def tiles(ax):
    return [np.asarray(image.get_array()) for image in ax.images]


def test_scree_shows_shares_totals_and_the_k_that_is_enough(wine):
    ratios = svd_pca(WINE.data, 6, scale=True).ratios
    ax = plots.scree(wine, share=0.7)
    total, _, mark = ax.figure.axes[1].lines
    assert_allclose([bar.get_height() for bar in ax.patches], ratios)
    assert_allclose([bar.get_center()[0] for bar in ax.patches], range(1, 7))
    assert_allclose(total.get_ydata(), np.cumsum(ratios))
    assert ratios[:3].sum() < 0.7 < ratios[:4].sum()
    assert_allclose(mark.get_xydata(), [[4, ratios[:4].sum()]])
    assert ax.get_title() == "k = 4 reaches 70%"
    assert plots.scree(wine).get_title() == f"{ratios.sum():.1%} with 6 components, short of 90%"


def test_scree_of_many_components_and_of_the_whole():
    X = planted(200, 150, 1 / np.arange(1, 151))
    ax = plots.scree(PCA().fit(X), share=1)
    assert_allclose(ax.patches[0].get_data().values, svd_pca(X).ratios)
    assert ax.get_title() == "k = 150 reaches 100%"


@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"center": False}, {"whiten": True}], ids=str)
def test_scores_are_the_oracles(settings, device):
    expected = svd_pca(WINE.data, **{name: value for name, value in settings.items() if name != "whiten"})
    wanted = expected.scores / (np.sqrt(expected.variances) if "whiten" in settings else 1)
    ax = plots.scores(PCA(3, device=device, **settings).fit(WINE.data), WINE.data, components=(3, 1))
    assert_allclose(by_first_column(points(ax).get_offsets()), by_first_column(wanted[:, [2, 0]]), atol=1e-6)
    assert ax.get_ylabel() == f"PC1 ({expected.ratios[0]:.1%})"


def test_each_point_has_the_colour_of_its_label(wine):
    kinds = WINE.target_names[WINE.target]
    table = WINE.data.assign(bottle=[f"b{row}" for row in range(178)], kind=kinds, cellar=["x", "y"] * 89)
    order = np.argsort(svd_pca(WINE.data, scale=True).scores[:, 0])
    with pytest.warns(UserWarning, match="Text columns set aside"):
        natural, chosen, plain = (plots.scores(wine, table, label=label) for label in (None, "cellar", False))
    assert point_labels(natural) == list(kinds[order])
    assert point_labels(chosen) == list(table.cellar[order])
    assert plain.get_legend() is None
    assert point_labels(plots.scores(wine, WINE.data, label=WINE.target)) == list(map(str, WINE.target[order]))
    shades = points(plots.scores(wine, WINE.data, label=WINE.data.hue))
    assert_allclose(shades.get_array()[np.argsort(shades.get_offsets()[:, 0])], WINE.data.hue[order])


def test_only_the_commonest_of_many_labels_get_a_colour(wine):
    labels = np.array([f"g{row % 10 + 5}" if row < 100 else f"rare {row}" for row in range(178)])
    names = list(legend_of(plots.scores(wine, WINE.data, label=labels)).values())
    assert names == [*(f"g{number}" for number in range(5, 15)), "78 others"]


def test_a_million_rows_are_a_stated_sample_that_keeps_an_outlier():
    X = np.random.default_rng(0).standard_normal((1_000_000, 2)) * [3, 1]
    X[123_456] = (500, 0)
    pca = PCA(2).fit(X)
    ax = plots.scores(pca, X, label=X[:, 0] > 0)
    drawn = by_first_column(points(ax).get_offsets())
    assert 10_000 <= len(drawn) <= 10_004
    assert ax.get_title() == "A random 10,000 of 1,000,000 rows, and the outermost"
    assert drawn[-1, 0] == pytest.approx(500, rel=1e-3)
    assert drawn[:-1].std(axis=0) == pytest.approx([3, 1], rel=0.03)
    labels = np.array(point_labels(ax))
    assert set(labels[drawn[:, 0] > 0.1]) == {"True"} and set(labels[drawn[:, 0] < -0.1]) == {"False"}


def test_the_sample_is_even_and_ignores_batches():
    scores, samples = np.random.default_rng(1).standard_normal((20_000, 2)), []
    for step in (20_000, 333):
        sample = ScoreSample([0, 1], ["name"], 1000)
        for start in range(0, len(scores), step):
            sample.add(scores[start : start + step], {"name": list(map(str, range(start, start + step)))})
        sample.settle()
        assert_array_equal(sample.scores, scores[sample.rows])
        assert list(sample.labels["name"]) == list(map(str, sample.rows))
        samples.append(sample.rows[sample.drawn_rows([0, 1])])
    assert_array_equal(*samples)
    assert np.bincount(samples[0] // 5000) == pytest.approx([250] * 4, abs=50)


def test_one_component_is_a_histogram():
    ax = plots.scores(PCA(1, scale=True).fit(WINE.data), WINE.data)
    counts, _ = np.histogram(svd_pca(WINE.data, scale=True).scores[:, 0], len(ax.patches))
    assert [bar.get_height() for bar in ax.patches] == list(counts)


@pytest.mark.parametrize("with_rows", [False, True])
def test_biplot_arrows_are_the_strongest_loadings_and_their_names_stand_clear(wine, with_rows):
    expected = svd_pca(WINE.data, 2, scale=True)
    strongest = np.argsort(-expected.variances @ expected.components**2)[:9]
    ax = plots.biplot(wine, WINE.data if with_rows else None, top=9)
    FigureCanvasAgg(ax.figure).draw()
    arrows = next(drawn for drawn in ax.collections if isinstance(drawn, Quiver))
    across, up = ax.child_axes or (ax, ax)
    # As a reader takes them: from the axes that say "Loading".
    assert across.get_xlabel().startswith("Loading on PC1") and up.get_ylabel().startswith("Loading on PC2")
    read = [arrows.U / ax.get_xlim()[1] * across.get_xlim()[1], arrows.V / ax.get_ylim()[1] * up.get_ylim()[1]]
    assert_allclose(read, expected.components[:, strongest])
    assert [text.get_text() for text in ax.texts] == [shorten(name, 20) for name in WINE.data.columns[strongest]]
    assert ax.get_title() == "The strongest 9 of 13 features"
    boxes = [text.get_window_extent() for text in ax.texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)


def test_loadings_are_the_largest_by_name(wine):
    loadings = svd_pca(WINE.data, scale=True).components[1]
    order = np.argsort(-np.abs(loadings))[:5]
    ax = plots.loadings(wine, 2, top=5)
    assert_allclose([bar.get_width() for bar in ax.patches], loadings[order])
    assert [text.get_text() for text in ax.get_yticklabels()] == list(WINE.data.columns[order])


@pytest.mark.parametrize("settings", [{}, {"scale": True, "whiten": True}, {"center": False}], ids=str)
def test_reconstructions_are_the_oracles(settings):
    X = (DIGITS * 15).astype(np.uint8)
    expected = svd_pca(X, **{name: value for name, value in settings.items() if name != "whiten"})
    ax = plots.reconstructions(PCA(12, **settings).fit(X), X, k=[2, 12], count=3)
    assert [text.get_text() for text in ax.texts] == ["Original", "k = 2", "k = 12"]
    drawn = np.reshape(tiles(ax), (3, 3, 64, 3))[..., 0]
    assert_array_equal(drawn[:, 0], X[:3].reshape(3, 64))
    for column, k in ((1, 2), (2, 12)):
        rebuilt = expected.scores[:3, :k] @ expected.components[:k] * expected.scale + expected.mean
        assert_allclose(drawn[:, column], rebuilt.clip(0, 255), atol=0.501)


def test_sixteen_bit_pictures_fill_the_greys():
    X = (1000 + 200 * DIGITS).astype(np.uint16)
    mean = X.mean(axis=0)
    pca = PCA(3).fit(X.reshape(-1, 64))
    (tile,) = tiles(plots.mean_image(pca, shape=(8, 8)))
    assert_allclose(tile[..., 0], 255 * (mean - mean.min()) / np.ptp(mean), atol=0.501)


def test_grey_eigenimages_are_red_where_positive():
    expected = svd_pca(DIGITS, 5)
    ax = plots.eigenimages(PCA(5).fit(DIGITS))
    assert [text.get_text() for text in ax.texts] == [f"PC{i + 1} ({r:.1%})" for i, r in enumerate(expected.ratios)]
    for tile, component in zip(tiles(ax), expected.components, strict=True):
        redness, clear = (tile[..., 0].astype(int) - tile[..., 2]).ravel(), np.abs(component) > 0.02
        assert_array_equal(np.sign(redness[clear]), np.sign(component[clear]))


@pytest.mark.parametrize("channels_first", [False, True])
def test_colour_pictures_keep_their_layout_when_thinned(channels_first):
    X = np.random.default_rng(0).integers(0, 256, (6, 10, 600, 3), np.uint8)
    given = X.transpose(0, 3, 1, 2) if channels_first else X
    pca = PCA(2).fit(given)
    assert_allclose(tiles(plots.mean_image(pca))[0], X.mean(axis=0)[::2, ::2], atol=0.501)
    assert_array_equal(tiles(plots.reconstructions(pca, given, count=1))[0], X[0, ::2, ::2])
    component = svd_pca(X).components[0].reshape(10, 600, 3)[::2, ::2]
    assert abs(np.corrcoef(tiles(plots.eigenimages(pca))[0].ravel(), component.ravel())[0, 1]) > 0.999


def test_names_stay_text():
    # As mathematics, each of these would fail to parse.
    names = ["$\\nonsense$", "a$^$", "_hidden $_$"]
    table = pd.DataFrame(planted(12, 3, [3, 2, 1]), columns=names, index=[f"${row}^^$" for row in range(12)])
    pca, label = PCA().fit(table), pd.Series(names * 4, name="$^$")
    biplot = plots.biplot(pca, table, label=label)
    assert sorted(legend_of(biplot).values()) == sorted(names)
    assert {*names, "$3^^$"} <= {text.get_text() for text in biplot.texts}
    for ax in (biplot, plots.loadings(pca), plots.scores(pca, table, label=table[names[0]])):
        assert ax.figure._repr_png_().startswith(b"\x89PNG")


def test_long_names_keep_both_ends():
    assert shorten("measurement_" + "x" * 10_000 + "_left_eye", 21) == "measuremen…x_left_eye"
    assert shorten("北京市海淀区中关村大街", 9) == "北京…大街"
    depots = [f"the northern warehouse number {number} of the whole company" for number in (1, 2)]
    assert shorten_distinctly([*depots, "shop"]) == ["… number 1 of the …", "… number 2 of the …", "shop"]
    assert shorten("a\nb\x00c\udcff") == "a b\ufffdc\ufffd"


def test_plots_use_the_given_axes_and_leave_matplotlib_alone():
    before, pca = matplotlib.rcParams.copy(), PCA(4).fit(DIGITS)
    figure = Figure()
    for name, ax in zip(sorted({*plots.__all__} - {"score_images"}), figure.subplots(1, 7), strict=True):
        data = [DIGITS] if name in ("scores", "biplot", "reconstructions") else []
        assert getattr(plots, name)(pca, *data, ax=ax) is ax and ax.has_data()
    figure.savefig(io.BytesIO(), format="pdf")
    assert matplotlib.rcParams.copy() == before


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda pca: plots.scree(PCA()), "needs a fitted"),
        (lambda pca: plots.scree(PCA(0).fit(DIGITS)), "no components"),
        (lambda pca: plots.scree(pca, share=90), "at most 1"),
        (lambda pca: plots.loadings(pca, 0), "components are 1 to 6"),
        (lambda pca: plots.loadings(pca, top=0), "at least 1"),
        (lambda pca: plots.biplot(PCA(1).fit(DIGITS)), "components are 1 to 1"),
        (lambda pca: plots.biplot(pca, label="kind"), "Pass X too"),
        (lambda pca: plots.scores(pca, WINE.data, components=(1, 2, 3)), "Give 1 or 2"),
        (lambda pca: plots.scores(pca, WINE.data, label="kind"), "no label 'kind'"),
        (lambda pca: plots.scores(pca, WINE.data, label=[1, 2]), "one value for each row"),
        (lambda pca: plots.scores(pca, np.zeros((5, 6))), "expecting 13 features"),
        (lambda pca: plots.eigenimages(pca), "Pass shape="),
        (lambda pca: plots.mean_image(PCA(1, center=False).fit(DIGITS)), "holds no mean"),
        (lambda pca: plots.reconstructions(PCA(2).fit(DIGITS), DIGITS, k=[3]), "components are 1 to 2"),
        (lambda pca: plots.reconstructions(PCA(2).fit(DIGITS), DIGITS * np.nan), "NaN"),
    ],
)
def test_bad_arguments(wine, draw, message):
    with pytest.raises(InputError, match=message):
        draw(wine)


def test_the_outermost_rows_are_named_and_no_name_can_mean_another_row():
    X = planted(50, 4, [2.5, 1, 0.4, 0.2])
    table = pd.DataFrame(X, index=[f"Province {row}" for row in range(50)], columns=list("abcd"))
    ax = plots.biplot(PCA(2).fit(table), table)
    FigureCanvasAgg(ax.figure).draw()
    scores = svd_pca(X, 2).scores
    places = ax.transData.transform(scores)
    shown = {int(text.get_text()[9:]): text for text in ax.texts if text.get_visible() and len(text.get_text()) > 1}
    assert {*scores.argmin(axis=0), *scores.argmax(axis=0)} <= shown.keys() and len(shown) > 15
    lines = [line for drawn in ax.collections if isinstance(drawn, LineCollection) for line in drawn.get_segments()]
    for row, text in shown.items():
        box = text.get_window_extent()
        gaps = np.linalg.norm(places - places.clip(box.min, box.max), axis=1)
        assert gaps.min() > 0 and (gaps.argmin() == row or any(np.allclose(line[0], scores[row]) for line in lines))


def test_columns_in_different_plots_are_not_shortened_alike():
    names = [f"concentration of {what} in the morning sample" for what in ("lead", "zinc")]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)) * [9, 1], columns=names)
    pca = PCA(2).fit(table)
    first, second = (plots.loadings(pca, at, top=1).get_yticklabels()[0].get_text() for at in (1, 2))
    assert "lead" in first and "zinc" in second


def test_a_pixel_s_place_is_never_cut():
    assert shorten("holidays/2020/IMG_1234.jpg, y 152, x 37", 20).endswith(".jpg, y 152, x 37")
