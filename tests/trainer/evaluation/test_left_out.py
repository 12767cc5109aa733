"""No score covers an image that trained the model."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from longtail.data_prep.dataset.manifest import MANIFEST
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.scores import evaluate
from longtail.sets import shard
from longtail.trainer.evaluation.selection import COMPLETE, HASHES, RECORD_FILES, SIGNATURES
from longtail.trainer.model.files import read_model, save_model
from tests.helpers import ROOT, SMALL, metrics, need_extra, results, train
from tests.samples import fill, picture, write_csv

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


def test_an_export_cannot_tell_resized_copies_and_refuses_the_split_that_trained_it(cli, top, tmp_path):
    cli("export", top / "first", "--format", "safetensors", "--out", model := tmp_path / "model.safetensors")
    found = evaluate(model, top / "later")
    assert (found["images"], found["knows_training_images"], found["left_out"]["trained_on"]) == (19, False, None)
    assert "Cannot tell" in cli("eval", model, "--data", top / "later").out
    cli("eval", model, "--data", top / "only-train", fails="Images of the 'train' split trained")


@pytest.mark.parametrize("kind", ["safetensors", "onnx"])
def test_an_export_leaves_out_its_training_images_wherever_they_are(cli, top, tmp_path, kind):
    if kind == "onnx":
        need_extra("onnxscript")
    cli("export", top / "first", "--format", kind, "--out", model := tmp_path / f"model.{kind}")
    mixed = shutil.copytree(top / "early", tmp_path / "mixed" / "test")
    photos(mixed, {"a": 2, "b": 1}, first=700)
    shard(mixed.parent, out=tmp_path / "shrunk", short_side=40, workers=1)
    for data in (mixed, tmp_path / "shrunk"):
        found = evaluate(model, data)
        assert (found["images"], found["left_out"]["trained_on"]) == (3, 11)
    # The originals are in this set's train, so their resized copies in its test are recognised too.
    shutil.copytree(top / "early", tmp_path / "both" / "train")
    smaller_copies(top / "early", photos(tmp_path / "both" / "test", {"a": 2}, first=800))
    shard(tmp_path / "both", out=tmp_path / "both-set", holdout=0, workers=1)
    assert evaluate(model, tmp_path / "both-set")["left_out"]["trained_on"] == 11


def test_an_export_of_a_refitted_run_is_never_scored_on_a_corrected_val(cli, tmp_path):
    shard(photos(tmp_path / "source", {"a": 10, "b": 10}), out=tmp_path / "set", holdout=0.3, workers=1)
    run = train("ce", tmp_path / "set", tmp_path / "run", "epochs=1", "refit=true")
    corrections = write_csv(tmp_path / "c.csv", [("source", "label"), ("a", "c")])
    shard(tmp_path / "set", corrections=corrections, out=tmp_path / "next", workers=1)
    photos(tmp_path / "source", {"b": 10}, first=50)
    shard(tmp_path / "next", tmp_path / "source", out=tmp_path / "grown", workers=1)
    cli("export", run, "--format", "safetensors", "--out", model := tmp_path / "model.safetensors")
    found = evaluate(model, tmp_path / "grown")
    assert (found["images"], found["left_out"]["trained_on"]) == (10, 20)
    cli("export", run, "--format", "safetensors", "--omit-hashes", "--out", without_hashes := tmp_path / "bare")
    assert not len(read_model(without_hashes).extras[HASHES])
    cli("eval", without_hashes, "--data", tmp_path / "grown", fails="may be in this set's val")

    where = ("--data", tmp_path / "set", "--out", tmp_path / "second", *SMALL, "epochs=1")
    cli("train", "ce", *where, f"start={run}", fails=f"Give {run / 'before-refit.safetensors'} in its place")
    cli("train", "kd", *where, f"teacher={run}", fails="could not be scored")
    cli("train", "kd", *where, f"teacher={run / 'before-refit.safetensors'}")
    assert results(tmp_path / "second")["images"] == 6
    assert (
        results(train("ce", tmp_path / "set", tmp_path / "third", f"start={run}", "scored_split=train"))["top1"] is None
    )


def test_a_students_unlabelled_images_count_as_trained_on(cli, top, tmp_path):
    pool = photos(tmp_path / "pool", {"a": 3, "b": 2}, first=900)
    settings = f"teacher={top / 'first'}", f"unlabelled={pool}", "epochs=1", "stages.student.sampler=class-balanced"
    run = train("kd", top / "later", tmp_path / "run", *settings)
    cli("export", run, "--format", "safetensors", "--out", export := tmp_path / "model.safetensors")
    copies = smaller_copies(pool, photos(tmp_path / "copies", {"a": 1}, first=950))
    assert evaluate(run, copies)["left_out"]["trained_on"] == 5
    assert evaluate(export, pool)["left_out"]["trained_on"] == 5

    # A student of format 3 recorded neither hashes nor these images, but they are still in its folder.
    stored, own = read_model(run), ShardSet(top / "later").split("train")
    record = {SIGNATURES: torch.from_numpy(own.signatures()), COMPLETE: torch.tensor([True])}
    save_model(run / "model.safetensors", stored.network(), stored.metadata, record)
    for file in run.rglob(RECORD_FILES):
        file.unlink()
    assert evaluate(run, copies)["left_out"]["trained_on"] == 5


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
