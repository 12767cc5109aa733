"""Starting a module on several processes of this machine, through `accelerate launch`."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from longtail.common.errors import UserError, require_extra, suggest
from longtail.common.machine import usable_cores
from longtail.common.terminal import say

CONFIGURATIONS = Path(__file__).parent / "accelerate"
LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def configuration(name: str) -> Path:
    known = {file.stem: file for file in CONFIGURATIONS.glob("*.yaml")}
    if name not in known:
        raise UserError(f"There is no Accelerate configuration '{name}'. {suggest(name, known)}")
    return known[name].absolute()


def launcher_flags(processes: int, machines: int, zero: int | None) -> list[str]:
    """Always with a file of ours, so that the user's default Accelerate configuration has no say."""
    if zero:
        require_extra("deepspeed", "deepspeed")
    name = f"deepspeed-zero{zero}" if zero else "multi-node" if machines > 1 else "multi-gpu"
    return [f"--config_file={configuration(name)}", f"--num_machines={machines}", f"--num_processes={processes}"]


def launch(module: str, arguments: Sequence[str], processes: int, zero: int | None = None) -> int:
    """Returns the exit status. The launcher runs in this process, so that signals reach it."""
    import torch
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise UserError(f"--processes {processes} needs as many GPUs, and there are {gpus}.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    flags = [*launcher_flags(processes, 1, zero), f"--main_process_port={port}"]
    try:
        with _process_restored():
            os.environ.setdefault("OMP_NUM_THREADS", str(1 if gpus else max(1, usable_cores() // processes)))
            launch_command(launch_command_parser().parse_args([*flags, "-m", module, *arguments]))
    except SystemExit as end:  # the launcher's answer to a signal, once the processes have saved
        if end.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    except ChildFailedError as error:  # a process that failed by itself has said why
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                say(f"error: Process {rank} was ended by {failure.signal_name()}. The same command continues the run.")
        return 1
    return 0


@contextmanager
def _process_restored() -> Iterator[None]:
    """The launcher sets variables and signal handlers, which must not outlast it in a notebook."""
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
