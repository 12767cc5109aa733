"""User-defined callbacks, which run before and after steps and epochs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from longtail.trainer.config.settings.components import Component
from longtail.trainer.model.network import Network
from longtail.trainer.plan.plan import Position


@dataclass(frozen=True)
class CallbackContext:
    """The state of training that is passed to a callback.

    Attributes:
        network: The network in training, with its `backbone` and its `head`.
        optimizer: The torch optimiser. Each parameter group's `lr` is overwritten just before `before_step`.
        position: The progress of training: `epoch` (from 1), total `epochs`, their ratio `progress`, and `step`.
        counts: The number of training images in each class.
        random: A seeded generator. Take all random numbers from it, so that ranks and resumed runs agree.
        folder: The run's folder.
        is_main: Whether this is rank 0. Write files only on that rank.
    """

    network: Network
    optimizer: torch.optim.Optimizer
    position: Position
    counts: np.ndarray
    random: np.random.Generator
    folder: Path
    is_main: bool


class Callback(Component):
    """Code that runs around a stage's steps and epochs. Subclass it, declare settings as fields, and override methods.

    The methods run on every rank, without gradient, and must change the weights in the same way on each. Private
    attributes are saved in checkpoints if they are tensors, arrays or JSON values. After a crash, the methods run
    again for the steps since the last checkpoint.

    Class attributes:
        changes_weights: Whether it changes the weights. It must be False with ZeRO, which would undo the changes.
    """

    changes_weights: ClassVar[bool] = True

    def before_epoch(self, context: CallbackContext) -> None:
        """Called before an epoch's first step."""

    def before_step(self, context: CallbackContext) -> None:
        """Called before each step's first forward pass."""

    def after_step(self, context: CallbackContext) -> None:
        """Called after each optimiser step, and before the moving average of the weights is updated."""

    def after_epoch(self, context: CallbackContext, record: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Called once an epoch has been validated.

        Args:
            context: The context of the epoch's last step.
            record: The epoch's record for `metrics.jsonl`, with keys such as `loss`, and `val_top1` if validated.

        Returns:
            Extra metrics by name, to add to `record` and send to the trackers. Only rank 0's values are used.
        """
        return None
