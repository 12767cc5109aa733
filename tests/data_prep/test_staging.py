import json
import shutil
import socket
from dataclasses import replace

import pytest
from s3fs import S3FileSystem

from longtail.common.errors import UserError
from longtail.common.urls import SECRET_URL_VARIABLE
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage import retries, storage
from longtail.data_prep.storage.cache_dir import copies
from longtail.data_prep.storage.staging import SCRATCH_VARIABLE, open_job_set, open_set
from tests.data_prep.set_server import s3_on_loopback, serving
from tests.group import finish
from tests.helpers import SMALL, contents, job, results

SHARD = "train-000000.tar"


@pytest.fixture
def served(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)
    with serving(shutil.copytree(tiny_set, tmp_path / "served")) as server:
        yield server


def assert_whole(copy, original):
    for file in copy.manifest.files:
        assert (copy.folder / file.name).read_bytes() == (original / file.name).read_bytes()


def without_split(folder, name):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["splits"][name]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_damaged_download_is_named_and_never_kept(served, tmp_path):
    folder, url = served.folder, served.url
    shard = folder / "val-000000.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole[::-1])
    with pytest.raises(UserError, match=r"val-000000\.tar") as refusal:
        open_set(url.replace("//", "//me:secret@"), tmp_path / "cache")
    assert "secret" not in str(refusal.value)
    shard.write_bytes(whole)
    assert not open_set(url, tmp_path / "cache").damaged_files()


def test_a_manifest_cannot_lead_a_copy_out_of_the_cache(served, tmp_path):
    folder, url = served.folder, served.url
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["splits"]["train"]["shards"][0]["name"] = "../../escape"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="damaged"):
        open_set(url, tmp_path / "cache")


def test_a_busy_server_is_asked_again_but_a_missing_file_is_not(served, tmp_path):
    served.faults = {"manifest.json": [503], SHARD: [503, 429, 502]}
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    with pytest.raises(UserError, match="HTTP 404"):
        open_set(served.url + "s", tmp_path / "cache")
    assert len(served.starts("manifest.json")) == 3


def test_a_pause_is_as_long_as_the_server_asks(served, tmp_path, capsys):
    served.faults, served.retry_after = {SHARD: [429]}, "1"
    open_set(served.url, tmp_path / "cache")
    assert "Trying again in 1 s" in capsys.readouterr().err


def test_a_presigned_url_is_explained(served, tmp_path):
    with pytest.raises(UserError, match="presigned URL opens one file"):
        open_set(served.url + "?X-Amz-Expires=60&X-Amz-Signature=1f", tmp_path / "cache")


@pytest.mark.parametrize("fault", [429, "hang up"])
def test_a_whole_copy_serves_when_the_store_does_not(served, tmp_path, capsys, fault):
    open_set(served.url, tmp_path / "cache", splits=["val"])
    served.faults = {"manifest.json": [fault] * 99}
    assert len(open_set(served.url + "/", tmp_path / "cache", splits=["val"]).split("val"))
    assert "Using the copy" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Cannot read \S+/manifest\.json"):
        open_set(served.url, tmp_path / "cache")


@pytest.mark.parametrize("status", [403, 404, 410])
def test_a_copy_does_not_serve_for_a_set_that_the_store_denies_having(served, tmp_path, status):
    open_set(served.url, tmp_path / "cache")
    served.faults = {"manifest.json": [status]}
    with pytest.raises(UserError, match=f"HTTP {status}"):
        open_set(served.url, tmp_path / "cache")


def test_a_deleted_set_does_not_return_during_an_outage(served, tmp_path):
    open_set(served.url, tmp_path / "cache")
    served.faults = {"manifest.json": [404] + [503] * 99}
    for status in (404, 503):
        with pytest.raises(UserError, match=f"HTTP {status}"):
            open_set(served.url, tmp_path / "cache")


def test_a_job_without_a_network_trains_on_the_copy_at_home(cli, served, tmp_path, monkeypatch, no_reports):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    open_set(served.url)
    served.shutdown()
    served.server_close()
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path / "scratch"))
    cli("train", "ce", "--data", served.url, "--out", tmp_path / "run", *SMALL, "epochs=1")
    assert copies(tmp_path / "scratch")


@pytest.mark.processes
def test_the_processes_of_a_run_fetch_each_file_once(served, tmp_path):
    finish([(replace(job("ce", served.url, "epochs=1"), cache=tmp_path / "cache"), tmp_path / "run")], 2)
    assert len(served.starts(SHARD)) == len(served.starts("manifest.json")) == 1
    assert results(tmp_path / "run")["fingerprint"] == ShardSet(served.folder).manifest.fingerprint


def test_attempts_that_get_further_are_not_counted(served, tmp_path):
    served.faults = {SHARD: ["break"] * 12}
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    assert served.starts(SHARD) == list(range(0, 13 * 1024, 1024))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_later_start_continues_within_a_file(served, tmp_path, ranges):
    served.faults, served.ranges = {SHARD: ["break", *[503] * retries.ATTEMPTS]}, ranges
    with pytest.raises(UserError, match="HTTP 503"):
        open_set(served.url, tmp_path / "cache")
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    assert served.starts(SHARD) == [0, *[1024] * (retries.ATTEMPTS + 1)]


def test_a_damaged_beginning_is_fetched_again(served, tmp_path):
    folder = open_set(served.url, tmp_path / "cache", splits=()).folder
    (folder / f".{SHARD}.unfinished").write_bytes(b"x" * 9)
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    assert served.starts(SHARD) == [9, 0]


