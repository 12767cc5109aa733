import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.bit_depth import PER_FILE
from longtail.data_prep.images.decode import regular_pixels
from longtail.data_prep.sharding import chunks
from longtail.data_prep.sharding.split_files import stored_file
from longtail.data_prep.sharding.tar_writer import member_header
from longtail.trainer.model.files import read_metadata
from tests.data_prep.test_holdout import sides, sizes
from tests.data_prep.test_images import IN_P3, wide_gamut_profile, with_secrets
from tests.data_prep.test_signatures import camera_frame, saved_again, scene
from tests.helpers import ROOT, contents
from tests.samples import encoded, fill, picture, write_csv

FORMAT_1 = ROOT / "tests" / "data" / "format-1" / "set"


def stored_images(folder):
    """The split, class and bytes of every image."""
    shard_set = ShardSet(folder)
    splits = [shard_set.split(name) for name in shard_set.manifest.splits]
    return {
        (split.name, shard_set.classes[label], split.read(row))
        for split in splits
        for row, label in enumerate(split.labels)
    }


def as_version_1(folder):
    manifest = json.loads((folder / "manifest.json").read_text()) | {"version": 1}
    for split in manifest["splits"].values():
        del split["signatures"], split["ids"], split["groups"], split["group_kinds"]
        split["sources"] = stored_file(folder / split["sources"]["name"]).model_dump()
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("with_old_photos", [False, True])
def test_a_set_grows_without_touching_its_old_images(cli, tmp_path, monkeypatch, with_old_photos):
    old, out, new = tmp_path / "old", tmp_path / "set", tmp_path / "new"
    cli("shard", fill(tmp_path / "in", {"bee": 24, "cat": 10}), "--out", old)
    cli("shard", fill(tmp_path / "test", {"bee": 2, "cat": 2}, first=900), "--out", old, "--split", "test")
    if with_old_photos:
        shutil.copytree(tmp_path / "in", new)
    fill(new, {"ant": 10, "bee": 3, "cat": 3}, first=100)
    before, processed, regularise = contents(old), [], chunks.regularise
    monkeypatch.setattr(chunks, "regularise", lambda *arguments: processed.append(1) or regularise(*arguments))
    cli("shard", old, new, "--out", out, "--workers", 1)

    grown = ShardSet(out)
    assert len(processed) == 16 + 34 * with_old_photos
    assert contents(old) == before
    assert stored_images(old) < stored_images(out)
    assert grown.classes == ["bee", "cat", "ant"]
    assert [grown.manifest.splits[name].counts for name in ("train", "val")] == [[24, 12, 9], [3, 1, 1]]
    assert grown.split("test").record.fingerprint == ShardSet(old).split("test").record.fingerprint
    assert np.array_equal(grown.split("test").signatures(), ShardSet(old).split("test").signatures())


@pytest.mark.parametrize("tie", ["copy", "group"])
def test_new_images_join_the_side_of_their_old_relatives(cli, tmp_path, tie):
    for month in ("old", "new"):
        (tmp_path / month).mkdir()
        rows = [["path", "label", "group"]]
        for family in range(12):
            later = saved_again(scene(family), 1 / 2) if tie == "copy" else picture(family, 1)
            (scene(family) if month == "old" else later).save(tmp_path / month / f"{family}+{month}.png")
            rows.append([f"{family}+{month}.png", "ab"[family % 2], f"p{family}" if tie == "group" else ""])
        write_csv(tmp_path / month / "labels.csv", rows)
    cli("shard", tmp_path / "old" / "labels.csv", "--out", tmp_path / "first", "--holdout", 0.5)
    cli("shard", tmp_path / "first", tmp_path / "new" / "labels.csv", "--out", tmp_path / "set")
    assert sizes(tmp_path / "set") == {"train": 12, "val": 12}
    assert sides(tmp_path / "set") == sides(tmp_path / "first")


