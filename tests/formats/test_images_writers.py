"""Files from each format's own writer, over that writer's options, read as the format's own reader reads them."""

import io
import itertools
import shutil
import subprocess
import tarfile
import zlib

import numpy as np
import pytest
from format_checks import PUBLIC_DATA, assert_holds, encoded, needs_public_data, noise, read_all, write
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from gpu_pca import InputError, open_data
from gpu_pca.io.images.plain import plain_picture


def scene(rng, mode="RGB", size=None):
    size = size or tuple(map(int, rng.integers(9, 90, 2)))
    coarse = Image.fromarray(rng.integers(0, 256, (7, 9, 4), np.uint8)).resize(size)
    return coarse.convert("RGB").convert(mode) if "A" not in mode else coarse.convert(mode)


def exif_of(rng):
    exif = Image.Exif()
    exif.endian = "<>"[rng.integers(2)]
    exif[ExifTags.Base.Make] = "camera"
    if orientation := int(rng.integers(10)):
        exif[ExifTags.Base.Orientation] = orientation
    return exif


def png_text(rng):
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", "editor", zip=bool(rng.integers(2)))
    if rng.integers(2):
        text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    return text


XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
# For each format, its modes and the values of each of its writer's options.
WRITERS = {
    "JPEG": (
        ["RGB", "RGB", "L", "CMYK"],
        {
            "quality": [5, 75, 90],
            "subsampling": [0, 1, 2],
            "progressive": [True],
            "optimize": [True],
            "restart_marker_rows": [1],
            "comment": [b"\xff\xd9 \xff\xc0"],
            "icc_profile": [bytes(700)],
            "exif": exif_of,
            "xmp": [XMP],
        },
    ),
    "PNG": (
        ["RGB", "L", "RGBA", "LA", "P", "1"],
        {"compress_level": [0, 9], "dpi": [(72, 72)], "icc_profile": [b"?"], "exif": exif_of, "pnginfo": png_text},
    ),
    "WEBP": (["RGB", "RGBA", "L"], {"lossless": [True], "quality": [20, 100], "exact": [True], "exif": exif_of}),
    "AVIF": (["RGB", "RGBA", "L"], {"subsampling": ["4:4:4", "4:2:2"], "range": ["limited"], "exif": exif_of}),
    "GIF": (["P", "L", "RGB"], {"interlace": [False], "optimize": [False], "transparency": [3]}),
    "BMP": (["RGB", "L", "P", "1", "RGBA"], {"dpi": [(72, 72)]}),
    "PPM": (["RGB", "L", "1"], {}),
    "TIFF": (["RGB", "L", "P", "1", "RGBA", "CMYK"], {"compression": ["tiff_lzw", "packbits", "tiff_adobe_deflate"]}),
}


def written(format, rng):
    modes, options = WRITERS[format]
    chosen = {
        name: values(rng) if callable(values) else values[rng.integers(len(values))]
        for name, values in options.items()
        if rng.integers(2)
    }
    return encoded(
        scene(rng, modes[rng.integers(len(modes))]), format, **chosen, **({"speed": 10} if format == "AVIF" else {})
    )


def by_pillow(contents, resize=None):
    """The upright pixels in RGB. A JPEG is resized from its draft."""
    with Image.open(io.BytesIO(contents)) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        whole = image.size
        size = resize and (resize[::-1] if is_turned else resize)
        draft = image.draft(None, size) if resize and image.format == "JPEG" else None
        image.info.pop("transparency", None)
        pixels = image.resize(size, box=draft[1]) if draft and image.size != whole and image.mode != "CMYK" else image
        if draft and image.size != whole and image.mode == "CMYK":
            pixels = image.convert("RGB").resize(size, box=draft[1])
        pixels = ImageOps.exif_transpose(pixels).convert("RGB")
        return np.asarray(pixels.resize(resize) if resize else pixels)


def by_us(path, **options):
    source = open_data(path, **options)
    pixels = read_all(source).values.reshape(*source.sample_shape[:2], -1)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


