"""Faults that once gave a wrong model or a traceback, each with its right outcome."""

import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from longtail.launch.cli import main
from longtail.scores import evaluate
from longtail.trainer.engine.step import Updater
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.model.files import read_metadata
from longtail.trainer.model.network import exact_float32
from longtail.trainer.plan.seeds import uniform_rows
from tests.helpers import SMALL, assert_same_weights, contents, metrics, results, train
from tests.samples import COUNTS
from tests.trainer.config.test_config import load
from tests.trainer.model.test_models import network

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]


def stage_end(run, stage):
    return load_file(next((run / "checkpoints").glob(f"*-{stage}.end.safetensors")))


def test_features_are_those_of_the_backbone_that_a_stage_starts_from(tiny_set, tmp_path):
    first, means = "{name: first}", "{name: means, action: class-means, head: cosine, start: first}"
    detour = "{name: second}, {name: other, action: class-means, head: cosine}"
    direct = train("ce", tiny_set, tmp_path / "direct", f"stages=[{first}, {means}]")
    around = train("ce", tiny_set, tmp_path / "around", f"stages=[{first}, {detour}, {means}]")
    assert torch.equal(*(stage_end(run, "means")["model/head.weight"] for run in (direct, around)))


def test_lws_keeps_the_trained_bias_under_a_focal_loss(tiny_set, tmp_path):
    run = train("lws", tiny_set, tmp_path, "epochs=1", "stages.1.loss={name: focal, prior_bias: true}")
    first, second = (stage_end(run, stage["name"])["model/head.bias"] for stage in results(run)["stages"])
    assert torch.equal(first, second)


def test_scoring_turns_tf32_off_and_on_again():
    scored = network()
    scored.autocast = torch.bfloat16
    with exact_float32(scored):
        assert (scored.autocast, torch.backends.cudnn.allow_tf32) == (None, False)
    assert (scored.autocast, torch.backends.cudnn.allow_tf32) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    "lose", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9])], ids=["gone", "cut"]
)
def test_a_lost_model_is_rebuilt_from_the_last_checkpoint_alone(tiny_set, tmp_path, monkeypatch, lose):
    run = train("drw", tiny_set, tmp_path / "run", "accumulate=2")
    whole = shutil.copytree(run, tmp_path / "whole")
    lose(run / "model.safetensors")
    (run / "checkpoints" / "01-plain.end.safetensors").unlink()
    monkeypatch.setattr(Updater, "update", None)
    assert_same_weights(train("drw", tiny_set, run), whole)
    assert metrics(run) == metrics(whole)
    assert results(run)["batch_norm_batch"] == 4  # as it was trained, not as this command would


def test_a_plug_in_heads_features_reach_no_other_run(tiny_set, tmp_path):
    (tmp_path / "own.py").write_text(
        "from longtail.trainer.model.heads import Head, LinearClassifier\n"
        "class Negating(LinearClassifier):\n"
        "    def forward(self, features, *rest): return super().forward(-features, *rest)\n"
        "class Own(Head):\n"
        "    def build(self, backbone, outputs, previous): return Negating(backbone.width, outputs)\n"
    )
    frozen = f"{{freeze: backbone, update_bn: false, cache_features: true, head: '{tmp_path}/own.py:Own'}}"
    train("ce", tiny_set, tmp_path / "own", "seed=77", f"stages=[{frozen}]")
    run = train(
        "ce", tiny_set, tmp_path / "run", "seed=77", "stages=[{name: means, action: class-means, head: cosine}]"
    )
    assert (stage_end(run, "means")["model/head.weight"] >= 0).all()  # as features after a ReLU are


