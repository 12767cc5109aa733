"""No score covers an image that trained the model."""

import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from longtail.data_prep.dataset.manifest import MANIFEST
from longtail.scores import evaluate
from longtail.sets import shard
from tests.helpers import ROOT, SMALL, metrics, results, train
from tests.samples import fill, picture

pytestmark = pytest.mark.usefixtures("no_reports")
COUNTS = {"a": 6, "b": 3, "c": 2}
OLD_MODEL = ROOT / "tests" / "data" / "format-1" / "finished"


def photos(folder, counts, first=0):
    return fill(folder, counts, first, size=lambda number: (96, 72))


def smaller_copies(source, folder):
    for file in source.glob("*/*.png"):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((64, 48)).save(folder / file.parent.name / f"copy-{file.stem}.jpg", quality=85)
    return folder


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    """The run `first` trained on images that come back, resized and saved again, in `later`'s val and test."""
    top = tmp_path_factory.mktemp("left-out")
    shard(photos(top / "early", COUNTS), out=top / "only-train", split="train", workers=1)
    train("ce", top / "only-train", top / "first", "epochs=1")
    photos(top / "source" / "train", COUNTS, first=100)
    smaller_copies(top / "early", photos(top / "source" / "test", dict.fromkeys(COUNTS, 2), first=200))
    smaller_copies(photos(top / "one", {"a": 1}), photos(top / "source" / "val", dict.fromkeys(COUNTS, 1), first=300))
    smaller_copies(photos(top / "two", {"a": 2}, first=100), top / "source" / "test")
    photos(top / "source" / "test", {"z": 1}, first=400)
    shard(top / "source", out=top / "later", workers=1)
    return top


def test_a_set_without_val_or_test_gives_a_model_and_no_score(cli, top):
    found = results(top / "first")
    assert (found["top1"], found["images"], found["left_out"]["trained_on"]) == (None, 0, 11)
    printed = cli("train", "ce", "--data", top / "only-train", "--out", top / "first", *SMALL, "epochs=1").out
    assert "has no score" in printed
    assert "top-1" not in printed
    assert "has no score" in (top / "first" / "report.html").read_text()
    assert "no score" in cli("report", top / "first", top / "first").out


def test_an_export_cannot_tell_and_refuses_the_split_that_trained_it(cli, top, tmp_path):
    cli("export", top / "first", "--format", "safetensors", "--out", model := tmp_path / "model.safetensors")
    found = evaluate(model, top / "later")
    assert (found["images"], found["knows_training_images"], found["left_out"]["trained_on"]) == (19, False, None)
    assert "Cannot tell" in cli("eval", model, "--data", top / "later").out
    cli("eval", model, "--data", top / "only-train", fails="Images of the 'train' split trained")


def test_a_model_finds_its_record_only_beside_itself_and_a_damaged_one_is_refused(cli, top, tmp_path):
    (tmp_path / "link").symlink_to(top / "first" / "model.safetensors")
    assert evaluate(tmp_path / "link", top / "later")["left_out"]["trained_on"] == 11
    alone = shutil.copy(top / "first" / "model.safetensors", tmp_path / "renamed")
    assert not evaluate(alone, top / "later")["knows_training_images"]
    cli("eval", alone, "--data", top / "only-train", fails="Images of the 'train' split trained")
    (record,) = (top / "first").glob("trained-images-*")
    (tmp_path / record.name).write_bytes(record.read_bytes())
    assert evaluate(alone, top / "later")["left_out"]["trained_on"] == 11
    (tmp_path / record.name).write_bytes(record.read_bytes()[:-9] + b"?" * 9)
    cli("eval", alone, "--data", top / "later", fails=f"{record.name} is damaged")


def test_a_fixed_cameras_new_frames_are_scored_and_its_training_frames_are_not(tmp_path):
    random, scene = np.random.default_rng(0), np.asarray(picture(0, 0, (96, 96)), float)
    for split, name, number in itertools.product(("train", "test"), ("ok", "defect"), range(12)):
        frame = (scene + random.normal(0, 1, scene.shape)).clip(0, 255).astype(np.uint8)
        frame[7 * number : 7 * number + 2 * (name == "defect"), 40:42] = 0
        (tmp_path / "source" / split / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / "source" / split / name / f"{number}.png")
    shutil.copy(tmp_path / "source/train/ok/0.png", tmp_path / "source/test/ok/again.png")
    shard(tmp_path / "source", out=tmp_path / "set", holdout=0, workers=1)
    run = train("ce", tmp_path / "set", tmp_path / "run", "epochs=1")
    for found in (results(run), evaluate(run, tmp_path / "set")):
        assert (found["images"], found["left_out"]["trained_on"]) == (24, 1)


def test_eval_leaves_out_resized_copies_and_unknown_classes(cli, top):
    found = evaluate(top / "first", top / "later")
    assert (found["images"], found["left_out"]) == (8, {"trained_on": 11, "unknown_class": 1})
    assert "Left out: 11 images that trained the model" in cli("eval", top / "first", "--data", top / "later").out
    assert evaluate(top / "first", top / "early")["top1"] is None


@pytest.mark.parametrize(
    ("recipe", "setting"), [("ce", "start"), ("ce", "pretrained"), ("kd", "stages.student.distill.teacher")]
)
def test_the_images_of_other_models_count_as_trained_on(top, tmp_path, recipe, setting):
    found = results(train(recipe, top / "later", tmp_path, "epochs=1", f"{setting}={top / 'first'}"))
    for scores in (found, found["stages"][-1], evaluate(tmp_path, top / "later")):
        assert (scores["images"], scores["left_out"]) == (6, {"trained_on": 11 + 2, "unknown_class": 1})
    assert (metrics(tmp_path)[-1]["val_images"], metrics(tmp_path)[-1]["val_left_out"]["trained_on"]) == (3, 1)
    assert "copy" not in (tmp_path / "predictions.csv").read_text() + (tmp_path / "examples.json").read_text()


def test_a_model_of_version_1_cannot_tell_and_nor_can_its_student(cli, top, tmp_path):
    assert evaluate(OLD_MODEL, top / "later")["left_out"]["trained_on"] is None
    assert "Cannot tell" in cli("eval", OLD_MODEL, "--data", top / "later").out
    train("kd", top / "later", tmp_path, "epochs=1", f"stages.student.distill.teacher={OLD_MODEL}")
    for scores in (results(tmp_path), evaluate(tmp_path, top / "later")):
        assert (scores["knows_training_images"], scores["left_out"]["trained_on"]) == (False, 2)


def test_a_published_test_split_stays_whole_and_states_the_count(cli, top, tmp_path):
    shard(top / "later", out=tmp_path, workers=1)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps(manifest | {"dataset": "cifar10"}))
    found = evaluate(top / "first", tmp_path)
    assert (found["images"], found["left_out"]["trained_on"], found["trained_on_kept"]) == (19, 0, 11)
    assert "scored whole, with 11 images" in cli("eval", top / "first", "--data", tmp_path).out
