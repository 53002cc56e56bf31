"""Files from each format's own writer, over that writer's options, read as the format's own reader reads them."""

import io
import itertools
import shutil
import subprocess
import tarfile
import warnings
import zlib

import av
import numpy as np
import pytest
import tifffile
from format_checks import PUBLIC_DATA, assert_holds, encoded, needs_public_data, noise, read_all, write
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from gpu_pca import PCA, InputError, open_data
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


MOVING = np.stack([np.roll(noise(12, 16, 3).repeat(4, 0).repeat(4, 1), step, 1) for step in range(24)])


def write_video(path, codec="libx264", pixels="yuv420p", options=None, prepare=lambda stream: None):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, options or {})
        stream.width, stream.height, stream.pix_fmt = 64, 48, pixels
        prepare(stream)
        for frame in MOVING:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    return path


def by_pyav(path):
    with av.open(path) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "options"),
    [
        ("a.mp4", "libx264", "yuv420p", {"x264-params": "open-gop=1:keyint=7:bframes=5:b-adapt=0"}),
        ("a.mov", "libx264", "yuv444p", {"x264-params": "slices=3:b-pyramid=strict"}),
        ("a.mkv", "libx264", "yuv420p10le", {"x264-params": "intra-refresh=1:keyint=5"}),
        ("a.mkv", "libx264", "yuv420p", {"x264-params": "interlaced=1"}),
        ("a.avi", "libx264", "yuv420p", {}),
        ("a.avi", "mpeg4", "yuv420p", {"bf": "2"}),
        ("a.avi", "mjpeg", "yuvj422p", {}),
        ("a.mp4", "libx265", "yuv420p", {"x265-params": "keyint=7:log-level=none", "preset": "ultrafast"}),
        ("a.webm", "libvpx", "yuv420p", {"auto-alt-ref": "1"}),
        ("a.webm", "libvpx-vp9", "yuv420p", {"deadline": "realtime"}),
        ("a.mov", "prores", "yuv422p10le", {}),
    ],
    ids=str,
)
def test_frames_are_pyavs_over_each_writers_options(tmp_path, name, codec, pixels, options):
    path = write_video(tmp_path / name, codec, pixels, options)
    assert len(assert_holds(open_data(path), by_pyav(path)).values) == len(MOVING)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_clip_that_was_cut_at_an_open_gop_is_read(tmp_path, suffix):
    settings = {"x264-params": "open-gop=1:keyint=10:min-keyint=10:bframes=3:b-adapt=0:scenecut=0"}
    whole, clip = write_video(tmp_path / f"a.{suffix}", options=settings), tmp_path / f"b.{suffix}"
    with av.open(whole) as source, av.open(clip, "w") as file:
        stream, keys = file.add_stream_from_template(source.streams.video[0]), 0
        for packet in source.demux(video=0):
            if (keys := keys + packet.is_keyframe) > 1 and packet.size:
                packet.stream = stream
                file.mux(packet)
    assert_holds(open_data(clip), by_pyav(whole)[10:])


def test_damage_never_drops_a_frame_unnoticed(tmp_path):
    whole = write_video(path := tmp_path / "a.mp4").read_bytes()
    with av.open(path) as file:
        starts = [packet.pos for packet in file.demux(video=0) if packet.size]
    for start in starts[1::3]:
        path.write_bytes(whole[: start + 4] + bytes(3) + whole[start + 7 :])
        with pytest.raises(InputError, match="cannot be read"):
            read_all(open_data(path))


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write one")
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_mirrored_as_it_is_shown(tmp_path, turns, mirrored):
    path = write_video(tmp_path / "a.mp4", prepare=lambda stream: stream.set_display_rotation(90 * turns, mirrored))
    shown = np.rot90(by_pyav(path), turns, (1, 2))
    assert_holds(open_data(path), shown[:, :, ::-1] if mirrored else shown)


def test_hd_colours_are_those_that_the_video_states(tmp_path, monkeypatch):
    luma, blue, red = 120, 90, 170
    with av.open(path := tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 10, {"qp": "0", "x264-params": "colormatrix=bt709"})
        stream.width, stream.height, stream.pix_fmt = 16, 16, "yuv444p"
        planes = np.broadcast_to(np.uint8([luma, blue, red])[:, None, None], (3, 16, 16))
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes.copy(), "yuv444p")))
        file.mux(stream.encode())
    y, u, v = (luma - 16) / 219, (blue - 128) / 224, (red - 128) / 224
    expected = 255 * np.array([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u])  # ITU-R BT.709
    assert_allclose(read_all(open_data(path)).values[0, :3], expected, atol=1.5)
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(InputError, match="needs PyAV 17"):
        open_data(path, skip_bad=True)


@pytest.mark.parametrize("thumbnail", [False, True])
@pytest.mark.parametrize("stacks", [1, 2])
@pytest.mark.parametrize(
    "settings", [{}, {"truncate": True}, {"tile": (16, 16)}, {"compression": "zstd"}, {"metadata": None}], ids=str
)
def test_stacks_hold_every_frame_that_was_written(tmp_path, thumbnail, stacks, settings):
    frames = noise(stacks, 7, 6, 8, dtype=np.uint16)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        if thumbnail:
            file.write(frames[0, 0, :3, :4], subfiletype=1)
        for stack in frames:
            file.write(stack, photometric="minisblack", **settings)
    assert_holds(open_data(tmp_path / "a.tif"), frames.reshape(-1, 6, 8))


def write_scenes(folder, scenes, no_data):
    for number, scene in enumerate(scenes):
        layout = {"photometric": "minisblack", "planarconfig": "contig", "extratags": [(42113, "s", 0, no_data, True)]}
        tifffile.imwrite(folder / f"{number}.tif", scene, **layout)
    return folder


@pytest.mark.parametrize(("dtype", "no_data"), [("u1", "0"), ("i2", "-9999"), ("f4", "-9999")])
def test_pixels_without_data_are_gaps(tmp_path, dtype, no_data):
    scenes = (noise(9, 6, 8, 4) // 2 + 1).astype(dtype)
    scenes[1, 0, :2] = scenes[4, 3, 5, 2] = int(no_data)
    write_scenes(tmp_path, scenes, no_data)
    gappy = np.where(scenes == int(no_data), np.nan, scenes.astype(float))
    rows, pixels = gappy.reshape(9, -1), gappy.reshape(-1, 4)
    with pytest.raises(InputError, match=r"1\.tif .* no-data value.*missing"):
        PCA(2).fit(tmp_path)
    cases = [
        ("drop-columns", tmp_path, rows[:, ~np.isnan(rows).any(axis=0)]),
        ("mean", open_data(tmp_path), np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows)),
        ("drop-rows", open_data(tmp_path, feature_axis=-1), pixels[~np.isnan(pixels).any(axis=1)]),
    ]
    for missing, data, expected in cases:
        with warnings.catch_warnings(action="ignore"):
            pca = PCA(2, missing=missing)
            assert_allclose(pca.fit_transform(data), pca.transform(tmp_path), atol=1e-3)
        assert_allclose(pca.explained_variance_, svd_pca(expected).variances[:2], rtol=1e-5)
