"""W&B offline, MLflow on SQLite and TensorBoard, each read back with its own library."""

import json
import os
import struct
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from longtail.common import terminal
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.engine import throughput as pace
from longtail.trainer.engine.step import Updater
from longtail.trainer.engine.trainer import Trainer
from longtail.trainer.tracking import background as tracking
from longtail.trainer.tracking import trackers
from longtail.trainer.tracking.log import RunLog
from tests.helpers import SMALL, contents, job, metrics, need_extra, results, wait_for

pytestmark = pytest.mark.slow

EPOCHS = [{"loss": 8.0 - epoch, "lr": 0.5, "images_per_s": 9.0, "seconds": 1.0} for epoch in range(3)]
FINAL = {"version": 1, "split": "test", "top1": 62.5, "head": None, "left_out": {"trained_on": 2}, "per_class": [{}]}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    wandb = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "DISABLE_GIT": "true"}
    for name, value in (wandb | dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)


def log_epochs(folder, data, tracker, epochs, *overrides):
    """One start of a run of three epochs."""
    folder.mkdir(exist_ok=True)
    config = job("ce", data, f"trackers=[{tracker}]", *overrides).load_recipe(ShardSet(data).manifest).config
    with closing(RunLog(folder, config, is_main=True)) as log:
        for epoch in epochs:
            log.steps_ended("train", 10 * epoch - 5, {"loss": 9.0 - epoch})
            log.epoch_ended("train", EPOCHS[:epoch], len(EPOCHS))
        if len(EPOCHS) in epochs:
            log.finished(FINAL)


def log_two_runs(top, data, tracker):
    """The first is resumed from before its second epoch. The other takes over two epochs, as in a comparison."""
    log_epochs(top / "bob's run 12:30", data, tracker, [1, 2])
    log_epochs(top / "bob's run 12:30", data, tracker, [2, 3], "accumulate=2")
    log_epochs(top / "other", data, tracker, [3])


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes for the file and for each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def as_values(items):
    return {getattr(item, "key", "") or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.processes
def test_wandb_gets_one_project_and_one_run_for_each_folder_and_no_signature(tiny_set, tmp_path, monkeypatch):
    need_extra("wandb")
    import wandb

    monkeypatch.setattr(sys, "argv", ["longtail", "train", "--data=http://me:hush@127.0.0.1/set?sig=hush"])
    try:
        log_two_runs(tmp_path, tiny_set, "wandb")
    finally:
        wandb.teardown()
    ids = set()
    for name in ("bob's run 12:30", "other"):
        files = sorted((tmp_path / name).glob("wandb/offline-*/*.wandb"), key=os.path.getmtime)
        records = [record for file in files for record in wandb_records(file)]
        (run,) = {(one.run.project, one.run.display_name, one.run.run_id) for one in records if one.HasField("run")}
        assert run[:2] == ("longtail", name)
        ids.add(run[2])
        history = [as_values(one.history.item) for one in records if one.HasField("history")]
        assert [(row["epoch"], row["loss"]) for row in history if "loss" in row] == [(1, 8), (2, 7), (3, 6)]
        assert [(row["train/step"], row["train/loss"]) for row in history if "loss" not in row][-1] == (25, 6)
        axes = {one.metric.name: one.metric.step_metric for one in records if one.HasField("metric")}
        assert (axes["loss"], axes["train/loss"]) == ("epoch", "train/step")
        settings = as_values(item for one in records for item in one.config.update)
        assert (settings["model"], settings["stages.0.loss.name"]) == ("cifar_resnet8", "ce")
        summary = as_values(item for one in records for item in one.summary.update)
        assert (summary["final/top1"], summary["final/split"], summary["final/left_out.trained_on"]) == (
            62.5,
            "test",
            2,
        )
    assert len(ids) == 2
    stored = b"".join(contents(tmp_path).values())
    assert b"--data=http://127.0.0.1/set" in stored
    assert b"hush" not in stored


@pytest.mark.processes
def test_mlflow_gets_one_experiment_and_one_run_for_each_folder(tiny_set, tmp_path):
    need_extra("mlflow")
    from mlflow import MlflowClient

    log_two_runs(tmp_path, tiny_set, "mlflow")
    client = MlflowClient()
    experiment = client.get_experiment_by_name("longtail").experiment_id
    client.delete_run(client.search_runs([experiment], "run_name = 'other'")[0].info.run_id)
    log_epochs(tmp_path / "other", tiny_set, "mlflow", [3])
    runs = sorted(client.search_runs([experiment]), key=lambda run: run.info.run_name)
    assert [(run.info.run_name, run.info.status, run.data.tags.get("latest/accumulate")) for run in runs] == [
        ("bob's run 12:30", "FINISHED", "2"),
        ("other", "FINISHED", None),
    ]
    for run in runs:
        losses = client.get_metric_history(run.info.run_id, "loss")
        assert sorted((loss.step, loss.value) for loss in losses) == [(1, 8), (2, 7), (3, 6)]
        within = client.get_metric_history(run.info.run_id, "train/loss")
        assert max((loss.step, loss.value) for loss in within) == (25, 6)
        assert (run.data.params["model"], run.data.params["stages.0.loss.name"]) == ("cifar_resnet8", "ce")
        assert (run.data.metrics["final/top1"], run.data.tags["final/split"]) == (62.5, "test")


def test_a_tracker_that_fails_for_an_epoch_catches_up(cli, tiny_set, tmp_path, monkeypatch, no_reports):
    log_epoch, faults = trackers.TensorBoard.log_epoch, [ConnectionError("away")]

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        log_epoch(*arguments)

    monkeypatch.setattr(trackers.TensorBoard, "log_epoch", faulty)
    run = tmp_path / "run"
    assert (
        "away"
        in cli("train", "drw", "--data", tiny_set, "--out", run, *SMALL, "epochs=2", "trackers=[tensorboard]").err
    )
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in metrics(run)])
    assert events.Scalars("final/top1")[0].value == pytest.approx(results(run)["top1"])


