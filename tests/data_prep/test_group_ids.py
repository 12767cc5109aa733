"""Groups across tables and sets, and the key that keeps their ids private."""

import json
from itertools import count

import numpy as np
import pytest
import xxhash

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding.split_files import stored_file
from tests.data_prep.test_holdout import sides, sizes
from tests.helpers import contents
from tests.samples import fill, picture, write_csv

ONCE, TWICE = list(range(12)), 2 * list(range(12))
PATIENT = {"patient_id": "MRN{}"}
LESION_FIRST = {"lesion_id": "L{}x{month}", **PATIENT}


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Writes a table with a new image, GROUP+NUMBER.png, for each of `groups`. `columns` holds the cells' patterns."""
    monkeypatch.chdir(tmp_path)
    numbers = count()

    def write(month, groups, columns=PATIENT, splits=None):
        rows = [["path", "label", *columns, *(["split"] if splits else [])]]
        for at, (group, number) in enumerate(zip(groups, numbers, strict=False)):
            picture(group % 2, number, (8, 8)).save(path := f"{group}+{number}.png")
            cells = [pattern.format(group, month=month, number=number) for pattern in columns.values()]
            rows.append([path, "ab"[group % 2], *cells, *([splits[at]] if splits else [])])
        return write_csv(f"{month}.csv", rows)

    return write


@pytest.fixture
def shard(cli):
    return lambda *words, **expected: cli("shard", *words, "--workers", 1, **expected)


def assert_no_leak(folder):
    assert sorted(set(map(tuple, sides(folder).values()))) == [("train",), ("val",)]


def as_version_2(folder, spelling):
    """With the one unkeyed hash that format 2 had for an image's group."""
    manifest = json.loads((folder / "manifest.json").read_text()) | {"version": 2}
    for name, split in manifest["splits"].items():
        groups = [spelling.format(source.partition("+")[0]) for source in ShardSet(folder).split(name).sources()]
        hashes = [(xxhash.xxh3_64_intdigest(group.encode()), 0) for group in groups]
        np.save(folder / split["groups"]["name"], np.array(hashes, np.uint64))
        split["groups"] = stored_file(folder / split["groups"]["name"]).model_dump()
        del split["group_kinds"]
    del manifest["decoding"], manifest["relabelled"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


SHAPES = {
    "one follow-up each": (TWICE, PATIENT, ONCE, PATIENT),
    "one first photo each": (ONCE, PATIENT, TWICE, PATIENT),
    "a new lesion": (TWICE, LESION_FIRST, TWICE, LESION_FIRST),
    "columns in another order": (TWICE, LESION_FIRST, TWICE, PATIENT | {"lesion_id": "L{number}"}),
    "lesions are no longer listed": (TWICE, LESION_FIRST, ONCE, PATIENT),
    "lesions are listed from now on": (TWICE, PATIENT, TWICE, LESION_FIRST),
    "another title": (TWICE, PATIENT, ONCE, {"Subject No": "mrn{}"}),
    "plain numbers": (TWICE, {"lesion_id": "{number}", "patient_id": "{}"}, ONCE, {"patient": "{}.0"}),
    "few values under a bare title": (TWICE, PATIENT, [0, 1] * 9, {"patient": "MRN{}"}),
}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_patient_is_the_same_in_every_table(shard, table, shape, at_once):
    first, second = table("may", *shape[:2]), table("june", *shape[2:])
    if not at_once:
        shard(first, "--out", first := "old", "--holdout", 0.5)
    shard(first, second, "--out", "set", "--holdout", 0.5)
    assert_no_leak("set")
    assert sum(sizes("set").values()) == len(shape[0]) + len(shape[2])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (PATIENT, {}, "no patient ids"),
        (LESION_FIRST, {"lesion_id": "L{}xmay"}, "no patient ids"),
        ({}, PATIENT, "does not know those of its own"),
    ],
)
def test_growth_without_the_ids_of_one_side_is_refused(shard, table, old, new, cause):
    shard(table("may", TWICE, old), "--out", "old")
    command = ["old", table("june", TWICE, new), "--out", "set"]
    shard(*command, fails=cause)
    shard(*command, "--group-ids", "new")


def test_ids_that_come_late_mend_an_automatic_holdout(shard, table):
    may = table("may", 2 * TWICE)
    shard(may, "--out", "old", "--group-column", "none", "--holdout", 0.2)
    assert {"train", "val"} in sides("old").values()
    shard("old", may, table("june", range(12, 24)), "--out", "set")
    assert_no_leak("set")