@pytest.mark.parametrize("as_a_set", [False, True])
def test_a_corrected_label_wins_and_is_reported(cli, tmp_path, capsys, as_a_set):
    photos = fill(tmp_path / "photos", {"cat": 10, "dog": 10})
    cli("shard", photos, "--out", tmp_path / "old", "--holdout", 0.5, "--workers", 1)
    for number in range(6):
        (photos / "cat" / f"{number:04d}.png").rename(photos / "dog" / f"moved{number}.png")
    if as_a_set:
        cli("shard", photos, "--out", photos := tmp_path / "new", "--holdout", 0.5, "--workers", 1)
    grown = longtail.shard(tmp_path / "old", photos, out=tmp_path / "set", workers=1)
    assert "6 images came again with another label" in capsys.readouterr().err
    assert [(image.old_label, image.label) for image in grown.manifest.relabelled] == [("cat", "dog")] * 6
    assert np.sum([split.counts for split in grown.manifest.splits.values()], axis=0).tolist() == [4, 16]
    old, new = (
        {(as_a_set or split, data) for split, _, data in stored_images(tmp_path / name)} for name in ("old", "set")
    )
    assert old == new


@pytest.fixture
def with_test(cli, tmp_path):
    """A set of two fixed cameras and two photos. The second camera and the second photo are in test."""
    for camera, split in enumerate(("train", "test")):
        for name in ("empty", "fox"):
            (tmp_path / "in" / split / name).mkdir(parents=True)
        scene(10 + camera).save(tmp_path / "in" / split / "fox" / "photo.png")
        for number in range(8):
            camera_frame(number, camera=camera).save(tmp_path / "in" / split / "empty" / f"{number}.png")
    cli("shard", tmp_path / "in", "--out", tmp_path / "old", "--workers", 1)

    def grow(images, *options, **expected):
        for name, image in images.items():
            (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "new" / name)
        cli(
            "shard", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "set", "--workers", 1, *options, **expected
        )
        return expected or {name: split.counts for name, split in ShardSet(tmp_path / "set").manifest.splits.items()}

    return grow


def test_a_new_class_from_the_test_camera_trains(with_test):
    frames = {f"lynx/{number}.png": camera_frame(50 + number, spot=3, camera=1) for number in range(8)}
    assert with_test(frames) == {"train": [8, 1, 8], "test": [8, 1, 0]}


@pytest.mark.parametrize(
    ("name", "image", "choice", "train", "test"),
    [
        ("empty/next.png", camera_frame(50, camera=1), "test", [8, 1], [9, 1]),
        ("fox/copy.png", saved_again(scene(11), 1 / 2), "skip", [8, 1], [8, 1]),
        ("empty/copy.png", saved_again(scene(11), 1 / 2), "train", [9, 1], [8, 1]),
        ("empty/relabelled.png", scene(11), "test", [8, 1], [9, 0]),
        ("empty/relabelled.png", scene(11), "skip", [8, 1], [8, 1]),
        ("empty/relabelled.png", scene(11), "train", [9, 1], [8, 0]),
    ],
)
def test_an_image_that_is_tied_to_test_needs_the_users_word(with_test, name, image, choice, train, test):
    with_test({name: image}, fails="--tied-to-test")
    assert with_test({name: image}, "--tied-to-test", choice) == {"train": train, "test": test}


def test_a_set_that_ignored_colour_profiles_goes_on_ignoring_them(cli, tmp_path):
    source = fill(tmp_path / "new", {"a": 1, "b": 1}, first=70)
    IN_P3.save(source / "a" / "phone.png", icc_profile=wide_gamut_profile())
    cli("shard", FORMAT_1, source, "--out", tmp_path / "set", "--workers", 1)
    train = ShardSet(tmp_path / "set").split("train")
    assert np.array_equal(train.pixels(train.sources().index("a/phone.png")), IN_P3)
    assert not ShardSet(tmp_path / "set").manifest.decoding.colour_profiles