@pytest.mark.processes
def test_only_silence_times_out(served, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 1)
    served.faults = {SHARD: ["trickle"], "val-000000.tar": ["silence"]}
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    assert (served.starts(SHARD), served.starts("val-000000.tar")) == ([0], [0, 1024])


def test_a_proxy_is_used(served, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", served.url.removesuffix("/set"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert_whole(open_set(f"http://127.0.0.1:{closed.getsockname()[1]}/set", tmp_path / "cache"), served.folder)


def test_only_the_splits_that_are_read_are_fetched(served, tmp_path):
    copy = open_set(served.url, tmp_path / "cache", splits=["val", "no-such"])
    assert len(copy.split("test")) == len(ShardSet(served.folder).split("test"))
    assert {name[:4] for name, _ in served.asked} == {"mani", "val-", "val.", "test"}


def test_a_new_version_fetches_only_files_with_new_checksums(served, tiny_set, tmp_path):
    without_split(served.folder, "test")
    old = open_set(served.url, tmp_path / "cache")
    (old.folder / "val-000000.tar").write_bytes((old.folder / "val-000000.tar").read_bytes()[::-1])
    shutil.copy(tiny_set / "manifest.json", served.folder)
    assert_whole(open_set(served.url, tmp_path / "cache"), served.folder)
    assert [len(served.starts(f"{split}-000000.tar")) for split in ("train", "val", "test")] == [1, 2, 1]


@pytest.mark.parametrize("name", [SHARD, "train.index.npy", "manifest.json"])
def test_a_copy_mends_itself(tiny_set, tmp_path, name):
    file = open_set(str(tiny_set), tmp_path).folder / name
    file.unlink()
    assert_whole(open_set(str(tiny_set), tmp_path), tiny_set)
    file.write_bytes(file.read_bytes()[:100])
    assert_whole(open_set(str(tiny_set), tmp_path), tiny_set)
    file.write_bytes(file.read_bytes()[::-1])
    copy = open_set(str(tiny_set), tmp_path)
    assert not copy.damaged_files()
    assert_whole(copy, tiny_set)


def test_a_signature_is_sent_but_never_shown_or_stored(served, tmp_path, capsys, monkeypatch):
    served.query, served.faults = "sig=secret", {SHARD: [503, "hang up", "hang up"]}
    open_set(served.url + "?sig=secret", tmp_path / "cache")
    with pytest.raises(UserError, match="HTTP 403") as refusal:
        open_set(served.url + "?sig=old-secret", tmp_path / "empty")
    printed = capsys.readouterr().err
    assert printed.count("Trying again") >= 2
    assert "secret" not in f"{printed} {refusal.value} {contents(tmp_path / 'cache')}"
    monkeypatch.setenv(SECRET_URL_VARIABLE, served.url + "?sig=secret")
    assert_whole(open_set(served.url, tmp_path / "other"), served.folder)


def test_without_room_a_job_reads_the_set_in_place(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.data_prep.storage.set_copy.WHOLE_COPY_FRACTION", 0)
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    assert open_job_set(str(tiny_set), None).folder == tiny_set
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="no room"):
        open_set(str(tiny_set), tmp_path)


def test_a_job_replaces_the_copies_that_nobody_is_using(tiny_set, photo_set, tmp_path, monkeypatch):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    first = open_job_set(str(tiny_set), None)
    second = open_job_set(str(photo_set), None).folder
    assert set(copies(tmp_path)) == {first.folder, second}
    open_job_set(str(tiny_set), None)
    assert list(tmp_path.iterdir()) == [first.folder]


def test_the_cache_command(cli, tiny_set, photo_set, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = tmp_path / "longtail"
    held, idle = open_set(str(tiny_set), cache), open_set(str(photo_set), cache).folder
    (cache / "features" / "vit").mkdir(parents=True)
    (cache / "features" / "vit" / "train.npy").write_bytes(bytes(123))
    listed = {row["origin"]: row["bytes"] for row in json.loads(cli("cache", "--json").out)}
    assert listed.keys() == {str(tiny_set), str(photo_set), "computed features"}
    assert (listed["computed features"], listed[str(photo_set)]) == (123, sum(map(len, contents(idle).values())))
    assert str(photo_set) in cli("cache").out
    cli("cache", "--clear", "feature", fails="Did you mean 'features'")
    cli("cache", "--clear", "features")
    assert set(cache.iterdir()) == {held.folder, idle}
    cli("cache", "--clear", fails=f"A run is using {held.folder}")
    assert list(cache.iterdir()) == [held.folder]


def test_clearing_leaves_the_users_own_files(cli, tiny_set, tmp_path):
    for name in ("features", "0123456789abcdef"):
        shutil.copytree(tiny_set, tmp_path / name)
    before = contents(tmp_path)
    open_set(str(tiny_set), tmp_path)
    cli("cache", "--clear", "--cache", tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.processes
def test_private_and_public_sets_on_s3(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)
    with s3_on_loopback(monkeypatch) as client:
        for file in tiny_set.iterdir():
            for access in ("private", "public-read"):
                client.put_object(Body=file.read_bytes(), Bucket="sets", Key=f"{access}/{file.name}", ACL=access)
        folder = open_set("s3://sets/private", tmp_path / "one", splits=()).folder
        (folder / f".{SHARD}.unfinished").write_bytes((tiny_set / SHARD).read_bytes()[:99])
        assert_whole(open_set("s3://sets/private", tmp_path / "one"), tiny_set)

        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.delenv(f"AWS_{name}")
        S3FileSystem.clear_instance_cache()
        assert_whole(open_set("s3://sets/public-read", tmp_path / "other"), tiny_set)
        with pytest.raises(UserError, match="Check your AWS credentials"):
            open_set("s3://sets/private", tmp_path / "other")
