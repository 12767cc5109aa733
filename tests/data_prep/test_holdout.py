import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longtail.data_prep.dataset.manifest import parse_manifest
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.holdout import choose_holdout
from longtail.data_prep.splits.leakage_groups import BURST_GAP, MOST_LOOK_ALIKES, find_bursts, leakage_groups
from tests.data_prep.test_signatures import saved_again, scene, signatures
from tests.helpers import ROOT
from tests.samples import class_folders, fill, picture


def sides(folder):
    """The splits in which each family of files, named FAMILY-MEMBER or FAMILY+MEMBER, lies."""
    found, shard_set = {}, ShardSet(folder)
    for name in shard_set.manifest.splits:
        for source in shard_set.split(name).sources():
            found.setdefault(re.sub(r"[-+][^-+]*$", "", source), set()).add(name)
    return found


def sizes(folder):
    return {name: split.images for name, split in ShardSet(folder).manifest.splits.items()}


def taken_at(second, camera="one"):
    exif = Image.Exif()
    exif[0x0110] = camera
    exif.get_ifd(0x8769)[0x9003] = f"2024:05:01 10:{second // 60:02d}:{second % 60:02d}"
    return exif


def copy_of(path, family, member):
    saved_again(scene(family), 1 / (1 + member)).save(path)


def look_alike(path, family, member):
    scene(family).crop((member, 0, 188 + member, 144)).point(lambda value: value + 9 * member).save(path)


def frame(path, family, member):
    picture(family, member).save(path, exif=taken_at(60 * family + 7 * member))


@pytest.mark.parametrize("write", [copy_of, look_alike, frame])
def test_related_images_stay_on_one_side_also_when_cut_again(cli, tmp_path, write):
    for family in range(12):
        (folder := tmp_path / "in" / "ab"[family % 2]).mkdir(parents=True, exist_ok=True)
        for member in range(3):
            write(folder / f"{family}+{member}.jpg", family, member)
    cli("shard", tmp_path / "in", "--out", tmp_path / "set", "--holdout", 0.5, "--workers", 1)
    cli("shard", tmp_path / "set", "--out", tmp_path / "again", "--holdout", 0.33, "--workers", 1)
    assert (sizes(tmp_path / "set")["val"], sizes(tmp_path / "again")["val"]) == (18, 12)
    assert all(len(splits) == 1 for name in ("set", "again") for splits in sides(tmp_path / name).values())


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 90)), min_size=1, max_size=25))
def test_bursts_are_the_chains_of_frames_moments_apart(frames):
    labels, cameras, seconds = np.array(frames).T
    bursts = find_bursts(labels, np.arange(1, len(frames) + 1, dtype=np.uint64), cameras, seconds)
    linked = (labels == labels[:, None]) & (cameras == cameras[:, None]) & (cameras > 0)
    linked &= abs(seconds - seconds[:, None]) <= BURST_GAP
    others = ~np.eye(len(frames), dtype=bool)
    chained = np.linalg.matrix_power(linked, len(frames))
    assert np.array_equal((bursts == bursts[:, None]) & (bursts > 0) & others, chained & others)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), min_size=1, max_size=80), st.integers(1, 20))
def test_a_holdout_never_empties_a_class_or_parts_a_unit(images, target):
    labels, units = np.array(images).T
    held = choose_holdout(labels.tolist(), range(len(labels)), units.tolist(), dict.fromkeys(range(5), target))
    assert set(labels[~held]) == set(labels)
    assert set(units[held]).isdisjoint(units[~held])


def test_a_stopped_clock_makes_no_burst():
    same = np.ones(40, np.int64)
    assert not find_bursts(same, np.arange(1, 41, dtype=np.uint64), same, same).any()


def test_a_slow_pan_does_not_become_one_unit():
    wide = scene(0, (600, 144))
    frames = signatures(wide.crop((left, 0, left + 200, 144)) for left in range(0, 400, 4))
    units = leakage_groups(np.zeros(len(frames), int), np.zeros(len(frames), np.uint64), frames).numbers()
    assert 5 < np.bincount(units).max() <= MOST_LOOK_ALIKES


def test_holdout_divides_a_set_anew(cli, tmp_path):
    cli("shard", fill(tmp_path / "in", {"a": 20, "b": 10}), "--out", tmp_path / "set")
    cli("shard", fill(tmp_path / "more", {"a": 2, "b": 2}, first=50), "--out", tmp_path / "set", "--split", "test")
    for name, options, expected, automatic in (
        ("copy", [], {"train": 27, "val": 3, "test": 4}, True),
        ("none", ["--holdout", 0], {"train": 30, "test": 4}, False),
        ("half", ["--holdout", 0.5], {"train": 15, "val": 15, "test": 4}, True),
    ):
        cli("shard", tmp_path / "set", "--out", tmp_path / name, *options)
        assert sizes(tmp_path / name) == expected
        assert ShardSet(tmp_path / name).manifest.automatic_holdout == automatic


def test_a_val_that_the_user_chose_never_counts_as_automatic(cli, tmp_path):
    cli("shard", class_folders(tmp_path / "own", {"a": 4, "b": 4}), "--out", tmp_path / "old")
    cli("shard", tmp_path / "old", fill(tmp_path / "new", {"a": 10, "b": 10}, first=50), "--out", tmp_path / "set")
    assert sizes(tmp_path / "set")["val"] > sizes(tmp_path / "old")["val"]
    assert not ShardSet(tmp_path / "set").manifest.automatic_holdout


def test_an_imbalance_that_no_cut_reaches_is_refused(cli, tmp_path):
    command = ["shard", fill(tmp_path / "in", {"a": 25, "b": 9, "c": 1}), "--out", tmp_path / "set", "--holdout", 0]
    cli(*command, "--imbalance", 10, fails="a ratio of 25.0 already")
    cli(*command, "--imbalance", 25)
    assert ShardSet(tmp_path / "set").manifest.splits["train"].counts == [25, 5, 1]


def test_holdout_cuts_val_only_where_the_source_has_none(cli, tmp_path):
    source = class_folders(tmp_path / "own", {"a": 4, "b": 4})
    cli("shard", source, "--out", tmp_path / "set", "--holdout", 0.5, fails="its own val")
    cli("shard", source, "--out", tmp_path / "set")
    assert not ShardSet(tmp_path / "set").manifest.automatic_holdout
    (source / "val").rename(tmp_path / "away")
    cli("shard", source, "--out", tmp_path / "cut", "--holdout", 0.5)
    assert sizes(tmp_path / "cut") == {"train": 4, "val": 4, "test": 4}


@pytest.mark.parametrize(
    ("val", "job", "automatic"), [([5, 1, 0], "same", True), ([5, 1, 0], "other", False), ([20, 4, 0], "same", False)]
)
def test_the_default_holdout_of_version_1_is_told_from_its_counts(val, job, automatic):
    stored = json.loads((ROOT / "tests/data/format-1/set/manifest.json").read_text())
    train = stored["splits"]["train"] | {"counts": [45, 9, 1], "job": "same"}
    stored["splits"] = {"train": train, "val": train | {"counts": val, "job": job}}
    assert parse_manifest(stored, "set").automatic_holdout == automatic
