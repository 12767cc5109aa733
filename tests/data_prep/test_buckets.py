"""`shard` with its sources and its set on a real S3 server."""

import json
import re
import unicodedata
from contextlib import suppress
from unittest.mock import Mock

import pandas as pd
import pytest
from s3fs import S3FileSystem

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.sharding import chunks
from longtail.data_prep.storage import buckets
from longtail.data_prep.storage.staging import set_location
from longtail.data_prep.storage.storage import Storage
from tests.data_prep.set_server import s3_on_loopback
from tests.data_prep.test_growing import stored_images
from tests.helpers import contents
from tests.samples import encoded, fill, picture, write_csv, write_tar, write_zip

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch, s3_on_loopback(patch) as client:
        yield client


def upload(client, folder, prefix, **options):
    for name, data in contents(folder).items():
        client.put_object(Bucket="sets", Key=f"{prefix}/{name}", Body=data, **options)
    return f"s3://sets/{prefix}"


def objects(client, prefix):
    keys = [found["Key"] for found in client.list_objects_v2(Bucket="sets", Prefix=f"{prefix}/").get("Contents", [])]
    return {key[len(prefix) + 1 :]: client.get_object(Bucket="sets", Key=key)["Body"].read() for key in keys}


@pytest.fixture
def requests(monkeypatch):
    """The method and key of each request that longtail makes in this process."""
    made, call = [], S3FileSystem._call_s3

    async def noted(self, method, *arguments, **options):
        is_listing = method.startswith("list") and "MaxKeys" not in options
        made.append(("list", options["Prefix"]) if is_listing else (method, options.get("Key", "")))
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", noted)
    return made


@pytest.fixture(scope="module")
def photos(client, tmp_path_factory):
    """A folder with odd names and clutter, and its URL."""
    folder = fill(tmp_path_factory.mktemp("photos"), {"ant": 12, "bée #1?": 6, "cat::[a]": 2})
    (folder / "ant" / "0000.png").rename(folder / "ant" / "no-extension")
    (folder / "ant" / ".DS_Store").write_text("clutter")
    (folder / "notes.md").write_text("clutter")
    client.put_object(Bucket="sets", Key="photos/ant/", Body=b"")
    return folder, upload(client, folder, "photos")


def test_parts_make_the_local_set_from_bucket_to_bucket(cli, client, photos, tmp_path, requests):
    folder, url = photos
    command = ["shard", url, "--out", "s3://sets/made"]
    cli(*command, "--part", "0/2", "--workers", 2)
    cli(*command, "--part", "1/2", "--workers", 1)
    requests.clear()
    cli(*command, "--workers", 1)
    assert not [key for _, key in requests if key.endswith(".png")]
    made, local = objects(client, "made"), contents(longtail.shard(folder, out=tmp_path / "set", workers=1).folder)
    manifests = [json.loads(files.pop("manifest.json")) for files in (made, local)]
    for split in (split for manifest in manifests for split in manifest["splits"].values()):
        del split["job"]
    assert (made, manifests[0]) == (local, manifests[1])
    assert "already holds" in cli(*command).err
    cli("shard", fill(tmp_path / "test", {"ant": 2}, first=50), "--out", "s3://sets/made", "--split", "test")
    assert "test 2" in cli("inspect", "s3://sets/made", "--verify").out
    cli("shard", folder, "--out", url, fails="not a shard set")


def test_a_set_grows_and_is_corrected_without_its_old_tars_leaving_the_store(client, photos, tmp_path, requests):
    old = longtail.shard(photos[0], out=tmp_path / "old", workers=1)
    url, more = upload(client, old.folder, "old"), fill(tmp_path / "more", {"ant": 1}, first=70)
    grown = longtail.shard(url, more, out="s3://sets/grown", workers=1)
    moved = [(method, key) for method, key in requests if key.endswith(".tar") and method[:3] in ("get", "put")]
    assert moved == [("put_object", "grown/.sharding/chunk-000000-_undecided.tar")]
    assert set_location(grown) == "s3://sets/grown" and not grown.damaged_files()
    assert stored_images(old.folder) < stored_images(grown.folder)

    file = write_csv(tmp_path / "changes.csv", [("source", "remove"), ("ant/0070.png", "true"), ("ant/0001.png", "x")])
    fewer = longtail.shard(grown, corrections=file, out="s3://sets/fewer", workers=1)
    assert not fewer.damaged_files() and len(stored_images(old.folder) - stored_images(fewer.folder)) == 1


