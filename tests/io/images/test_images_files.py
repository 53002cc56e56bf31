"""Folders and archives of images: their order, their names, and what happens to bad ones."""

import os
import pickle
import shlex
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from format_checks import assert_holds, deep_png, encoded, noise, pack, read_all, write
from PIL import Image

from gpu_pca import InputError, load, open_data
from gpu_pca.cli import main
from gpu_pca.io.images import formats
from gpu_pca.io.source import with_origins

NAMES = ["cats/img_2.png", "cats/IMG_10.PNG", "cats-2/é 1.png", "dogs/1.png", "猫/1.png"]
IMAGES = noise(5, 6, 8, 3)
FILES = {name: encoded(image) for name, image in zip(NAMES, IMAGES, strict=True)}
LITTER = {
    name: encoded(noise(2, 2))
    for name in (".hidden.png", "cats/._img_2.png", "__MACOSX/cats/a.png", "dogs/Thumbs.db", ".git/a.png")
}
CAPTIONS = {f"dogs/{n}.txt": b"a dog" for n in range(12)} | {
    "dogs/1.json": b"{}",
    "labels.csv": b"a,b\n1,2\n",
}
ARCHIVES = ["zip", "stored.zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tgz"]


def kept_as(kind, tmp_path, files):
    return write(tmp_path / "set", files) if kind == "folder" else pack(tmp_path / f"set.{kind}", files)


@pytest.mark.parametrize("kind", ["folder", *ARCHIVES])
def test_order_names_and_what_is_passed_over(tmp_path, kind):
    source = open_data(kept_as(kind, tmp_path, LITTER | FILES | CAPTIONS))
    labels = assert_holds(source, IMAGES, max_rows=2).labels
    assert labels == {"file": NAMES, "folder": ["cats", "cats", "cats-2", "dogs", "猫"]}
    assert source.n_rows == 5
    [note] = source.notes
    assert "passed over 14 files (12 .txt, 1 .json, 1 .csv)" in note


def test_several_inputs_keep_their_order_and_repeats(tmp_path):
    write(tmp_path, FILES)
    source = open_data(tmp_path / "dogs", [tmp_path / "cats", str(tmp_path / "dogs/1.png")])
    labels = assert_holds(source, IMAGES[[3, 0, 1, 3]]).labels
    assert labels["file"] == [NAMES[3], NAMES[0], NAMES[1], NAMES[3]]
    assert read_all(open_data(tmp_path / "cats")).labels == {"file": ["img_2.png", "IMG_10.PNG"]}


def test_globs(tmp_path):
    write(tmp_path, FILES | LITTER | CAPTIONS)
    assert assert_holds(open_data(f"{tmp_path}/c*"), IMAGES[:3]).labels["file"] == NAMES[:3]
    assert_holds(open_data(f"{tmp_path}/**"), IMAGES)
    assert_holds(open_data(f"{tmp_path}/**/1.png"), IMAGES[3:])


def test_a_glob_that_the_shell_expanded_reads_like_the_folder(tmp_path):
    write(tmp_path, {"1.png": IMAGES[0], "1.txt": b"a cat", "2.png": IMAGES[1], "LICENSE": b"MIT"})
    source = open_data(*sorted(tmp_path.iterdir()))
    assert_holds(source, IMAGES[:2])
    assert "LICENSE" in source.notes[0]


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {"elsewhere/1.png": IMAGES[0], "set/z.png": IMAGES[1]})
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert_holds(open_data(tmp_path / "set"), IMAGES[:2])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_gets_a_printable_label(tmp_path):
    write(tmp_path, {os.fsdecode(b"caf\xe9.png"): IMAGES[0]})
    assert read_all(open_data(tmp_path)).labels["file"] == ["caf\\xe9.png"]


