"""Torch's errors that a setting can put right, as messages that name the setting."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longtail.common.errors import UserError
from longtail.common.text import counted
from longtail.trainer.config.recipe.checks import images_kept_together
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.engine.session import MIN_EVALUATION_BATCH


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
        raise UserError(f"Out of memory {_advice(error, recipe, processes)}. {error}") from None


def _advice(error: Exception, recipe: Recipe, processes: int) -> str:
    """`accumulate` shrinks only the batches that go through the network, so it matters where memory ran out."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]

    def within(package: str) -> bool:
        return any(f".{package}." in f".{module}." for module in modules)

    config, own = recipe.config, recipe.config.batch_size // processes
    micro_batch = own // config.accumulate
    if within("trainer.data"):
        return "while loading images. Lower workers, use more processes, or give the job more memory"
    if within("torch.optim"):
        return "for the optimiser's state. Share it among several GPUs with --zero 1, or use a smaller model"
    if within("trainer.evaluation"):
        is_batch = within("trainer.model.network") and micro_batch > MIN_EVALUATION_BATCH
    else:
        innermost = next(module for module in reversed(modules) if module.startswith("longtail."))
        is_batch = within("trainer.engine.step") or innermost.endswith("engine.trainer")
    if not is_batch:
        return "outside the training steps. The same command continues the run on a machine with more memory free"
    together = images_kept_together(recipe.stages)
    fewest = 2 if config.norm == "batch" else 1
    counts = (count for count in range(config.accumulate + 1, own // fewest + 1) if own % (count * together) == 0)
    larger = next(counts, None)
    way_out = f"Run the same command with accumulate={larger}" if larger else "Use a smaller model or image_size"
    return f"with {counted(micro_batch, 'image')} at a time. {way_out}"
