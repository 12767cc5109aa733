"""Decisions last, and an image is known by its content, in the cases that random histories do not reach."""

import json
import shutil
from pathlib import Path

import pytest

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.dataset.decisions import kept_among, removed_among
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.identity import id_text, image_id
from tests.data_prep.test_holdout import sizes
from tests.data_prep.test_signatures import camera_frame, scene
from tests.helpers import ROOT, contents
from tests.samples import fill, picture, write_csv


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard(*sources, **options):
    return longtail.shard(*sources, workers=1, **options)


def correct(old, new, *rows, header=("source", "label", "remove"), **options):
    return shard(old, corrections=write_csv(f"{new}.csv", [header, *rows]), out=new, **options)


def labels(folder, *splits):
    """The class of each image, by its name without a source's prefix."""
    shard_set = ShardSet(folder)
    return {
        name.rpartition(":")[2]: shard_set.classes[label]
        for split in map(shard_set.split, splits or shard_set.manifest.splits)
        for name, label in zip(split.sources(), split.labels, strict=True)
    }


def id_of(file):
    return id_text(image_id(Path(file).read_bytes()))


def forget_ids(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    for split in manifest["splits"].values():
        del split["ids"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_name_that_two_splits_share_needs_a_split_or_an_id():
    shard(fill(Path("photos"), {"ant": 3, "bee": 3}), out="set", holdout=0)
    shard(fill(Path("later"), {"bee": 2, "ant": 2}), out="set", split="test")
    with pytest.raises(UserError, match="several images"):
        correct("set", "new", ("ant/0001.png", "bee"))
    rows = [("ant/0001.png", "train", "", "bee"), ("bee/0001.png", "", id_of("later/bee/0001.png"), "ant")]
    correct("set", "new", *rows, header=("source", "split", "longtail_id", "label"))
    assert labels("new", "train") == labels("set", "train") | {"ant/0001.png": "bee"}
    assert labels("new", "test") == labels("set", "test") | {"bee/0001.png": "ant"}
    with pytest.raises(UserError, match="neither as an image"):
        correct("set", "other", ("ant/0002.png", id_text(5), "bee"), header=("source", "longtail_id", "label"))


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_shrunk_set_knows_its_images_and_those_that_were_removed(has_ids):
    for number in range(8):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        scene(number).save(folder / f"{number}.png")
    shard("photos", out="set", holdout=0)
    if not has_ids:
        forget_ids(Path("set"))
    correct("set", "corrected", ("a/0.png", "", "true"), ("a/2.png", "b"))
    shard("corrected", out="small", short_side=64)
    for file in Path("photos").glob("*/*"):
        file.rename(file.with_stem(f"{file.stem}x"))
    scene(9).save("photos/b/9.png")
    shard("small", "photos", out="grown", short_side=96)
    assert labels("grown") == labels("corrected") | {"b/9.png": "b"}


def test_new_frames_of_a_fixed_camera_are_not_taken_for_old_ones():
    for month, numbers in (("may", range(6)), ("june", range(6, 12))):
        Path(month, "empty").mkdir(parents=True)
        for number in numbers:
            camera_frame(number).save(f"{month}/empty/{number}.png")
    shard(fill(Path("may"), {"fox": 2}), out="set", holdout=0)
    forget_ids(Path("set"))
    shard("set", "june", out="grown", class_depth=1)
    assert sizes("grown") == {"train": 14}


def test_a_removed_class_stays_out_and_the_same_command_is_then_done():
    photos = fill(Path("photos"), {"ant": 3, "blurry": 3, "cat": 3})
    shard(photos, out="set")
    correct("set", "clean", ("blurry", "", "true"))
    shutil.copytree(photos / "blurry", photos / "bad")
    fill(photos, {"dog": 2, "blurry": 2}, first=50)
    assert shard("clean", photos, out="grown").classes == ["ant", "cat", "dog"]
    assert labels("grown") == labels("clean") | {"dog/0050.png": "dog", "dog/0051.png": "dog"}
    before = contents(Path("grown"))
    shard("clean", photos, out="grown")
    assert contents(Path("grown")) == before


def test_a_folder_from_before_two_classes_swapped_names_does_not_swap_them_back():
    photos = fill(Path("photos"), {"ant": 3, "bee": 3})
    first = shard(photos, out="set")
    for step, (old, new) in enumerate([("ant", "spare"), ("bee", "ant"), ("spare", "bee")]):
        swapped = correct(f"set{step or ''}", f"set{step + 1}", (old, new)).manifest
    fill(photos, {"ant": 1}, first=50)
    shard("set3", photos, out="grown")
    assert labels("grown") == labels("set3") | {"ant/0050.png": "bee"}
    assert swapped.class_map(first.classes, first.manifest.class_decision_keys) == ["bee", "ant"]
    assert swapped.class_map(swapped.classes, swapped.class_decision_keys) == swapped.classes


def test_classes_that_merge_under_a_new_name_take_the_weights_of_the_largest():
    first = shard(fill(Path("photos"), {"ant": 2, "bee": 5, "cat": 3, "dog": 2}), out="set")
    manifest = correct("set", "new", ("ant", "insect"), ("bee", "insect"), ("cat", "insect")).manifest
    assert manifest.current_names(first.classes) == ["ant", "insect", "cat", "dog"]
    assert manifest.class_map(first.classes) == ["insect", "insect", "insect", "dog"]
    assert manifest.lineage == first.manifest.fingerprint != manifest.fingerprint


def test_removing_one_of_two_identical_images_keeps_the_other():
    photos = fill(Path("photos"), {"ant": 3, "bee": 3})
    shutil.copy(photos / "ant/0000.png", photos / "bee/copy.png")
    shard(photos, out="set")
    correct("set", "clean", ("bee/copy.png", "", "true"))
    shard("clean", photos, out="grown")
    assert labels("grown") == {name: label for name, label in labels("set").items() if name != "bee/copy.png"}


def test_a_removed_image_can_be_restored_and_a_kept_one_is_remembered():
    first = shard(fill(Path("photos"), {"ant": 3, "bee": 3}), out="set", holdout=0).split("train")
    rows = [("ant/0001.png", "true", ""), ("bee/0000.png", "", "true")]
    decisions = correct("set", "clean", *rows, header=("source", "remove", "keep")).manifest.decisions
    assert removed_among(decisions, first.keys()).tolist() == [name == "ant/0001.png" for name in first.sources()]
    assert kept_among(decisions, first.keys()).tolist() == [name == "bee/0000.png" for name in first.sources()]
    correct("clean", "restored", (id_of("photos/ant/0001.png"), "true"), header=("longtail_id", "restore"))
    shard("restored", "photos", out="grown")
    assert labels("grown") == labels("set")


def test_photos_that_a_review_left_out_stay_out_and_a_replaced_file_is_refused():
    shard(fill(Path("photos"), {"ant": 3, "bee": 3}), out="set", holdout=0)
    fill(Path("new"), {"ant": 2}, first=50)
    rows = [("new/ant/0050.png", "bee", ""), ("new/ant/0051.png", "", "true")]
    header = ("path", "label", "longtail_id", "remove")
    table = write_csv("labels.csv", [header, *((path, label, id_of(path), out) for path, label, out in rows)])
    shard("set", table, out="labelled")
    shard("labelled", fill(Path("new"), {"ant": 0, "bee": 1}, first=60), out="grown")
    assert sizes("grown") == {"train": 8}
    picture(5, 5).save("new/ant/0050.png")
    with pytest.raises(UserError, match="changed after the labels were chosen"):
        shard("set", table, out="other")


def test_a_photo_that_moves_to_the_test_folder_moves_in_the_set():
    fill(Path("photos/train"), {"ant": 3, "bee": 3})
    fill(Path("photos/test"), {"ant": 1, "bee": 1}, first=50)
    shard("photos", out="set")
    Path("photos/train/ant/0000.png").rename("photos/test/ant/0000.png")
    shard("set", "photos", out="moved")
    assert sizes("moved") == {"train": 5, "test": 3}
    Path("photos/test/ant/0000.png").rename("photos/train/ant/0000.png")
    with pytest.raises(UserError, match="--tied-to-test"):
        shard("moved", "photos", out="back")
    shard("moved", "photos", out="back", tied_to_test="train")
    assert sizes("back") == sizes("set")


@pytest.mark.parametrize(
    ("named", "choice", "expected"),
    [
        ("train", "skip", {"train": 4, "test": 2}),
        ("train", "test", {"train": 4, "test": 3}),
        ("val", "skip", {"train": 4, "test": 2}),
        ("test", "skip", {"train": 4, "test": 2}),
        ("test", "test", {"train": 3, "test": 4}),
    ],
)
def test_a_new_table_that_names_a_split_cannot_part_a_patient(named, choice, expected):
    def table(name, rows):
        for number, _, _ in rows:
            picture(number % 2, number).save(f"{number}.png")
        cells = [(f"{number}.png", "ab"[number % 2], split, f"MRN{patient:06d}") for number, split, patient in rows]
        return write_csv(name, [("path", "label", "split", "patient_id"), *cells])

    shard(table("may.csv", [(number, "train" if number < 4 else "test", number) for number in range(6)]), out="set")
    june = table("june.csv", [(10, named, 0 if named == "test" else 4)])
    with pytest.raises(UserError, match="would leak"):
        shard("set", june, out="grown", label_column="label")
    shard("set", june, out="grown", label_column="label", tied_to_test=choice)
    assert sizes("grown") == expected


def test_holdout_applies_to_a_set_that_loses_an_image():
    shard(fill(Path("photos"), {"ant": 5, "bee": 5}), out="set")
    correct("set", "new", ("ant/0001.png", "", "true"), holdout=0)
    assert sizes("new") == {"train": 9}


def test_names_get_one_prefix_however_often_a_set_grows():
    for month in range(4):
        fill(Path("g"), {"a": 1, "b": 1}, first=month)
        grown = shard(*[f"set{month - 1}"][:month], "g", out=f"set{month}", holdout=0)
    assert "g:a/0003.png" in grown.split("train").sources()


@pytest.mark.parametrize(
    ("old", "new", "classes"),
    [
        (["0101", "101", "0202", "303"], [], ["0101", "101", "0202", "303"]),
        (["001", "002", "010"], ["1", "10"], ["001", "002", "010"]),
        (["1", "2"], ["01", "02"], ["1", "2"]),
        (["0101", "101"], ["101", "0101"], ["0101", "101"]),
        (["101", "303"], ["0101", "303", "7"], None),
    ],
)
def test_leading_zeros_are_part_of_a_code_unless_they_are_padding(old, new, classes):
    sources = [fill(Path("old"), dict.fromkeys(old, 2))]
    if new:
        sources.append(fill(Path("new"), dict.fromkeys(new, 2), first=50))
    if classes is None:
        with pytest.raises(UserError, match="leading zeros"):
            shard(*sources, out="set")
    else:
        assert shard(*sources, out="set").classes == classes


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_set_of_an_earlier_format_grows_without_doubling(version):
    old = ShardSet(ROOT / "tests" / "data" / f"format-{version}" / "set")
    train, photos = old.split("train"), fill(Path("photos"), dict.fromkeys(old.classes, 1), first=700)
    for row, label in enumerate(train.labels):
        (photos / old.classes[label] / f"again{row}.png").write_bytes(train.read(row))
    grown = shard(old, photos, out="grown", holdout=0)
    assert sizes("grown") == sizes(old.folder) | {"train": len(train) + len(old.classes)}
    assert grown.manifest.version == 4 and grown.split("train").ids().all()


def test_the_corrections_of_format_3_still_hold():
    """That set was made from this folder: a/0001 became b, b/0002 was removed, c became e, and d merged into a."""
    old = ROOT / "tests" / "data" / "format-3" / "set"
    grown = shard(old, fill(Path("photos"), {"a": 6, "b": 5, "c": 5, "d": 3}), out="grown")
    assert labels("grown") == labels(old) | {"c/0004.png": "e", "d/0002.png": "a"}
    assert grown.manifest.class_map(["a", "b", "c", "d"]) == ["a", "b", "e", "a"]
