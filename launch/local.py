"""Training a run or a comparison on this machine, either in this process or through Accelerate."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError, require_extra, suggest
from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.data_prep.storage.staging import checked_manifest
from longtail.launch.workers import run_workers
from longtail.trainer.checkpoint.results_file import RESULTS
from longtail.trainer.compare.study import Study
from longtail.trainer.config.settings.user_code import OBJECT_PREFIX, short_name
from longtail.trainer.distributed.launchers import adopt_launcher, is_launched, request_deepspeed
from longtail.trainer.distributed.stopping import STOP, StopRequests
from longtail.trainer.job import Job, run_job
from longtail.trainer.report.pages import REPORT

if TYPE_CHECKING:
    from longtail.trainer.compare.folder import Table
    from longtail.trainer.config.recipe.resolve import Recipe

TRAINER = "longtail.trainer"
COMPARER = "longtail.launch.compare_worker"
CONFIGURATIONS = Path(__file__).parent / "accelerate"
LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# After a signal, torch's launcher kills any process that has not exited within this time. We raise its default of 30 s,
# so that there is time to save a checkpoint.
SHUTDOWN_VARIABLE, SECONDS_TO_SAVE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 600
Processes = int | str | None


def process_count(processes: Processes) -> int:
    if str(processes).isdecimal() and (count := int(str(processes))):
        return count
    if processes not in ("all", None):
        raise UserError(f"--processes takes a number from 1, or all, not '{processes}'.")
    import torch

    gpus = torch.cuda.device_count()
    if processes is None and gpus > 1:
        say(f"Using 1 of {gpus} GPUs. To use them all, add --processes all.")
    return max(1, gpus) if processes else 1


def processes_for_run(processes: Processes) -> int:
    """Return how many ranks to start for one run.

    A process that srun started as one of several tasks launches no more, and joins the other tasks instead.
    """
    if processes is None:
        adopt_launcher()
    return 1 if processes is None and is_launched() else process_count(processes)


def train_here(job: Job, out: Path, processes: int, zero: int | None, stop: StopRequests) -> bool:
    """Train on this machine, and return whether the run has finished."""
    if processes == 1 and (is_launched() or not zero):
        if zero:
            request_deepspeed(zero)
        return run_job(job, out, stop) is not None
    manifest = checked_manifest(job.data, job.cache)
    from longtail.trainer.workflow.prepare import check_run

    _check_launchable(check_run(job.load_recipe(manifest, out), manifest, out, processes, zero))
    if stop.signal:  # A signal arrived during the checks above. The launcher would never see it, so stop here.
        return False
    if launch(TRAINER, [*job.arguments(), f"--out={out}", "--quiet"], processes, zero):
        raise UserError("The run did not finish. The same command continues it.")
    return not (out / STOP).exists() and (out / RESULTS).exists()


def compare_here(
    study: Study,
    data: Sequence[str],
    cache: Path | None,
    out: Path,
    processes: int,
    zero: int | None,
    stop: StopRequests,
    parallel: int = 1,
) -> "Table | None":
    """Train a comparison on this machine. Return its table, which includes failed runs, or None if it was stopped.

    Args:
        processes: The number of ranks that train each run together.
        parallel: The number of workers that train different runs at the same time.
    """
    from longtail.trainer.compare.folder import RELAUNCH, begin_study, check_study, table_of, with_sets
    from longtail.trainer.compare.runs import train_study
    from longtail.trainer.compare.scheduler import families

    needs_launcher = processes > 1 or bool(zero)
    study = with_sets(study, data, out)
    runs = check_study(study, [checked_manifest(location, cache) for location in data], out, processes)
    for run in runs:
        if run.recipe and (needs_launcher or parallel > 1):
            _check_launchable(run.recipe)
    begin_study(study, runs, out)
    arguments = [*study_arguments(out, data, cache), "--quiet"]

    if needs_launcher:
        while not stop.signal and launch(COMPARER, arguments, processes, zero):
            if not (out / RELAUNCH).exists():
                raise UserError("The comparison did not finish. The same command continues it.")
            (out / RELAUNCH).unlink()
        return table_of(study, runs) if (out / REPORT).exists() else None
    workers = min(parallel, len(families(runs))) if parallel > 1 else 1
    if workers > 1 and not _run_study_workers(arguments, workers, out, stop):
        return None
    # Train any runs that the workers did not finish, and write the tables, as the final job of a SLURM array does.
    return train_study(out, data, cache, stop)


def _run_study_workers(arguments: Sequence[str], count: int, out: Path, stop: StopRequests) -> bool:
    """Train a comparison in `count` worker processes, and return False if any of them was asked to stop."""
    from longtail.trainer.compare.folder import PART_DONE

    statuses = run_workers(COMPARER, arguments, count, stop)
    if stop.signal or (out / STOP).exists():
        return False
    for number, status in enumerate(statuses):
        # This worker exited cleanly without finishing, so it was sent a stop signal of its own.
        if status == 0 and not (out / PART_DONE.format(part=number)).exists():
            return False
    if any(statuses):
        say("A worker ended before its run did, so this process finishes what is left.")
    return True


def study_arguments(out: Path, data: Sequence[str], cache: Path | None) -> list[str]:
    return [str(out.absolute()), *(f"--data={location}" for location in data), *([f"--cache={cache}"] if cache else [])]


def _check_launchable(recipe: "Recipe") -> None:
    """Reject a recipe that uses classes or functions passed from Python, which other processes cannot import."""
    if name := next((name for name in recipe.checksums if name.startswith(OBJECT_PREFIX)), None):
        name = short_name(name)
        raise UserError(f"Other processes cannot see {name}. Put it in a file, and name it as 'FILE.py:{name}'.")


def configuration(name: str) -> Path:
    known = {file.stem: file for file in CONFIGURATIONS.glob("*.yaml")}
    if name not in known:
        raise UserError(f"There is no Accelerate configuration '{name}'. {suggest(name, known)}")
    return known[name].absolute()


def launcher_flags(processes: int, machines: int, zero: int | None) -> list[str]:
    """Return flags for `accelerate launch`. They select a built-in config file, overriding the user's default."""
    if zero:
        require_extra("deepspeed", "deepspeed")
    name = f"deepspeed-zero{zero}" if zero else "multi-node" if machines > 1 else "multi-gpu"
    return [f"--config_file={configuration(name)}", f"--num_machines={machines}", f"--num_processes={processes}"]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(module: str, arguments: Sequence[str], processes: int, zero: int | None = None) -> int:
    """Run `module` as one process group, and return the exit status.

    Accelerate's launcher runs inside this process, so that it receives the signals that this process is sent.
    """
    import torch
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise UserError(f"--processes {processes} needs as many GPUs, and there are {gpus}.")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    flags = [*launcher_flags(processes, 1, zero), f"--main_process_port={free_port()}"]
    try:
        with _process_restored():
            os.environ.setdefault("OMP_NUM_THREADS", str(1 if gpus else max(1, usable_cores() // processes)))
            os.environ.setdefault(SHUTDOWN_VARIABLE, str(SECONDS_TO_SAVE))
            launch_command(launch_command_parser().parse_args([*flags, "-m", module, *arguments]))
    except SystemExit as end:  # After a signal, the launcher raises this once the ranks have saved.
        if end.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    # Report only the ranks that a signal killed. The others have printed their own error.
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                say(f"error: Process {rank} was ended by {failure.signal_name()}. The same command continues the run.")
        return 1
    return 0


@contextmanager
def _process_restored() -> Iterator[None]:
    """Restore the environment and signal handlers that the launcher changes, because the caller may be a notebook."""
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in LAUNCHER_SIGNALS}
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