def test_a_table_needs_no_listing_and_a_mended_image_is_noticed(cli, client, photos, tmp_path, requests):
    rows = [(unicodedata.normalize("NFD", name), name[:1]) for name in contents(photos[0]) if name.endswith(".png")]
    (tmp_path / "tables").mkdir()
    write_csv(tmp_path / "tables" / "labels.csv", [("path", "label"), *rows, ("late.png", "a"), ("empty.png", "a")])
    client.put_object(Bucket="sets", Key="photos/empty.png", Body=b"")
    table = upload(client, tmp_path / "tables", "tables") + "/labels.csv"
    command = ["shard", table, "--root", photos[1], "--out", tmp_path / "set", "--workers", 1]
    assert "empty.png: empty file" in cli(*command, fails="late.png: no such file").err
    assert not [key for method, key in requests if method == "list"]
    client.put_object(Bucket="sets", Key="photos/late.png", Body=encoded(picture(0, 99)))
    assert "Rejected empty.png" in cli(*command, "--skip-bad").out
    assert len(stored_images(tmp_path / "set")) == len(rows) + 1
    for name in ("late.png", "empty.png"):
        client.delete_object(Bucket="sets", Key=f"photos/{name}")


def test_packed_sources_and_queries_read_as_on_a_disk(client, tmp_path):
    files, top = contents(fill(tmp_path / "in", {"ant": 3, "bee": 2})), tmp_path / "packed"
    top.mkdir()
    write_zip(top / "all.zip", files)
    for number, (name, data) in enumerate(files.items()):
        write_tar(top / f"web-{number}.tar", {f"{number}.png": data, f"{number}.cls": b"%d" % (name < "b")})
    pd.DataFrame({"image": list(files.values()), "label": [name[:3] for name in files]}).to_parquet(top / "all.parquet")
    url = upload(client, top, "packed")
    query = {"query": 'SELECT path, upper(label) AS label FROM "all"'}
    for at, (name, options) in enumerate(
        [("all.zip", {}), ("all.zip", query), ("web-{0..4}.tar", {}), ("all.parquet", {})]
    ):
        made = [
            longtail.shard(f"{p}/{name}", out=tmp_path / f"{at}{p == url}", workers=1, **options) for p in (top, url)
        ]
        assert made[0].manifest.fingerprint == made[1].manifest.fingerprint, name


def test_a_join_that_is_cut_off_in_its_last_step_finishes(client, photos, monkeypatch):
    def copy_until_cut_off(self, name, target, copy=Storage.copy):
        if target.parent.name == "cut" and target.name != "train.index.npy":
            raise ConnectionError
        copy(self, name, target)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Storage, "copy", copy_until_cut_off)
        longtail.shard(photos[0], out="s3://sets/cut", workers=1)
    monkeypatch.delattr(chunks, "regularise")
    made = longtail.shard(photos[0], out="s3://sets/cut", workers=1)
    assert objects(client, "cut").keys() == {
        "manifest.json",
        "_info.json",
        *(file.name for file in made.manifest.files),
    }


def test_a_replaced_object_that_a_table_names_is_noticed(cli, client, tmp_path):
    names = list(contents(fill(tmp_path / "in", {"ant": 2, "bee": 2})))
    table = write_csv(tmp_path / "labels.csv", [("path", "label"), *((name, name[:3]) for name in names)])
    command = ["shard", table, "--root", upload(client, tmp_path / "in", "named"), "--out", tmp_path / "set"]
    cli(*command, "--workers", 1)
    assert "already holds" in cli(*command).err
    client.put_object(Bucket="sets", Key=f"named/{names[0]}", Body=encoded(picture(0, 98)))
    cli(*command, fails="other images")


