"""The process that runs a check's steps, alone or as one rank. Queued SLURM scripts refer to it by name."""

import os
import shutil
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from longtail.common.terminal import say
from longtail.launch.app import new_app, run_app
from longtail.launch.check.results import CheckFailed
from longtail.launch.check.steps import STEPS
from longtail.launch.check.workbench import Workbench, scale_for
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import lost_peer

HANG_MINUTES = 3

app = new_app()


@app.command()
def work(file: Path, folder: Path, steps: list[str], data: str | None = None, supervised: bool = False) -> None:
    """Run STEPS in the scratch FOLDER, and record their results in FILE."""
    if supervised:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    group = ProcessGroup()
    group.on_main(lambda: folder.mkdir(exist_ok=True))
    try:
        with group.watched(HANG_MINUTES, say, owns_process=True):
            take_steps(Workbench(group, scale_for(group.device), folder, file, data), steps)
        group.close()
    finally:
        if group.is_main and not supervised:
            shutil.rmtree(folder, ignore_errors=True)


def take_steps(bench: Workbench, names: Sequence[str]) -> None:
    """Run each step. An unexpected error is recorded and re-raised, as a CUDA error leaves a process unusable."""
    for name in names:
        bench.begin(name)
        outcome, started = bench.outcome, time.monotonic()
        try:
            STEPS[name].run(bench)
            outcome.status = "passed"
        except CheckFailed as error:
            outcome.status, outcome.note = "failed", str(error)
        except Exception as error:
            if not lost_peer(error):  # If another rank died, the real cause is in that rank's output.
                outcome.status, outcome.note = "failed", traceback.format_exc()
            raise
        finally:
            outcome.seconds = round(time.monotonic() - started, 1)
            bench.save()


def _exit_with_supervisor() -> None:
    """Exit when the supervisor dies, even by SIGKILL. That is detected as end-of-file on standard input."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    run_app(app)
