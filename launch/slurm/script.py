"""Writing the batch script, which requeues a command after time limits and pre-emption."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from longtail.common.errors import UserError
from longtail.common.files import digest
from longtail.common.urls import SECRET_URL_VARIABLE
from longtail.data_prep.storage.staging import SCRATCH_VARIABLE
from longtail.launch.local import SECONDS_TO_SAVE, SHUTDOWN_VARIABLE, launcher_flags
from longtail.launch.signals import RETRY_VARIABLE
from longtail.launch.slurm.resources import Resources
from longtail.trainer.distributed.devices import GPUS_VARIABLE
from longtail.trainer.distributed.stopping import JOB_STOP_VARIABLE

SCRIPT, PARTS_SCRIPT = "job.sbatch", "parts.sbatch"
LOG, PART_LOG = "slurm.log", "part-%a.log"
LONGEST_WARNING_SECONDS = 180
SHORTEST_LIMIT_SECONDS = 120  # SLURM may send its warning signal up to a minute early.
MAX_REQUEUES = 500
# For commands that cannot save on SLURM's warning signal, and so may requeue without making progress.
MAX_REQUEUES_UNSAVED = 10
MAX_FAILURES = 3  # The most consecutive failures. A failure counts only if it comes within an hour of the job's start.
PLACE_VARIABLES = ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")


def batch_script(
    resources: Resources,
    module: str,
    arguments: Sequence[str],
    out: Path,
    done_file: str | None,
    has_secret: bool = False,
    parts: int | None = None,
    at_once: int | None = None,
    name: str = SCRIPT,
) -> str:
    """Return a script that runs `python -m module arguments`, and requeues itself until that is done.

    Args:
        out: The folder for the script and its log.
        done_file: For a training program, the file that it writes in `out` when it has finished. Such a program has one
            rank on each GPU, and saves on SLURM's warning signal. Pass None for any other command. It then runs as one
            process, may be killed at any moment, and is done when it exits with status 0.
        has_secret: Whether the job reads a signed URL from `secret_file`.
        parts: The number of jobs, to make a job array. Job I adds `--part=I/N`, and I replaces `{part}` in `done_file`.
        at_once: The most elements of the array that may run at a time.
        name: The name under which the script will be saved, unless it is an array's.
    """
    log = PART_LOG if parts else LOG
    # SLURM expands % and \ anywhere in a log's path. If the folder's path contains either, the script redirects its own
    # output instead.
    logs_itself = any(sign in str(out.resolve()) for sign in "%\\")
    default_requeues = MAX_REQUEUES if done_file else MAX_REQUEUES_UNSAVED
    needs_launcher = done_file and (resources.processes > 1 or resources.zero)
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"quote": lambda value: shlex.quote(str(value)), "words": shlex.join}
    return environment.from_string((Path(__file__).parent / "job.sbatch.j2").read_text()).render(
        directives=_directives(resources, out, "/dev/null" if logs_itself else log, parts, at_once),
        resources=resources,
        cpus=resources.cpus_per_node or 1,
        srun=_srun_words(resources),
        python=Path(sys.executable),
        launcher=launcher_flags(resources.processes, resources.nodes, resources.zero) if needs_launcher else None,
        program=["-m", module, *arguments],
        working_folder=Path.cwd(),
        out=out.resolve(),
        own_log=log if logs_itself else None,
        done_file=done_file,
        parts=parts,
        script=PARTS_SCRIPT if parts else name,
        stop_variable=JOB_STOP_VARIABLE,
        scratch_variable=SCRATCH_VARIABLE,
        secret_variable=SECRET_URL_VARIABLE,
        secret_file=secret_file(out) if has_secret else None,
        places={place: os.environ[place] for place in PLACE_VARIABLES if place in os.environ},
        max_requeues=default_requeues if resources.max_requeues is None else resources.max_requeues,
        max_failures=MAX_FAILURES,
        retry_variable=RETRY_VARIABLE,
        variables={GPUS_VARIABLE: resources.gpus_per_node, SHUTDOWN_VARIABLE: SECONDS_TO_SAVE},
    )


def _directives(resources: Resources, out: Path, log: str, parts: int | None, at_once: int | None) -> list[str]:
    """Return the options of the script's #SBATCH lines."""
    if resources.gpu_type and not resources.gpus_per_node:
        raise UserError("--gpu-type needs --gpus-per-node 1 or more.")
    gpus = ":".join(filter(None, ["gpu", resources.gpu_type, str(resources.gpus_per_node)]))
    options = {
        "job-name": "longtail-" + re.sub(r"[^A-Za-z0-9_.-]+", "_", out.resolve().name),
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus_per_node or 1,
        "gres": gpus if resources.gpus_per_node else None,
        "mem": resources.memory,
        "time": resources.time,
        "partition": resources.partition,
        "account": resources.account,
        "qos": resources.qos,
        "signal": f"B:USR1@{min(LONGEST_WARNING_SECONDS, limit_seconds(resources.time) // 4)}",
    }
    for name, value in options.items():
        if value is not None and not re.fullmatch(r"[\w.,:@+/-]+", str(value)):
            raise UserError(f"'{value}' cannot be SLURM's --{name}: it may hold letters, digits and .,:@+/- only.")
    directives = [f"--{name}={value}" for name, value in options.items() if value is not None]
    directives += [f"--output={log}", "--open-mode=append"]
    directives.append("--no-requeue" if resources.max_requeues == 0 else "--requeue")
    if parts:
        directives.append(f"--array=0-{parts - 1}%{at_once}" if at_once else f"--array=0-{parts - 1}")
    for line in resources.sbatch_options:
        if "\n" in line or not line.startswith("-"):
            raise UserError(f"--sbatch takes one option at a time, such as --sbatch=--constraint=a100, not '{line}'.")
        # The user's options also apply to the final merging job, which must not be an array.
        if parts and line.startswith(("--array", "-a")):
            raise UserError("This command makes its own array. To limit how many of its jobs run, use --at-once N.")
    return [*directives, *resources.sbatch_options]


def _srun_words(resources: Resources) -> list[str]:
    """Return the `srun` command prefix that runs a command once on each node."""
    for option in resources.srun:
        if not re.fullmatch(r"--[\w-]+(=.*)?|-\w\S*", option):
            raise UserError(f"--srun takes one option at a time, such as --srun=--cpu-bind=none, not '{option}'.")
    try:
        wrapper = shlex.split(resources.wrap or "")
    except ValueError as error:
        raise UserError(f"--wrap cannot be split into words: {error}.") from None
    # Without --export=ALL, srun inherits sbatch's --export. If that is NONE, the ranks would get none of the variables
    # that the script sets.
    own = ["--export=ALL", "--kill-on-bad-exit=1", f"--cpus-per-task={resources.cpus_per_node or 1}"]
    return ["srun", *own, *resources.srun, *wrapper]


def secret_file(out: Path) -> Path:
    """Return the file that stores a job's signed URL. It is outside `out`, because users often share that folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state.absolute() / "longtail" / "urls" / digest(str(out.resolve()))


def limit_seconds(time: str) -> int:
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)
    if not match:
        raise UserError(f"--time {time} is not a SLURM time. Give minutes, H:MM:SS or D-H:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if seconds < SHORTEST_LIMIT_SECONDS:
        raise UserError(f"--time {time} leaves no time to start and to save. Give two minutes or more.")
    return seconds
