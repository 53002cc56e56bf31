"""Each kind of image gives the pixels that it stores."""

import io

import numpy as np
import pytest
from format_checks import (
    PUBLIC_DATA,
    assert_holds,
    deep_png,
    encoded,
    needs_public_data,
    noise,
    read_all,
    write,
)
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from gpu_pca import InputError, open_data
from gpu_pca.io.opening import as_source

COLOUR = noise(3, 6, 8, 3)
GREY = noise(3, 6, 8, seed=1)


def as_colour(grey):
    return np.stack([grey] * 3, axis=-1)


def smooth(width, height):
    return Image.fromarray(noise(3, 4, 3)).resize((width, height), Image.Resampling.BICUBIC)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM", "WEBP", "JPEG", "GIF"])
@pytest.mark.parametrize("suffix", ["own", ".JPG", ".centerlight", ""])
def test_formats_are_told_by_content(tmp_path, format, suffix):
    if format == "TIFF":
        pytest.importorskip("tifffile")
    suffix = f".{format.lower()}" if suffix == "own" else suffix
    files = {f"{n}{suffix}": encoded(image, format, lossless=True) for n, image in enumerate(COLOUR)}
    lossy = [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in files.values()]
    source = open_data(write(tmp_path, files))
    assert_holds(source, lossy if format in ("JPEG", "GIF") else COLOUR)
    assert (source.is_image, source.n_rows, source.dtype) == (True, 3, np.uint8)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_one_colour_image_makes_the_set_colour_wherever_it_comes(tmp_path, position):
    images, expected = list(GREY), as_colour(GREY)
    images[position] = expected[position] = COLOUR[0]
    source = open_data(write(tmp_path, {f"{n}.png": image for n, image in enumerate(images)}))
    assert_holds(source, expected)
    assert "grey images are read as colour" in source.notes[0]


def test_colour_is_found_between_the_first_samples(tmp_path):
    grey = encoded(GREY[0])
    write(tmp_path, {f"{n}.png": COLOUR[0] if n == 1 else grey for n in range(500)})
    assert open_data(tmp_path).sample_shape == (6, 8, 3)


def test_colour_that_no_sample_saw_is_an_error_and_never_turned_grey(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_pca.io.images.source.FILES_FOR_COLOUR", 2)
    write(tmp_path, {"0.png": GREY[0], "1.png": COLOUR[0], "2.png": GREY[1]})
    with pytest.raises(InputError, match=r"1\.png .* is in colour.*--gray"):
        read_all(open_data(tmp_path, skip_bad=True))


def test_palette_cmyk_alpha_and_one_bit(tmp_path):
    table, indices = noise(256, 3), GREY[0]
    palette = Image.frombytes("P", (8, 6), indices.tobytes())
    palette.putpalette(table.tobytes())
    cmyk = encoded(Image.new("CMYK", (8, 6), (255, 0, 255, 0)), "JPEG", quality=100)
    files = {
        "1.png": encoded(palette, transparency=bytes(range(256))),
        "2.jpg": cmyk,
        "3.png": np.dstack([COLOUR[0], GREY[0]]),
        "4.png": np.dstack([GREY[1], GREY[0]]),
        "5.png": GREY[2] > 127,
        "6.pbm": encoded(GREY[2] > 127, "PPM"),
        "7.bmp": encoded(palette, "BMP"),
    }
    green, bits = np.broadcast_to([0, 255, 0], (6, 8, 3)), as_colour(255 * (GREY[2] > 127))
    source = open_data(write(tmp_path, files))
    assert_holds(source, [table[indices], green, COLOUR[0], as_colour(GREY[1]), bits, bits, table[indices]])
    assert any("transparency is ignored" in note for note in source.notes)


def test_a_palette_of_greys_is_grey(tmp_path):
    palette = Image.frombytes("P", (8, 6), GREY[0].tobytes())
    palette.putpalette(np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).tobytes())
    write(tmp_path, {"1.png": palette, "2.gif": encoded(GREY[1], "GIF")})
    assert_holds(open_data(tmp_path), [255 - GREY[0], GREY[1]])


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame_and_a_note(tmp_path, format):
    later = [Image.fromarray(GREY[1])]
    write(tmp_path, {"a.gif": encoded(GREY[0], format, save_all=True, append_images=later, lossless=True)})
    source = open_data(tmp_path, gray=True)
    assert_holds(source, GREY[:1])
    assert any("first frame" in note for note in source.notes)


