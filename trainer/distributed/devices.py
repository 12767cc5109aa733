"""Deciding whether to use GPUs. If a requested GPU fails to start, we raise an error and never fall back to the CPU."""

import os

import torch

from longtail.common.errors import UserError

GPUS_VARIABLE = "LONGTAIL_GPUS"  # set by our batch scripts to the number of GPUs requested for each node


def use_cuda() -> bool:
    """True if CUDA works, and False if there is no GPU to use.

    Raises:
        UserError: CUDA does not start on a machine that has GPUs, or finds fewer than the job asked for.
    """
    # `device_count` asks the driver's management library, so it also counts GPUs on which CUDA cannot start.
    asked, found = _gpus_asked_for(), torch.cuda.device_count()
    if (asked or found) and not torch.cuda.is_available():
        raise UserError(
            f"There should be {asked or found} GPU(s) on {os.uname().nodename}, but CUDA does not start: {_cause()}. "
            f"This is torch {torch.__version__}. To use CPUs instead, set CUDA_VISIBLE_DEVICES= to nothing, or "
            "submit with --gpus-per-node 0."
        )
    # Check only under our own batch script, since a user's own `srun` may give each task just one of the node's GPUs.
    if found < asked and GPUS_VARIABLE in os.environ:
        raise UserError(f"The job asked for {asked} GPU(s) on {os.uname().nodename}, but CUDA finds {found}.")
    return torch.cuda.is_available()


def _gpus_asked_for() -> int:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    by_slurm = "" if is_hidden else os.environ.get("SLURM_GPUS_ON_NODE")
    return int(os.environ.get(GPUS_VARIABLE) or by_slurm or 0)


def _cause() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA raises AssertionError
        return str(error).strip().partition("\n")[0].rstrip(".")
    return "it was unavailable when torch first looked"
