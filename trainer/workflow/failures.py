"""Recording why a run failed, and turning the torch errors that a setting can fix into messages that name it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longtail.common.errors import UserError
from longtail.common.text import counted
from longtail.trainer.config.recipe.checks import images_kept_together
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.tracking.log import RunLog
from longtail.trainer.tracking.status_files import note_failure


@contextmanager
def noting_failure(log: RunLog) -> Iterator[None]:
    """Record any error in the run's folder, for `longtail status` to show."""
    try:
        yield
    except Exception as error:
        if log.is_main and not isinstance(error, Stopped):
            note_failure(log.folder, error)
        raise


@contextmanager
def explaining_failures(recipe: Recipe, processes: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "Batch norm cannot train on one image at a time. Raise batch_size, lower accumulate or the processes, or "
            "set norm=group."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"{_out_of_memory_message(recipe, processes)} {error}") from None


def _out_of_memory_message(recipe: Recipe, processes: int) -> str:
    config = recipe.config
    local_batch, together = config.batch_size // processes, images_kept_together(recipe.stages)
    smallest_micro_batch = 2 if config.norm == "batch" else 1
    larger = range(config.accumulate + 1, local_batch // smallest_micro_batch + 1)
    accumulate = next((count for count in larger if local_batch % (count * together) == 0), None)
    remedy = f"run the same command with accumulate={accumulate}" if accumulate else "use a smaller model or image_size"
    return (
        f"Out of memory with {counted(local_batch // config.accumulate, 'image')} at a time. To need less in each "
        f"step, {remedy}. If that does not help, lower workers, shard the optimiser's state over several GPUs with "
        "--zero 1, or continue on a machine with more memory."
    )