def shrunk_as_in_format_3(file, size):
    image = Image.open(file)
    image.draft(None, (2 * min(size), 2 * min(size)))
    return np.asarray(Image.open(io.BytesIO(encoded(image.resize(size, Image.Resampling.BICUBIC), quality=90))))


@pytest.mark.parametrize("old", [FORMAT_1, FORMAT_1.parents[1] / "format-3" / "set"], ids=["1", "3"])
def test_an_old_set_and_its_models_go_on_shrinking_photos_as_they_did(cli, tmp_path, old):
    source = fill(tmp_path / "new", {"a": 1, "b": 1}, first=70)
    scene(1, (400, 300)).save(photo := source / "a" / "large.jpg")
    expected = shrunk_as_in_format_3(photo, (40, 30))
    for name, sources in {"grown": [old, source], "fresh": [source]}.items():
        cli("shard", *sources, "--out", tmp_path / name, "--short-side", 30, "--workers", 1)
        train = ShardSet(tmp_path / name).split("train")
        assert np.array_equal(train.pixels(train.sources().index("a/large.jpg")), expected) == (name == "grown")
    decoding = read_metadata(old.parent / "finished").decoding
    assert np.array_equal(regular_pixels(photo.read_bytes(), 30, None, decoding)[1], expected)


def test_a_set_without_val_grows_without_one(cli, tmp_path):
    cli("shard", FORMAT_1, fill(tmp_path / "new", {"a": 10, "d": 10}, first=70), "--out", tmp_path / "set")
    assert sizes(tmp_path / "set") == {"train": 28, "test": 3}


def test_images_of_one_name_all_outlast_sharding_again(cli, tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    (old / "train.sources.jsonl").write_text('"x (2)"\n' + '"x"\n' * 7)
    manifest = json.loads((old / "manifest.json").read_text())
    manifest["splits"]["train"]["sources"] = stored_file(old / "train.sources.jsonl").model_dump()
    (old / "manifest.json").write_text(json.dumps(manifest))
    cli("shard", old, "--out", tmp_path / "set")
    assert stored_images(tmp_path / "set") == stored_images(FORMAT_1)
    assert len(set(ShardSet(tmp_path / "set").split("train").sources())) == 8


def test_metadata_in_a_set_of_version_1_does_not_reach_its_copy(cli, tmp_path, monkeypatch):
    source = fill(tmp_path / "in", {"a": 3, "b": 3})
    (source / "a" / "home.jpg").write_bytes(with_secrets("JPEG", picture(7, 7)))
    with monkeypatch.context() as patch:
        patch.setattr("longtail.data_prep.images.decode.bare_jpeg", bytes)
        cli("shard", source, "--out", tmp_path / "old", "--workers", 1)
    as_version_1(tmp_path / "old")
    cli("shard", tmp_path / "old", "--out", tmp_path / "set")
    assert [b"SECRET" in b"".join(contents(tmp_path / name).values()) for name in ("old", "set")] == [True, False]
    assert ShardSet(tmp_path / "set").manifest.fingerprint == ShardSet(tmp_path / "old").manifest.fingerprint


def test_a_split_can_be_added_to_a_set_of_version_1(cli, tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "set")
    cli("shard", fill(tmp_path / "in", {"a": 2, "b": 2}, first=70), "--out", out, "--split", "val")
    assert stored_images(FORMAT_1) < stored_images(out)
    assert (ShardSet(out).manifest.version, ShardSet(out).manifest.white_level) == (4, PER_FILE)


@given(st.sampled_from(["000000001.jpg", "123456789.json"]), st.integers(0, 1 << 30))
def test_a_header_is_what_tarfile_writes(name, size):
    expected = tarfile.TarInfo(name)
    expected.size = size
    assert member_header(name, size) == expected.tobuf(tarfile.USTAR_FORMAT)