def test_a_damaged_tar_is_neither_called_intact_nor_grown_from(cli, client, tmp_path, requests):
    command = [
        "shard",
        fill(tmp_path / "in", {"ant": 2, "bee": 2}),
        "--out",
        "s3://sets/hurt",
        "--holdout",
        0,
        "--workers",
        1,
    ]
    cli(*command)
    requests.clear()
    assert "intact" in cli(*command).err
    assert not [key for method, key in requests if method == "get_object" and key.endswith(".tar")]
    sound = objects(client, "hurt")
    client.put_object(Bucket="sets", Key="hurt/train-000000.tar", Body=sound["train-000000.tar"][::-1])
    more = fill(tmp_path / "more", {"ant": 1}, first=70)
    growing = ["shard", "s3://sets/hurt", more, "--out", "s3://sets/from-hurt", "--holdout", 0, "--workers", 1]
    cli(*growing, fails="s3://sets/hurt/train-000000.tar is damaged")
    assert "is damaged" in cli(*command).err
    assert objects(client, "hurt") == sound


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("pause_at", "second_is_killed"),
    [
        (r"after write to .*chunk-000000\.json", True),
        (r"before write to .*index\.npy", True),
        (r"before write to .*index\.npy", False),
        (r"before write to .*commit\.json", True),
        (r"before write to .*commit\.json", False),
        (r"before copy .*commit-\w+/train", False),
    ],
)
def test_two_writers_never_mix_their_files(client, tmp_path, monkeypatch, pause_at, second_is_killed):
    """The second command runs while the first is paused. It runs to its end, or is killed just before its commit."""
    out, request, results = f"s3://sets/{tmp_path.name}", Storage._request, {}
    folders = {
        who: fill(tmp_path / who, {"ant": 2, "bee": 2}, first=first) for who, first in (("first", 0), ("second", 10))
    }
    monkeypatch.setattr(buckets, "REQUESTS_AT_ONCE", 1)

    def write(who):
        results[who] = None
        with suppress(UserError, Killed):
            results[who] = longtail.shard(folders[who], out=out, holdout=0, workers=1).manifest

    def run_second_if_due(moment):
        if "second" not in results and re.match(pause_at, moment):
            with monkeypatch.context() as patch:
                if second_is_killed:
                    patch.setattr("longtail.data_prep.sharding.commit.commit", Mock(side_effect=Killed))
                write("second")

    def interleaved(self, action, name, operation):
        run_second_if_due(f"before {action} {self.shown}/{name}")
        result = request(self, action, name, operation)
        run_second_if_due(f"after {action} {self.shown}/{name}")
        return result

    monkeypatch.setattr(Storage, "_request", interleaved)
    write("first")
    assert results.keys() == folders.keys()
    if not any(results.values()):
        write("first")
    (winner,) = (who for who in results if results[who])
    alone = longtail.shard(folders[winner], out=tmp_path / "alone", holdout=0, workers=1)
    assert {name: data for name, data in objects(client, tmp_path.name).items() if name[0] != "."} == contents(
        alone.folder
    )


def test_a_store_without_conditional_writes_or_checksums_is_written_too(client, tmp_path, monkeypatch):
    def refuse(request):
        if "If-None-Match" in request.headers or "x-amz-checksum-algorithm" in request.headers:
            return "NotImplemented"

    monkeypatch.setattr(client, "refuse", refuse)
    made = longtail.shard(fill(tmp_path / "in", {"ant": 2, "bee": 2}), out="s3://sets/plain", holdout=0, workers=1)
    assert not made.damaged_files()


def test_what_cannot_be_reached_is_named_before_any_work(cli, photos, tmp_path, monkeypatch):
    monkeypatch.delattr(chunks, "regularise")
    cli("shard", "s3://sets/nothing", "--out", tmp_path / "set", fails="s3://sets/nothing does not exist")
    cli("shard", photos[0], "--out", "s3://no-bucket/set", fails="Cannot write to s3://no-bucket/set")
    cli("shard", photos[0], "--out", "s3://sets/beton", "--format", "ffcv", fails="Give a local --out")
    cli("shard", photos[0], "--out", "nonsense://set", fails="Cannot reach nonsense://set")


def test_an_archive_in_class_order_is_mixed_in_a_bucket_as_on_a_disk(cli, client, tmp_path, requests):
    folder = fill(tmp_path / "photos", dict.fromkeys(("ant", "bee", "cat"), 16))
    archive = write_tar(tmp_path / "photos.tar", dict(sorted(contents(folder).items())))
    for out in ("s3://sets/mixed", tmp_path / "set"):
        cli("shard", archive, "--out", out, "--holdout", 0, "--workers", 1)
    assert any("/.sharding/mixed-" in key for _, key in requests)
    assert objects(client, "mixed") == contents(tmp_path / "set")
