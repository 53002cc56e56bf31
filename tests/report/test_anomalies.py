"""One ranking finds the strays, alone or in groups, for `diagnostics` and for the report."""

import numpy as np
import pandas as pd
import pytest
import skimage.data
from pages import captions, cli, explorer_of, section, words
from strays import windows

from gpu_pca import PCA

SIZE = (32, 24)


def pictures(photos, count, seed=0):
    rgb = [photo if photo.ndim == 3 else np.dstack([photo] * 3) for photo in photos]
    return np.array(list(windows([photo[:, : int(1.7 * len(photo))] for photo in rgb], count, SIZE, seed)))


@pytest.fixture(scope="module")
def cats():
    return pictures([skimage.data.chelsea()], 400)


def diagnosed(ordinary, strays, k=20):
    X = np.concatenate([ordinary, strays])
    return PCA(k).fit(X).diagnostics(X)


def assert_found(found, count):
    assert set(np.argsort(-found.anomaly.to_numpy())[:count]) == set(range(len(found) - count, len(found)))
    assert (found.anomaly[-count:] > 1).all() and (found.reason[-count:] != "").all()


@pytest.mark.parametrize("count", [1, 6, 15])
@pytest.mark.parametrize("kind", ["black frames", "scanned pages"])
def test_strays_lead_however_many_are_alike(cats, kind, count):
    strays = np.zeros_like(cats[:count]) if kind == "black frames" else pictures([skimage.data.page()], count)
    assert_found(diagnosed(cats[:300], strays), count)


def test_an_ordinary_class_does_not_bury_the_strays():
    ordinary = pictures([getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "grass")], 400)
    found = diagnosed(ordinary, np.zeros_like(ordinary[:5]) + np.uint8([0, 60, 220]))
    assert_found(found, 5)
    assert (found.anomaly[:400] <= 1).all()


def test_a_group_of_embeddings_is_found_in_a_set_larger_than_its_references():
    random = np.random.default_rng(0)
    topics = random.normal(size=(11, 64))
    X = topics[np.r_[np.arange(24_000) % 10, [10] * 600]] + random.normal(size=(24_600, 64))
    X[24_000:] += 0.7 * topics[10]
    assert_found(PCA(20).fit(X).diagnostics(X), 600)


@pytest.mark.parametrize("width", [2, 12, 100])
def test_gaussian_rows_have_no_reason(width):
    X = np.random.default_rng(width).normal(size=(3000, width)) * np.geomspace(3, 1, width)
    found = PCA(min(10, width - 1)).fit(X).diagnostics(X)
    assert found.anomaly.between(0, 1).all() and set(found.reason) == {""}


def test_a_row_off_the_plane_is_poorly_reconstructed():
    X = np.random.default_rng(0).normal(size=(500, 3)) * [100, 50, 1]
    X[7] = [0, 0, 12]
    found = PCA(2).fit(X).diagnostics(X)
    assert dict(found.reason[found.anomaly > 1]) == {7: "poorly reconstructed"}


def test_a_few_new_rows_are_ranked_by_the_model_s_limits():
    pca = PCA(2).fit(np.random.default_rng(0).normal(size=(500, 3)) * [100, 50, 1])
    assert list(pca.diagnostics([[0, 0, 0.1], [900, 0, 0], [0, 0, 9]]).reason) == [
        "",
        "far out",
        "poorly reconstructed",
    ]


def test_the_ranking_does_not_depend_on_the_blocks():
    X = np.random.default_rng(0).standard_t(4, size=(30_000, 20))
    pca = PCA(5).fit(X)
    whole = pca.diagnostics(X)
    pd.testing.assert_frame_equal(pca.set_params(memory_limit="4MB").diagnostics(X), whole)


def reported(tmp_path, X, *flags):
    np.save(tmp_path / "x.npy", X)
    cli("fit", tmp_path / "x.npy", "-k", 20, "--report", tmp_path / "page.html", *flags)
    return section(tmp_path / "page.html", "outliers")


def test_the_page_and_the_file_agree_and_a_group_is_shown_once(cats, tmp_path):
    blue = np.zeros_like(cats[:14]) + np.uint8([0, 60, 220])
    markup = reported(tmp_path, np.concatenate([cats, cats[:40] // 4, blue]), "--diagnostics", tmp_path / "d.csv")
    found = pd.read_csv(tmp_path / "d.csv")
    assert list(found.columns[-6:]) == ["t2", "q", "cos2", "outlier", "anomaly", "reason"]
    assert set(np.flatnonzero(found.reason == "group 1")) == set(range(400, 440))
    assert "Group 1: 40 pictures (8.8%)" in words(markup)
    assert "14 of 454 pictures stand out" in words(markup) and "Only the first 12 are listed" in words(markup)
    assert all(int(caption.split()[1]) > 440 for caption in captions(markup)[:12])
    data = explorer_of(tmp_path / "page.html")
    assert {data["names"][row] for row in data["ringed"]} == {
        f"Row {row + 1}" for row in found.index[found.anomaly > 1]
    }


def test_a_clean_set_says_so(tmp_path):
    said = words(reported(tmp_path, np.random.default_rng(0).normal(size=(400, 30))))
    assert "The set looks clean" in said and "Far out" not in said and said.count("Does not stand out") == 4
