"""Signals and exit statuses of the commands that train."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.trainer.distributed.stopping import StopRequests, lost_peer

SECONDS_FOR_RANK_0 = 10
# A SLURM batch script sets this variable to a file path. After a failure, the script requeues the job only if that file
# exists.
RETRY_VARIABLE = "LONGTAIL_RETRY_FILE"


@contextmanager
def interruptible() -> Iterator[StopRequests]:
    """Turn signals into requests to stop training. If one arrived, exit afterwards with status 128 + its number."""
    with StopRequests().listening() as stop:
        yield stop
    if stop.signal:
        sys.exit(128 + stop.signal)


@contextmanager
def as_member() -> Iterator[StopRequests]:
    """Handle signals and errors in a rank that a launcher started.

    If all ranks hit the same error, only rank 0 prints it. A run that a scheduler's signal stops exits with status 0.
    """
    retry = Path(os.environ[RETRY_VARIABLE]) if RETRY_VARIABLE in os.environ else None
    if retry:
        retry.touch()
    try:
        with StopRequests().listening() as stop:
            yield stop
    except Exception as error:
        if lost_peer(error):
            say("error: Another process of this run has ended. The same command continues from the last checkpoint.")
            sys.exit(1)
        if retry and not _is_hardware_fault(error):
            retry.unlink(missing_ok=True)
        if isinstance(error, UserError | OSError) and not is_main_process():
            # Wait before raising. If rank 0 has the same error, the launcher kills this rank meanwhile, so the error is
            # printed only once.
            time.sleep(SECONDS_FOR_RANK_0)
        raise
    if stop.signal == signal.SIGINT and "WORLD_SIZE" not in os.environ:
        sys.exit(128 + stop.signal)


def _is_hardware_fault(error: Exception) -> bool:
    """Return whether the network or a GPU failed, in which case a restart on other nodes may succeed."""
    import torch

    return isinstance(error, torch.distributed.DistError | torch.AcceleratorError)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
