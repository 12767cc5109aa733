"""A checkpoint, or a run that has only checkpoints, serves wherever a model does."""

import json
import shutil

import pytest
import torch

import longtail
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.model import files
from longtail.trainer.model.files import read_model
from tests.group import finish, start_group
from tests.helpers import ROOT, assert_same_weights, contents, job, results, stopping_after, train, wait_for

pytestmark = pytest.mark.usefixtures("no_reports")
SETTINGS = ("checkpoint_steps=2", "groups.tail_up_to=7")


@pytest.fixture
def stopped(tiny_set, tmp_path):
    with stopping_after(8 + 3):
        return train("ce", tiny_set, tmp_path / "stopped", *SETTINGS)


def test_the_last_checkpoint_scores_as_the_model_does(tiny_set, tmp_path):
    run = train("ce", tiny_set, tmp_path, "optimizer.ema=0.9")
    end = run / "checkpoints" / "01-train.end.safetensors"
    torch.testing.assert_close(read_model(end).weights, read_model(run).weights, rtol=0, atol=0)
    scores = longtail.evaluate(end, tiny_set)
    assert scores["per_class"] == results(run)["per_class"]
    assert scores["checkpoint"] == {"stage": "train", "step": 16}
    assert longtail.evaluate(run, tiny_set)["checkpoint"] is None


def test_every_command_takes_an_unfinished_run_and_says_its_step(cli, stopped, tiny_set, tmp_path):
    before, step = contents(stopped), "step 11 of stage 'train'"
    scored = cli("eval", stopped, "--data", tiny_set, "--json")
    assert step in scored.err
    assert json.loads(scored.out)["groups"]["tail_up_to"] == 7
    assert step in cli("predict", stopped, tiny_set).err
    assert step in cli("export", stopped, "--format", "safetensors", "--out", tmp_path / "export").err
    exported = longtail.evaluate(tmp_path / "export", tiny_set)
    assert (exported["per_class"], exported["checkpoint"]["step"]) == (json.loads(scored.out)["per_class"], 11)
    assert contents(stopped) == before


def test_scores_leave_out_what_trained_a_checkpoint(stopped, tiny_set, tmp_path):
    alone = shutil.copy(files.model_file(stopped), tmp_path / "alone")
    for source, knows_copies in ((stopped, True), (files.model_file(stopped), True), (alone, False)):
        scores = longtail.evaluate(source, tiny_set, split="all")
        assert scores["left_out"]["trained_on"] == sum(row["train_count"] for row in scores["per_class"])
        assert scores["knows_training_images"] == knows_copies


def test_a_damaged_checkpoint_is_passed_over_and_left_where_it_is(stopped):
    latest = files.model_file(stopped)
    latest.write_bytes(latest.read_bytes()[:-99] + bytes(99))
    assert read_model(stopped).metadata.checkpoint.step == 10
    with pytest.raises(files.DamagedFile):
        read_model(latest)


def test_a_checkpoint_that_goes_while_it_is_opened_is_replaced_by_the_next(stopped, tiny_set, monkeypatch):
    read_tensors = files.read_tensors

    def after_two_more_saves(path):
        monkeypatch.setattr(files, "read_tensors", read_tensors)
        with stopping_after(3):
            train("ce", tiny_set, stopped, *SETTINGS)
        return read_tensors(path)

    monkeypatch.setattr(files, "read_tensors", after_two_more_saves)
    assert read_model(stopped).metadata.checkpoint.step == 14


def test_frozen_weights_come_from_the_stage_before(cli, tiny_set, tmp_path):
    with stopping_after(8 + 3):
        run = train("crt", tiny_set, tmp_path / "run", "epochs=1")
    latest = files.model_file(run)
    torch.testing.assert_close(read_model(run).weights, Checkpoint.load(latest).network().state_dict(), rtol=0, atol=0)
    cli("predict", shutil.copy(latest, tmp_path), tiny_set, fails="01-train.end.safetensors, which must lie beside")


def test_checkpoints_that_name_no_classes_are_explained(cli, tiny_set, tmp_path):
    cli("predict", ROOT / "tests/data/format-3/stopped", tiny_set, fails="a release before 0.4")
    with stopping_after(8 + 3):
        run = train("ce", tiny_set, tmp_path, "epochs=1", "stages=[{name: a}, {name: b, task: rotation}, {name: c}]")
    cli("predict", files.model_file(run), tiny_set, fails="learns another task")
    assert read_model(run).metadata.checkpoint.stage == "a"


@pytest.mark.parametrize(("recipe", "key"), [("ce", "start"), ("kd", "teacher")])
def test_a_run_keeps_the_checkpoint_that_it_learns_from(stopped, tiny_set, tmp_path, recipe, key):
    lasting = shutil.copytree(stopped, tmp_path / "lasting")
    unbroken = train(recipe, tiny_set, tmp_path / "unbroken", "epochs=1", f"{key}={files.model_file(lasting)}")
    with stopping_after(3):
        run = train(recipe, tiny_set, tmp_path / "run", "epochs=1", f"{key}={stopped}")
    train("ce", tiny_set, stopped, *SETTINGS)  # The other run goes on, and deletes that checkpoint.
    assert_same_weights(train(recipe, tiny_set, run, "epochs=1", f"{key}={stopped}"), unbroken)
    assert results(run)["knows_training_images"]


def test_a_comparison_refuses_weights_that_may_change(cli, stopped, tiny_set, tmp_path):
    cli("compare", "ce", f"start={stopped}", "--data", tiny_set, "--out", tmp_path / "new", fails="the same weights")


@pytest.mark.processes
def test_eval_on_a_live_run_never_fails_and_never_changes_it(tiny_set, tmp_path):
    work, run = job("ce", tiny_set, "epochs=12", "checkpoint_steps=1"), tmp_path / "run"
    ranks, steps = start_group([(work, run)], 2, tmp_path / "log"), []
    try:
        wait_for(lambda: any(run.glob("checkpoints/*.safetensors")))
        while any(rank.is_alive() for rank in ranks):
            scores = longtail.evaluate(run, tiny_set)
            assert scores["images"]
            steps += [scores["checkpoint"]["step"]] if scores["checkpoint"] else []
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    assert steps == sorted(steps)
    assert len(set(steps)) > 1
    finish([(work, tmp_path / "undisturbed")], 2)
    assert_same_weights(run, tmp_path / "undisturbed")
