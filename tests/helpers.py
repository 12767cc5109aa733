import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from longtail.trainer import job as jobs
from longtail.trainer.config.recipe.documents import built_in
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.step import Updater
from longtail.trainer.model.files import read_model

SELF_CONTAINED_RECIPES = [name for name in built_in("recipe") if name != "student"]  # which needs a finished run
ROOT = Path(__file__).parent.parent
SMALL = ("model=cifar_resnet8", "image_size=16", "batch_size=8", "lr=0.02")
# With batch norm, weights depend on how a batch is sliced. A low rate keeps rounding from growing.
NO_BATCH_NORM = ("norm=group", "lr=0.002")
LONGTAIL = [sys.executable, "-m", "longtail.launch.cli"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def need(available, what):
    if not available:
        (pytest.fail if os.environ.get("LONGTAIL_REQUIRE_EXTRAS") else pytest.skip)(f"needs {what}")


def need_extra(name):
    need(importlib.util.find_spec(name), f"the {name} extra")


def job(recipe, data, *overrides, preset=None):
    return jobs.Job(str(recipe), str(data), preset, None, (*SMALL, "epochs=2", *overrides))


def train(recipe, data, out, *overrides, preset=None):
    jobs.run_job(job(recipe, data, *overrides, preset=preset), out, StopRequests())
    return out


@contextmanager
def stopping_after(steps):
    """A run in this process is asked to stop once it has made so many steps."""
    with (
        mock.patch.object(Updater, "update", autospec=True, side_effect=Updater.update) as update,
        mock.patch.object(StopRequests, "pending", lambda *arguments: update.call_count >= steps),
    ):
        yield


def results(run):
    return json.loads((run / "results.json").read_text())


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(first, second, tolerance=0.0):
    """Bit for bit, unless a tolerance is given."""
    one, other = (read_model(run).weights for run in (first, second))
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)
    draws = [[stage["class_draws"] for stage in results(run)["stages"]] for run in (first, second)]
    assert draws[0] == draws[1]


def run_process(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=400, **options)


def printed_command(log):
    """The arguments of the `longtail` command that a message tells the user to run."""
    return shlex.split(re.search(r"^  longtail (.*)$", log, re.MULTILINE)[1])


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
