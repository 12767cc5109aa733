"""What format version 1 wrote must open, whole, in every later release. Never write tests/data/format-1 again."""

import json
import shutil

import pytest

from longtail.data_prep.shard_set import ShardSet
from longtail.scores import evaluate
from longtail.trainer.result.predictor import Predictor
from tests.helpers import ROOT, assert_same_weights, results

STORED = ROOT / "tests" / "data" / "format-1"


def test_a_stored_set_opens(cli):
    cli("inspect", STORED / "set", "--verify")
    shard_set = ShardSet(STORED / "set")
    assert shard_set.manifest.fingerprint == results(STORED / "finished")["fingerprint"]
    assert shard_set.split("train").labels.tolist() == [0] * 5 + [1] * 2 + [2]


def test_a_stored_model_gives_its_probabilities(cli, tmp_path):
    split, predictor = ShardSet(STORED / "set").split("test"), Predictor(STORED / "finished")
    confidences = [
        predictor.probabilities(predictor.view(split.read(row))[None].copy()).max().item() for row in range(3)
    ]
    bins = results(STORED / "finished")["calibration"]["bins"]
    assert 100 * sum(confidences) == pytest.approx(sum(row["confidence"] * row["images"] for row in bins), rel=1e-4)
    scores = json.loads(cli("eval", STORED / "finished", "--data", STORED / "set", "--json").out)
    assert scores["per_class"] == results(STORED / "finished")["per_class"]
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    cli("report", run)
    assert "6.1 to 79.2 · 3 images" in (run / "report.html").read_text()
    assert results(run) == results(STORED / "finished")


def test_a_stored_checkpoint_continues_to_the_stored_model(cli, tmp_path):
    run = shutil.copytree(STORED / "stopped", tmp_path / "run")
    assert "Resuming plain at step 1" in cli("train", run / "config.yaml", "--data", STORED / "set", "--out", run).err
    assert_same_weights(STORED / "finished", run, tolerance=1e-4)
    assert evaluate(run, STORED / "set", split="train")["left_out"]["trained_on"] == 8