def test_gray_is_luma(tmp_path):
    source = open_data(write(tmp_path, {"a.png": COLOUR[0]}), gray=True)
    assert source.sample_shape == (6, 8)
    np.testing.assert_allclose(read_all(source).values[0], (COLOUR[0] @ [0.299, 0.587, 0.114]).ravel(), atol=0.51)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_keeps_its_bits(tmp_path, channels):
    pytest.importorskip("imagecodecs")
    pixels = noise(6, 8, channels, dtype=np.uint16)
    expected = pixels[:, :, :3] if channels > 2 else pixels[:, :, 0]
    assert_holds(open_data(write(tmp_path, {"a.png": deep_png(pixels)})), [expected])


@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
@pytest.mark.parametrize("top", [4095, 65535])
def test_16_bit_pnm_keeps_its_values(tmp_path, magic, top):
    pixels = noise(6, 8, *([3] if magic in ("P3", "P6") else []), dtype=np.uint16) & top
    body = pixels.astype(">u2").tobytes() if magic > "P3" else " ".join(map(str, pixels.ravel())).encode()
    write(tmp_path, {"a.pnm": f"{magic}\n# camera 1\n8 6\n{top}\n".encode() + body})
    assert_holds(open_data(tmp_path), [pixels])


def test_16_bit_gray_and_resize_keep_the_scale(tmp_path):
    pytest.importorskip("imagecodecs")
    write(tmp_path, {"a.png": deep_png(np.broadcast_to([60_001, 30_001, 1_001], (6, 8, 3)))})
    assert_holds(open_data(tmp_path, resize=(4, 2)), np.broadcast_to([60_001, 30_001, 1_001], (1, 2, 4, 3)))
    assert_holds(open_data(tmp_path, resize=(4, 2), gray=True), np.full((1, 2, 4), 35_665))


def test_resizing_a_16_bit_edge_does_not_wrap_around(tmp_path):
    write(tmp_path, {"a.png": np.repeat([[0, 65535]], 4, axis=1).astype(np.uint16)})
    row = read_all(open_data(tmp_path, resize=(32, 1))).values[0].astype(int)
    assert (row[0], row[-1]) == (0, 65535)
    assert (np.diff(row) >= 0).all()


@pytest.mark.parametrize("skip_bad", [False, True])
def test_depths_are_never_mixed(tmp_path, skip_bad):
    write(tmp_path, {"a/1.png": GREY[0], "a/2.png": GREY[1], "b/3.png": GREY[2].astype(np.uint16)})
    for inputs in ([tmp_path], [tmp_path / "a", tmp_path / "b"]):
        with pytest.raises(InputError, match=r"b/3\.png .* 16-bit pixels, but a/1\.png has 8-bit"):
            open_data(*inputs, skip_bad=skip_bad)
    with pytest.raises(InputError, match="one depth"):
        open_data(open_data(tmp_path / "a"), open_data(tmp_path / "b"))


def test_new_images_are_read_as_the_first_ones_were(tmp_path):
    write(tmp_path, {"colour.png": COLOUR[0], "grey.png": GREY[0], "deep.png": GREY[0].astype(np.uint16)})
    colour, grey = (open_data(tmp_path / name).options for name in ("colour.png", "grey.png"))
    assert_holds(as_source(tmp_path / "grey.png", colour), [as_colour(GREY[0])])
    source = as_source(tmp_path / "colour.png", grey)
    assert_holds(source, [Image.fromarray(COLOUR[0]).convert("L")])
    assert "colour images are read as grey" in source.schema.notes[0]
    with pytest.raises(InputError, match="16-bit pixels, but what the model was fitted on has 8-bit"):
        as_source(tmp_path / "deep.png", grey)
    with pytest.raises(InputError, match="uint16 pixels, but the model was fitted on uint8"):
        as_source(open_data(tmp_path / "deep.png"), grey)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "deep PNG", "TIFF"])
