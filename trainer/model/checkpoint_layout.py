"""Where a run's checkpoints lie, and how the tensors in one are named.

The trainer writes checkpoints, and every command that takes a model can read them. Both use this module.
"""

from pathlib import Path

from torch import Tensor

CHECKPOINTS = "checkpoints"
WEIGHTS, OPTIMIZER, HOOKS = "model", "optimizer", "hooks"  # These prefix the names of a checkpoint's tensors.
AVERAGE = "ema"  # The name of the hook whose state is the moving average of the weights.


def checkpoint_files(run: Path) -> list[Path]:
    """Return a run's checkpoints, the latest first. Their names sort by stage and then by step."""
    return sorted((run / CHECKPOINTS).glob("[0-9]*.safetensors"), reverse=True)


def stage_number(checkpoint: Path) -> int:
    """Return the position of a checkpoint's stage in its recipe, counted from 1. The file's name begins with it."""
    return int(checkpoint.name.partition("-")[0])


def run_folder(model: Path) -> Path:
    """Return the run folder that contains a model file or a checkpoint. A folder is returned unchanged."""
    if model.is_dir():
        return model
    folder = model.absolute().parent
    return folder.parent if folder.name == CHECKPOINTS else folder


def with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def without_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.partition("/")[2]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}
