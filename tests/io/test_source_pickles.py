"""Pickles of `open_data` results: those of the first release, those of the stable form, and new ones."""

import contextlib
import os
import pickle
import pickletools
import zipfile

import numpy as np
import pytest
from oracle import ROOT, assert_matches

from gpu_pca import PCA, InputError, open_data
from gpu_pca.compat import restore_source
from gpu_pca.io.source import concatenate

cases = pytest.importorskip("pickled_sources")
pytestmark = pytest.mark.skipif(not cases.HERE.exists(), reason="the fixtures' paths need /proc")


@pytest.fixture(scope="module", autouse=True)
def files(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("files")):
        cases.write_files()
        yield


def stored(fixture, name):
    with zipfile.ZipFile(ROOT / "tests" / "fixtures" / fixture) as archive:
        return pickle.loads(archive.read(name))


def our_names(data):
    return {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("gpu_pca")}


def assert_reads(source, name):
    _, options, rows, labels = cases.CASES[name]
    whole = concatenate([block.read() for block in source.blocks(7)])
    np.testing.assert_array_equal(whole.values.toarray() if name == "sparse" else whole.values, rows)
    assert next(iter(whole.labels.values()), None) == labels
    for option, value in options.items():
        assert getattr(source.options, option) == (tuple(value) if isinstance(value, list) else value)


@pytest.mark.parametrize("name", [name for name in cases.CASES if name != "memory-map"])
@pytest.mark.parametrize("fixture", ["pickles-v1/sources.zip", "source-pickles-stable.zip"])
def test_a_stored_pickle_reads_its_rows_and_pickles_again(fixture, name):
    source = stored(fixture, name)
    assert_reads(pickle.loads(again := pickle.dumps(source)), name)
    assert our_names(again) == {"gpu_pca.compat"}
    assert_matches(PCA(2).fit(source), cases.CASES[name][2])


@pytest.mark.parametrize("name", cases.CASES)
def test_a_new_pickle_names_none_of_our_classes(name):
    data = pickle.dumps(cases.opened(name))
    assert our_names(data) == {"gpu_pca.compat"}
    assert_reads(pickle.loads(data), name)


def test_a_pickle_keeps_its_files_and_opens_them_only_when_it_is_used(tmp_path):
    np.save(tmp_path / "a.npy", rows := np.arange(60_000.0).reshape(-1, 3))
    with contextlib.chdir(tmp_path):
        pickles = [pickle.dumps(open_data(given)) for given in (".", np.load("a.npy", mmap_mode="r"))]
    assert max(map(len, pickles)) < 1000
    os.rename(tmp_path / "a.npy", tmp_path / "b.npy")
    sources = [pickle.loads(data) for data in pickles]
    for source in sources:
        with pytest.raises(InputError, match=r"a\.npy cannot be opened"):
            PCA(1).fit(source)
    np.save(tmp_path / "a.npy", rows)
    assert [source.n_rows for source in sources] == [len(rows)] * 2


def test_a_block_goes_to_a_worker_without_the_other_files():
    data = pickle.dumps(next(open_data("shards").blocks(3)))
    assert b"0.npy" in data and b"1.npy" not in data and b"restore_source" not in data


def test_a_newer_form_is_refused():
    with pytest.raises(InputError, match="newer gpu-pca"):
        restore_source(2, {})
