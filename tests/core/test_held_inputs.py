"""A model knows which files it holds, and refuses them again."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import planted, planted_bytes, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, load, merge, open_data
from gpu_pca.cli import main

X = planted(9000, 4, [4, 3, 2, 1], offset=3)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_a_retried_update_is_refused():
    np.save("a.npy", [[0.0], [2.0]])
    np.save("b.npy", [[10.0], [12.0]])
    invoke("fit a.npy -o a.npz")
    invoke("fit b.npy --update a.npz -o ab.npz")
    np.testing.assert_allclose(load("ab.npz").explained_variance_, [104 / 3])
    for name in ("a.npy", "b.npy"):
        assert f"already holds rows of {name}" in invoke(f"fit {name} --update ab.npz -o next.npz", 2).stderr
    assert not Path("next.npz").exists()


def write(path, rows):
    if path.endswith(".zarr"):
        pytest.importorskip("zarr").array(rows, chunks=(1000, 4), store=path)
    elif path.endswith(".npy"):
        np.save(path, rows)
    else:
        getattr(pd.DataFrame(rows, columns=list("abcd")), f"to_{path.rpartition('.')[2]}")(path, index=False)


@pytest.mark.parametrize("suffix", ["npy", "csv", "parquet", "zarr"])
@pytest.mark.parametrize("keep_sums", [False, True])
def test_a_copy_of_one_shard_among_others_is_refused(suffix, keep_sums):
    a, b, c, copy = (f"{name}.{suffix}" for name in ("a", "b", "c", "copy"))
    for name, rows in zip((a, b, c), np.split(X, 3), strict=True):
        write(name, rows)
    (shutil.copytree if suffix == "zarr" else shutil.copyfile)(b, copy)
    PCA(keep_sums=keep_sums).fit([a, b]).save("ab.npz")
    for pca in (load("ab.npz"), PCA().partial_fit(a).partial_fit(b), merge([PCA().fit(a), PCA().fit(b)])):
        with pytest.raises(InputError, match=f"already holds rows of [^ ]*{copy},"):
            pca.partial_fit([c, copy])
        with pytest.raises(InputError, match="would count twice"):
            merge([pca, PCA().fit([c, copy])])
        np.testing.assert_allclose(pca.partial_fit(c).explained_variance_, [4, 3, 2, 1])


def test_other_rows_of_the_same_file_or_name_are_new():
    np.savez("both.npz", first=X[:4500], second=X[4500:])
    np.save("x.npy", X)
    data, mapped = open_data("x.npy"), np.load("x.npy", mmap_mode="r")
    arrays = [open_data("both.npz", dataset=name) for name in ("first", "second")]
    for first, second in (arrays, (data[:4500], data[4500:]), (mapped[:4500], mapped[4500:])):
        np.testing.assert_allclose(PCA().fit(first).partial_fit(second).explained_variance_, [4, 3, 2, 1])
    assert PCA().partial_fit(mapped).partial_fit(mapped).n_samples_ == 18000  # an array, as for scikit-learn
    pca = PCA()
    for rows in np.split(X, 2):
        np.save("today.npy", rows)
        pca.partial_fit("today.npy")
    np.testing.assert_allclose(pca.explained_variance_, [4, 3, 2, 1])


def test_a_folder_of_photos_is_known_after_it_has_grown_and_one_duplicate_is_data():
    pixels = planted_bytes(200, 16)
    pixels[-1] = pixels[0]
    for folder, numbers in {"old": range(150), "new": range(150, 200), "grown": range(200)}.items():
        Path(folder).mkdir()
        for number in numbers:
            Image.fromarray(pixels[number].reshape(4, 4)).save(f"{folder}/{number}.bmp")
    invoke("fit old --keep-sums -k 3 -o old.npz")
    assert "already holds" in invoke("fit grown --update old.npz", 2).stderr
    invoke("fit new --update old.npz -o all.npz")
    np.testing.assert_allclose(load("all.npz").explained_variance_, svd_pca(pixels, 3).variances)
