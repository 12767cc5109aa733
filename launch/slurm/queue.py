"""Asking SLURM which jobs it has."""

import shutil
import subprocess
from pathlib import Path

from longtail.common.terminal import say
from longtail.trainer.tracking.status import SlurmJob


def queued_jobs() -> list[SlurmJob]:
    """Return the jobs that are waiting or running. There are none on a machine without SLURM."""
    if shutil.which("squeue") is None:
        return []
    command = ["squeue", "--noheader", "--format=%A|%T|%Z"]
    answer = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape", check=False)
    if answer.returncode:
        say(f"warning: squeue did not answer, so no job's state is known: {answer.stderr.strip()}")
    rows = (line.split("|", 2) for line in answer.stdout.splitlines())
    return [SlurmJob(row[0], row[1], Path(row[2])) for row in rows if len(row) == 3]
