import shutil
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from s3fs import S3FileSystem

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage import image_cache as kept
from longtail.data_prep.storage import retries, staging, storage
from longtail.data_prep.storage.cache_dir import copies
from longtail.data_prep.storage.staging import open_job_set, open_set
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data.loader import Loader
from tests.data_prep.set_server import s3_on_loopback, serving
from tests.helpers import SMALL, assert_same_weights, contents, results, train
from tests.samples import fill, photo_size

SHARD = "train-000000.tar"


@pytest.fixture
def served(photo_set, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)
    with serving(shutil.copytree(photo_set, tmp_path / "served")) as server:
        yield server


def images_of(a_set):
    split = a_set.split("train")
    return list(split.read_many(range(len(split))))


def tar_reads(server):
    return [(name, start) for name, start in server.asked if name.endswith(".tar")]


def bytes_in(folder):
    return sum(map(len, contents(folder).values()))


def room_for_half(folder):
    """In gigabytes: all but the tars, and half the training images."""
    tars = sum(file.stat().st_size for file in folder.glob("*.tar"))
    return (bytes_in(folder) - tars + ShardSet(folder).split("train").index["length"].sum() // 2) / 1e9


def test_a_run_on_part_of_a_set_ends_as_a_local_one(cli, served, photo_set, tmp_path, no_reports):
    limit, settings = room_for_half(photo_set), ("image_size=66", "epochs=1", "stages.0.epochs=1")
    served.faults = {SHARD: ["hang up", "break", 503, "garble", 429] * 3}
    where = "--data", served.url, "--cache", tmp_path / "cache", "--cache-gb", limit, "--out", tmp_path / "remote"
    assert "rarest classes first" in cli("train", "class-balanced", *where, *SMALL, *settings).err
    local = train("class-balanced", photo_set, tmp_path / "local", *settings)
    assert_same_weights(tmp_path / "remote", local)
    assert results(tmp_path / "remote")["per_class"] == results(local)["per_class"]
    assert bytes_in(tmp_path / "cache") <= limit * 1e9
    assert not list((tmp_path / "cache").rglob("*.tar"))


@pytest.mark.parametrize("command", ["eval", "audit", "suggest"])
def test_a_model_is_used_on_part_of_a_set_as_on_a_local_one(cli, served, photo_set, tmp_path, no_reports, command):
    run = train("ce", photo_set, tmp_path / "run", "epochs=1")
    fill(tmp_path / "new", {"unlabelled": 6}, first=5000)
    own = {"eval": [], "audit": ["--top", 5], "suggest": [tmp_path / "new", "--count", 3]}[command]

    def answer(name, *where):
        page = [] if command == "eval" else ["--out", tmp_path / f"{name}.html"]
        return cli(command, run, *own, *page, "--json", "--data", *where).out

    from_store = answer("remote", served.url, "--cache", tmp_path / "cache", "--cache-gb", 0)
    assert not list((tmp_path / "cache").rglob("*.tar"))
    assert from_store == answer("local", photo_set)


def test_the_rarest_classes_are_fetched_once_and_the_others_each_time(served, photo_set, tmp_path):
    original, limit = ShardSet(photo_set), room_for_half(photo_set)
    for _ in range(2):  # as two starts of a job
        served.asked.clear()
        assert images_of(open_set(served.url, tmp_path / "cache", cache_gb=limit)) == images_of(original)
    split = original.split("train")
    places = split.index[["shard", "offset"]].tolist()
    again = np.array([offset in served.starts(split.shards[shard].name) for shard, offset in places])
    sizes = np.array(split.record.counts)[split.labels]
    assert 0.4 < again.mean() < 0.6
    assert sizes[~again].max() <= sizes[again].min()


def test_damage_to_kept_images_is_mended_and_damage_in_the_store_is_named(served, photo_set, tmp_path):
    copy = open_set(served.url.replace("//", "//me:secret@"), tmp_path / "cache", cache_gb=room_for_half(photo_set))
    expected, file = images_of(copy), copy.folder / kept.IMAGES
    whole = file.read_bytes()
    file.write_bytes(whole[::-1])
    assert images_of(copy) == expected
    assert file.read_bytes() == whole
    (served.folder / SHARD).write_bytes((served.folder / SHARD).read_bytes()[::-1])
    with pytest.raises(UserError, match=rf"{SHARD} in http://127\S+ is damaged"):
        images_of(copy)


def test_a_store_that_fails_for_good_is_named(served, tmp_path, capsys):
    copy = open_set(served.url, tmp_path / "cache", cache_gb=0)
    served.faults = {tar.name: [503] * 99 for tar in served.folder.glob("*.tar")}
    with pytest.raises(UserError, match="HTTP 503"):
        copy.split("train").read(1)
    assert capsys.readouterr().err.count("Trying again") == retries.ATTEMPTS - 1
    served.faults, served.ranges = {}, False
    with pytest.raises(UserError, match="gives no ranges"):
        copy.split("train").read(1)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_a_loader_fetches_ahead(served, photo_set, tmp_path, workers):
    stores = open_set(served.url, tmp_path / "cache", cache_gb=0).split("train"), ShardSet(photo_set).split("train")
    stores[0].read(39)  # the workers are forked from a process that has connections
    batches = np.arange(32).reshape(16, 2)  # more than the workers are handed at first
    remote_batches, local_batches = (
        Loader(store, 66, Preprocessing(), torch.device("cpu"), workers).centres(batches) for store in stores
    )
    first, deadline = next(remote_batches), time.monotonic() + 60
    while len(tar_reads(served)) <= batches.size and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(tar_reads(served)) == batches.size + 1
    assert torch.equal(torch.cat([first, *remote_batches]), torch.cat(list(local_batches)))
    assert len(tar_reads(served)) == batches.size + 1


def test_a_set_that_does_not_fit_is_kept_in_part_until_it_does(photo_set, tmp_path, monkeypatch):
    usage, free = shutil.disk_usage(tmp_path), 1e9 * room_for_half(photo_set)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=free - bytes_in(tmp_path)))
        patch.setenv(staging.SCRATCH_VARIABLE, str(tmp_path))
        copy = open_job_set(str(photo_set), None)
        assert images_of(copy) == images_of(ShardSet(photo_set))
        assert 0 < (copy.folder / kept.IMAGES).stat().st_size < bytes_in(tmp_path) <= free
        with pytest.raises(UserError, match="no room"):
            copy.damaged_files()
    assert (open_set(str(photo_set), tmp_path).folder / SHARD).exists()
    assert not (copy.folder / kept.IMAGES).exists()


