"""The commands that check a machine or a cluster."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from typer import Context

from longtail.common.files import AnyPath, local_path
from longtail.launch.commands.generate import Call, Function, command
from longtail.launch.options import Range
from longtail.launch.slurm.resources import Resources

MINUTES_TO_SPARE = 10  # A job's time limit leaves this for setting up, and for SLURM's warning signal.


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """The options that `check` and `submit check` share.

    Args:
        data: Time the main job on this shard set. Default: generated photos with iNaturalist's size and classes.
        only: Run only the steps named after this option, even if they have passed before.
        minutes: The time limit. Running the command again continues with any unfinished steps.
    """

    data: str | None = None
    only: Sequence[str] = ()
    minutes: Annotated[float, Range(0.1, 1440)] = 15


def _with_several_steps(function: Function) -> Function:
    """Let `--only` take several values. Typer gives the option the first, and leaves the rest in `context.args`."""
    function.context_settings = {"allow_extra_args": True}  # type: ignore[attr-defined]
    return function


@_with_several_steps
@command(CheckOptions)
def check(options: Call, *, context: Context, out: AnyPath = "longtail-check.json") -> None:
    """Check that this machine trains correctly, time the main job on it, and say what to change.

    It needs no network and no data.

    Args:
        out: The file of results. The same command continues it, and tries failed steps again.
    """
    deadline = time.monotonic() + 60 * options["minutes"]
    from longtail.launch.check.supervisor import run_check

    run_check(local_path(out), options["data"], [*options["only"], *context.args], deadline)


@_with_several_steps
@command(CheckOptions, Resources, without=["zero", "stage", "max_requeues"])
def submit_check(
    options: Call,
    resources: Call,
    *,
    context: Context,
    out: AnyPath = "longtail-check",
    time: str | None = None,
    dry_run: bool = False,
) -> None:
    """Check a job's nodes together: collectives, the shared folder and scratch disks. Then run `check` on one of them.

    Args:
        out: The folder for the log and the results. Choose one on the file system that your runs will use.
        time: The time limit of each of the two jobs. Default: 10 minutes more than --minutes.
        dry_run: Print the batch scripts, without submitting them.
    """
    from longtail.launch.slurm.checking import submit_checks

    wanted = resources(time=time or str(math.ceil(options["minutes"]) + MINUTES_TO_SPARE))
    steps = [*options["only"], *context.args]
    submit_checks(local_path(out), wanted, options["data"], steps, options["minutes"], dry_run)
