"""Scores without a needless pass or needless digits: from the Gram eigenvectors, and from bytes."""

import csv

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from oracle import planted, planted_bytes, run_cli, svd_pca
from PIL import Image

from gpu_pca import PCA
from gpu_pca.cli import main
from gpu_pca.core.finalize import fix_signs
from gpu_pca.reductions.scores import Projection

BYTES = planted_bytes(40, 300)
FLOATS = planted(40, 300, 1 / np.arange(1, 40), offset=1e3)


def assert_scores(found, expected, tolerance):
    """Assert that each score is within a share of its own component's spread."""
    spreads = np.sqrt((expected**2).mean(axis=0))
    assert_allclose(found / spreads, expected / spreads, rtol=0, atol=tolerance)


def fit_transform(capsys, X, k=8, sample_weight=None, **arguments):
    """Return the scores, and whether a pass was made for them."""
    pca = PCA(k, svd_solver="gram_eigh", verbose=True, **arguments)
    scores = pca.fit_transform(X, sample_weight=sample_weight)
    return scores, "scores: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"center": False}, {"scale": True}])
@pytest.mark.parametrize("X", [BYTES, FLOATS], ids=["bytes", "floats"])
def test_wide_data_is_scored_without_a_pass(capsys, device, X, settings):
    if settings == {"center": False}:
        X = X if X is BYTES else X - 1e3
    scores, has_pass = fit_transform(capsys, X, device=device, **settings)
    assert not has_pass and scores.flags.c_contiguous
    assert_scores(scores, svd_pca(X, 8, **settings).scores, 1e-9)


def test_a_null_component_has_no_scores_and_the_others_are_whitened(capsys):
    scores, has_pass = fit_transform(capsys, BYTES, k=40, whiten=True)
    expected = svd_pca(BYTES, 39)
    assert not has_pass and not scores[:, 39].any()
    assert_scores(scores[:, :39], expected.scores / np.sqrt(expected.variances), 1e-7)


def test_a_pass_is_made_where_the_eigenvectors_would_be_less_accurate(capsys):
    steep = planted(40, 300, np.logspace(0, -8.5, 8))
    for X, arguments in [(steep, {}), (FLOATS.astype(np.float32), {"precision": "single"})]:
        scores, has_pass = fit_transform(capsys, X, **arguments)
        assert has_pass
        assert_scores(scores, svd_pca(X, 8).scores, 1e-4 if arguments else 1e-8)


def test_rows_of_no_weight_are_scored_too(capsys):
    weights = np.arange(40) % 3
    expected = svd_pca(FLOATS.repeat(weights, axis=0), 8)
    scores, _ = fit_transform(capsys, FLOATS, sample_weight=weights)
    assert_scores(scores, (FLOATS - expected.mean) @ expected.components.T, 1e-8)


def test_photos_keep_their_names_without_a_pass(device, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, row in enumerate(BYTES):
        Image.fromarray(row.reshape(10, 10, 3)).save(folder / f"{number:02}.png")
    (folder / "17x.png").write_bytes((folder / "17.png").read_bytes()[:100])
    arguments = ["fit", folder, "-k", 8, "--solver", "gram_eigh", "--skip-bad", "--device", device]
    done = run_cli(*arguments, "--scores", tmp_path / "out.csv")
    assert done.returncode == 0, done.stderr
    assert "components: 100%" in done.stderr and "scores: 100%" not in done.stderr
    with open(tmp_path / "out.csv", newline="") as table:
        _, *rows = csv.reader(table)
    assert [row[0][-6:] for row in rows] == [f"{number:02}.png" for number in range(40)]
    assert_scores(np.array([row[-8:] for row in rows], float), svd_pca(BYTES, 8).scores, 1e-7)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("kind", ["plain", "dark", "signed", "halves"])
def test_narrow_values_are_scored_as_accurately_as_promised(device, kind, scale):
    X = planted_bytes(300, 140)
    X = {"plain": X, "dark": X // 64, "signed": (X ^ 128).view(np.int8), "halves": X.astype(np.float16)}[kind]
    pca, expected = PCA(20, scale=scale, device=device).fit(X), svd_pca(X, 20, scale=scale)
    assert_scores(pca.transform(X), expected.scores, 1e-9)
    assert_scores(pca.set_params(precision="single").transform(X), expected.scores, 1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_first_of_the_largest_loadings_is_made_positive(dtype):
    rows = np.random.default_rng(0).uniform(-1, 1, (20, 300)).astype(dtype)
    signs = np.resize([1, -1, -1], 20)
    rows[:, 7], rows[:, 100], rows[:, 299] = -signs * 1.99, signs * 1.999, -signs * 2  # the second is tied
    rows[0] = np.eye(300)[299]
    fixed = rows.copy()
    assert (fix_signs(fixed) == signs).all()
    assert (fixed == rows * signs[:, None]).all()


def test_own_scores_carry_the_features_weights(capsys):
    weights = np.linspace(0.2, 3, 300)
    scores, has_pass = fit_transform(capsys, BYTES, feature_weights=weights)
    assert not has_pass
    assert_scores(scores, svd_pca(BYTES * weights, 8).scores, 1e-9)


@pytest.mark.parametrize("k", [5, 39], ids=["rough", "cancelled"])
def test_a_report_of_bytes_takes_rough_errors_that_hold_four_digits(monkeypatch, tmp_path, k):
    found, rough = [], Projection.rough_errors

    def noted(projection, backend, values, scores):
        found.append((scores.shape[1], rough(projection, backend, values, scores)))
        return found[-1][1]

    monkeypatch.setattr(Projection, "rough_errors", noted)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", BYTES)
    done = CliRunner().invoke(main, f"fit x.npy -k {k} --precision single --report r.html")
    assert done.exit_code == 0, done.output
    ((rank, errors),) = found
    np.testing.assert_allclose(errors, (svd_pca(BYTES).scores[:, rank:] ** 2).sum(axis=1), rtol=1e-4, atol=1e-4)
