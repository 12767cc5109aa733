"""The list of a check's steps, in the order in which they run."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from longtail.common.errors import UserError, suggest
from longtail.launch.check import correctness, nodes, timings
from longtail.launch.check.workbench import Workbench
from longtail.trainer.distributed.precision import half_type

Place = Literal["one process", "ranks", "zero", "nodes"]
REPORT_IT = "Do not train here. Try another node or build of torch, and send us the file of results."


@dataclass(frozen=True)
class CheckStep:
    """One step of a check.

    Attributes:
        remedy: What to change if the step fails. Empty for a step that only measures speed.
        place: Where it runs: in one process, on this machine's ranks with DDP or ZeRO, or on all nodes of a job.
    """

    run: Callable[[Workbench], None]
    remedy: str = ""
    place: Place = "one process"


STEPS = {
    "software": CheckStep(nodes.software, "Use one environment on a shared disk, or one container.", "nodes"),
    "shared-folder": CheckStep(nodes.shared_folder, "Put --out on a file system that all nodes mount.", "nodes"),
    "scratch": CheckStep(nodes.scratch_disks, "Set TMPDIR with --setup, or submit with --no-stage.", "nodes"),
    "collectives": CheckStep(
        nodes.collectives, "Name the network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME with --setup.", "nodes"
    ),
    "all-ranks": CheckStep(correctness.on_ranks, "Train on one node, and send us the file of results.", "nodes"),
    "scaling": CheckStep(timings.scaling, place="nodes"),
    "gradients": CheckStep(correctness.gradients, REPORT_IT),
    "half-precision": CheckStep(correctness.half_precision, "Train with precision=fp32."),
    "fused-optimizer": CheckStep(correctness.fused_optimizer, "Train with fused_optimizer=false."),
    "overlap-copies": CheckStep(correctness.overlap_copies, "Train with overlap_copies=false."),
    "gpu-decode": CheckStep(correctness.gpu_decode, "Leave gpu_decode off."),
    "cuda-graphs": CheckStep(correctness.cuda_graphs, "Leave cuda_graphs off."),
    "whole-runs": CheckStep(correctness.whole_runs, REPORT_IT),
    "compile": CheckStep(correctness.compiled, "Install a C++ compiler, or train with compile=false."),
    "ranks": CheckStep(correctness.on_ranks, "Use one GPU. NCCL_DEBUG=INFO shows how the GPUs connect.", "ranks"),
    "zero": CheckStep(correctness.on_ranks, "Leave out --zero.", "zero"),
    "main-job": CheckStep(timings.main_job),
    "batch-sizes": CheckStep(timings.batch_sizes),
    "auto": CheckStep(timings.auto),
    "options": CheckStep(timings.options),
    "other-recipes": CheckStep(timings.other_recipes),
    "small-images": CheckStep(timings.small_images),
    "cam": CheckStep(timings.cam),
    "predict": CheckStep(timings.predict),
}


def chosen_steps(only: Sequence[str]) -> list[str]:
    """Return the steps that `--only` names, or all of them, in their usual order."""
    for name in only:
        if name not in STEPS:
            raise UserError(f"There is no step '{name}'. {suggest(name, STEPS)}")
    return [name for name in STEPS if name in only or not only]


def reason_to_skip(name: str, gpus: int, is_named: bool) -> str | None:
    """Return why the step `name` is skipped on this machine, or None if it should run."""
    if not gpus and (name == "cuda-graphs" or (name in ("compile", "gpu-decode", "overlap-copies") and not is_named)):
        return "it is meant for a GPU"
    if not gpus and name == "half-precision" and not half_type(torch.device("cpu")):
        return "this processor has no bf16"
    if name == "ranks" and gpus == 1:
        return "it needs two GPUs"
    if name == "zero" and importlib.util.find_spec("deepspeed") is None:
        return "it needs the deepspeed extra"
    return None