@pytest.mark.parametrize("format", WRITERS)
def test_pixels_are_pillows_over_each_writers_options(tmp_path, format):
    rng = np.random.default_rng(0)
    for number in range(120 if format in ("JPEG", "PNG") else 12):
        contents = written(format, rng)
        path = write(tmp_path, {"a.img": contents}) / "a.img"
        for resize in (None, tuple(map(int, rng.integers(2, 24, 2)))):
            assert_array_equal(by_us(path, resize=resize), by_pillow(contents, resize), f"file {number}, {resize}")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_ordinary_files_are_decoded_without_pillows_plugins(tmp_path, monkeypatch, format):
    rng = np.random.default_rng(1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    settings = {"exif": exif} if format == "JPEG" else {"dpi": (72, 72)}
    files = {f"{n}.img": encoded(scene(rng, mode, (64, 48)), format, **settings) for n, mode in enumerate(["RGB", "L"])}
    expected = {resize: [by_pillow(one, resize) for one in files.values()] for resize in (None, (8, 6))}
    monkeypatch.setattr("PIL.ImageFile.ImageFile.__init__", None)
    for resize, images in expected.items():
        assert_holds(open_data(write(tmp_path, files), resize=resize), images)


@pytest.mark.parametrize(("format", "settings"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})], ids=str)
@pytest.mark.parametrize("resize", [None, (8, 8)])
def test_damaged_files_fare_the_same_with_either_decoder(tmp_path, monkeypatch, capfd, format, settings, resize):
    rng = np.random.default_rng(2)
    whole = encoded(scene(rng, size=(40, 32)), format, **settings)
    files = {"0.img": whole}
    for number in range(1, 400):
        start = int(rng.integers(32, len(whole)))
        stop = start + int(rng.choice([1, 9, len(whole)]))
        files[f"{number}.img"] = whole[:start] + rng.bytes(int(rng.choice([0, 1, 9]))) + whole[stop:]
    if format == "PNG":  # as from a faulty writer, whose checksums fit its damaged pixels
        start, stop = whole.index(b"IDAT"), whole.index(b"IEND") - 8
        for number in range(400, 500):
            pixels = bytearray(whole[start:stop])
            pixels[rng.integers(4, len(pixels))] ^= 4
            files[f"{number}.img"] = whole[:start] + pixels + zlib.crc32(pixels).to_bytes(4) + whole[stop + 4 :]
    # Damage to the size is another fault, which is not skipped.
    size = whole[whole.index(b"\x08\x00\x20\x00\x28") :][:6] if format == "JPEG" else b""
    write(tmp_path, {name: contents for name, contents in files.items() if size in contents})
    assert sum(plain_picture(one, None) is not None for one in files.values()) > 20
    fast = read_all(open_data(tmp_path, resize=resize, skip_bad=True))
    assert capfd.readouterr().err == ""
    monkeypatch.setattr("gpu_pca.io.images.blocks.plain_picture", lambda *_: None)
    slow = read_all(open_data(tmp_path, resize=resize, skip_bad=True))
    assert len(slow.skipped) > 100
    assert fast.skipped == slow.skipped
    assert_array_equal(fast.values, slow.values)


@needs_public_data
def test_public_files_match_pillow():
    paths = [*(PUBLIC_DATA / "exif").glob("*.jpg"), *(PUBLIC_DATA / "pngsuite").glob("*[0-9][0-9].png")]
    for path in (path for path in paths if not path.stem.endswith("16")):
        for resize in (None, (20, 12)):
            assert_array_equal(by_us(path, resize=resize), by_pillow(path.read_bytes(), resize), path.name)


NAMES = ["a.png", "é/猫 1.png", f"{'deep/' * 25}b.png", f"{'n' * 95}.png"]


@pytest.mark.parametrize(
    ("format", "mode"),
    list(itertools.product([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT], ["w", "w:xz"])),
)
def test_tar_headers_are_read_as_tarfile_writes_them(tmp_path, format, mode):
    images = noise(4, 6, 8, 3)
    write(tmp_path / "set", dict(zip(NAMES, images, strict=True)))
    (tmp_path / "set/link.txt").symlink_to("t" * 90)
    comment = {"comment": "path=other.png"} if format == tarfile.PAX_FORMAT else {}
    with tarfile.open(tmp_path / "a.tar", mode, format=format, pax_headers=comment) as archive:
        for name in ("é", "link.txt", *NAMES):
            archive.add(tmp_path / "set" / name, name, recursive=False)
    assert assert_holds(open_data(tmp_path / "a.tar"), images).labels["file"] == NAMES


@pytest.mark.skipif(
    b"GNU" not in subprocess.run([shutil.which("tar") or "true", "--version"], capture_output=True).stdout,
    reason="needs GNU tar",
)
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_tar_headers_are_read_as_gnu_tar_writes_them(tmp_path, format):
    images = noise(4, 6, 8, 3)
    folder = write(tmp_path / "set", dict(zip(NAMES, images, strict=True)))
    with open(folder / "holes.bin", "wb") as file:
        for place in range(40):
            file.seek(place << 16)
            file.write(b"data")
    command = ["tar", "-cSf", tmp_path / "a.tar", f"--format={format}", "-C", folder, "holes.bin", *NAMES]
    subprocess.run(command, check=True)
    assert assert_holds(open_data(tmp_path / "a.tar"), images).labels["file"] == NAMES
    whole = bytearray((tmp_path / "a.tar").read_bytes())
    whole[whole.index(b"a.png\0")] ^= 1
    (tmp_path / "a.tar").write_bytes(whole)
    with pytest.raises(InputError, match="breaks off"):
        open_data(tmp_path / "a.tar")
