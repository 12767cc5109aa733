"""Deciding which checkpoints are "sound", meaning that they were saved before the loss began to diverge.

A diverging loss often stays finite for many steps, so even a checkpoint with finite weights may be unrecoverable.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from longtail.common.errors import UserError

SMOOTHING = 0.05  # The moving average of the loss covers about twenty steps.
# The loss's rise is (loss - lowest) / max(lowest, LEAST_SCALE), where `lowest` is the minimum of its moving average. A
# rise above TROUBLE_RISE means that it may be diverging.
LEAST_SCALE = 2.0
TROUBLE_RISE = 0.5
# A step counts as sound only below this smaller rise, because a diverging loss often dips for a few steps before it
# rises again.
SOUND_RISE = 0.125


class Diverged(UserError):
    """The loss or the weights became NaN or infinite. `sound` is the last checkpoint from before they diverged."""

    def __init__(self, message: str, sound: Path | None = None) -> None:
        super().__init__(message)
        self.sound = sound


@dataclass
class LossTrend:
    """Tracks a stage's loss, to detect divergence. All fields are None until the first loss is added.

    Attributes:
        smoothed: The moving average of the loss.
        lowest: The lowest value that `smoothed` has had.
        sound_step: The latest step count at which the weights still gave a normal loss.
    """

    smoothed: float | None = None
    lowest: float | None = None
    sound_step: int | None = None

    @property
    def is_in_trouble(self) -> bool:
        return self.smoothed is not None and self._rise(self.smoothed) > TROUBLE_RISE

    def add(self, losses: Iterable[float], steps_before: int) -> None:
        """Add the losses of consecutive steps, stopping at the first that is NaN or infinite."""
        for step, loss in enumerate(losses, start=steps_before):
            if not math.isfinite(loss):
                return
            self.smoothed = loss if self.smoothed is None else self.smoothed + SMOOTHING * (loss - self.smoothed)
            self.lowest = self.smoothed if self.lowest is None else min(self.lowest, self.smoothed)
            if self.sound_step is None or (
                self._rise(self.smoothed) <= SOUND_RISE and self._rise(loss) <= TROUBLE_RISE
            ):
                self.sound_step = step

    def continued(self) -> "LossTrend":
        """Return the initial trend for a stage that continues this stage. It is reset unless the loss is diverging."""
        return LossTrend(self.smoothed, self.lowest) if self.is_in_trouble else LossTrend()

    def _rise(self, loss: float) -> float:
        assert self.lowest is not None
        return (loss - self.lowest) / max(abs(self.lowest), LEAST_SCALE)
