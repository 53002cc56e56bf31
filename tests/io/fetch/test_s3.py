"""Inputs, outputs and models in S3, on a moto server that these tests start on loopback."""

import io
import json
import pickle
import re
import secrets
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import assert_matches, planted, planted_bytes, run_cli, svd_pca
from PIL import Image
from store_server import confine_s3, serving

from gpu_pca import PCA, InputError, load, merge, open_data
from gpu_pca.cli import main
from gpu_pca.io.fetch import stores

pytestmark = pytest.mark.slow
X = planted(6000, 12, 1 / np.arange(1, 13))


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self):
        import boto3

        self.client, self.name = boto3.Session().client("s3"), f"bucket-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=self.name)

    def __str__(self):
        return f"s3://{self.name}"

    def put(self, key, write):
        write(data := io.BytesIO())
        self.client.put_object(Bucket=self.name, Key=key, Body=data.getvalue())

    def get(self, key):
        return io.BytesIO(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())

    def keys_under(self, prefix):
        return [one["Key"] for one in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])]

    def signed(self, method, key):
        return self.client.generate_presigned_url(method, {"Bucket": self.name, "Key": key})


@pytest.fixture
def bucket(endpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    confine_s3(monkeypatch, endpoint)
    bucket = Bucket()
    for number, part in zip((2, 10), np.split(X, 2), strict=True):
        bucket.put(f"in/part-{number}.npy", lambda file, part=part: np.save(file, part))
    return bucket


def invoke(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_prefixes_globs_and_lists_are_read_in_natural_order(bucket):
    bucket.put("in/", lambda file: None)  # a folder, as a web console makes it
    bucket.put("in/_SUCCESS", lambda file: None)
    bucket.put("inner/part-3.npy", lambda file: np.save(file, X))
    for data in ("in", "in/", "in/part-*.npy", "i?/*.npy", ["in/part-2.npy", "in/part-10.npy"]):
        urls = [f"{bucket}/{key}" for key in np.atleast_1d(data)]
        np.testing.assert_allclose(PCA(3).fit_transform(urls), svd_pca(X, 3).scores, atol=1e-8)


def test_outputs_and_models_stay_in_the_store(bucket):
    out = f"{bucket}/out"
    invoke(f"fit {bucket}/in/part-2.npy -k 3 --keep-sums -o {out}/a.npz")
    PCA(3, keep_sums=True).fit(f"{bucket}/in/part-10.npy").save(f"{out}/b.npz")
    invoke(f"merge {out}/a.npz {out}/b.npz -o {out}/merged.npz")
    invoke(f"fit {bucket}/in/part-10.npy --update {out}/a.npz -o {out}/updated.npz --report {out}/page.html")
    invoke(f"transform {out}/merged.npz {bucket}/in -o {out}/z.parquet")
    for pca in (load(f"{out}/merged.npz"), load(f"{out}/updated.npz"), merge([f"{out}/a.npz", f"{out}/b.npz"])):
        assert_matches(pca, X, rtol=1e-11)
    scores = pd.read_parquet(bucket.get("out/z.parquet"))[["PC1", "PC2", "PC3"]]
    np.testing.assert_allclose(scores, svd_pca(X, 3).scores, atol=1e-8)
    names = ["a.npz", "b.npz", "merged.npz", "page.html", "updated.npz", "z.parquet"]
    assert bucket.keys_under("out") == [f"out/{name}" for name in names]
    assert not any(b"DUMMY" in bucket.get(f"out/{name}").read().replace(b"\0", b"") for name in names)


def test_a_folder_of_scores_in_a_bucket_is_kept_up_to_date(bucket):
    PCA(3).fit(X).save("m.npz")
    line = f"transform m.npz {bucket}/in -o {bucket}/out/"
    assert "2 of 2 files are to be" in invoke(line).stderr and "0 of 2 files are to be" in invoke(line).stderr
    bucket.put("in/part-2.npy", lambda file: np.save(file, X[:50]))
    assert "1 of 2 files are to be" in invoke(line).stderr and len(bucket.keys_under("out/")) == 4
    scores = [np.load(bucket.get(f"out/part-{number}.npy")) for number in (2, 10)]
    np.testing.assert_allclose(np.vstack(scores), svd_pca(X, 3).scores[np.r_[:50, 3000:6000]], atol=1e-8)


def test_a_folder_of_images_comes_and_goes(bucket):
    pixels = planted_bytes(4, 6 * 6 * 3).reshape(4, 6, 6, 3)
    for number, image in enumerate(pixels):
        bucket.put(f"photos/{number}.png", lambda file, image=image: Image.fromarray(image).save(file, "PNG"))
    assert_matches(pca := PCA(3).fit(f"{bucket}/photos"), pixels)
    pca.save("m.npz")
    invoke(f"reconstruct m.npz {bucket}/photos -o {bucket}/restored")
    np.testing.assert_array_equal([Image.open(bucket.get(key)) for key in bucket.keys_under("restored/")], pixels)
    assert "exists already" in invoke(f"reconstruct m.npz {bucket}/photos -o {bucket}/restored", 2).stderr


def test_a_zarr_store_is_read_in_place(bucket):
    import zarr

    zarr.open_group("x.zarr", mode="w").create_array("rows", shape=X.shape, chunks=(2000, 12), dtype="f8")[:] = X
    for path in filter(Path.is_file, Path("x.zarr").rglob("*")):
        bucket.client.upload_file(path, bucket.name, path.as_posix())
    for url in (f"{bucket}/x.zarr", f"{bucket}/x.zarr/rows/"):
        assert_matches(PCA(3, checkpoint="saved").fit(url), X)
    source = pickle.loads(pickle.dumps(open_data(f"{bucket}/x.zarr").source))  # as for a worker
    np.testing.assert_array_equal(next(source.blocks(2000)).read().values, X[:2000])
    before = source.fingerprint()
    bucket.client.delete_object(Bucket=bucket.name, Key="x.zarr/rows/c/2/0")
    changed = open_data(f"{bucket}/x.zarr")
    assert "1 of" in changed.notes[0] and changed.fingerprint() != before


def test_signed_urls_read_and_write_and_are_not_kept(bucket):
    source, target = bucket.signed("get_object", "in/part-2.npy"), bucket.signed("put_object", "m.npz")
    printed = invoke(f"fit {source} -k 3 -o {target} --json").output
    assert_matches(load(bucket.signed("get_object", "m.npz")), X[:3000])
    for text in (printed, str(np.load(bucket.get("m.npz"))["meta"])):
        assert "in/part-2.npy" in text and "DUMMY" not in text and "Signature" not in text


def test_workers_read_the_store(bucket, tmp_path):
    result = run_cli("fit", f"{bucket}/in", "-k", 3, "--workers", 2, "--device", "cpu", "-o", tmp_path / "m.npz")
    assert result.returncode == 0, result.stderr
    assert_matches(load("m.npz"), X)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit {0}/absent", "absent does not exist"),
        ("fit {0}/in/*.csv", "No file matches"),
        ("fit {0}-absent/x.npy", "does not exist"),
        ("show {0}/absent.npz", "no model file"),
        ("fit {0}/in -o {0}-absent/m.npz", "its bucket or folder does not exist"),
        ("fit {0}/in -o {0}/in/part-2.npy", "is an input"),
        ("fit {0}/in -o {0}/in", "is a folder"),
        ("fit {0}/in --checkpoint {0}/saved", "Name a folder on a disk"),
    ],
)
def test_a_wrong_url_is_refused_before_the_fit(bucket, line, message):
    result = invoke(line.format(bucket), status=2)
    assert message in result.stderr and "Plan:" not in result.stderr


