"""Looking at a run before it starts and while it goes: --dry-run, status and report."""

import json
import os
import sys

import pytest

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.dry_run import plan_run
from longtail.trainer.engine import run_time
from longtail.trainer.engine.step import Updater
from longtail.trainer.job import Job
from tests.group import start_group
from tests.helpers import ROOT, SMALL, contents, job, metrics, results, run_process, stopping_after, train, wait_for

pytestmark = pytest.mark.usefixtures("no_reports")


def test_a_dry_run_gives_the_steps_and_the_disk_of_the_real_run(cli, tiny_set, tmp_path):
    run, settings = tmp_path / "run", (*SMALL, "epochs=2", "checkpoint_steps=1")
    plan = longtail.train("drw", *settings, data=tiny_set, out=run, processes=2, dry_run=True).plan
    assert (
        cli("train", "drw", *settings, "--data", tiny_set, "--out", run, "--processes=2", "--dry-run").out
        == f"{plan}\n"
    )
    assert plan.images_per_gpu == 4
    assert not run.exists()
    train("drw", tiny_set, run)
    assert [stage[:3] for stage in plan.stages] == [
        (s["name"], s["epochs"], s["steps"]) for s in results(run)["stages"]
    ]
    kept_meanwhile = 2 * (run / "checkpoints/01-plain.end.safetensors").stat().st_size
    stored = sum(file.stat().st_size for file in run.rglob("*.safetensors"))
    assert plan.run_bytes == pytest.approx(stored + kept_meanwhile, rel=0.1)
    cli("train", "focal", *settings, "--data", tiny_set, "--out", run, "--dry-run", fails="a different run")
    longer = ("stages.reweight.epochs=5", "--out", tmp_path / "fork", "--fork", run, "--dry-run")
    assert "stages.reweight.epochs: 1 there, 5 now" in cli("train", "drw", *settings, "--data", tiny_set, *longer).out


def test_more_gpus_help_only_while_each_has_enough_images(tiny_set, tmp_path):
    shard_set = ShardSet(tiny_set)
    train_split = shard_set.manifest.splits["train"]
    train_split.counts = [437_513 // len(train_split.counts)] * len(train_split.counts)
    recipe = Job("ce", str(tiny_set), "inat2018").load_recipe(shard_set.manifest)
    plans = {gpus: plan_run(recipe, shard_set, tmp_path, gpus) for gpus in (1, 8, 32, 64)}
    assert plans[1].hours == pytest.approx(100 * 437_513 / 3000 / 3600, rel=0.02)
    assert plans[8].gpu_hours == pytest.approx(plans[1].gpu_hours, rel=0.02)
    assert plans[64].hours == pytest.approx(plans[32].hours, rel=0.01)
    assert "warning" not in str(plans[8])
    assert "32 GPUs will be little faster than 8" in str(plans[32])


@pytest.mark.processes
def test_status_follows_a_live_run_to_its_stop(cli, tiny_set, tmp_path):
    run = tmp_path / "run"
    (live,) = start_group([(job("ce", tiny_set, "epochs=9999"), run)], 1, tmp_path / "log")
    try:
        wait_for(lambda: (run / "metrics.jsonl").exists() and longtail.status(run)[0]["scores"])
        assert longtail.status(run)[0]["state"] == "running"
        (run / "STOP").touch()
        live.join(120)
    finally:
        live.kill()
    before, (status,) = contents(run), json.loads(cli("status", run, "--json").out)
    assert (status["state"], status["stage"], status["steps"]) == ("stopped", "train", 9999 * 8)
    assert f"Saved train at step {status['step']}." in (run / "train.log").read_text()
    assert status["scores"]["balanced_top1"] == metrics(run)[-1]["val_balanced_top1"]
    assert f"{status['step']:,}/79,992" in cli("status", run).out
    assert contents(run) == before


def test_status_gives_the_time_left_and_keeps_this_processs_lock(tiny_set, tmp_path, monkeypatch):
    """Each step takes a minute by the forecast's clock."""
    seen, update = [], Updater.update
    monkeypatch.setattr(run_time, "time", type("Clock", (), {"monotonic": lambda: 60.0 * len(seen)}))

    def looking(self, *arguments):
        seen.append(longtail.status(tmp_path)[0])
        if len(seen) == 9:
            probe = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
            assert run_process(sys.executable, "-c", probe, tmp_path / ".lock").returncode
        return update(self, *arguments)

    monkeypatch.setattr(Updater, "update", looking)
    train("drw", tiny_set, tmp_path)
    assert (seen[10]["state"], seen[10]["stage"], seen[10]["step"]) == ("running", "plain", 10)
    assert seen[10]["seconds_left"] == pytest.approx(60 * 14, rel=0.01)
    (done,) = longtail.status(tmp_path)
    assert (done["state"], done["seconds_left"], done["scores"]["top1"]) == (
        "finished",
        None,
        results(tmp_path)["top1"],
    )


def test_a_failure_shows_until_the_run_starts_again(cli, tiny_set, tmp_path, monkeypatch):
    with stopping_after(9):
        train("ce", tiny_set, tmp_path)
    cli("train", "focal", *SMALL, "--data", tiny_set, "--out", tmp_path, fails="a different run")
    assert longtail.status(tmp_path)[0]["state"] == "stopped"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Updater, "update", lambda *arguments: 1 / 0)
        train("ce", tiny_set, tmp_path)
    assert "failed: ZeroDivisionError" in cli("status", tmp_path).out
    assert longtail.status(train("ce", tiny_set, tmp_path))[0]["state"] == "finished"


@pytest.mark.processes
def test_status_reads_old_runs_without_torch(cli, tmp_path):
    script = (
        "import sys; from longtail.launch.cli import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    folders = [ROOT / f"tests/data/format-{version}" for version in (1, 2, 3)]
    answer = run_process(sys.executable, "-c", script, "status", *folders, "--json", env=os.environ)
    assert answer.returncode == 0, answer.stderr
    assert [run["state"] for run in json.loads(answer.stdout)] == ["finished", "stopped"] * 3
    cli("status", tmp_path, fails="is not a run")


def test_a_report_lists_unfinished_runs_and_the_settings_that_differ(cli, tiny_set, tmp_path):
    plain, focal = train("ce", tiny_set, tmp_path / "plain"), train("focal", tiny_set, tmp_path / "focal")
    with stopping_after(9):
        slow = train("ce", tiny_set, tmp_path / "<b>slow", "lr=0.005")
    before = contents(slow)
    printed = cli("report", plain, focal, slow, "--out", tmp_path / "all.html").out
    page = (tmp_path / "all.html").read_text()
    for text in (printed, page.replace("<wbr>", "")):
        assert all(word in text for word in ("lr=0.005", "lr=0.02", "stages.train.loss.name=focal", "9/16"))
        assert "batch_size=" not in text
    assert "<b>slow" not in page
    assert longtail.report(slow, out=tmp_path / "one.html").comparison.rows == []
    assert "9/16" in cli("report", slow).out
    assert contents(slow) == before
