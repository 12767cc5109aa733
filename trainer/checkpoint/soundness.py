"""Telling which checkpoints are sound, which means that they were saved before the loss began to diverge.

A diverging loss often stays finite for many steps, so a checkpoint with finite weights may already be beyond saving.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from longtail.common.errors import UserError

SMOOTHING = 0.05  # The moving average of the loss covers about twenty steps.
# A rise is measured from the moving average's lowest value, as a fraction of that value or of LEAST_SCALE.
LEAST_SCALE = 2.0
TROUBLE_RISE = 0.5
SOUND_RISE = 0.125  # This is stricter, because a diverging loss often dips for a few steps before it goes on rising.


class Diverged(UserError):
    """The loss or the weights have stopped being finite. `sound` is the last sound checkpoint, if there is one."""

    def __init__(self, message: str, sound: Path | None = None) -> None:
        super().__init__(message)
        self.sound = sound


@dataclass
class LossTrend:
    """The course of a stage's loss. All fields are None until a loss has been seen.

    Attributes:
        smoothed: The moving average of the loss.
        lowest: The lowest value that `smoothed` has had.
        sound_step: The latest step whose weights gave an ordinary loss in the step after it.
    """

    smoothed: float | None = None
    lowest: float | None = None
    sound_step: int | None = None

    @property
    def is_in_trouble(self) -> bool:
        return self.smoothed is not None and self._rise(self.smoothed) > TROUBLE_RISE

    def add(self, losses: Iterable[float], steps_before: int) -> None:
        """Follow the losses of consecutive steps, up to the first that is not finite."""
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
        """Return the trend that a stage begins with if it continues this one. Only trouble carries over."""
        return LossTrend(self.smoothed, self.lowest) if self.is_in_trouble else LossTrend()

    def _rise(self, loss: float) -> float:
        assert self.lowest is not None
        return (loss - self.lowest) / max(abs(self.lowest), LEAST_SCALE)
