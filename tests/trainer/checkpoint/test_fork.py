import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longtail
from longtail.trainer.checkpoint.identity import read_identity
from longtail.trainer.checkpoint.soundness import LossTrend
from longtail.trainer.engine.step import Updater
from longtail.trainer.model.files import model_file, read_model
from tests.group import Fault, finish, run_group
from tests.helpers import (
    ROOT,
    SMALL,
    assert_same_weights,
    contents,
    job,
    metrics,
    printed_command,
    results,
    stopping_after,
    train,
)

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def stopped(tiny_set, tmp_path_factory):
    """A run of drw, which has 16 steps of `plain` and 8 of `reweight`, stopped at step 3 of the second."""
    with stopping_after(16 + 3):
        return train("drw", tiny_set, tmp_path_factory.mktemp("stopped"))


@pytest.fixture
def fork(cli, tiny_set, tmp_path):
    def fork_it(source, *words, recipe="drw", fails=None):
        words = recipe, *SMALL, "epochs=2", *words, "--data", tiny_set, "--out", tmp_path / "fork", "--fork", source
        return cli("train", *words, fails=fails)

    return fork_it


@pytest.fixture
def groups_by_step(monkeypatch):
    """The settings of the optimiser's first parameter group in each step that this process takes."""
    seen, update = [], Updater.update

    def noting(self, *arguments):
        loss = update(self, *arguments)
        seen.append(dict(self.optimizer.param_groups[0]))
        return loss

    monkeypatch.setattr(Updater, "update", noting)
    return seen


@pytest.mark.processes
def test_a_fork_with_nothing_changed_ends_bit_equal(photo_set, tmp_path):
    settings = ("image_size=24", "epochs=1", "checkpoint_steps=3", "optimizer.ema=0.9")
    work, first = job("bag-of-tricks", photo_set, *settings, preset="imagenet-lt"), tmp_path / "first"
    run_group([(work, first)], 2, Fault("kill", "resample", count=5))
    before = contents(first)
    forked = replace(work, fork=first, preset=None)  # It keeps the first run's preset.
    assert "Resuming resample at step 3" in finish([(forked, tmp_path / "fork"), (work, tmp_path / "unbroken")], 2)
    assert_same_weights(tmp_path / "fork", tmp_path / "unbroken")
    losses = [[epoch["loss"] for epoch in metrics(tmp_path / name)] for name in ("fork", "unbroken")]
    assert losses[0] == losses[1]
    assert contents(first) == before


def test_a_fork_trains_with_its_changes_and_records_them(fork, stopped, tmp_path, groups_by_step):
    assert "stages.reweight.lr: 0.02 there, 0.01 now" in fork(stopped, "lr=0.01", "optimizer.weight_decay=0.03").err
    assert [group["weight_decay"] for group in groups_by_step] == [0.03] * 5
    origin = read_identity(tmp_path / "fork").forked_from
    assert (origin.source, origin.stage, origin.step) == (str(stopped), "reweight", 3)
    assert origin.changes["lr"] == (0.02, 0.01)
    fork(stopped, "lr=0.01", "optimizer.weight_decay=0.03")
    assert len(groups_by_step) == 5  # The same command only finds the fork finished.
    fork(model_file(stopped), fails="was not forked from")


def test_a_finished_run_is_lengthened_as_if_it_had_been_longer(fork, tiny_set, tmp_path):
    constant = ("schedule.milestones=[]", "schedule.warmup=0")
    short = train("ce", tiny_set, tmp_path / "short", *constant)
    fork(short, *constant, "lr=0.01", recipe="ce", fails="that stage has ended")
    fork(short, *constant, "epochs=3", recipe="ce")
    assert_same_weights(tmp_path / "fork", train("ce", tiny_set, tmp_path / "long", *constant, "epochs=3"))


def test_stages_that_have_not_begun_may_change_freely(fork, stopped, tiny_set, tmp_path):
    fork(stopped / "checkpoints" / "01-plain.end.safetensors", recipe="drs")
    assert_same_weights(tmp_path / "fork", train("drs", tiny_set, tmp_path / "drs"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("batch_size=4", "batch_size: 8 there, 4 now"),
        ("optimizer.kind=adamw", "optimizer.kind: sgd there, adamw now"),
        ("optimizer.momentum=0.5", "optimizer.momentum: 0.9 there"),
        ("epochs=9", "Lengthen this one with stages.reweight.epochs=N"),
        ("stages.plain.augment.jitter=0.3", "but that stage has ended"),
        ("stages.reweight.name=other", "must begin with plain, reweight"),
    ],
)
def test_changes_that_cannot_hold_are_refused(fork, stopped, tmp_path, change, message):
    fork(stopped, change, fails=message)
    assert not (tmp_path / "fork").exists()


def test_other_sources_and_other_images_are_refused(fork, stopped, photo_set, tmp_path):
    fork(tmp_path / "nowhere", fails="does not exist")
    fork(shutil.copy(model_file(stopped), tmp_path), fails="is neither")
    with pytest.raises(longtail.UserError, match="training images"):
        longtail.train("drw", *SMALL, epochs=2, data=photo_set, out=tmp_path / "fork", fork=stopped)


def test_a_fork_that_is_killed_while_it_copies_never_starts_afresh(fork, stopped, tiny_set, tmp_path, monkeypatch):
    def killed(folder):
        raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.prepare.move_copies_into_place", killed)
        fork(stopped, fails="")
    assert "Resuming reweight at step 3" in (train("drw", tiny_set, tmp_path / "fork") / "train.log").read_text()


