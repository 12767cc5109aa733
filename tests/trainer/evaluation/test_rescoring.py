"""A result belongs to the images that it was scored on."""

import csv
import json
import shutil

import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.scores import evaluate
from longtail.sets import shard
from longtail.trainer.engine.step import Updater
from tests.helpers import ROOT, SMALL, results, train
from tests.samples import fill

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]
COUNTS = {"ant": 10, "bee": 4, "cat": 2}
QUICK = (*SMALL, "epochs=1")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """They have the same training images. `corrected` has another test split, and `untested` none."""
    top = tmp_path_factory.mktemp("sets")
    source = top / "source"
    fill(source / "train", COUNTS)
    fill(source / "val", dict.fromkeys(COUNTS, 1), first=1000)
    shard(source, out=top / "untested", workers=1)
    fill(source / "test", dict.fromkeys(COUNTS, 2), first=2000)
    shard(source, out=top / "first", workers=1)
    for image in (source / "test" / "ant").iterdir():
        image.rename(source / "test" / "bee" / f"was-ant-{image.name}")
    fill(source / "test", {"ant": 1}, first=3000)
    shard(source, out=top / "corrected", workers=1)
    return top


def support(run):
    return [row["support"] for row in results(run)["per_class"]]


def test_a_corrected_test_split_is_scored_without_training_again(cli, sets, tmp_path, monkeypatch):
    cli("train", "drw", "--data", sets / "first", "--out", tmp_path, *SMALL, "epochs=2")
    model = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.delattr(Updater, "update")
    cli("train", "drw", "--data", sets / "corrected", "--out", tmp_path, *SMALL, "epochs=2")
    assert support(tmp_path) == [1, 4, 2]
    assert [stage["images"] for stage in results(tmp_path)["stages"]] == [7, 7]
    assert results(tmp_path)["per_class"] == evaluate(tmp_path, sets / "corrected")["per_class"]
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 1 + 7
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_compare_follows_the_set_and_the_split(cli, sets, tmp_path):
    for name, options, images in (("first", (), 6), ("corrected", (), 7), ("corrected", ("--split", "val"), 3)):
        printed = cli("compare", "ce", "focal", "--data", sets / name, "--out", tmp_path, *QUICK, *options).out
        assert f"Scored on {images} {'val' if options else 'test'} images" in printed
        with (tmp_path / "table.csv").open() as file:
            assert [row["images"] for row in csv.DictReader(file)] == [str(images)] * 2


def test_a_test_split_that_is_added_between_stages_scores_every_stage(sets, tmp_path):
    train("crt", sets / "untested", tmp_path)
    for later in ("results.json", "model.safetensors", "checkpoints/02-*"):
        next(tmp_path.glob(later)).unlink()
    found = results(train("crt", sets / "first", tmp_path))
    assert (found["split"], [stage["images"] for stage in found["stages"]]) == ("test", [6, 6])


def test_a_finished_run_of_version_1_is_scored_again_without_its_checkpoints(cli, tmp_path):
    stored = ROOT / "tests" / "data" / "format-1"
    run = shutil.copytree(stored / "finished", tmp_path / "run")
    assert "Cannot tell" in cli("report", run, run).out
    cli("train", run / "config.yaml", "--data", stored / "set", "--out", run)
    assert results(run)["per_class"] == results(stored / "finished")["per_class"]
    assert (run / "predictions.csv").exists()

    old = ShardSet(stored / "set")
    grown = shard(old.folder, fill(tmp_path / "new", {"a": 2}, first=50), split="test", out=tmp_path / "set", workers=1)
    cli("train", run / "config.yaml", "--data", grown.folder, "--out", run)
    assert support(run) == [3, 1, 1]
    assert [stage["top1"] for stage in results(run)["stages"]] == [None, results(run)["top1"]]
    assert (run / "model.safetensors").read_bytes() == (stored / "finished" / "model.safetensors").read_bytes()


def test_damaged_results_and_lost_predictions_are_written_again(sets, tmp_path, monkeypatch):
    before = results(train("ce", sets / "first", tmp_path, "epochs=1"))
    monkeypatch.delattr(Updater, "update")
    (tmp_path / "predictions.csv").unlink()
    assert (train("ce", sets / "first", tmp_path, "epochs=1") / "predictions.csv").exists()
    (tmp_path / "results.json").write_text(json.dumps([before]))
    assert results(train("ce", sets / "first", tmp_path, "epochs=1")) == before