def test_steps_reach_the_trackers_and_the_progress_line(cli, tiny_set, tmp_path, monkeypatch, no_reports):
    clock, batches, update = SimpleNamespace(now=0), Trainer.batches, Updater.update

    def taking(seconds, result):
        clock.now += seconds
        return result

    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Trainer, "batches", lambda training: (taking(1, batch) for batch in batches(training)))
    monkeypatch.setattr(Updater, "update", lambda *arguments: taking(4, update(*arguments)))
    monkeypatch.setattr(terminal, "FIRST_LINE_AFTER", 0)
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    run = tmp_path / "run"
    said = cli("train", "ce", "--data", tiny_set, "--out", run, *SMALL, "epochs=2", "trackers=[tensorboard]").err
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    loss, lr, speed, wait = (events.Scalars(f"train/{key}") for key in ("loss", "lr", "images_per_s", "data_wait"))
    assert [event.step for event in loss] == list(range(2, 17, 2))
    assert sum(event.value for event in loss[:4]) / 4 == pytest.approx(metrics(run)[0]["loss"])
    assert [event.value for event in speed + wait] == pytest.approx([8 / 5] * 8 + [1 / 5] * 8)
    assert f"left, loss {loss[0].value:.4f}, lr {lr[0].value:.3g}, 20% waiting for data" in said


@pytest.fixture
def server(monkeypatch):
    """A tracker whose every request hangs while `is_up` is clear, and fails while there is a `fault`."""
    server = SimpleNamespace(is_up=threading.Event(), fault=None, epochs=[])

    class Remote:
        run_id = "one"

        def __init__(self, *arguments, **options):
            assert server.is_up.wait(20)
            if server.fault:
                raise server.fault

        log_final = close = __init__

        def log_epoch(self, epoch, values):
            self.close()
            server.epochs.append(epoch)

    server.is_up.set()
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", Remote)
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.2)
    return server


def test_an_outage_stalls_no_epoch_and_no_stop_and_fails_no_resumed_start(server, tiny_set, tmp_path, capsys):
    config = job("ce", tiny_set, "trackers=[mlflow]").load_recipe(ShardSet(tiny_set).manifest).config
    with closing(RunLog(tmp_path, config, is_main=True)) as log:
        server.is_up.clear()
        log.epoch_ended("train", EPOCHS[:1], len(EPOCHS))
    assert "does not answer" in capsys.readouterr().err
    server.fault = ConnectionError("503")
    with closing(RunLog(tmp_path, config, is_main=True)) as log:
        log.epoch_ended("train", EPOCHS[:2], len(EPOCHS))
        server.is_up.set()
        wait_for(lambda: "503" in (tmp_path / "train.log").read_text())
        server.fault = None
        log.epoch_ended("train", EPOCHS, len(EPOCHS))
        wait_for(lambda: 3 in server.epochs)
    assert sorted(set(server.epochs)) == [1, 2, 3]


@pytest.mark.processes
def test_a_tracker_that_cannot_start_stops_the_run(cli, tiny_set, tmp_path, monkeypatch):
    need_extra("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such://store")
    words = ("train", "ce", "--data", tiny_set, "--out", tmp_path / "run", *SMALL, "trackers=[mlflow]")
    cli(*words, fails="The tracker mlflow cannot start")
