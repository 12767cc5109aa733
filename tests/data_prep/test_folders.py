import json
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding.selection import cut_long_tail
from tests.helpers import contents
from tests.samples import COUNTS, fill, picture


def inspected(cli, folder):
    return json.loads(cli("inspect", folder, "--json").out)


def test_stock_webdataset_reads_what_the_index_points_at(photo_set):
    split = ShardSet(photo_set).split("train")
    rows = {source: row for row, source in enumerate(split.sources())}
    stream = list(webdataset.WebDataset([str(shard) for shard in split.shards], shardshuffle=False))
    assert len(stream) == sum(COUNTS.values())
    for sample in stream:
        source = json.loads(sample["json"])["source"]
        assert sample["jpg"] == split.read(rows[source]) == (photo_set.parent / "source" / source).read_bytes()
        assert list(COUNTS)[int(sample["cls"])] == source.split("/")[1]


def test_classes_are_matched_across_splits_by_name(cli, tmp_path):
    composed = unicodedata.normalize("NFC", "é")
    fill(tmp_path / "in" / "Train", {"b": 3, composed: 2})
    fill(tmp_path / "in" / "validation", {"a": 1, unicodedata.normalize("NFD", "é"): 1}, first=9)
    cli("shard", tmp_path / "in", "--out", tmp_path / "set")
    summary = inspected(cli, tmp_path / "set")
    assert summary["classes"] == ["a", "b", composed]
    assert {name: split["counts"] for name, split in summary["splits"].items()} == {
        "train": [0, 3, 2],
        "val": [1, 0, 1],
    }


def test_the_default_holdout_is_stratified_and_spares_a_last_image(cli, tmp_path):
    cli("shard", fill(tmp_path / "in", {"2": 40, "10": 2, "11": 1}), "--out", tmp_path / "set")
    summary = inspected(cli, tmp_path / "set")
    assert summary["classes"] == ["2", "10", "11"]
    assert summary["splits"]["train"]["counts"] == [36, 1, 1]
    assert summary["splits"]["val"]["counts"] == [4, 1, 0]


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.floats(1, 100))
def test_a_harder_cut_is_a_subset_that_keeps_every_class(counts, imbalance):
    labels = np.repeat(np.arange(len(counts)), counts)
    mild, hard = cut_long_tail(labels, imbalance), cut_long_tail(labels, 2 * imbalance)
    assert set(hard) <= set(mild)
    assert len(Counter(labels[hard])) == len(counts)


def test_clutter_is_passed_over_and_counted(cli, tmp_path):
    source = fill(tmp_path / "in", {"a": 2, "b": 2})
    for name in ("a/.DS_Store", "a/._0000.png", "b/Thumbs.db", "b/notes.txt", "README.md"):
        (source / name).write_text("clutter")
    (source / "a" / "deeper").mkdir()
    picture(0, 7).save(source / "a" / "deeper" / "no-suffix", "PNG")
    cli("shard", source, "--out", source / "set", "--holdout", "0")
    summary = inspected(cli, source / "set")
    assert (summary["passed_over"], summary["splits"]["train"]["counts"]) == (5, [3, 2])


def test_identical_images_in_two_splits_or_classes_are_reported(cli, tmp_path):
    source = tmp_path / "in"
    fill(source / "train", {"a": 3, "b": 3})
    fill(source / "test", {"a": 1})
    picture(0, 2).save(source / "train" / "b" / "copy.bmp")
    printed = cli("shard", source, "--out", tmp_path / "set").out
    assert "in different splits: train/a/0000.png (train, a), test/a/0000.png (test, a)" in printed
    assert "under different labels: train/a/0002.png (train, a), train/b/copy.bmp (train, b)" in printed


def test_a_split_can_be_added_without_changing_the_others(cli, tmp_path):
    out = tmp_path / "set"
    cli("shard", fill(tmp_path / "first", {"b": 3, "c": 2}), "--out", out, "--split", "train")
    before = inspected(cli, out)["splits"]
    assert list(before) == ["train"]
    cli("shard", fill(tmp_path / "second", {"a": 1, "c": 1}, first=9), "--out", out, "--split", "test")
    after = inspected(cli, out)
    assert after["classes"] == ["b", "c", "a"]
    assert after["splits"]["train"] == before["train"] | {"counts": [3, 2, 0]}
    assert after["splits"]["test"]["counts"] == [0, 1, 1]


def test_nothing_is_overwritten(cli, tmp_path):
    source, out = fill(tmp_path / "in", {"a": 3, "b": 3, "c": 3}), tmp_path / "set"
    cli("shard", source, "--out", out)
    before = contents(tmp_path)
    assert "already holds these images" in cli("shard", source, "--out", out).err
    cli("shard", source, "--out", out, "--holdout", "0.5", fails="already has a 'train' split")
    cli("shard", source, "--out", source / "a", fails="not a shard set")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "does not exist"),
        (["train/a", "extra/a"], "is not train, val or test"),
        (["train", "test"], "has no class folders"),
        (["train/Rose", "test/rose"], "differ only in letter case"),
    ],
)
def test_an_ambiguous_layout_is_named(cli, tmp_path, folders, message):
    fill(tmp_path / "in", dict.fromkeys(folders, 2))
    cli("shard", tmp_path / "in", "--out", tmp_path / "set", fails=message)
    assert not (tmp_path / "set").exists()


def test_a_link_that_loops_is_named(cli, tmp_path):
    source = fill(tmp_path / "in", {"a": 2, "b": 2})
    (source / "a" / "loop").symlink_to(source)
    cli("shard", source, "--out", tmp_path / "set", fails="links back")


def test_damage_is_named_by_verify_and_a_newer_format_is_refused(cli, tiny_set, tmp_path):
    copy = shutil.copytree(tiny_set, tmp_path / "set")
    cli("inspect", copy, "--verify")
    with (copy / "test-000000.tar").open("r+b") as shard:
        shard.seek(600)
        shard.write(b"damage")
    cli("inspect", copy, "--verify", fails="test-000000.tar")
    manifest = copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    cli("inspect", copy, fails="Upgrade")