def test_orientation_is_applied(tmp_path, orientation, kind):
    if kind == "TIFF":
        pytest.importorskip("tifffile")
    pixels = noise(6, 8, dtype=np.uint16) if kind == "deep PNG" else COLOUR[0]
    data = encoded(pixels, kind.split()[-1], exif=turned(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((6, 8) if orientation > 4 else (8, 6))
    assert_holds(open_data(write(tmp_path, {"a.jpg": data})), [expected])


def test_broken_exif_leaves_the_image_as_stored(tmp_path):
    write(tmp_path, {"a.png": encoded(COLOUR[0], exif=b"Exif\0\0nonsense")})
    assert_holds(open_data(tmp_path), COLOUR[:1])


def test_mixed_sizes_name_the_odd_one_and_resize_settles_it(tmp_path):
    images = [noise(9, 5, 3), *COLOUR]
    write(tmp_path, {f"{n}.png": image for n, image in enumerate(images)})
    with pytest.raises(InputError, match=r"0\.png is 5×9 and 1\.png is 8×6.*--resize 8x6"):
        open_data(tmp_path, skip_bad=True)
    assert_holds(open_data(tmp_path, resize=(4, 3)), [Image.fromarray(image).resize((4, 3)) for image in images])


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_jpeg_decoding_matches_a_full_decode_in_less_memory(tmp_path, orientation):
    write(tmp_path, {"a.jpg": encoded(smooth(641, 481), "JPEG", quality=95, exif=turned(orientation))})
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(ImageOps.exif_transpose(image).resize((40, 30)), float)
    source = open_data(tmp_path, resize=(40, 30))
    assert np.abs(read_all(source).values - expected.ravel()).mean() < 1
    assert source.read_overhead < 641 * 481


@needs_public_data
def test_public_photos_come_out_upright():
    source = open_data(PUBLIC_DATA / "exif", resize=(450, 300))
    rows = read_all(source).values.astype(np.int16)
    assert len(rows) == 9
    assert np.abs(rows - rows[1]).mean(axis=1).max() < 5
    assert open_data(PUBLIC_DATA / "exif").sample_shape == (1200, 1800, 3)


@needs_public_data
def test_pngsuite_matches_libpng():
    imagecodecs = pytest.importorskip("imagecodecs")
    paths = sorted((PUBLIC_DATA / "pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        source = open_data(path)
        pixels = read_all(source).values.reshape(*source.sample_shape[:2], -1)
        expected = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        expected = expected[:, :, : 3 if expected.shape[2] > 2 else 1]
        np.testing.assert_array_equal(np.broadcast_to(pixels, expected.shape), expected, err_msg=path.name)
        assert source.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8)
        if path.stem.endswith("2c16"):  # Pillow, a second decoder, gives the high bytes
            with Image.open(path) as image:
                np.testing.assert_array_equal(pixels >> 8, np.asarray(image))


def with_metadata_last(png):
    """The same PNG with its EXIF and text after the pixels, where ImageMagick puts them."""
    chunks, position = [], 8
    while position < len(png):
        length = 12 + int.from_bytes(png[position : position + 4], "big")
        chunks.append(png[position : position + length])
        position += length
    order = {b"eXIf": 1, b"iTXt": 1, b"zTXt": 1, b"IEND": 2}
    moved = png[:8] + b"".join(sorted(chunks, key=lambda chunk: order.get(chunk[4:8], 0)))
    assert moved != png
    return moved


@pytest.mark.parametrize("kept_as", ["eXIf", "XMP", "raw profile"])
@pytest.mark.parametrize("pixels", [COLOUR[0], noise(6, 8, dtype=np.uint16)], ids=["8-bit", "16-bit"])
def test_png_orientation_after_the_pixels(tmp_path, kept_as, pixels):
    text, exif = PngImagePlugin.PngInfo(), turned(6).tobytes()
    if kept_as == "XMP":
        text.add_itxt("XML:com.adobe.xmp", '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>')
    elif kept_as == "raw profile":
        text.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}\n", zip=True)
    png = with_metadata_last(encoded(pixels, pnginfo=text, exif=exif if kept_as == "eXIf" else None))
    upright = np.rot90(pixels, -1)
    assert_holds(open_data(write(tmp_path, {"1.png": png, "2.png": upright})), [upright, upright])


def test_a_flipped_bit_in_the_pixels_of_a_png_is_caught(tmp_path):
    png = encoded(noise(4, 4), compress_level=0)
    for position in range(png.index(b"IDAT") + 4, png.index(b"IEND") - 4):
        damaged = bytearray(png)
        damaged[position] ^= 1
        with pytest.raises(InputError, match=r"a\.png .* cannot be read"):
            read_all(open_data(write(tmp_path, {"a.png": bytes(damaged)})))


@pytest.mark.parametrize(
    ("format", "settings"),
    [(format, {}) for format in ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP")] + [("JPEG", {"progressive": True})],
    ids=str,
)
@pytest.mark.parametrize("resize", [None, (8, 8)])
def test_damage_is_found_though_the_host_tells_pillow_to_accept_it(tmp_path, monkeypatch, format, settings, resize):
    whole = encoded(noise(64, 64, 3), format, **settings)
    write(tmp_path, {"whole.img": whole, "cut.img": whole[: len(whole) * 2 // 3]})
    expected = read_all(open_data(tmp_path / "whole.img", resize=resize)).values
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(InputError, match=r"cut\.img .* cannot be read"):
        read_all(open_data(tmp_path, resize=resize))
    batch = read_all(open_data(tmp_path, resize=resize, skip_bad=True))
    np.testing.assert_array_equal(batch.values, expected)
    assert (list(batch.skipped), ImageFile.LOAD_TRUNCATED_IMAGES) == (["cut.img"], True)
