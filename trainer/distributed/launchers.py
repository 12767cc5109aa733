"""Reading what a launcher asked for. srun, DeepSpeed's launcher and Accelerate each set variables of their own."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, require_extra
from longtail.common.files import read_json
from longtail.common.machine import usable_cores

AUTO = "auto"
SRUN_VARIABLE = "LONGTAIL_JOINED_TASKS"  # This is set once srun's tasks have been made the ranks of one run.
FIRST_PORT, PORTS = 20_000, 10_000


def is_launched() -> bool:
    return "RANK" in os.environ


def adopt_launcher() -> None:
    """Set the variables that torch.distributed reads, in a process that srun or DeepSpeed's launcher started."""
    environment = os.environ
    if "CROSS_RANK" in environment and "LOCAL_SIZE" in environment:  # Only DeepSpeed's launcher sets these.
        environment.setdefault("LOCAL_WORLD_SIZE", environment["LOCAL_SIZE"])
        request_deepspeed()
    # Ignore `srun --pty -n 8 bash`: it reports eight tasks, but only the shell runs the user's commands.
    if is_launched() or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or "SLURM_PTY_PORT" in environment:
        return
    tasks, nodes = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment.get("SLURM_STEP_NUM_NODES", 1))
    # With --gpus-per-task=1, each task sees its own GPU as number 0.
    has_own_gpu = bool(re.fullmatch(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    environment.update(
        RANK=environment["SLURM_PROCID"],
        WORLD_SIZE=str(tasks),
        LOCAL_RANK="0" if has_own_gpu else environment["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(-(-tasks // nodes)),
    )
    environment[SRUN_VARIABLE] = "1"
    step = 101 * int(environment["SLURM_JOB_ID"]) + int(environment.get("SLURM_STEP_ID", 0))
    environment.setdefault("MASTER_PORT", str(FIRST_PORT + step % PORTS))
    if "MASTER_ADDR" not in environment:
        environment["MASTER_ADDR"] = _address(first_node(environment["SLURM_STEP_NODELIST"]))


def first_node(node_list: str) -> str:
    """Return the first name of a SLURM node list, such as gpu07 for gpu[07-09,12],big1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _address(node: str) -> str:
    """Return the address at which SLURM reaches a node, or the node's name if there is no scontrol (in a container)."""
    if shutil.which("scontrol") is None:
        return node
    answer = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, check=False)
    return match[1] if (match := re.search(r"NodeAddr=(\S+)", answer.stdout)) else node


def cores_per_rank() -> int:
    if SRUN_VARIABLE in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:  # srun has divided the node's cores.
        return min(usable_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def request_deepspeed(stage: int | None = None, file: Path | None = None) -> None:
    """Ask for DeepSpeed in this rank, as `accelerate launch --use_deepspeed` does."""
    require_extra("deepspeed", "deepspeed")
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if stage:
        os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(stage)
    if file:
        os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(file)


def wants_deepspeed() -> bool:
    return _is_on("USE_DEEPSPEED")


def zero_settings() -> dict[str, Any]:
    """Return the launcher's `zero_optimization` settings, without those whose value is "auto"."""
    given = _deepspeed_file().get("zero_optimization", {})
    stage = int(_option("DEEPSPEED_ZERO_STAGE") or 2)
    return {"stage": stage} | {key: value for key, value in given.items() if value != AUTO}


def launcher_overrides() -> list[str]:
    """Convert the launcher's gradient accumulation and compile options to KEY=VALUE overrides for the run."""
    steps = _deepspeed_value("gradient_accumulation_steps")
    overrides = [] if str(steps) in ("None", "1") else [f"accumulate={steps}"]
    if _option("DYNAMO_BACKEND") == "inductor":
        overrides.append("compile=true")
    return overrides


def unused_batch_sizes() -> list[str]:
    """Return the names of the batch sizes that the DeepSpeed file sets. The recipe's `batch_size` overrides them."""
    return [key for key in ("train_batch_size", "train_micro_batch_size_per_gpu") if _deepspeed_value(key)]


def check_launcher() -> None:
    """Raise one UserError that lists all the launcher's options that longtail does not support."""
    backend = _option("DYNAMO_BACKEND") or "no"
    tunes_compiler = _option("DYNAMO_MODE") not in (None, "default") or any(
        _is_on(f"DYNAMO_USE_{name}") for name in ("FULLGRAPH", "DYNAMIC", "REGIONAL_COMPILATION")
    )
    refusals = {
        "FSDP. Launch with --multi_gpu or --use_deepspeed": _is_on("USE_FSDP"),
        "Megatron-LM. Launch with --multi_gpu or --use_deepspeed": _is_on("USE_MEGATRON_LM"),
        "fp8. Use bf16": _option("MIXED_PRECISION") == "fp8",
        f"the dynamo backend {backend}. Use inductor, or compile=true": backend not in ("no", "inductor"),
        "a dynamo mode or option. Leave them at their defaults": backend == "inductor" and tunes_compiler,
    }
    if wants_deepspeed():
        refusals |= _deepspeed_refusals()
    if refused := [f"\n  {what}." for what, is_asked_for in refusals.items() if is_asked_for]:
        raise UserError(f"The launcher asks for what longtail does not run:{''.join(refused)}")


def _deepspeed_refusals() -> dict[str, bool]:
    file, settings = _deepspeed_file(), zero_settings()
    offload = settings.get("offload_optimizer", {}).get("device", _option("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"))
    return {
        f"ZeRO stage {settings['stage']}. Use stage 1 or 2": settings["stage"] not in (1, 2),
        "offloading. Leave it out": offload not in (None, "none"),
        "DeepSpeed's gradient clipping. Set it to 0, and use optimizer.clip_norm": bool(
            float(_deepspeed_value("gradient_clipping") or 0)
        ),
        "DeepSpeed's optimizer or scheduler. The recipe sets them": "optimizer" in file or "scheduler" in file,
        "half-precision weights, which break batch norm. Use precision=bf16": any(
            file.get(kind, {}).get("enabled") is True for kind in ("fp16", "bf16")
        ),
    }


def _deepspeed_value(key: str) -> Any:
    """Return a value from the DeepSpeed file, or else from Accelerate's option of that name. "auto" gives None."""
    value = _deepspeed_file().get(key, AUTO)
    return _option(key.upper()) if value == AUTO else value


def _deepspeed_file() -> dict[str, Any]:
    file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    settings = {} if file == "none" else read_json(Path(file))
    if not isinstance(settings, dict):
        raise UserError(f"{file} is not a DeepSpeed configuration, which is a JSON object.")
    return settings


def _option(name: str) -> str | None:
    """Return the variable ACCELERATE_`name` in lower case, or None if it is unset, "none" or "auto"."""
    value = os.environ.get(f"ACCELERATE_{name}", "").lower()
    return None if value in ("", "none", AUTO) else value


def _is_on(name: str) -> bool:
    return _option(name) == "true"
