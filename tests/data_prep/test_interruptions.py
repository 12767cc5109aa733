import json
import multiprocessing
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images import decode as images
from longtail.data_prep.sharding import chunks
from longtail.data_prep.splits import holdout
from tests.helpers import LONGTAIL, contents, run_process
from tests.samples import COUNTS, encoded, fill, picture, write_tar

pytestmark = pytest.mark.processes

CHUNK = 10
# Runs `longtail`, and is killed at the given call of a function.
KILLED_AT = f"""
import os, pathlib, signal, sys
from longtail.data_prep.sharding import chunks
from longtail.launch.cli import main
chunks.FEWEST_IMAGES = {CHUNK}
owner, name, left = eval(sys.argv.pop(1))
original = getattr(owner, name)
def counted(*arguments, **options):
    global left
    left -= name != "replace" or ".sharding" not in str(arguments[1])
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **options)
setattr(owner, name, counted)
main()
"""


@pytest.fixture
def processed(monkeypatch):
    """Counts the images that are made regular by this process or its workers."""
    calls, original = multiprocessing.Value("i"), chunks.regularise

    def counted(*arguments):
        with calls.get_lock():
            calls.value += 1
        return original(*arguments)

    monkeypatch.setattr(chunks, "FEWEST_IMAGES", CHUNK)
    monkeypatch.setattr(chunks, "regularise", counted)
    return calls


@pytest.mark.parametrize("packed", [False, True], ids=["folders", "gzip"])
@pytest.mark.parametrize(
    ("moment", "left_to_do"),
    [("chunks, 'regularise', 35", 35), ("pathlib.Path, 'replace', 3", 0)],
    ids=["midway", "last step"],
)
def test_a_killed_job_continues_to_the_same_bytes(cli, tmp_path, processed, packed, moment, left_to_do):
    source, out = fill(tmp_path / "in", COUNTS), tmp_path / "set"
    if packed:
        files = {
            f"{n}.{kind}": data
            for n in range(65)
            for kind, data in (("jpg", encoded(picture(0, n))), ("cls", b"%d" % (n % 3)))
        }
        source = write_tar(tmp_path / "in.tar.gz", files)
    killed = run_process(
        sys.executable, "-c", KILLED_AT, moment, "shard", source, "--out", out, "--workers", 1 if left_to_do else 2
    )
    assert killed.returncode == -signal.SIGKILL  # and no worker lives on, or its pipes would still be open
    cli("train", "ce", "--data", out, "--out", tmp_path / "run", fails="unfinished")
    cli("shard", source, "--out", out, "--workers", "3")
    assert processed.value == left_to_do
    cli("shard", source, "--out", tmp_path / "unbroken", "--workers", "1")
    assert contents(out) == contents(tmp_path / "unbroken")


def test_bad_images_are_all_listed_and_skipping_them_redoes_nothing(cli, tmp_path, processed):
    source, out = fill(tmp_path / "in", COUNTS), tmp_path / "set"
    (source / "ant" / "cut.jpg").write_bytes(encoded(picture(0, 0, (99, 99)))[:-300])
    (source / "bee" / "empty.png").touch()
    (source / "cat" / "gone.png").symlink_to("nowhere")
    (source / "fox" / "0000.png").write_text("<html>")
    listing = cli("shard", source, "--out", out, fails="--skip-bad").err
    bad = ["ant/cut.jpg", "bee/empty.png", "cat/gone.png", "fox/0000.png"]
    assert all(name in listing for name in bad)
    processed.value = 0
    cli("shard", source, "--out", out, "--skip-bad")
    summary = json.loads(cli("inspect", out, "--json").out)
    assert processed.value == 0
    assert [reject["source"] for reject in summary["rejected"]] == bad
    assert summary["splits"]["train"]["counts"][-1] == 1  # the holdout saw that one fox was left