def test_a_smaller_limit_shrinks_the_copy(photo_set, tmp_path):
    for limit in (room_for_half(photo_set), 0.8 * room_for_half(photo_set)):
        assert images_of(open_set(str(photo_set), tmp_path, cache_gb=limit)) == images_of(ShardSet(photo_set))
        assert 0.9 * limit < bytes_in(tmp_path) / 1e9 <= limit


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_grown_set_does_not_fetch_again_what_the_node_has(served, photo_set, tmp_path, monkeypatch, is_whole):
    monkeypatch.setenv(staging.SCRATCH_VARIABLE, str(tmp_path / "scratch"))
    limit = None if is_whole else 1.3 * room_for_half(photo_set)

    def fetched_offsets():
        served.asked.clear()
        assert images_of(open_job_set(served.url, None, cache_gb=limit)) == images_of(ShardSet(served.folder))
        shards = ShardSet(served.folder).manifest.splits["train"].shards
        return {(shard.sha256, start) for shard in shards for start in served.starts(shard.name)}

    kept_before = fetched_offsets() - fetched_offsets()
    fill(tmp_path / "new", {"gnu": 1}, suffix="jpg", size=photo_size, first=9000)
    served.folder = longtail.shard(photo_set, tmp_path / "new", out=tmp_path / "grown").folder
    assert len(kept_before & fetched_offsets()) < 0.3 * len(kept_before)
    assert len(copies(tmp_path / "scratch")) == 1


@given(st.lists(st.lists(st.integers(1, 60), max_size=40), min_size=1, max_size=4), st.randoms())
def test_slots_never_overlap_or_pass_their_room(versions, random):
    slots = kept.NO_SLOTS
    for checksums in (np.array(version, np.uint64) for version in versions):
        room, was_empty = random.randint(0, 2000), not slots.size
        slots = kept.planned_slots(checksums, checksums + 20, room, slots)
        starts, lengths = slots[1, np.argsort(slots[1])], slots[0, np.argsort(slots[1])] + 20
        assert (starts + lengths <= [*starts[1:], room - slots.nbytes]).all()
        if was_empty:
            wanted = list(dict.fromkeys(checksums.tolist()))
            fitting = np.cumsum(np.array(wanted) + 20 + kept.SLOT_BYTES) <= room
            assert set(slots[0].tolist()) == set(wanted[: fitting.sum()])


@pytest.mark.processes
def test_ranges_from_private_and_public_buckets(photo_set, tmp_path, monkeypatch):
    expected = images_of(ShardSet(photo_set))
    with s3_on_loopback(monkeypatch) as client:
        for file in photo_set.iterdir():
            for access in ("private", "public-read"):
                client.put_object(Body=file.read_bytes(), Bucket="sets", Key=f"{access}/{file.name}", ACL=access)
        private = open_set("s3://sets/private", tmp_path, cache_gb=0)
        with monkeypatch.context() as patch:
            patch.setattr(storage.Storage, "_presign", lambda *arguments: None)
            assert images_of(private) == expected
        with monkeypatch.context() as patch:
            patch.setattr(storage, "_read", lambda *arguments, **limits: b"")  # Only presigned URLs work now.
            loader = Loader(private.split("train"), 66, Preprocessing(), torch.device("cpu"), workers=1)
            assert len(next(loader.centres([np.arange(5)]))) == 5
            assert images_of(private) == expected
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.delenv(f"AWS_{name}")
        S3FileSystem.clear_instance_cache()
        assert images_of(open_set("s3://sets/public-read", tmp_path, cache_gb=0)) == expected
