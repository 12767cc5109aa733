"""Sharding in parts, and growing a set by adding tars."""

import os
import signal
import sys

import pytest

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding import chunks
from tests.data_prep.test_growing import stored_images
from tests.data_prep.test_interruptions import CHUNK, KILLED_AT, flip_a_byte, processed  # noqa: F401
from tests.helpers import contents, run_process
from tests.samples import COUNTS, fill, write_csv, write_tar


@pytest.fixture
def photos(tmp_path):
    return fill(tmp_path / "in", COUNTS)


@pytest.mark.parametrize(("count", "packed"), [(3, False), (9, False), (2, True)])
def test_parts_do_all_the_work_once_and_join_to_the_same_bytes(photos, tmp_path, processed, count, packed):  # noqa: F811
    source, out = write_tar(tmp_path / "in.tar", contents(photos)) if packed else photos, tmp_path / "set"
    for number in reversed(range(count)):
        assert longtail.shard(source, out=out, part=f"{number}/{count}", workers=1) is None
    assert processed.value == 65
    longtail.shard(source, out=out, workers=1)
    longtail.shard(source, out=out, part=f"0/{count}", workers=1)
    assert processed.value == 65
    assert contents(out) == contents(longtail.shard(source, out=tmp_path / "plain", workers=1).folder)


@pytest.mark.processes
def test_a_killed_part_continues_and_the_join_does_what_none_did(cli, photos, tmp_path, processed):  # noqa: F811
    command = ["shard", photos, "--out", tmp_path / "set", "--workers", 1]
    killed = run_process(sys.executable, "-c", KILLED_AT, "chunks, 'regularise', 25", *command, "--part", "1/2")
    assert killed.returncode == -signal.SIGKILL
    assert "Part 1/2 is done: 30 images" in cli(*command, "--part", "1/2").err
    assert processed.value == CHUNK
    (tmp_path / "set" / ".sharding" / "chunk-000001-_undecided.tar").unlink()
    cli(*command)
    assert processed.value == CHUNK + 35 + CHUNK
    assert contents(tmp_path / "set") == contents(longtail.shard(photos, out=tmp_path / "plain", workers=1).folder)


@pytest.mark.processes
def test_parts_run_together_but_not_beside_the_join(photos, tmp_path, monkeypatch):
    command, statuses = [sys.executable, "-m", "longtail.launch.cli", "shard", photos, "--out", tmp_path / "set"], []

    def meanwhile(*arguments, write=chunks._write_chunk):
        if not statuses:
            statuses.extend(run_process(*command, *more).returncode for more in (["--part", "1/2"], []))
        return write(*arguments)

    monkeypatch.setattr(chunks, "_write_chunk", meanwhile)
    longtail.shard(photos, out=tmp_path / "set", part="0/2", workers=1)
    assert statuses == [0, 1]


def test_the_join_reports_the_bad_images_of_all_parts(cli, photos, tmp_path):
    (photos / "bee" / "0003.png").write_text("<html>")
    command = ["shard", photos, "--out", tmp_path / "set", "--workers", 1]
    assert sum("1 that cannot be used" in cli(*command, "--part", f"{number}/2").err for number in range(2)) == 1
    cli(*command, fails="bee/0003.png")


def shared_tars(old, new):
    """How many of the old set's tars are the very files of the new one, and how many it has."""
    old_files, new_files = ({tar.stat().st_ino for tar in folder.glob("*.tar")} for folder in (old, new))
    return len(old_files & new_files), len(old_files)


@pytest.fixture
def old(photos, tmp_path):
    return longtail.shard(photos, out=tmp_path / "old", workers=1).folder


def test_growth_links_the_old_tars_and_adds_few(old, photos, tmp_path):
    fill(photos, {"ant": 10, "bee": 0, "asp": 3}, first=100)
    grown = longtail.shard(old, photos, out=tmp_path / "grown", workers=1)
    kept, before = shared_tars(old, grown.folder)
    assert kept == before > 4
    assert len(list(grown.folder.glob("*.tar"))) <= before + 4  # though the new images lay in five chunks
    assert stored_images(old) < stored_images(grown.folder) and not grown.damaged_files()
    assert all(tar.read_bytes() == (grown.folder / tar.name).read_bytes() for tar in old.glob("*.tar"))


def test_a_correction_rewrites_only_its_tar_and_a_renaming_none(old, tmp_path):
    source = ShardSet(old).split("train").sources()[0]
    for name, row, rewritten in (("relabelled", (source, "fox"), 1), ("renamed", ("ant", "emmet"), 0)):
        file = write_csv(tmp_path / "changes.csv", [("source", "label"), row])
        new = longtail.shard(old, corrections=file, out=tmp_path / name, workers=1).folder
        kept, before = shared_tars(old, new)
        assert kept == before - rewritten
        # The labels inside the tars are the index's.
        streamed = longtail.shard(str(new / "train-*.tar"), out=tmp_path / f"{name}-again", workers=1)
        assert streamed.manifest.splits["train"].counts == ShardSet(new).manifest.splits["train"].counts


def test_without_links_the_old_tars_are_copied_and_damage_is_not(old, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    copy = longtail.shard(old, out=tmp_path / "copy", workers=1)
    assert (shared_tars(old, copy.folder)[0], copy.damaged_files()) == (0, [])
    assert copy.manifest.splits["train"].shards == ShardSet(old).manifest.splits["train"].shards
    flip_a_byte(old / "train-000001.tar")
    with pytest.raises(UserError, match=r"train-000001\.tar is damaged"):
        longtail.shard(old, out=tmp_path / "other", workers=1)
