"""The software and devices that a run used. Each start or resume adds a line about them to `starts.jsonl`."""

import os
import platform
from collections import Counter
from datetime import datetime
from importlib import metadata

import PIL
import torch

from longtail.trainer.config.settings.base import Settings
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.tracking.log import RunLog
from longtail.trainer.tracking.status_files import add_start, read_starts, update_position

PACKAGES = ("longtail", "timm", "torchvision", "accelerate", "numpy")


def versions() -> dict[str, str]:
    """Return the versions of Python, the main packages and, if torch uses a GPU, NVIDIA's libraries."""
    found = {name: metadata.version(name) for name in PACKAGES}
    found |= {"torch": str(torch.__version__), "pillow": PIL.__version__, "python": platform.python_version()}
    if torch.cuda.is_available():
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        if torch.distributed.is_nccl_available():
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def device_name(device: torch.device) -> str:
    """Return a GPU's model, or a CPU's architecture and the vector instructions that torch uses on it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def record_start(log: RunLog, group: ProcessGroup) -> None:
    """Record the software and hardware, and log changes since the run last started. Collective: call on all ranks."""
    hosts, devices = zip(*group.gather((platform.node(), device_name(group.device))), strict=True)
    start: Settings = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "versions": versions(),
        "devices": dict(Counter(devices)),
        "hosts": list(dict.fromkeys(hosts)),
        "backend": group.backend,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }

    def write() -> None:
        now, earlier = start["versions"], read_starts(log.folder)
        software = ", ".join(f"{name} {now[name]}" for name in ("longtail", "torch", "timm", "cuda") if name in now)
        hardware = ", ".join(f"{count} × {name}" for name, count in start["devices"].items())
        log.say(f"{software} on {hardware}.")
        before = earlier[-1]["versions"] if earlier else {}
        if changed := [f"{name} was {old}" for name, old in before.items() if now.get(name, old) != old]:
            log.say(f"The software has changed since the last start: {', '.join(changed)}.")
        add_start(log.folder, start)
        update_position(log.folder, error=None)

    group.on_main(write)