def test_zip_names_in_unmarked_utf8(tmp_path):
    path = pack(tmp_path / "a.zip", {"XXX.png": FILES[NAMES[0]]})
    path.write_bytes(path.read_bytes().replace(b"XXX", "猫".encode()))
    assert read_all(open_data(path)).labels["file"] == ["猫.png"]


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_archives_are_not_unpacked(tmp_path, monkeypatch, kind):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    path = pack(tmp_path / f"a.{kind}", {"../outside.png": FILES[NAMES[0]], "no-suffix": FILES[NAMES[1]]})
    assert_holds(open_data(path), IMAGES[:2])
    assert set(tmp_path.rglob("*")) == {path, tmp_path / "here"}


def test_webdataset_shards(tmp_path):
    images = noise(24, 6, 8, 3)
    for shard in range(12):
        members = {}
        for n in (2 * shard, 2 * shard + 1):
            members |= {
                f"{n}.cls": b"1",
                f"{n}.json": b"{}",
                f"{n}.png": encoded(images[n]),
                f"{n}.txt": b"a",
            }
        pack(tmp_path / f"shard-{shard}.tar", members)
        write(tmp_path, {f"shard-{shard}.parquet": b"", f"shard-{shard}_stats.json": b"{}"})
    source = open_data(tmp_path)
    assert source.estimated_rows == 24
    assert assert_holds(source, images).labels["file"][-1] == "shard-11.tar/23.png"


@pytest.mark.parametrize("kind", ["tar", "tar.gz"])
def test_a_long_tar_is_listed_as_it_is_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("gpu_pca.io.images.source.FILES_FOR_COLOUR", 2)
    source = open_data(pack(tmp_path / f"a.{kind}", FILES))
    assert source.n_rows is None
    assert_holds(source, IMAGES)


@pytest.mark.parametrize("kind", ["folder", "zip", "tar", "tar.gz"])
@pytest.mark.parametrize("bad", [b"", b"<html>404</html>", encoded(noise(64, 64, 3), "JPEG")[:-900]], ids=len)
def test_a_damaged_image_is_named_or_skipped(tmp_path, kind, bad):
    path = kept_as(kind, tmp_path, {"a/bad.jpg": bad} | FILES)
    with pytest.raises(InputError, match=r"a/bad\.jpg in .*set.* cannot be read: .*--skip-bad"):
        read_all(open_data(path))
    source = open_data(path, skip_bad=True)
    assert source.n_rows is None
    for max_rows in (1, 4):
        whole = assert_holds(source, IMAGES, max_rows)
        assert (whole.labels["file"], list(whole.skipped)) == (NAMES, ["a/bad.jpg"])
    block, origin = next(with_origins(source.source, 4))
    assert NAMES[0] in origin.place(0, block.read().labels)


def test_a_broken_link_is_reported(tmp_path):
    (write(tmp_path, FILES) / "gone.png").symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match=r"gone\.png .* No such file"):
        open_data(tmp_path)


def test_nothing_readable(tmp_path):
    with pytest.raises(InputError, match="None of the images"):
        open_data(write(tmp_path / "a", {"1.png": b"?"}), skip_bad=True)
    with pytest.raises(InputError, match=r"holds no images.*table\.csv"):
        open_data(pack(tmp_path / "a.zip", {"table.csv": b"1,2"}))


@pytest.mark.parametrize("kind", ARCHIVES)
@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_cut_archive_is_named(tmp_path, kind, skip_bad):
    path = kept_as(kind, tmp_path, {f"{n}.png": encoded(noise(40, 40, seed=n)) for n in range(9)})
    data = path.read_bytes()
    for length in (0, 100, 2560, 2600, 3500, 5120):  # 2560 is between two members of the plain tar
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=rf"set\.{kind}.*cut short"):
            read_all(open_data(path, skip_bad=skip_bad))


def test_a_flipped_bit_in_a_zip_is_caught(tmp_path):
    path = pack(tmp_path / "stored.zip", {"a.bmp": encoded(IMAGES[0], "BMP")})
    data = bytearray(path.read_bytes())
    data[120] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"a\.bmp.*CRC"):
        open_data(path)


