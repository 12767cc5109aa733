"""`minutes`, `refit` and `start` together under each launcher, stopped and continued."""

import json

import pytest

from tests.helpers import NO_BATCH_NORM, assert_same_weights, results, train

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports")]

# The callback makes a STOP file when a file in the run's parent folder asks for one, and removes that request.
STOPPER = """
import time
from pathlib import Path
from longtail.trainer.optim.callbacks import Callback

class Stopper(Callback):
    def before_epoch(self, context):
        is_refit = context.folder.name == "refit"
        run = context.folder.parent if is_refit else context.folder
        request = run.with_name("stop-in-refit" if is_refit else "stop-in-training")
        if context.is_main and context.position.epoch == 2 and request.exists():
            request.unlink()
            (run / "STOP").touch()
            time.sleep(0.2)  # Stop files are looked for ten times a second.
"""
RECIPE = "extends: ce\nepochs: 2\nstages.train.callback: stopper.py:Stopper\n"
LONGEST = 8  # With time to spare, `minutes` chooses four times the recipe's epochs.


@pytest.fixture(scope="module")
def unbroken(tiny_set, tmp_path_factory):
    """The command's words without a length, and the run that they give in one process with `epochs` written out."""
    top = tmp_path_factory.mktemp("life-cycle")
    (top / "stopper.py").write_text(STOPPER)
    (top / "recipe.yaml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        first = train("ce", tiny_set, top / "first", "epochs=1", "image_size=8", *NO_BATCH_NORM)
        settings = [f"start={first}", "refit=true", "image_size=8", "batch_size=16", *NO_BATCH_NORM]
        run = train(top / "recipe.yaml", tiny_set, top / "unbroken", *settings, f"epochs={LONGEST}")
    return [top / "recipe.yaml", *settings, "--data", tiny_set], run


@pytest.mark.parametrize(
    ("launcher", "stops"),
    [("train", ["training", "refit"]), ("train --processes 2", ["refit"]), ("submit", ["training"])],
)
def test_a_time_limit_a_refit_and_a_start_survive_stops(cli, request, unbroken, tmp_path, launcher, stops):
    words, reference = unbroken
    run = tmp_path / "run"
    command = [*launcher.split(), *words, "minutes=15", "--out", run]

    def start():
        if launcher != "submit":
            cli(*command)
            return
        with request.getfixturevalue("login_node")():
            job_id = cli(*command, "--nodes=1", "--gpus-per-node=0").out.split()[2]
        request.getfixturevalue("slurm").wait_until_over(job_id)

    for place in stops:
        (tmp_path / f"stop-in-{place}").touch()
        start()
        log = run / "refit" / "train.log" if place == "refit" else run / "train.log"
        assert "Saved train at step" in log.read_text()
        assert not (run / "results.json").exists()
    start()

    stored = json.loads((run / "run.json").read_text())
    assert (stored["minutes"], stored["settings"]["epochs"]) == (15, LONGEST)
    assert "Resuming train at step" in log.read_text()
    assert results(run)["refit"]["images"] == 71
    assert results(run)["world_size"] == (2 if "--processes" in launcher else 1)
    assert_same_weights(run, reference, tolerance=1e-3 if "--processes" in launcher else 0)
