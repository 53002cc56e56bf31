"""A fit from any format gives the model, and the scores, of the same numbers in an array."""

import gzip
import struct

import numpy as np
import pytest
from format_checks import encoded, noise, pack, write

from gpu_pca import PCA, InputError, load, open_data

IMAGES = noise(12, 6, 8)
FILES = {f"{n}.png": encoded(image) for n, image in enumerate(IMAGES)}


def store(kind, folder):
    path = folder / f"data.{kind}"
    if kind == "images":
        write(path, FILES)
    elif kind in ("zip", "tar", "tar.gz"):
        pack(path, FILES)
    elif kind == "tif":
        pytest.importorskip("tifffile").imwrite(path, IMAGES)
    elif kind == "shards":
        path.mkdir()
        np.save(path / "2", np.asfortranarray(IMAGES[:5]))
        np.save(path / "10", IMAGES[5:].astype(">f2"))
    elif kind == "npz":
        np.savez_compressed(path, IMAGES)
    elif kind == "idx.gz":
        path.write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *IMAGES.shape) + IMAGES.tobytes()))
    elif kind == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("x", data=IMAGES, chunks=(5, 3, 3), compression="gzip")
    elif kind == "zarr":
        pytest.importorskip("zarr").save_array(path, IMAGES)
    elif kind == "memmap":
        IMAGES.tofile(path)
        return np.memmap(path, np.uint8, "r", shape=IMAGES.shape)
    return path


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
@pytest.mark.parametrize(
    "kind", ["images", "zip", "tar", "tar.gz", "tif", "shards", "npz", "idx.gz", "h5", "zarr", "memmap"]
)
def test_fit_and_scores_match_an_svd(tmp_path, kind, solver):
    data = store(kind, tmp_path)
    rows = IMAGES.reshape(12, -1).astype(float)
    left, singular, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    pca = PCA(3, svd_solver=solver).fit(data)
    assert pca.sample_shape_ == (6, 8)
    np.testing.assert_allclose(pca.explained_variance_, singular[:3] ** 2 / 11, rtol=1e-5)
    np.testing.assert_allclose(abs(pca.transform(data)), abs(left * singular)[:, :3], atol=1e-5 * singular[0])


def test_a_saved_model_reads_new_images_as_its_fit_did(tmp_path):
    colour = {f"{n}.png": image for n, image in enumerate(noise(5, 9, 7, 3))}
    photos = open_data(write(tmp_path / "fit", colour | {"2b.png": b"?"}), resize=(8, 6), skip_bad=True)
    PCA(2).fit(photos).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz")
    scores = pca.transform(write(tmp_path / "grey", FILES | {"3b.png": b"?"}))
    np.testing.assert_allclose(scores, pca.transform(np.stack([IMAGES] * 3, axis=-1)), atol=1e-3)
    with pytest.raises(InputError, match="16-bit"):
        pca.transform(write(tmp_path / "deep", {"1.png": IMAGES[0].astype(np.uint16)}))


def test_images_lying_on_their_side_are_not_scored(tmp_path):
    pca = PCA(2).fit(write(tmp_path / "fit", FILES))
    with pytest.raises(InputError):
        pca.transform(write(tmp_path / "new", {"1.png": IMAGES[0].T}))
