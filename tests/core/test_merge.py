"""Kept sums, and models of shards merged into one."""

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import assert_matches, assert_within_bound, planted, planted_bytes, svd_pca

from gpu_pca import PCA, AccuracyWarning, InputError, load, merge
from gpu_pca.cli import main

FLOATS = planted(900, 520, 1 / np.arange(1, 41), offset=1e3, dtype=np.float32)
BYTES = planted_bytes(900, 30)


def test_kept_sums_are_saved_in_double_precision_as_version_1(tmp_path, device):
    PCA(2, keep_sums=True, precision="single", device=device).fit(FLOATS[:500]).save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as stored:
        assert json.loads(str(stored["meta"]))["format_version"] == 3
        np.testing.assert_allclose(stored["sums_scatter"], 499 * np.cov(FLOATS[:500].T), atol=1e-11)
    pca = load(tmp_path / "m.npz").set_params(n_components=9).partial_fit(FLOATS[500:])
    assert_matches(pca, FLOATS, rtol=1e-10)
    PCA(2).fit(BYTES).save(tmp_path / "plain.npz")
    with np.load(tmp_path / "plain.npz") as stored:
        assert "sums_scatter" not in stored


def test_sums_that_cannot_be_kept_are_refused_before_a_pass():
    with pytest.raises(InputError, match=r"150,528 features take 1\d\d.* do without keep_sums"):
        PCA(2, keep_sums=True, memory_limit="8GB").fit(np.eye(3, 150_528, dtype=np.uint8))
    with pytest.raises(InputError, match=r'forms no d×d sums.*svd_solver="auto"'):
        PCA(2, keep_sums=True, svd_solver="randomized").fit(BYTES)


def shards_of(X, cuts=(100, 450), k=3, **settings):
    return [PCA(k, **settings).fit(part) for part in np.split(X, cuts)]


