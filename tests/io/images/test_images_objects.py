"""Pillow images follow the rules of image files."""

import numpy as np
import pytest
from format_checks import encoded, noise, read_all, write
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca
from PIL import ExifTags, Image

from gpu_pca import PCA, InputError, open_data

pytestmark = pytest.mark.filterwarnings("ignore:.*(transparency|grey images)")
PHOTOS = noise(8, 12, 16, 3)


class DataSet:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, number):
        return self.images[number], 0


def closed_after_use(images):
    for image in images:
        with image.copy() as own:
            yield own


FORMS = {
    "list": list,
    "generator": closed_after_use,
    "data set": DataSet,
    "batches": lambda images: ({"image": images[start : start + 4]} for start in (0, 4)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK", "YCbCr", "LA", "1"])
def test_the_colours_are_fitted_and_not_how_a_mode_stores_them(form, mode):
    images = [Image.fromarray(photo).convert(mode) for photo in PHOTOS]
    shown = np.array([np.asarray(image.convert("L" if mode in ("LA", "1") else "RGB")).ravel() for image in images])
    assert_allclose(PCA(2).fit(FORMS[form](images)).explained_variance_, svd_pca(shown).variances[:2], rtol=1e-5)
    assert all(image.mode == mode for image in images)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_deep_pixels_keep_their_values(dtype):
    pixels = noise(3, 6, 8, dtype=dtype)
    assert_array_equal(read_all(open_data(list(map(Image.fromarray, pixels)))).values, pixels.reshape(3, -1))


@pytest.mark.parametrize("form", FORMS)
def test_a_model_resizes_turns_and_greys_objects_as_it_does_files(tmp_path, form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write(tmp_path, {f"{n}.png": encoded(photo[: 5 + n], exif=exif) for n, photo in enumerate(PHOTOS)})
    options = {"resize": (4, 6), "gray": True}
    pca = PCA(2).fit(open_data(tmp_path, **options))
    images = [Image.open(path).copy() for path in sorted(tmp_path.iterdir())]
    assert_allclose(pca.transform(FORMS[form](images)), pca.transform(tmp_path), atol=1e-6)
    assert_allclose(pca.transform(images[3]), pca.transform(tmp_path / "3.png"), atol=1e-6)
    of_objects = PCA(2).fit(open_data(FORMS[form](images), **options))
    assert_allclose(of_objects.transform(tmp_path), pca.transform(tmp_path), atol=1e-3)


def test_a_jpeg_that_was_only_opened_gives_the_pixels_of_its_file(tmp_path):
    path = write(tmp_path, {"a.jpg": encoded(noise(64, 64, 3), "JPEG")}) / "a.jpg"
    with Image.open(path) as image:
        assert_array_equal(*(read_all(open_data(one, resize=(8, 8))).values for one in (image, path)))
        assert np.asarray(image).shape == (64, 64, 3)


def test_mixed_sizes_and_late_colour_are_refused_and_patches_need_no_common_size():
    images = [Image.fromarray(photo[: 8 + 4 * (n % 2)]) for n, photo in enumerate(PHOTOS)]
    with pytest.raises(InputError, match="differ in size"):
        PCA(2).fit(images)
    for form in (list, iter):
        assert PCA(2).fit(open_data(form(images), patches=4)).n_samples_ == 4 * (8 + 12)
    grey = Image.new("L", (1024, 1024))
    with pytest.raises(InputError, match="shape"):
        PCA(1).fit(iter([grey, grey, grey.convert("RGB")]))
    with pytest.raises(InputError, match="are for images"):
        open_data(iter([np.eye(3)]), resize=(2, 2))