def test_a_set_with_another_white_level_is_refused(cli, tmp_path):
    for level in (4095, 65535):
        for number in range(8):
            pixels = np.random.default_rng([level, number]).integers(level + 1, size=(16, 16)).astype(np.uint16)
            (folder := tmp_path / str(level) / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
        cli("shard", tmp_path / str(level), "--out", tmp_path / f"set{level}")
    run, other = train("ce", tmp_path / "set4095", tmp_path / "run", "batch_size=4"), tmp_path / "set65535"
    cli("eval", run, "--data", other, fails="White is 65,535")
    cli("train", "ce", "--data", other, "--out", tmp_path / "next", f"start={run}", fails="White is 65,535")


def test_an_older_config_keeps_its_crop_though_timm_asks_for_another(tmp_path):
    settings = load("linear-probe", "model=timm/tf_efficientnetv2_m.in21k_ft_in1k").settings()
    assert settings["preprocessing"].pop("fit") == "squash"
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    assert load(tmp_path / "config.yaml").config.preprocessing.fit == "crop"


def test_a_recipe_of_actions_alone_gets_its_report(cli, tiny_set, tmp_path):
    train("ce", tiny_set, tmp_path, "stages=[{action: class-means, head: cosine}]")
    cli("report", tmp_path)
    assert metrics(tmp_path) == []


def test_batch_norm_on_one_image_names_the_ways_out(cli, tiny_set, tmp_path):
    settings = (*SMALL, "model=resnet10", "accumulate=8")
    cli("train", "ce", "--data", tiny_set, "--out", tmp_path, *settings, fails="lower accumulate")


def test_output_that_is_not_utf_8(tiny_set, tmp_path, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.setattr(
        sys, "argv", ["longtail", "train", "ce", f"--data={tiny_set}", f"--out={tmp_path}/é", *SMALL, "epochs=1"]
    )
    with pytest.raises(SystemExit) as stop:
        main()
    output.flush()
    assert not stop.value.code
    assert b"\\xe9/report.html" in output.buffer.getvalue()


@given(st.integers(0, 9), st.integers(1, 5), st.integers(1, 7), st.integers(0, 3))
def test_a_process_draws_its_own_rows_of_the_global_noise(first, count, columns, drawn_before):
    ours, whole = np.random.default_rng(1), np.random.default_rng(1)
    for random in (ours, whole):
        random.random(drawn_before, np.float32)
    expected = whole.random((first + count, columns), np.float32)[first:]
    assert np.array_equal(uniform_rows(ours, range(first, first + count), columns), expected)


def test_refit_ships_the_model_of_a_set_whose_val_has_joined_train(cli, tiny_set, tmp_path, monkeypatch):
    run = train("drw", tiny_set, tmp_path / "run")
    holdout = metrics(run)[-1]["val_top1"]
    first = contents(run)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Updater, "update", None)
        train("drw", tiny_set, run, "refit=true")
    assert all(
        contents(train("drw", tiny_set, run))[name] == first[name] for name in ("results.json", "model.safetensors")
    )
    shutil.rmtree(run / "checkpoints")
    train("drw", tiny_set, run, "refit=true")
    assert (run / "before-refit.safetensors").read_bytes() == first["model.safetensors"]
    assert "plain 1/" not in (run / "train.log").read_text().partition("Refitting")[2]
    found = results(run)
    assert (found["refit"]["images"], found["refit"]["scored"], found["refit"]["holdout"]["top1"]) == (
        71,
        True,
        holdout,
    )
    assert read_metadata(run).train_counts == [count + 1 for count in COUNTS.values()]
    assert sum(epoch["stage"] == "plain" for epoch in metrics(run / "refit")) == found["stages"][0]["epochs"]
    assert json.loads(cli("eval", run, "--data", tiny_set, "--json").out)["per_class"] == found["per_class"]
    assert_same_weights(run, train("drw", tiny_set, tmp_path / "at-once", "refit=true"))
    before = contents(run)
    cli("train", "drw", "--data", tiny_set, "--out", run, *SMALL, "epochs=2", fails="refit: True there, False now")
    assert contents(train("drw", tiny_set, run, "refit=true")) == before


def test_refit_without_a_test_split_keeps_the_holdouts_figures(cli, tiny_set, tmp_path):
    cli("shard", tiny_set.parent / "source" / "train", "--out", tmp_path / "set", "--holdout", "0.3")
    plain, refitted = (train("ce", tmp_path / "set", tmp_path / name, f"refit={name}") for name in ("false", "true"))
    assert results(refitted)["per_class"] == results(plain)["per_class"]
    assert (results(refitted)["split"], results(refitted)["refit"]["scored"]) == ("val", False)
    assert read_metadata(refitted).train_counts == list(COUNTS.values())
    assert (
        "before refitting" in cli("train", refitted / "config.yaml", "--data", tmp_path / "set", "--out", refitted).out
    )


def test_val_cannot_score_a_refitted_model(cli, tiny_set, tmp_path):
    train("ce", tiny_set, tmp_path, "epochs=1", "refit=true")
    first, refitted = (
        evaluate(tmp_path / name, tiny_set, split="val") for name in ("before-refit.safetensors", "model.safetensors")
    )
    assert (first["images"], first["left_out"]["trained_on"]) == (6, 0)
    assert (refitted["images"], refitted["left_out"]["trained_on"]) == (0, 6)


@pytest.mark.parametrize("refit", ["true", "false"], ids=["finished", "given-up"])
def test_a_kill_between_the_refitted_model_and_its_results_is_noticed(tiny_set, tmp_path, monkeypatch, refit):
    run = train("ce", tiny_set, tmp_path / "run", "epochs=1")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("longtail.trainer.train.write_results", None)
        train("ce", tiny_set, run, "epochs=1", "refit=true")
    assert sum(read_metadata(run).train_counts) == 71
    train("ce", tiny_set, run, "epochs=1", f"refit={refit}")
    unbroken = train("ce", tiny_set, tmp_path / "unbroken", "epochs=1", f"refit={refit}")
    assert_same_weights(run, unbroken)
    assert all(results(run)[key] == results(unbroken)[key] for key in ("refit", "calibration"))


def test_a_scored_val_is_predicted_in_float32_only_after_the_last_epoch(tiny_set, tmp_path, no_reports):
    with mock.patch.object(Evaluator, "predictions", autospec=True, side_effect=Evaluator.predictions) as predictions:
        train("ce", tiny_set, tmp_path, "epochs=3", "batch_size=32", "scored_split=val")
    exact = [call.kwargs["exact"] for call in predictions.call_args_list]
    assert exact[:3] == [False, False, True]
    assert all(exact[3:])
