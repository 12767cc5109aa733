"""A batch script that carries a run through time limits and pre-emption."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from longtail.common.errors import UserError
from longtail.common.files import digest, write_atomically
from longtail.data_prep.remote import SECRET_URL_VARIABLE
from longtail.data_prep.staging import SCRATCH_VARIABLE
from longtail.launch.processes import launcher_flags
from longtail.trainer.distributed.stopping import JOB_STOP_VARIABLE

SCRIPT = "job.sbatch"
LOG = "slurm.log"
LONGEST_WARNING_SECONDS = 180
SHORTEST_LIMIT_SECONDS = 120  # SLURM may send its warning a minute early
MAX_REQUEUES = 500
PLACE_VARIABLES = ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class Resources:
    nodes: int
    gpus_per_node: int
    time: str
    cpus_per_node: int | None = None
    memory: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    sbatch: Sequence[str] = ()
    setup: Sequence[str] = ()
    zero: int | None = None
    stage: bool = True

    @property
    def processes(self) -> int:
        return self.nodes * max(1, self.gpus_per_node)


def batch_script(
    resources: Resources, module: str, arguments: Sequence[str], out: Path, done_file: str, has_secret: bool = False
) -> str:
    """The job runs `python -m module arguments`, and requeues itself until it has written `done_file` in `out`.

    With `has_secret`, it takes the whole URL of its set from where `keep_secret` puts it.
    """
    cpus = resources.cpus_per_node or 1
    # SLURM reads these as patterns even in the folder of a log, and then cannot open it.
    logs_itself = any(sign in str(out.resolve()) for sign in "%\\")
    options = {
        "job-name": "longtail-" + re.sub(r"[^A-Za-z0-9_.-]+", "_", out.resolve().name),
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus,
        "gres": f"gpu:{resources.gpus_per_node}" if resources.gpus_per_node else None,
        "mem": resources.memory,
        "time": resources.time,
        "partition": resources.partition,
        "account": resources.account,
        "qos": resources.qos,
        "signal": f"B:USR1@{min(LONGEST_WARNING_SECONDS, limit_seconds(resources.time) // 4)}",
        "output": "/dev/null" if logs_itself else LOG,
        "open-mode": "append",
    }
    for name, value in options.items():
        if value is not None and not re.fullmatch(r"[\w.,:@+/-]+", str(value)):
            raise UserError(f"'{value}' cannot be SLURM's --{name}: it may hold letters, digits and .,:@+/- only.")
    extra = [line.removeprefix("#SBATCH").strip() for line in resources.sbatch]
    for line in extra:
        if "\n" in line or not line.startswith("-"):
            raise UserError(f"--sbatch takes one option at a time, such as --sbatch=--constraint=a100, not '{line}'.")
    needs_launcher = resources.processes > 1 or resources.zero
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"quote": lambda value: shlex.quote(str(value)), "words": shlex.join}
    return environment.from_string((Path(__file__).parent / "job.sbatch.j2").read_text()).render(
        directives=[
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            "--requeue",
            *extra,
        ],
        resources=resources,
        cpus=cpus,
        python=Path(sys.executable),
        launcher=launcher_flags(resources.processes, resources.nodes, resources.zero) if needs_launcher else None,
        program=["-m", module, *arguments],
        working_folder=Path.cwd(),
        out=out.resolve(),
        own_log=LOG if logs_itself else None,
        done_file=done_file,
        script=SCRIPT,
        stop_variable=JOB_STOP_VARIABLE,
        scratch_variable=SCRATCH_VARIABLE,
        secret_variable=SECRET_URL_VARIABLE,
        secret_file=_secret_file(out) if has_secret else None,
        places={name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ},
        max_requeues=MAX_REQUEUES,
    )


def keep_secret(url: str, out: Path) -> None:
    """Store a signed URL for the job that writes to `out`. It stays out of that folder, which people share."""
    file = _secret_file(out)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.parent.chmod(0o700)
    write_atomically(file, url)
    file.chmod(0o600)


def _secret_file(out: Path) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state.absolute() / "longtail" / "urls" / digest(str(out.resolve()))


def cpus_beside_each_gpu(resources: Resources) -> int | None:
    """A GPU's share of the CPUs, on the leanest nodes that could run the job. None if SLURM does not tell."""
    if shutil.which("sinfo") is None:
        return None
    partitions = [f"--partition={resources.partition}"] if resources.partition else []
    command = ["sinfo", "--noheader", "--exact", "--format=%P %c %G", *partitions]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    shares: dict[bool, list[int]] = {True: [], False: []}
    for partition, cpus, devices in re.findall(r"^(\S+) (\d+)\+? (.*)$", answer.stdout, re.MULTILINE):
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", devices.strip())))
        if gpus >= max(1, resources.gpus_per_node):
            shares[partition.endswith("*")].append(max(1, int(cpus) // gpus))
    # The default partition has a star. If it has no GPUs, the user must be choosing another in some other way.
    likely = shares[True] + shares[False] if partitions else shares[True] or shares[False]
    return min(likely, default=None)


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


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise UserError(
            "There is no sbatch here. Run this on the cluster's login node, or see the script with --dry-run."
        )


def submit_script(script: str, out: Path) -> str:
    """Returns the job's id. It is submitted from `out`, so that no path has to pass through an #SBATCH line."""
    write_atomically(out / SCRIPT, script)
    answer = subprocess.run(["sbatch", "--parsable", SCRIPT], cwd=out, capture_output=True, text=True, check=False)
    if answer.returncode:
        for file in (out / SCRIPT, _secret_file(out)):  # so that the folder is free for the corrected command
            file.unlink(missing_ok=True)
        raise UserError(f"SLURM refused the job, whose script --dry-run shows: {answer.stderr.strip()}")
    return answer.stdout.strip().splitlines()[-1].partition(";")[0]