def test_a_fork_outlives_its_source_and_the_sources_teacher(fork, stopped, tiny_set, tmp_path):
    teacher = f"teacher={shutil.copytree(stopped, tmp_path / 'teacher')}"
    with stopping_after(3):
        first = train("kd", tiny_set, tmp_path / "first", teacher)
    shutil.rmtree(tmp_path / "teacher")
    with stopping_after(3):
        fork(first, teacher, recipe="kd")
    shutil.rmtree(first)
    assert "Resuming student at step 6" in fork(first, teacher, recipe="kd").err


def test_a_checkpoint_of_an_earlier_release_is_forked(cli, tmp_path):
    old = ROOT / "tests/data/format-3"
    cli("train", old / "stopped/config.yaml", "--data", old / "set", "--out", tmp_path, "--fork", old / "stopped")
    assert_same_weights(old / "finished", tmp_path, tolerance=1e-5)


def reported_losses(losses):
    """The steps train as usual, but report these losses."""
    update, remaining = Updater.update, iter(losses)
    return mock.patch.object(Updater, "update", lambda *arguments: 0 * update(*arguments) + next(remaining))


def assert_has_learnt(run):
    """A network that has collapsed predicts one of the six classes, and so scores 17."""
    assert results(run)["balanced_top1"] > 40


SPIKING_LOSS = """
import longtail

class Spiking(longtail.Loss):
    "Cross-entropy whose gradient grows sixfold in each step of epoch 9. Like many losses of users, it can overflow."

    def per_sample(self, logits, labels, batch):
        loss = -logits.softmax(1).gather(1, labels[:, None])[:, 0].log()
        growth = 6.0**batch.position.step if batch.position.epoch == 9 else 1
        return loss.detach() + growth * (loss - loss.detach())
"""


@pytest.mark.processes
def test_a_run_that_diverges_ends_well_by_the_command_that_it_prints(cli, tiny_set, tmp_path):
    (tmp_path / "own.py").write_text(SPIKING_LOSS)
    settings = ("epochs=20", f"stages.train.loss={tmp_path}/own.py:Spiking", "checkpoint_steps=1", "val_every=99")
    work, run = job("ce", tiny_set, *settings), tmp_path / "it's a run"
    outcome = run_group([(work, run)], 2)
    assert outcome.statuses == [1, 1], outcome.log
    spoilt = [read_model(file).metadata.checkpoint.step for file in run.glob("checkpoints/*.diverged")]
    assert 7 * 8 < read_model(run).metadata.checkpoint.step < min(spoilt)
    (status,) = longtail.status(run)
    assert (status["state"], printed_command(status["error"])) == ("failed", printed_command(outcome.log))

    words = printed_command(outcome.log)
    assert {"--processes=2", f"--fork={model_file(run)}"} <= set(words)
    cli(*words)
    forked = tmp_path / "it's a run-fork"
    assert "Resuming train" in (forked / "train.log").read_text()
    assert_has_learnt(forked)


def test_a_run_without_a_sound_checkpoint_prints_a_fresh_start(cli, tiny_set, tmp_path):
    words = "train", "drw", *SMALL, "epochs=12", "lr=1e30", "checkpoint_steps=1", "--data", tiny_set
    words = printed_command(cli(*words, "--out", tmp_path / "run", fails="No checkpoint is sound").err)
    assert not [word for word in words if word.startswith("--fork")]
    cli(*words)
    assert_has_learnt(tmp_path / "run-fork")


def test_no_checkpoint_is_trusted_that_a_mistaken_rate_trained(cli, tiny_set, tmp_path):
    """A network that such a rate has wrecked predicts the class frequencies, and that loss looks ordinary."""
    words = "train", "ce", *SMALL, "epochs=2", "lr=100", "schedule.warmup=2", "checkpoint_steps=1", "--data", tiny_set
    with reported_losses([1.0] * 5 + [torch.nan]):
        message = cli(*words, "--out", tmp_path, fails="01-train.000000004.safetensors").err
    assert "lr=0.1" in printed_command(message)
    assert "--fork" not in message


def test_a_later_stage_gets_a_lower_rate_of_its_own(cli, tiny_set, tmp_path):
    words = "train", "crt", *SMALL, "epochs=1", "stages.1.lr=1e30", "--data", tiny_set, "--out", tmp_path / "run"
    cli(*printed_command(cli(*words, fails="01-train.end.safetensors").err))
    changes = read_identity(tmp_path / "run-fork").forked_from.changes
    assert changes.keys() == {"stages.classifier.lr", "stages.classifier.optimizer.clip_norm"}


def test_trouble_that_began_in_the_stage_before_sets_that_stage_aside(cli, tiny_set, tmp_path):
    words = "train", "drw", *SMALL, "epochs=2", "checkpoint_steps=2", "--data", tiny_set, "--out", tmp_path
    with reported_losses([1.0] * 10 + [1e3] * 7 + [torch.nan] * 9):
        answer = cli(*words, fails="'reweight' at step 2")
    assert Path(printed_command(answer.err)[-2]).name == model_file(tmp_path).name == "01-plain.000000008.safetensors"


@given(st.lists(st.floats(-5, 50), min_size=1, max_size=60), st.data())
def test_the_trend_does_not_depend_on_when_losses_are_read(losses, data):
    at_once, in_two, cut = LossTrend(), LossTrend(), data.draw(st.integers(0, len(losses)))
    at_once.add([*losses, 1e9, float("nan"), 0], 0)
    in_two.add(losses[:cut], 0)
    in_two.add([*losses[cut:], 1e9], cut)
    assert at_once == in_two
    assert at_once.is_in_trouble
    assert 0 <= at_once.sound_step < len(losses)
