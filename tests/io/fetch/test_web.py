"""Inputs on a web server, and servers that misbehave. Every address is one that the test has opened on loopback."""

import io
import sys
import tarfile
import time
import traceback
import zipfile
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import assert_matches, planted, planted_bytes, svd_pca
from PIL import Image
from store_server import serving

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main
from gpu_pca.io.fetch import stores

X = planted(6000, 12, 1 / np.arange(1, 13))
PIXELS = planted_bytes(30, 48 * 48 * 3)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stores, "PAUSE_SECONDS", (0, 0, 0))
    np.save("x.npy", X)
    with serving(tmp_path) as server:
        yield server


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for number, row in enumerate(rows):
            Image.fromarray(row.reshape(48, 48, 3)).save(data := io.BytesIO(), "BMP")
            member = tarfile.TarInfo(f"{number}.bmp")
            member.size = data.tell()
            archive.addfile(member, io.BytesIO(data.getvalue()))


def table(rows):
    return pd.DataFrame(rows).add_prefix("c")


WRITERS = {
    "npy": np.save,
    "npz": np.savez,
    "parquet": lambda path, rows: table(rows).to_parquet(path, row_group_size=2000),
    "csv.gz": lambda path, rows: table(rows).to_csv(
        path, index=False, compression={"method": "gzip", "compresslevel": 1}
    ),
    "tar": write_tar,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_shards_give_the_right_answer_from_any_server(server, tmp_path, suffix):
    rows = PIXELS if suffix == "tar" else X
    (tmp_path / "a set").mkdir()
    for number, part in zip((2, 10), np.split(rows, 2), strict=True):
        WRITERS[suffix](tmp_path / "a set" / f"part {number}.{suffix}", part)
    assert_matches(pca := PCA(3).fit(f"{server.url}/a set/"), rows)
    server.cuts = 2
    np.testing.assert_allclose(pca.transform(f"{server.url}/a%20set/part*"), svd_pca(rows, 3).scores, atol=1e-6)
    server.honours_ranges, server.cuts = False, 2
    assert_matches(PCA(3).fit(f"{server.url}/a set"), rows)
    assert server.cuts == 0


@pytest.mark.parametrize("compresses", [False, True])
def test_every_link_of_an_index_page_counts(server, tmp_path, compresses):
    links = {
        "o'brien.npy": 'href="o&#39;brien.npy"',
        "d'arcy.npy": """class=x HREF="d'arcy.npy\"""",
        "a&b #1.npy": "href='./a&amp;b%20%231.npy'",
        "bare.npy": "href = bare.npy",
        "asked.npy": 'href="asked.npy?download=1#top"',
        "café.npy": 'href="/set/caf%C3%A9.npy"',
    }
    (tmp_path / "set").mkdir()
    for name, part in zip(links, np.split(X, len(links)), strict=True):
        np.save(tmp_path / "set" / name, part)
    others = '<a href="?C=N;O=D">Name</a> <a href="../">Up</a> <a name="top"></a> <!-- <a href="old.npy"> -->'
    (tmp_path / "set/index.html").write_text(others + "".join(f"<a {link}>file</a>" for link in links.values()))
    server.compresses = compresses
    assert_matches(pca := PCA(3).fit(f"{server.url}/set/"), X)
    assert pca.n_samples_ == len(X)


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv.gz"])
def test_a_content_encoding_is_undone_unless_it_is_the_files_own(server, tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"sent.{suffix}", X)
    server.compresses = True
    assert_matches(PCA(3).fit(f"{server.url}/sent.{suffix}"), X)


@pytest.mark.parametrize("name", ["x.npy", "a b.npy"])
def test_a_redirect_is_followed_as_it_is_written(server, name):
    np.save(name, X)
    server.signature = "Credential=key%2F2027%2Fs3%7E%3D"
    server.redirects = {"/moved.npy": f"/{name}?{server.signature}"}
    assert_matches(PCA(3).fit(f"{server.url}/moved.npy"), X)


def test_a_busy_server_is_waited_for_as_long_as_it_asks(server, monkeypatch):
    waits = []
    monkeypatch.setattr(stores, "time", SimpleNamespace(sleep=waits.append, monotonic=lambda: sum(waits)))
    server.busy = [(429, "20")] * 5 + [(503, formatdate(time.time() + 100, usegmt=True))]
    assert_matches(PCA(3).fit(f"{server.url}/x.npy"), X)
    assert waits[:5] == [20] * 5 and 20 < waits[5] <= 100 and len(waits) == 6
    for server.busy in ([(429, "86400")], [(429, "1")] * 100):
        with pytest.raises(InputError, match=r"HTTP 429.*asks for (86,400|1) s.*later"):
            PCA(3).fit(f"{server.url}/x.npy")


def test_a_fault_in_the_middle_of_a_long_stream_is_an_error_and_logs_nothing(server, caplog):
    table(np.tile(X, (4, 1))).to_csv("long.csv", index=False)
    data = open_data(f"{server.url}/long.csv")
    server.cuts = 10**6
    with pytest.raises(InputError, match="in each of 4 tries"):
        PCA(3).fit(data)
    assert not caplog.records


def test_a_file_url_is_a_path(server, tmp_path):
    PCA(3).fit((tmp_path / "x*.npy").as_uri()).save((tmp_path / "a model.npz").as_uri())
    assert_matches(load("a model.npz"), X)


def test_requests_overlap_and_no_byte_comes_twice(server, tmp_path):
    np.save("long.npy", np.tile(X, (40, 1)))
    server.delay = 0.05
    assert PCA(3).fit(f"{server.url}/long.npy").n_samples_ == 40 * len(X)
    assert server.most_waiting >= 3 and server.sent < 1.2 * 40 * X.nbytes


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("cuts", 10**6, "in each of 4 tries. Check the address, the network"),
        ("status", 503, "HTTP 503.*in each of 4 tries"),
        ("status", 403, "access is denied.*may have expired"),
        ("status", 404, "does not exist"),
        ("status", 400, "the server answers HTTP 400"),
    ],
)
@pytest.mark.parametrize("is_open", [False, True])
def test_a_lasting_fault_is_named_without_credentials(server, fault, value, message, is_open):
    url = f"{server.url}/x.npy?Signature=SECRET".replace("//", "//user:SECRET@")
    data = open_data(url) if is_open else url
    setattr(server, fault, value)
    with pytest.raises(InputError, match=rf"{server.url}/x\.npy.*{message}") as caught:
        PCA(3).fit(data)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_an_output_that_cannot_be_uploaded_is_kept(server, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(InputError, match=r"takes PUT requests.*is kept as") as caught:
        PCA(3).fit(X).save(f"{server.url}/m.npz")
    assert_matches(load(str(caught.value).rpartition("kept as ")[2][:-1]), X)


def test_a_file_that_is_replaced_during_a_fit_is_refused(server):
    data = open_data(f"{server.url}/x.npy")
    np.save("x.npy", X[1:])
    with pytest.raises(InputError, match="has changed since it was opened"):
        PCA(3).fit(data)


@pytest.mark.parametrize(
    ("protocol", "module", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("http", "aiohttp", "http")]
)
def test_a_missing_package_is_named(server, monkeypatch, protocol, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    url = f"{server.url}/x.npy".replace("http", protocol, 1) if protocol == "http" else f"{protocol}://bucket/x.npy"
    for use in (PCA(3).fit, load, PCA(3).fit(X).save):
        with pytest.raises(InputError, match=rf"needs {module}.*gpu-pca\[{extra}\]"):
            use(url)


@pytest.mark.slow
def test_credentials_reach_no_output(server, tmp_path):
    table(X[:100]).assign(kind="a").to_csv("x.csv", index=False)
    write_tar("x.tar", PIXELS)
    with tarfile.open("x.tar", "a") as archive:
        archive.add("x.npy", "damaged.png")
    (out := tmp_path / "out").mkdir()
    server.signature, printed = "Signature=SECRET", []

    def invoke(line, status=0):
        signed = [
            f"{server.url}/{word[1:]}?Signature=SECRET".replace("//", "//user:SECRET@") if word[0] == "@" else word
            for word in line.split()
        ]
        result = CliRunner().invoke(main, signed, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        printed.append(result.output)

    for name, flags in [("csv", "--keep-sums"), ("tar", "--skip-bad --report out/page.html")]:
        outputs = f"-o out/{name}.npz --scores out/{name}.csv --diagnostics out/{name}-d.csv"
        invoke(f"fit @x.{name} -k 2 {flags} {outputs} --checkpoint out/{name}.checkpoint --json")
    table(X[100:200]).assign(kind="b").to_csv("y.csv", index=False)
    invoke("fit @y.csv --update @out/csv.npz -o out/updated.npz --json")
    invoke("merge @out/csv.npz -o out/merged.npz --json")
    invoke("reconstruct @out/tar.npz @x.tar -o out/images")
    invoke("fit @x.npy --dry-run")
    for line in ("merge @out/csv.npz @out/csv.npz", "show @x.npy", "show a @x.npy", "fit @x.tar", "fit x.npy -k @x"):
        invoke(line, status=2)

    assert f"{server.url}/x.csv" in load(out / "csv.npz").report_.input
    assert [text for text in printed if "SECRET" in text] == []
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not zipfile.is_zipfile(path) or not any(one.compress_type for one in zipfile.ZipFile(path).infolist())
        content = path.read_bytes().replace(b"\0", b"")  # NumPy stores text in UTF-32
        assert b"SECRET" not in content + bytes(path.relative_to(out)), path


@pytest.mark.parametrize("url", ["s3://KEY:SEC/RET@bucket/x.npy", "s3://bucket/x.npy?X-Amz-Signature=SEC/RET"])
def test_credentials_in_a_bucket_url_are_refused_and_not_repeated(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)  # so that no request can be made
    with pytest.raises(InputError, match="cannot hold credentials") as caught:
        PCA(3).fit(url)
    assert "RET" not in str(caught.value)
