import errno
import os
import shutil
import signal

import pytest
import torch

from longtail.trainer.engine.step import Updater
from tests.group import Fault, finish, run_group, start_group
from tests.helpers import SMALL, assert_same_weights, contents, job, metrics, stopping_after, train, wait_for

PHOTOS = ("model=cifar_resnet8", "image_size=24", "epochs=1", "checkpoint_steps=3")
pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports")]
KILLS = {
    "bag-of-tricks": [
        Fault("kill", "mixup", count=11),
        Fault("kill", "cam", "generation"),
        Fault("kill", "resample", count=5),
        Fault("kill", "finetune", "start"),
        Fault("kill", "finetune", count=5),
    ],
    "graded-distillation": [
        Fault("kill", "teacher", count=5),
        Fault("kill", "teacher", "evaluation"),
        Fault("kill", "rotation", count=8),
        Fault("kill", "student", count=5),
    ],
}


@pytest.mark.processes
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("recipe", KILLS)
def test_killed_in_every_stage_it_ends_bit_equal(photo_set, tmp_path, recipe, size):
    work = job(recipe, photo_set, *PHOTOS, preset="imagenet-lt")
    finish([(work, tmp_path / "unbroken")], size)
    for fault in KILLS[recipe]:
        outcome = run_group([(work, tmp_path / "run")], size, fault)
        assert outcome.statuses == [-signal.SIGKILL, 1][:size], outcome.log
        assert not (tmp_path / "run" / "results.json").exists()
    assert "at step 3" in finish([(work, tmp_path / "run")], size)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")
    traces = [
        [(e["epoch"], e["loss"], e.get("val_top1")) for e in metrics(tmp_path / name)] for name in ("run", "unbroken")
    ]
    assert traces[0] == traces[1]


@pytest.mark.processes
def test_one_process_is_told_to_stop_and_all_save_wherever_they_are(tiny_set, tmp_path):
    work, run = job("cam-drs", tiny_set, "epochs=3"), tmp_path / "run"
    finish([(work, tmp_path / "unbroken")], 2)
    for fault, saved in [
        (Fault("term", "plain", count=3, rank=1), "Saved plain at step 4"),
        (Fault("stop-file", "plain", "evaluation"), "Saved plain at step 8"),
        (Fault("term", "plain", "evaluation", count=3, rank=1), "Saved plain at step 16"),
        (Fault("stop-file", "cam", "generation"), "Stopped"),
    ]:
        outcome = run_group([(work, run)], 2, fault)
        assert outcome.statuses == [0, 0]
        assert saved in outcome.log
    assert "1 parts, 0 still to do" in finish([(work, run)], 2)
    assert_same_weights(tmp_path / "unbroken", run)


@pytest.fixture
def stopped(tiny_set, tmp_path):
    """A run of drw that was stopped at step 5 of its second stage, and how it would have ended."""
    with stopping_after(16 + 5):
        train("drw", tiny_set, tmp_path / "run", "checkpoint_steps=2")
    return tmp_path / "run", train("drw", tiny_set, tmp_path / "unbroken")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-99], lambda data: data[:-99] + bytes(99)], ids=["cut", "overwritten"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stopped, tiny_set, damage):
    run, unbroken = stopped
    _, before, newest = sorted((run / "checkpoints").iterdir())  # older ones were pruned
    assert before.name == "02-reweight.000000004.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    assert_same_weights(train("drw", tiny_set, run), unbroken)
    assert f"{newest.name} is damaged" in (run / "train.log").read_text()
    assert "Resuming reweight at step 4" in (run / "train.log").read_text()


def test_a_full_disk_keeps_the_last_checkpoint(cli, stopped, tiny_set, monkeypatch):
    run, unbroken = stopped
    before = contents(run / "checkpoints")

    def no_room_for_checkpoints(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room_for_checkpoints)
        cli(
            "train",
            "drw",
            "--data",
            tiny_set,
            "--out",
            run,
            *SMALL,
            "epochs=2",
            "checkpoint_steps=1",
            fails="No space left",
        )
    assert contents(run / "checkpoints") == before
    assert_same_weights(train("drw", tiny_set, run), unbroken)


def test_a_folder_of_another_run_is_refused_with_the_difference(cli, tiny_set, photo_set, tmp_path):
    run = train("ce", tiny_set, tmp_path / "run")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("precious")
    before, same = contents(tmp_path), [*SMALL, "epochs=2", "--preset", "cifar", "--out"]
    cli("train", "ce", "--data", tiny_set, "seed=1", *same, run, fails="seed: 0 there, 1 now")
    cli("train", "focal", "--data", tiny_set, *same, run, fails="stages.train.loss.name: ce there, focal now")
    cli("train", "ce", "--data", photo_set, *same, run, fails="training images")
    cli("train", "ce", "--data", tiny_set, *same, tmp_path / "notes", fails="not a longtail run")
    cli("train", "ce", "--data", tmp_path / "nowhere", *same, tmp_path / "new", fails="does not exist")
    assert "top-1" in cli("train", "ce", "--data", tiny_set, "workers=2", "accumulate=2", *same, run).out
    assert contents(tmp_path) == before


@pytest.mark.processes
def test_a_live_run_is_not_joined(cli, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.trainer.checkpoint.run_dir.LOCK_PATIENCE_SECONDS", 0)
    run = tmp_path / "run"
    (live,) = start_group([(job("ce", tiny_set, "epochs=9999"), run)], 1, tmp_path / "log")
    try:
        wait_for((run / "metrics.jsonl").exists)
        cli("train", "ce", "--data", tiny_set, "--out", run, *SMALL, "epochs=9999", fails="A live run")
        (run / "STOP").touch()
        live.join(60)
        assert live.exitcode == 0
    finally:
        live.kill()


def test_divergence_names_the_stage_and_step(cli, tiny_set, tmp_path):
    cli(
        "train",
        "crt",
        "--data",
        tiny_set,
        "--out",
        tmp_path,
        *SMALL,
        "epochs=1",
        "stages.1.lr=1e30",
        fails="'classifier' at step 3",
    )
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()] == ["01-train.end.safetensors"]


def test_running_out_of_memory_says_what_to_try(cli, tiny_set, tmp_path, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Updater, "update", too_large)
    cli("train", "ce", "--data", tiny_set, "--out", tmp_path, *SMALL, "accumulate=2", fails="with accumulate=4")


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_training_names_a_damaged_shard(cli, photo_set, tmp_path, workers):
    shard = shutil.copytree(photo_set, tmp_path / "set") / "train-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"JFIF", b"JFIG", 9))
    answer = cli(
        "train",
        "ce",
        "--data",
        shard.parent,
        "--out",
        tmp_path / "run",
        *SMALL,
        f"workers={workers}",
        fails=f"{shard} is damaged",
    )
    assert "Traceback" not in answer.err
