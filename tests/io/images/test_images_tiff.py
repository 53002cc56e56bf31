import logging
import zipfile

import numpy as np
import pytest
from format_checks import PUBLIC_DATA, assert_holds, encoded, needs_public_data, noise, read_all, write
from PIL import Image

from gpu_pca import InputError, open_data

tifffile = pytest.importorskip("tifffile")
pytest.importorskip("imagecodecs")

STACK = noise(7, 6, 8, dtype=np.uint16)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compression": "lzw"},
        {"compression": "zlib", "predictor": True},
        {"byteorder": ">", "bigtiff": True},
        {"tile": (16, 16)},
        {"imagej": True},
        {"imagej": True, "truncate": True, "byteorder": ">"},
        {"truncate": True},
        {"ome": True},
    ],
    ids=str,
)
def test_each_page_is_a_row(tmp_path, settings):
    tifffile.imwrite(tmp_path / "stack.tif", STACK, **settings)
    source = open_data(tmp_path / "stack.tif")
    assert source.n_rows == 7
    assert assert_holds(source, STACK).labels == {"file": [f"stack.tif#{n}" for n in range(1, 8)]}


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("planar", [False, True])
def test_colour_pages_keep_their_type(tmp_path, dtype, planar):
    pages = noise(2, 6, 8, 4, dtype=dtype)
    stored = np.moveaxis(pages, 3, 1) if planar else pages
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=1 + planar)
    source = open_data(tmp_path)
    assert source.dtype == dtype
    assert_holds(source, pages[..., :3])


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("1", None), ("P", None), ("LA", None), ("CMYK", "tiff_lzw"), ("YCbCr", "jpeg")],
)
def test_other_colour_models_match_pillow(tmp_path, mode, compression):
    image = Image.fromarray(noise(2, 2, 3)).resize((32, 16)).convert(mode)
    write(tmp_path, {"a.tif": encoded(image, "TIFF", compression=compression)})
    with Image.open(tmp_path / "a.tif") as saved:
        assert_holds(open_data(tmp_path), [saved.convert("L" if mode in ("1", "LA") else "RGB")])


def test_white_is_zero_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, photometric="miniswhite")
    assert_holds(open_data(tmp_path), 65535 - STACK)


def test_thumbnails_are_not_rows(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(STACK[0, :3, :4], subfiletype=1)
        file.write(STACK[0])
    assert assert_holds(open_data(tmp_path), STACK[:1]).labels == {"file": ["a.tif"]}


def test_stacks_among_single_images_and_in_a_zip(tmp_path, monkeypatch):
    write(tmp_path, {"loose/b.png": STACK[6]})
    tifffile.imwrite(tmp_path / "loose/a.tif", STACK[:6])
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "loose").iterdir():
            archive.write(path, path.name)
    assert_holds(open_data(tmp_path / "all.zip"), STACK)
    monkeypatch.setattr("gpu_pca.io.images.source._FILES_TO_COUNT_PAGES_IN", 1)
    source = open_data(tmp_path / "loose")
    assert (source.n_rows, source.estimated_rows) == (None, 7)
    assert_holds(source, STACK)


@pytest.mark.parametrize("settings", [{}, {"compression": "zlib"}, {"imagej": True, "truncate": True}], ids=str)
@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
def test_a_cut_stack_never_loses_pages_silently(tmp_path, settings, share):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, STACK, **settings)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.tif.* cannot be read"):
        read_all(open_data(path))


def test_a_stack_under_a_false_suffix_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.png", STACK)
    with pytest.raises(InputError, match=r"a\.png is a TIFF of 7 pages"):
        open_data(tmp_path)


def test_other_colour_spaces_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(6, 8, 3), photometric="cielab")
    with pytest.raises(InputError, match="not grey, RGB, spectral, palette or CMYK"):
        open_data(tmp_path)


@needs_public_data
def test_public_stacks():
    grey, colour = (PUBLIC_DATA / "tiff" / name for name in ("multipage.tif", "multipage_rgb.tif"))
    assert_holds(open_data(grey), tifffile.imread(grey))
    assert_holds(open_data(colour), np.moveaxis(tifffile.imread(colour), 1, 3))


@pytest.mark.parametrize("bigtiff", [False, True])
def test_scanimage_stacks_keep_every_frame(tmp_path, bigtiff):
    frames = noise(12, 6, 8, dtype=np.int16)
    with tifffile.TiffWriter(tmp_path / "a.tif", bigtiff=bigtiff) as file:
        for frame in frames:
            file.write(frame, description="state.configPath='C:/rig'", metadata=None, contiguous=False)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert file.is_scanimage
    assert_holds(open_data(tmp_path), frames)


@pytest.mark.parametrize(
    ("dtype", "tag", "value"),
    [
        ("i2", "-9999", -9999),
        ("u1", "0", 0),
        ("f4", "-999,9", -999.9),
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min),
        ("f4", "-3.40282e+38", np.finfo("f4").min),
    ],
)
@pytest.mark.parametrize("channels", [(), (3,)])
def test_a_no_data_value_is_never_a_number(tmp_path, dtype, tag, value, channels):
    tiles = (noise(2, 6, 8, *channels) // 2 + 1).astype(dtype)
    tiles[1].reshape(6, 8, -1)[4, 7, -1] = value
    for number, tile in enumerate(tiles):
        tifffile.imwrite(
            tmp_path / f"{number}.tif",
            tile,
            photometric="rgb" if channels else "minisblack",
            extratags=[(42113, "s", 0, tag, True)],
        )
    for options in ({}, {"resize": (2, 2), "gray": True}):
        with pytest.raises(InputError, match=r"1\.tif .* missing: the pixel at x=7, y=4 .* no-data value.*--skip-bad"):
            read_all(open_data(tmp_path, **options))
    assert list(assert_holds(open_data(tmp_path, skip_bad=True), tiles[:1]).skipped) == ["1.tif"]


def test_a_mask_page_marks_pixels_as_missing(tmp_path):
    valid = np.ones((2, 6, 8), bool)
    valid[1, 2, 3] = False
    for number in range(2):
        with tifffile.TiffWriter(tmp_path / f"{number}.tif") as file:
            file.write(STACK[number], metadata=None)
            file.write(valid[number], photometric="mask", subfiletype=4, metadata=None)
    assert_holds(open_data(tmp_path / "0.tif"), STACK[:1])
    with pytest.raises(InputError, match=r"1\.tif .* x=3, y=2 is masked"):
        read_all(open_data(tmp_path))


def test_the_hosts_logging_is_left_alone(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK)
    read_all(open_data(tmp_path))
    assert not logging.getLogger("tifffile").handlers