def saved(folder, models):
    paths = [folder / f"shard{number}.npz" for number in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        model.save(path)
    return paths


@pytest.mark.parametrize("settings", [{}, {"scale": True, "ddof": 0}, {"center": False, "scale": True}], ids=str)
def test_shards_with_sums_merge_into_one_fit_for_any_k(settings, tmp_path):
    X = np.insert(planted(900, 20, 1 / np.arange(1, 21), offset=3), 4, 0.1, axis=1)
    X[450:, :4] += 2  # shards need not be alike
    paths = saved(tmp_path, shards_of(X, keep_sums=True, **settings))
    merged = merge(paths, 12)
    assert (merged.n_samples_, merged.n_components_, merge(paths).n_components_) == (900, 12, 3)
    assert_matches(merged, X, rtol=1e-11, **settings)
    assert np.array_equal(merge(paths[::-1], 12).components_, merged.components_)
    assert merge(paths, 0.8).n_components_ == 1 + (svd_pca(X, **settings).ratios.cumsum() <= 0.8).sum()


def test_8_bit_sums_merge_to_the_bit_in_any_order_and_grouping(tmp_path):
    a, b, c = shards_of(BYTES, keep_sums=True)
    before = pickle.dumps(a)
    PCA(3, keep_sums=True).fit(BYTES).save(tmp_path / "whole.npz")
    for merged in (merge([a, b, c]), merge(iter([c, a, b])), merge([b, merge([c, a])])):
        merged.save(tmp_path / "merged.npz")
        with np.load(tmp_path / "merged.npz") as ours, np.load(tmp_path / "whole.npz") as whole:
            assert all(np.array_equal(ours[name], whole[name]) for name in ("sums_scatter", "mean", "components"))
    assert_matches(merged, BYTES, rtol=1e-12)
    assert pickle.dumps(a) == before


def test_weights_and_the_sums_of_partial_fit_merge_too():
    weights = np.arange(400) % 3
    first, second = PCA(2).fit(BYTES[:400], sample_weight=weights), PCA(2).partial_fit(BYTES[400:])
    assert_matches(merge([first, second], 9), np.r_[BYTES[:400].repeat(weights, axis=0), BYTES[400:]], rtol=1e-11)


def test_memory_does_not_grow_with_the_shards(tmp_path):
    paths, peaks = saved(tmp_path, shards_of(FLOATS, 9, keep_sums=True)), []
    for count in (2, 9):
        tracemalloc.start()
        merge(paths[:count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4 * 520**2  # half of one shard's sums


FRAME = pd.DataFrame(BYTES[:, :4], columns=list("abcd"))


@pytest.mark.parametrize(
    ("settings", "data", "cause"),
    [
        ({"scale": True}, FRAME, "the option 'scale' is True in the one and False"),
        ({"ddof": 0}, FRAME, "the option 'ddof'"),
        ({}, FRAME[list("abc")], "the number of features is 3 in the one and 4"),
        ({}, FRAME[list("abdc")], "the name of feature 3 is 'd' in the one and 'c'"),
        ({}, FRAME.to_numpy(), "the name of feature 1 is None"),
        ({}, FRAME.to_numpy().reshape(-1, 2, 2), "the shape of a sample"),
    ],
)
def test_shards_that_disagree_are_refused_by_name(settings, data, cause, tmp_path):
    paths = saved(tmp_path, [PCA(2).fit(FRAME[:50]), PCA(2, **settings).fit(data[50:])])
    with pytest.raises(InputError, match=rf"shard1\.npz cannot be merged with .*shard0\.npz: {cause}"):
        merge(paths)


def test_no_shard_counts_twice(tmp_path):
    a, b, _ = paths = saved(tmp_path, shards_of(BYTES, keep_sums=True))
    with pytest.raises(InputError, match=r"shard0\.npz is given twice"):
        merge([*paths, a])
    merge([a, b]).save(tmp_path / "both.npz")
    for overlapping in (tmp_path / "both.npz", PCA(7).fit(BYTES[:100]), load(a).partial_fit(BYTES[450:])):
        with pytest.raises(InputError, match=r"shard0\.npz holds rows that .* holds too"):
            merge([overlapping, a])


@pytest.mark.parametrize(
    ("models", "message"),
    [([], "no models"), ("m.npz", "must be a list"), ([PCA()], "not fitted"), (["absent.npz"], "no model file")],
)
def test_what_is_no_list_of_models_is_refused(models, message):
    with pytest.raises(InputError, match=message):
        merge(models)


@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"center": False, "scale": True}], ids=str)
@pytest.mark.parametrize("some_have_sums", [False, True])
def test_shards_without_sums_merge_within_the_stated_bound(settings, some_have_sums, tmp_path):
    X = planted(900, 40, 0.6 ** np.arange(40), offset=0.1) * np.linspace(1, 3, 40)
    models = shards_of(X, range(100, 900, 100), k=10, **settings)
    if some_have_sums:
        models[0] = PCA(10, keep_sums=True, **settings).fit(X[:100])
    with pytest.warns(AccuracyWarning, match="approximate") as caught:
        merged = merge(saved(tmp_path, models), 4)
    assert_within_bound(merged, X, caught, **settings)


def test_components_that_hold_all_the_variance_merge_exactly(tmp_path):
    X = planted(60, 600, 1 / np.arange(1, 60))
    assert_matches(merge(saved(tmp_path, shards_of(X, 3, k=None)), 25), X, rtol=1e-10)


def test_more_than_the_components_can_give_is_refused(tmp_path):
    paths = saved(tmp_path, shards_of(BYTES, 2, k=2))
    for wanted, cause in [(9, "span 5 directions"), (0.999, "does not pass 0.999")]:
        with pytest.raises(InputError, match=f"{cause}.*keep_sums=True"):
            merge(paths, wanted)


def test_the_command(tmp_path, device):
    a, b, c = saved(tmp_path, shards_of(BYTES, keep_sums=True))

    def invoke(*arguments):
        return CliRunner().invoke(main, ["merge", "--device", device, *map(str, arguments)], catch_exceptions=False)

    result = invoke(a, b, c, "-k", 8, "-o", tmp_path / "m.npz")
    assert result.exit_code == 0 and "3 merged models: 900 rows × 30 features" in result.stdout
    assert_matches(load(tmp_path / "m.npz"), BYTES, rtol=1e-12)
    assert json.loads(invoke(a, b, "--json", "--no-keep-sums", "-o", tmp_path / "m.npz").stdout)["n_samples"] == 450
    with np.load(tmp_path / "m.npz") as stored:
        assert "sums_scatter" not in stored
    for arguments, message in [((a, a), "given twice"), ((a, b, "-o", a), "is an input")]:
        assert (result := invoke(*arguments)).exit_code == 2 and message in result.stderr
