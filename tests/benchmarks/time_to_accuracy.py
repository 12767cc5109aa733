"""One `longtail train` command's score, and its CPU time as a share of a baseline's. Both run on one thread.

python -m tests.benchmarks.time_to_accuracy SET OUT "sprint seed=0" "ce precision=bf16"

A shared machine's speed drifts by a third. So the command is paused now and then, and steps of the baseline are timed
on the same core. The command's time includes its start, scoring and report; the baseline's is its steps alone.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import psutil

from longtail.data_prep.dataset.shard_set import ShardSet
from tests.benchmarks.speed import last_stage

SECONDS_BETWEEN_PAUSES = 30


def step_timer(training):
    batches = training.batches()
    training.network.start_training(update_bn=True)

    def seconds():
        training.updater.update(*next(batches))  # refills the caches
        started = time.process_time()
        training.updater.update(*next(batches))
        return time.process_time() - started

    seconds()
    return seconds


def main(data, out, command, baseline):
    if Path(out).exists():
        sys.exit(f"{out} exists, and a continued run would not be timed whole.")
    recipe, *overrides = shlex.split(baseline)
    with tempfile.TemporaryDirectory() as folder:
        training = last_stage(ShardSet(Path(data)), Path(folder), recipe, None, *overrides)
        time_a_step = step_timer(training)
        words = [sys.executable, "-m", "longtail.launch.cli", "train", *shlex.split(command)]
        child = psutil.Popen([*words, "--data", data, "--out", out], stdout=subprocess.DEVNULL)
        seconds = steps = 0.0
        while child.poll() is None:
            with suppress(psutil.TimeoutExpired):
                child.wait(SECONDS_BETWEEN_PAUSES)
            if is_running := child.poll() is None:
                child.suspend()
            so_far = sum(child.cpu_times()[:2] if is_running else os.times()[2:4])
            seconds, steps = so_far, steps + (so_far - seconds) / time_a_step()
            if is_running:
                child.resume()
    results = json.loads((Path(out) / "results.json").read_text())
    figures = {key: results[key] for key in ("top1", "balanced_top1", "parameters", "forward_passes")}
    figures |= {"interval": results["intervals"]["top1"], "cpu_seconds": seconds}
    print(json.dumps({"command": command, **figures, "share": steps / training.plan.total_steps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
