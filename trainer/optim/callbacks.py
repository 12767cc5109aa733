"""A user's own work around steps and epochs."""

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
    """The training that a callback is called from.

    Attributes:
        network: The network in training, with its `backbone` and its `head`.
        optimizer: Its optimiser. Each group's `lr` is set anew before `before_step`.
        position: The step's `epoch` (from 1), the schedule's `epochs`, their ratio `progress`, and its `step`.
        counts: The training images of each class.
        random: A generator for this call. Use no other, or processes and resumed runs will disagree.
        folder: The run's folder.
        is_main: Whether this is the first process. Write files in that one only.
    """

    network: Network
    optimizer: torch.optim.Optimizer
    position: Position
    counts: np.ndarray
    random: np.random.Generator
    folder: Path
    is_main: bool


class Callback(Component):
    """Work around a stage's steps and epochs. Subclass it, declare its settings as fields, and write any methods.

    Every process calls them, without gradient, and must change the weights alike. Private attributes go into
    checkpoints if they are tensors, arrays or JSON values. Steps that are lost to a kill are called for again.

    Class attributes:
        changes_weights: Whether it may. ZeRO keeps its own copy of the weights, and so takes only one that does not.
    """

    changes_weights: ClassVar[bool] = True

    def before_epoch(self, context: CallbackContext) -> None:
        """Called before an epoch's first step."""

    def before_step(self, context: CallbackContext) -> None:
        """Called before each step's first forward pass."""

    def after_step(self, context: CallbackContext) -> None:
        """Called after each optimiser step, and before the moving average takes in the weights."""

    def after_epoch(self, context: CallbackContext, record: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Called once an epoch has been validated.

        Args:
            context: That of the epoch's last step.
            record: What `metrics.jsonl` will have of the epoch, such as `loss`, and `val_top1` if it was validated.

        Returns:
            Further numbers for that record and for the trackers, by name. The first process's are kept.
        """
        return None
