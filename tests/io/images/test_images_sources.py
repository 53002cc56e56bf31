"""HEIC, AVIF, spectral TIFF, videos, Parquet columns of images, and the members of WebDataset samples."""

import io
import struct

import av
import numpy as np
import pillow_heif
import pyarrow as pa
import pytest
import tifffile
from click.testing import CliRunner
from format_checks import assert_holds, encoded, noise, pack, read_all, write
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca
from PIL import ExifTags, Image
from pyarrow import parquet

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main
from gpu_pca.io.images import formats

PHOTOS = noise(6, 16, 24, 3)
# Lossy codecs keep a smooth picture to within a few levels.
RAMP = np.dstack(np.broadcast_arrays(np.arange(64) * 4, np.arange(48)[:, None] * 5, 90)).astype(np.uint8)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output


def phone_photo(format, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if format == "avif":
        return encoded(RAMP, "AVIF", exif=exif, quality=100, speed=10)
    pillow_heif.from_pillow(Image.fromarray(RAMP)).save(file := io.BytesIO(), exif=exif.tobytes(), quality=100)
    return file.getvalue()


@pytest.mark.parametrize("format", ["heic", "avif"])
def test_heic_and_avif_are_read_upright_and_refused_if_cut(tmp_path, format):
    whole = phone_photo(format, orientation=6)
    write(tmp_path, {f"a.{format.upper()}": whole, "misnamed.jpg": whole})
    data = open_data(tmp_path)
    assert data.sample_shape == (64, 48, 3)
    assert abs(read_all(data).values - np.rot90(RAMP, -1).ravel().astype(float)).mean() < 2
    for length in (40, len(whole) - 30):
        write(tmp_path, {f"b.{format}": whole[:length]})
        with pytest.raises(InputError, match=f"b.{format} .* cannot be read"):
            read_all(open_data(tmp_path))
        assert list(read_all(open_data(tmp_path, skip_bad=True)).skipped) == [f"b.{format}"]


def write_bands(path, cube, planes=False, **settings):
    layout = {"planarconfig": "separate" if planes else "contig", "photometric": "minisblack", **settings}
    tifffile.imwrite(path, np.moveaxis(cube, 2, 0) if planes else cube, **layout)
    return path


@pytest.mark.parametrize(
    ("bands", "dtype", "planes"), [(2, "u1", False), (3, "u2", True), (4, "u1", True), (13, "f4", False)]
)
def test_spectral_bands_are_channels(tmp_path, bands, dtype, planes):
    cubes = noise(3, 6, 8, bands, dtype=dtype)
    for number, cube in enumerate(cubes):
        write_bands(tmp_path / f"{number}.tif", cube, planes)
    assert_holds(open_data(tmp_path), cubes)
    assert_array_equal(read_all(open_data(tmp_path, feature_axis=-1), 50).values, cubes.reshape(-1, bands))
    assert read_all(open_data(tmp_path, resize=(4, 3))).values.shape == (3, 12 * bands)


@pytest.mark.parametrize("rows", [["-k", 2], ["--feature-axis", -1]])
def test_spectral_images_are_rebuilt_with_their_bands(tmp_path, rows):
    cubes = noise(3, 6, 8, 5)
    (tmp_path / "in").mkdir()
    for number, cube in enumerate(cubes):
        write_bands(tmp_path / f"in/{number}.tif", cube)
    run("fit", tmp_path / "in", *rows, "-o", tmp_path / "m.npz")
    run("reconstruct", tmp_path / "m.npz", tmp_path / "in", "-o", tmp_path / "out")
    assert_holds(open_data(tmp_path / "out"), cubes)
    with pytest.raises(InputError, match=r"has 4 band\(s\), but the model was fitted on 5"):
        load(tmp_path / "m.npz").transform(write_bands(tmp_path / "other.tif", cubes[0, :, :, :4]))


def test_bands_are_told_from_alpha(tmp_path):
    cube, path = noise(6, 8, 5), tmp_path / "a.tif"
    assert_holds(open_data(write_bands(path, cube, extrasamples=[0, 2, 0, 0])), cube[None, :, :, [0, 1, 3, 4]])
    with pytest.raises(InputError, match="Leave out --gray"):
        open_data(path, gray=True)
    near_infrared = {"photometric": "rgb", "extrasamples": [0]}
    assert_holds(open_data(write_bands(path, cube[:, :, :4], **near_infrared)), cube[None, :, :, :3])
    pca = PCA(1).fit([path, write(tmp_path, {"b.png": noise(6, 8, 3, seed=1)}) / "b.png"])
    geo_keys = [(34735, "H", 4, (1, 1, 0, 0))]
    assert_holds(
        open_data(write_bands(path, cube[:, :, :4], **near_infrared, extratags=geo_keys)), cube[None, :, :, :4]
    )
    with pytest.warns(UserWarning, match="other than red, green and blue are left out"):
        assert_allclose(pca.transform(path), pca.transform(cube[None, :, :, :3]))


def test_too_many_values_are_refused_from_the_header(tmp_path):
    with tifffile.TiffFile(write_bands(tmp_path / "a.tif", noise(6, 8, 200), metadata=None), mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(15000)
    with pytest.raises(InputError, match="the limit is 2,000,000,000 values"):
        open_data(tmp_path / "a.tif")


def write_video(path, frames, codec="libx264rgb", pixels="rgb24", **container):
    with av.open(path, "w", options=container) as file:
        stream = file.add_stream(codec, 10, {"qp": "0"} if "264" in codec else {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24" if frame.ndim == 3 else pixels)))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi"])
def test_each_frame_is_a_row_and_a_cut_video_is_refused(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", PHOTOS, **({"movflags": "faststart"} if suffix == ".mp4" else {}))
    assert assert_holds(open_data(path), PHOTOS).labels["file"][5] == f"a{suffix}#6"
    (tmp_path / f"b{suffix}").write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=f"b{suffix} from frame 1 .* cut short"):
        open_data(tmp_path)
    assert list(assert_holds(open_data(tmp_path, skip_bad=True), PHOTOS).skipped) == [f"b{suffix} from frame 1"]


def test_frames_are_images_like_any_other(tmp_path):
    path = write_video(tmp_path / "a.mp4", PHOTOS)
    assert_allclose(PCA(2).fit(path).explained_variance_, svd_pca(PHOTOS.reshape(6, -1)).variances[:2], rtol=1e-5)
    assert_array_equal(read_all(open_data(path, feature_axis=-1), 500).values, PHOTOS.reshape(-1, 3))
    write(tmp_path / "stills", {f"{number}.png": photo for number, photo in enumerate(PHOTOS)})
    options = {"resize": (8, 6), "gray": True}
    assert_holds(
        open_data(path, **options), read_all(open_data(tmp_path / "stills", **options)).values.reshape(6, 6, 8)
    )
    assert open_data(path, *(tmp_path / "stills").iterdir()).n_rows == 6
    deep = noise(3, 16, 24, dtype=np.uint16)
    assert_holds(open_data(write_video(tmp_path / "deep.mkv", deep, "ffv1", "gray16le")), deep)


def test_a_phone_video_is_turned_upright(tmp_path):
    whole = write_video(tmp_path / "a.mp4", PHOTOS).read_bytes()
    matrix = whole.index(b"tkhd") + 44
    clockwise = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    (tmp_path / "a.mp4").write_bytes(whole[:matrix] + clockwise + whole[matrix + 36 :])
    assert_holds(open_data(tmp_path / "a.mp4"), np.rot90(PHOTOS, -1, (1, 2)))


def test_faulty_videos_are_refused(tmp_path, monkeypatch):
    whole = write_video(path := tmp_path / "a.mp4", PHOTOS).read_bytes()
    path.write_bytes(whole[:6000] + bytes(300) + whole[6300:])
    with pytest.raises(InputError, match=r"a\.mp4 from frame \d .* cannot be read"):
        read_all(open_data(path))
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="it is not MP4"):
        open_data(path)
    path.write_bytes(whole)
    monkeypatch.setattr(formats, "MAX_PIXELS", 300)
    with pytest.raises(InputError, match="24×16 pixels, and the limit is 300"):
        open_data(path)


def cells(images, named=True):
    return [{"bytes": encoded(one), "path": f"{number}.png" if named else None} for number, one in enumerate(images)]


def write_table(path, **columns):
    parquet.write_table(pa.table(columns), path, row_group_size=2)
    return path


def test_a_hugging_face_data_set(tmp_path):
    for part in (0, 1):
        images = cells(PHOTOS[3 * part :][:3], named=not part)
        write_table(tmp_path / f"train-{part}.parquet", image=images, label=pa.array([7, 8, 9], pa.int16()))
    names = assert_holds(open_data(tmp_path), PHOTOS).labels["file"]
    assert names[2:4] == ["train-0.parquet/2.png", "train-1.parquet#1"]
    pca = PCA(2).fit(open_data(tmp_path, resize=(8, 6)))
    pca.transform(tmp_path, out=tmp_path / "scores.parquet")
    assert parquet.read_table(tmp_path / "scores.parquet")["label"].equals(pa.chunked_array([[7, 8, 9] * 2], "int16"))


def test_the_column_of_images_is_chosen(tmp_path):
    path, masks = tmp_path / "a.parquet", [encoded(photo[:, :, 0]) for photo in PHOTOS]
    with pytest.raises(InputError, match=r"images in 'image', 'mask'\. Choose"):
        open_data(write_table(path, image=cells(PHOTOS), mask=masks))
    assert_holds(open_data(path, exclude=["mask"]), PHOTOS)
    assert_holds(open_data(path, columns=["mask"]), PHOTOS[..., 0])
    write_table(path, image=cells(PHOTOS), embedding=np.eye(6).tolist())
    assert_holds(open_data(path), np.eye(6))
    assert_holds(open_data(path, columns=["image"]), PHOTOS)
    with pytest.raises(InputError, match=r"--gray .* is for images"):
        open_data(path, columns=["embedding"], gray=True)


def test_faulty_tables_of_images(tmp_path, monkeypatch):
    images = [*cells(PHOTOS), None, {"bytes": encoded(PHOTOS[0])[:-99], "path": "cut.png"}]
    with pytest.raises(InputError, match=r"a\.parquet#7 .* it is empty"):
        open_data(path := write_table(tmp_path / "a.parquet", image=images))
    assert list(assert_holds(open_data(path, skip_bad=True), PHOTOS).skipped) == ["a.parquet#7", "cut.png"]
    monkeypatch.setattr(formats, "MAX_MEMBER_BYTES", 100)
    with pytest.raises(InputError, match=r"a cell of 'image' holds .* the limit"):
        open_data(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="cut short"):
        open_data(path)


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_masks_do_not_become_rows(tmp_path, name):
    masks = noise(6, 16, 24, 3, seed=1)
    members = {"png": map(encoded, PHOTOS), "mask.png": map(encoded, masks), "json": iter([b"{}"] * 6)}
    shard = pack(tmp_path / name, {f"{key:03}.{kind}": next(one) for key in range(6) for kind, one in members.items()})
    with pytest.raises(InputError, match=r"several images: mask\.png, png\. .* --dataset png"):
        open_data(shard)
    assert_holds(open_data(shard, dataset="jpg,png"), PHOTOS)
    assert_holds(open_data(shard, dataset="mask.png"), masks)
    assert open_data(shard, dataset="*").n_rows == 12
    assert len(PCA(2).fit(open_data(shard, dataset="png")).transform(shard)) == 6
    with pytest.raises(InputError, match=r"has the image jpg\. Their members are: png, mask\.png, json"):
        open_data(shard, dataset="jpg")


def test_numbers_after_a_dot_are_not_members(tmp_path):
    files = {f"{kind}.{number}.png": encoded(PHOTOS[number]) for kind in ("cat", "dog") for number in range(3)}
    assert open_data(pack(tmp_path / "a.tar", files)).n_rows == 6