def test_a_link_in_a_tar_is_not_dropped_silently(tmp_path):
    path = pack(tmp_path / "a.tar", FILES)
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("same.png")
        link.type, link.linkname = tarfile.LNKTYPE, NAMES[0]
        archive.addfile(link)
    with pytest.raises(InputError, match=r"same\.png .* is a link"):
        open_data(path)


def test_the_limit_on_pixels(tmp_path):
    write(tmp_path, {"huge.png": deep_png(noise(1, 1, 1), claimed_size=(20_000, 12_501))})
    with pytest.raises(InputError, match=r"huge\.png.* 20,000×12,501 pixels, and the limit is 250,000,000"):
        open_data(tmp_path, resize=(8, 8))
    write(tmp_path, {"huge.png": deep_png(noise(1, 1, 1), claimed_size=(20_000, 12_500))})
    assert open_data(tmp_path).sample_shape == (12_500, 20_000)


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_the_limit_on_members(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(formats, "MAX_MEMBER_BYTES", 1 << 20)
    path = kept_as(kind, tmp_path, {"big.png": FILES[NAMES[0]] + bytes(8 << 20)} | FILES)
    with pytest.raises(InputError, match=r"big\.png.*the limit for a member of an archive is 1 MiB"):
        open_data(path)
    tracemalloc.start()
    source = open_data(path, skip_bad=True)
    assert_holds(source, IMAGES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert source.read_overhead < 8 << 20


def test_blocks_are_small_and_work_from_another_folder(tmp_path, monkeypatch):
    write(tmp_path / "set", {f"{n}.png": FILES[NAMES[0]] for n in range(300)})
    monkeypatch.chdir(tmp_path)
    block = pickle.dumps(next(open_data("set").blocks(2)))
    monkeypatch.chdir(tmp_path / "set")
    assert len(block) < 2000
    np.testing.assert_array_equal(pickle.loads(block).read().values[1], IMAGES[0].ravel())


def test_large_photos_come_in_short_blocks(tmp_path):
    photo = encoded(Image.new("RGB", (4000, 3000)), "JPEG")
    source = open_data(write(tmp_path, {f"{n}.jpg": photo for n in range(3)}), resize=(8, 8))
    assert [block.size for block in source.blocks(100)] == [1, 1, 1]


def test_the_fingerprint_follows_each_file(tmp_path):
    before = open_data(write(tmp_path, FILES)).fingerprint()
    assert open_data(tmp_path).fingerprint() == before
    os.utime(tmp_path / NAMES[2], (1, 1))
    assert open_data(tmp_path).fingerprint() != before


@pytest.mark.parametrize("kind", ["folder", "tar"])
@pytest.mark.parametrize("odd", [1, 7], ids=["one that no sample holds", "many"])
def test_the_first_error_names_every_fault_and_one_command_that_works(tmp_path, monkeypatch, kind, odd):
    photo = encoded(noise(16, 16, 3), "JPEG")
    files = {f"{n:03}.jpg": photo for n in range(500)} | {"001.jpg": photo[:-60], "499.jpg": photo[:-99]}
    files |= {f"{492 + n}.jpg": encoded(noise(9, 12, 3), "JPEG") for n in range(odd)}
    (tmp_path / "my photos").mkdir()
    arguments = ["fit", str(kept_as(kind, tmp_path / "my photos", files)), "-k", "1", "-o", str(tmp_path / "m.npz")]
    monkeypatch.setattr(sys, "argv", ["gpu-pca", *arguments])
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert all(text in result.output for text in ("001.jpg", "499.jpg", "492.jpg", "is 12×9"))
    program, *corrected = shlex.split(result.output.splitlines()[-1])
    assert (program, sorted(corrected[6:])) == ("gpu-pca", ["--resize", "--skip-bad", "16x16"])
    assert CliRunner().invoke(main, corrected).exit_code == 0
    assert load(tmp_path / "m.npz").n_samples_ == 498