def deny(bucket, action):
    rule = {"Effect": "Deny", "Principal": "*", "Action": f"s3:{action}", "Resource": f"arn:aws:s3:::{bucket.name}/*"}
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )


@pytest.mark.parametrize(("action", "verb"), [("GetObject", "read"), ("PutObject", "written")])
def test_a_denied_request_names_the_credentials_before_the_fit(bucket, action, verb):
    deny(bucket, action)
    result = invoke(f"fit {bucket}/in -o {bucket}/m.npz", status=2)
    assert re.search(f"cannot be {verb}: access is denied.*AWS_PROFILE", result.stderr) and "Plan:" not in result.stderr


def test_without_credentials_a_public_bucket_opens_as_the_message_says(bucket, monkeypatch):
    bucket.client.put_object_acl(Bucket=bucket.name, Key="in/part-2.npy", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "set FSSPEC_S3_ANON=true" in invoke(f"fit {bucket}/in/part-2.npy", status=2).stderr
    monkeypatch.setenv("FSSPEC_S3_ANON", "true")
    assert (result := run_cli("fit", f"{bucket}/in/part-2.npy")).returncode == 0, result.stderr


def test_a_faulty_s3_server_gives_the_right_answer_or_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "PAUSE_SECONDS", (0, 0, 0))
    (tmp_path / "bucket").mkdir()
    np.save(tmp_path / "bucket" / "x.npy", X)
    with serving(tmp_path) as server:
        confine_s3(monkeypatch, server.url)
        server.cuts = 3
        assert_matches(PCA(3).fit("s3://bucket/x.npy"), X)
        assert server.cuts == 0
        server.honours_ranges = False
        with pytest.raises(InputError, match="ignores requests for a range"):
            PCA(3).fit("s3://bucket/x.npy")


def test_an_s3_server_that_ignores_ranges_is_named(bucket, monkeypatch):
    from moto.server import DomainDispatcherApplication as Moto

    answer = Moto.__call__

    def without_range(application, request, respond):
        return answer(application, {name: value for name, value in request.items() if name != "HTTP_RANGE"}, respond)

    monkeypatch.setattr(Moto, "__call__", without_range)
    with pytest.raises(InputError, match="ignores requests for a range"):
        PCA(3).fit(f"{bucket}/in")


def test_an_object_that_is_replaced_during_a_fit_is_refused(bucket):
    data = open_data(f"{bucket}/in")
    bucket.put("in/part-10.npy", lambda file: np.save(file, X[:3000]))
    with pytest.raises(InputError, match="has changed since it was opened"):
        PCA(3).fit(data)
