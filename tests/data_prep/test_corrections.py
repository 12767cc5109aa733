import json

import pytest
import torch
from safetensors.torch import load_file

import longtail
from longtail.data_prep.dataset.decisions import ClassDecision
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ShardSet
from tests.helpers import contents, train
from tests.samples import fill, write_csv

HEADER = ("source", "label", "remove")


def images_of(folder):
    """The split, class and bytes of each source."""
    shard_set = ShardSet(folder)
    splits = [shard_set.split(name) for name in shard_set.manifest.splits]
    return {
        source: (split.name, shard_set.classes[split.labels[row]], split.read(row))
        for split in splits
        for row, source in enumerate(split.sources())
    }


@pytest.fixture
def correct(cli, tiny_set, tmp_path):
    def run(*rows, old=tiny_set, out="new", fails=None):
        file = write_csv(tmp_path / "corrections.csv", [HEADER, *rows])
        return cli("shard", old, "--corrections", file, "--out", tmp_path / out, "--workers", 1, fails=fails)

    return run


def test_images_are_relabelled_and_removed(cli, correct, tiny_set, tmp_path):
    before, old = contents(tiny_set), images_of(tiny_set)
    labels = {"train/ant/0001.png": "bee", "test/cat/2000.png": "dog", "train/ant/0002.png": "=1+1"}
    rows = [(source, label.replace("=", "'="), "") for source, label in labels.items()]
    said = correct(*rows, ("train/bee/0003.png", "bee", "TRUE"), ("train/bee/0004.png", "", "no")).err
    removed = old.pop("train/bee/0003.png")[2]
    assert images_of(tmp_path / "new") == {s: (split, labels.get(s, c), data) for s, (split, c, data) in old.items()}
    assert not [name for name, data in contents(tmp_path / "new").items() if removed in data or b"bee/0003" in data]
    assert contents(tiny_set) == before
    assert "3 relabelled, 1 removed" in said and "New classes: '=1+1'" in said
    assert len(json.loads(cli("inspect", tmp_path / "new", "--json", "--verify").out)["relabelled"]) == 3


def test_classes_are_renamed_merged_and_removed(correct, tiny_set, tmp_path):
    classes = {"ant": "Ant", "bee": "dog", "eel": None}
    correct(("ant", "Ant"), ("bee", "dog"), ("eel", "", "x"), ("train/cat/0000.png", "ant"))
    expected = {
        s: (split, classes.get(c, c), data) for s, (split, c, data) in images_of(tiny_set).items() if c != "eel"
    }
    expected["train/cat/0000.png"] = ("train", "Ant", expected["train/cat/0000.png"][2])
    assert images_of(tmp_path / "new") == expected
    assert ShardSet(tmp_path / "new").classes == ["Ant", "cat", "dog", "fox"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("ant", "emu"), ("ant/0001.png", "bee")], "neither as an image nor as a class: 'ant/0001.png'"),
        ([("", "bee")], "neither as an image"),
        ([("train/ant/0001.png", "bee"), ("train/ant/0001.png", "", "true")], "in two ways"),
        ([("train/ant/0001.png", "", "perhaps")], "`remove` is 'perhaps'"),
        ([("train/ant/0001.png", "Bee")], "differ only in letter case"),
        ([("train/ant/0001.png", "bee", "", "large")], "more cells than the header"),
        ([("ant", "bee"), ("bee", "cat")], "also changes that class"),
        ([("train/ant/0001.png", "bee"), ("bee", "", "true")], "also changes that class"),
        ([("train/ant/0001.png", "ant")], "changes nothing"),
        ([(name, "", "true") for name in ("ant", "bee", "cat", "dog", "eel", "fox")], "removes every image"),
    ],
)
def test_a_doubtful_file_changes_nothing(correct, tmp_path, rows, message):
    correct(*rows, fails=message)
    assert not (tmp_path / "new").exists()


def test_a_file_as_a_spreadsheet_or_r_saves_it_gives_the_same_set(correct, tiny_set, tmp_path):
    correct(("train/ant/0001.png", "bee", ""), ("train/ant/0002.png", "", "true"))
    text = "\ufeffChecked in May\r\n\r\nRemove;Note;Source ;LABEL\r\nNA;a, b;train/ant/0001.png; bee\r\n;;;\r\n"
    (file := tmp_path / "saved.csv").write_text(text + '"TRUE";;"train/ant/0002.png";NA\r\n')
    saved = longtail.shard(tiny_set, corrections=file, out=tmp_path / "saved", workers=1)
    assert contents(saved.folder) == contents(tmp_path / "new")


def test_corrections_outlast_growing_from_the_uncorrected_folder(cli, correct, tmp_path):
    photos = fill(tmp_path / "in", {"ant": 8, "bee": 8, "cat": 4})
    cli("shard", photos, "--out", tmp_path / "old")
    correct(("ant/0001.png", "cat"), ("bee/0002.png", "", "true"), ("bee", "wasp"), old=tmp_path / "old")
    correct(("wasp", "hornet"), old=tmp_path / "new", out="newer")
    fill(photos, {"ant": 0, "bee": 1}, first=50)
    said = cli("shard", tmp_path / "newer", photos, "--out", tmp_path / "grown").err
    old, grown = images_of(tmp_path / "newer"), images_of(tmp_path / "grown")
    assert old.items() < grown.items()
    assert [(source, grown[source][1]) for source in grown.keys() - old.keys()] == [("in:bee/0050.png", "hornet")]
    assert "Left out 1 image" in said and "corrected label of 1 image" in said and "'bee' -> 'hornet'" in said


def test_a_models_classes_follow_only_the_renamings_that_came_after_it():
    changes = [("rename", "a", "b"), ("rename", "c", "a"), ("rename", "d", "f"), ("merge", "e", "f")]
    decisions = [ClassDecision(action=action, old=old, new=new) for action, old, new in changes]
    manifest = Manifest(classes=list("baf"), decisions=decisions)
    assert ["".join(manifest.class_map(names)) for names in ("acde", "bcde", "baf")] == ["baff", "baff", "baf"]
    assert ["".join(manifest.current_names(names)) for names in ("acde", "bcde", "baf")] == ["bafe", "bafe", "baf"]


def test_start_follows_a_renamed_class(correct, tiny_set, tmp_path, no_reports):
    correct(("bee", "wasp"), ("fox", "ant"))
    old = train("ce", tiny_set, tmp_path / "first", "epochs=1")
    untrained = "stages=[{action: {name: adjust-logits, tau: 0}}]"
    new = train("ce", tmp_path / "new", tmp_path / "second", untrained, f"start={old}")
    theirs, ours = (load_file(run / "model.safetensors")["head.weight"] for run in (old, new))
    assert torch.equal(ours, theirs[:5])
