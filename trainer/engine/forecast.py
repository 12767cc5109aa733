"""Saying early how long a run's training will take."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.schema import Config

TIMED_SECONDS = 8
WORTH_SAYING = 60  # seconds


class Forecast:
    """Times a run's first steps. The later stages count by the pixels that they send through a backbone."""

    def __init__(self, stages: Sequence[Stage], config: Config, counts: np.ndarray, say: Callable[[str], None]) -> None:
        self._say, self._is_made, self._first = say, False, ("", 0.0, 0.0)
        self._work = {
            stage.name: stage.forward_passes(counts, config.batch_size) * (stage.image_size or config.image_size) ** 2
            for stage in stages
            if isinstance(stage, TrainingStage) and not stage.cache_features
        }

    def step_ended(self, stage: str, share_done: float) -> None:
        if self._is_made or stage not in self._work:
            return
        if stage != self._first[0]:  # the first step is slow, so the clock starts at its end
            self._first = stage, share_done, time.monotonic()
        _, share_before, started = self._first
        if (seconds := time.monotonic() - started) < TIMED_SECONDS:
            return
        names = list(self._work)
        later = sum(self._work[name] for name in names[names.index(stage) + 1 :]) / self._work[stage]
        left, self._is_made = seconds * (1 - share_done + later) / (share_done - share_before), True
        if left >= WORTH_SAYING:
            amount = f"{left / 3600:,.1f} hours" if left > 5400 else f"{left / 60:.0f} min"
            self._say(f"At this rate, training takes about {amount} more.")
