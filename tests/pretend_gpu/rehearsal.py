"""Runs on the pretend GPU, in a process that ends with them."""

import os
import traceback

import torch

from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.step import Updater
from longtail.trainer.job import run_job
from longtail.trainer.workflow import write_results as finishing
from tests.group import CONTEXT
from tests.pretend_gpu.device import record
from tests.pretend_gpu.runtime import pretend_gpu


def rehearse(tasks):
    """Call each named (function, *arguments). Gives each name's waits within steps, or its traceback."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_rehearse, args=(tasks, theirs, os.environ["XDG_CACHE_HOME"]))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.kill()


def train(job, out):
    assert run_job(job, out, StopRequests())["device"] == "cuda"


def mix_devices():
    torch.ones(2, device="cuda") + torch.ones(2)


def _rehearse(tasks, pipe, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    finishing.write_report = lambda *arguments: None
    within_steps, update = [], Updater.update

    def watched(updater, step, views):
        if step.number:  # loading this batch counts; what comes between epochs does not
            within_steps.extend(record.waits)
        record.waits.clear()
        loss = update(updater, step, views)
        within_steps.extend(record.waits)
        record.waits.clear()
        return loss

    Updater.update, outcomes = watched, {}
    with pretend_gpu():
        for name, (function, *arguments) in tasks.items():
            within_steps.clear()
            try:
                function(*arguments)
                outcomes[name] = sorted(set(within_steps))
            except Exception:
                outcomes[name] = [traceback.format_exc()]
    pipe.send(outcomes)