def test_a_mended_image_is_read_again(cli, tmp_path, processed):
    source = fill(tmp_path / "in", COUNTS)
    (source / "ant" / "0000.png").write_text("broken")
    cli("shard", source, "--out", tmp_path / "set", fails="ant/0000.png")
    picture(0, 0).save(source / "ant" / "0000.png")
    processed.value = 0
    cli("shard", source, "--out", tmp_path / "set")
    assert 0 < processed.value <= CHUNK


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), MemoryError()], ids=["denied", "memory"])
def test_a_passing_failure_is_neither_skipped_nor_remembered(cli, tmp_path, monkeypatch, error):
    source, out = fill(tmp_path / "in", {"a": 3, "b": 3}), tmp_path / "set"
    unlucky = (source / "b" / "0001.png").read_bytes()

    def failing(original):
        def call(subject):
            if subject in (unlucky, source / "b" / "0001.png"):
                raise error
            return original(subject)

        return call

    with monkeypatch.context() as patch:
        owner, name = (images, "bare_png") if isinstance(error, MemoryError) else (Path, "read_bytes")
        patch.setattr(owner, name, failing(getattr(owner, name)))
        assert "b/0001.png" in cli("shard", source, "--out", out, "--skip-bad", fails="not be read this time").err
    cli("shard", source, "--out", out, "--skip-bad")
    assert sum(split.images for split in ShardSet(out).manifest.splits.values()) == 6


def test_a_long_list_of_bad_images_shows_each_kind_and_is_saved_whole(cli, tmp_path):
    source = fill(tmp_path / "in", {"a": 3, "b": 3})
    for number in range(40):
        (source / "a" / f"empty-{number}.png").touch()
    (source / "b" / "page.png").write_text("<html>")
    message = cli("shard", source, "--out", tmp_path / "set", fails="b/page.png").err
    assert len(message.splitlines()) < 24
    assert len((tmp_path / "set" / ".sharding" / "rejected.txt").read_text().splitlines()) == 41


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x80
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_byte])
def test_the_same_commands_mend_a_damaged_set(cli, tmp_path, damage):
    out = tmp_path / "set"
    first = ["shard", fill(tmp_path / "in", {"a": 12, "b": 4}), "--out", out, "--workers", 1]
    second = ["shard", fill(tmp_path / "more", {"a": 2, "b": 2}, first=50), "--out", out, "--split", "test"]
    cli(*first)
    cli(*second)
    whole = contents(out)
    for names in (["train-000000.tar"], ["val.sources.jsonl"], ["manifest.json"], ["val.index.npy", "test.index.npy"]):
        for name in names:
            damage(out / name)
        cli(*first)
        cli(*second)
        assert contents(out) == whole
    assert "already holds" in cli(*first).err


def test_other_images_do_not_replace_a_set_that_lost_its_manifest(cli, tmp_path):
    out = tmp_path / "set"
    cli("shard", fill(tmp_path / "in", {"a": 3, "b": 3}), "--out", out)
    (out / "manifest.json").unlink()
    before = contents(out)
    cli("inspect", out, fails="has lost its manifest.json")
    cli("shard", fill(tmp_path / "other", {"a": 3, "b": 3}, first=9), "--out", out, fails="new --out")
    shutil.rmtree(out / ".sharding")
    assert contents(out) == before


def test_mending_keeps_a_holdout_that_was_chosen_by_other_rules(cli, tmp_path, monkeypatch):
    command = ["shard", fill(tmp_path / "in", {"a": 12, "b": 4}), "--out", tmp_path / "set"]
    with monkeypatch.context() as patch:
        patch.setattr(holdout, "choose_holdout", lambda labels, *_: np.arange(len(labels)) % 3 == 0)
        cli(*command)
    whole = contents(tmp_path / "set")
    (tmp_path / "set" / "val.sources.jsonl").unlink()
    cli(*command)
    assert contents(tmp_path / "set") == whole


def test_a_write_that_fails_leaves_the_set_intact(cli, tmp_path):
    out = tmp_path / "set"
    cli("shard", fill(tmp_path / "in", {"ant": 2, "bee": 2}), "--out", out)
    before = contents(out)
    command = ["shard", fill(tmp_path / "more", COUNTS), "--out", out, "--split", "test"]
    full = run_process(
        *LONGTAIL, *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    )
    assert full.returncode == 1
    assert "File too large" in full.stderr
    assert "Traceback" not in full.stderr
    assert before.items() <= contents(out).items()
    cli(*command)
    cli("inspect", out, "--verify")