def test_sequences_that_are_counted_anew_need_the_users_word(shard, table):
    columns, splits = {"seq_id": "{}"}, 2 * (6 * ["train"] + 6 * ["test"])
    shard(table("may", TWICE, columns, splits), "--out", "old")
    june = table("june", TWICE, columns)
    shard("old", june, "--out", "set", fails="counted from the start again")
    shard("old", june, "--out", "set", "--group-ids", "same", fails="12 new images would leak")
    shard("old", june, "--out", "set", "--group-ids", "new")
    assert sizes("set") == {"train": 36, "test": 12}
    shard("old", june, "--out", "set", "--group-ids", "same", "--tied-to-test", "test", fails="new --out")
    shard("set", table("july", [11], columns), "--out", "next", "--group-ids", "same")
    assert sizes("next") == {"train": 37, "test": 12}


@pytest.mark.parametrize("choice", [[], ["--tied-to-test", "test"]])
def test_a_group_that_is_in_train_and_test_already_grows_in_train(shard, table, choice):
    shard(table("may", [0, 0, 1, 1, 2, 3], splits=["train", "test", "train", "train", "test", "test"]), "--out", "old")
    shard("old", table("june", [0, 0]), "--out", "set", *choice)
    assert sizes("set") == {"train": 5, "test": 3}


def test_a_split_that_is_added_later_may_not_share_groups_with_train(shard, table):
    train, test = table("train", ONCE), table("test", [10, 11, 12, 13])
    remark = "test shares 2 groups with train"
    assert remark in shard(train, test, "--out", "at-once", "--holdout", 0).err
    shard(train, "--out", "later", "--holdout", 0)
    command = [test, "--out", "later", "--split", "test"]
    shard(*command, fails="share 2 groups")
    shard(*command, "--tied-to-test", "skip")
    assert sizes("later") == {"train": 12, "test": 2}


def test_a_set_that_is_handed_on_gives_no_id_back(shard, table, tmp_path, monkeypatch):
    may, june = table("may", TWICE), table("june", ONCE)
    shard(may, "--out", "mine", "--group-key", "my.key")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "someone-else"))
    shard(may, "--out", "theirs")
    mine, theirs = ShardSet("mine"), ShardSet("theirs")
    assert mine.manifest.fingerprint == theirs.manifest.fingerprint
    assert set(mine.split("train").groups()["patient"]).isdisjoint(theirs.split("train").groups()["patient"])
    stored, key = b"".join(contents(tmp_path / "mine").values()), (tmp_path / "my.key").read_text().strip()
    assert not any(secret in stored for secret in (b"mrn1", b"MRN1", key.encode(), bytes.fromhex(key)))
    assert (tmp_path / "my.key").stat().st_mode & 0o777 == 0o600

    shard("mine", june, "--out", "set", fails="--group-key")
    shard(june, "--out", "mine", "--split", "test", fails="--group-key")
    shard(june, "--out", "their-june")
    shard("mine", "their-june", "--out", "both", fails="different keys")
    shard("mine", june, "--out", "set", "--group-key", "my.key")
    shard("mine", may, june, "--out", "by-table")
    assert_no_leak("set")
    assert_no_leak("by-table")


@pytest.mark.parametrize(("key", "cause"), [("set/key", "handed on with the set"), ("may.csv", "not a group key")])
def test_a_key_that_would_not_be_secret_is_refused(shard, table, key, cause):
    shard(table("may", TWICE), "--out", "set", "--group-key", key, fails=cause)


@pytest.mark.parametrize(("columns", "spelling"), [(PATIENT, "mrn{}"), (PATIENT | LESION_FIRST, "0:mrn{}")])
def test_a_set_of_format_2_grows_and_its_copy_hides_the_ids(shard, table, tmp_path, columns, spelling):
    shard(table("may", TWICE, columns), "--out", "old", "--holdout", 0.5)
    as_version_2(tmp_path / "old", spelling)
    shard("old", "--out", "copy")
    guess = xxhash.xxh3_64_intdigest(spelling.format(3).encode()).to_bytes(8, "little")
    assert [guess in b"".join(contents(tmp_path / name).values()) for name in ("old", "copy")] == [True, False]
    june = table("june", TWICE, columns)
    for name in ("old", "copy"):
        shard(name, june, "--out", f"grown-{name}")
        assert_no_leak(f"grown-{name}")
    shard("old", fill(tmp_path / "photos", {"a": 2, "b": 2}), "--out", "with-photos")
