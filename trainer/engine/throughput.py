"""Measuring the loss, the speed and the time spent waiting for data within an epoch."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from longtail.trainer.distributed.group import ProcessGroup

SECONDS_BETWEEN_READINGS = 10
Batch = TypeVar("Batch")


class ThroughputMeter:
    """Measures loss and throughput for the progress bar and the trackers, over the steps since its last reading."""

    def __init__(self, group: ProcessGroup, batch_size: int) -> None:
        self._group, self._batch_size = group, batch_size
        self._latest: dict[str, float] = {}
        self._losses: list[float] = []
        self._seconds = self._waited = 0.0
        self._clock = time.monotonic()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and add up how long the caller waits for them."""
        self._clock = asked_at = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked_at
            yield batch
            asked_at = time.monotonic()

    def exclude_pause(self) -> None:
        """Exclude the time since `reading` was last called from the throughput. Call this after validation."""
        self._clock = time.monotonic()

    def is_due(self) -> bool:
        return self._seconds + time.monotonic() - self._clock >= SECONDS_BETWEEN_READINGS

    def reading(self, losses: list[float], lr: float) -> dict[str, float] | None:
        """Record the latest steps' losses, and return a reading if one is due. Collective: call on all ranks."""
        self._losses += losses
        now = time.monotonic()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        # Use the slowest rank's times, since it sets the speed. All ranks then also agree on when a reading is due.
        seconds, waited = map(max, zip(*self._group.gather((self._seconds, self._waited)), strict=True))
        if seconds < SECONDS_BETWEEN_READINGS:
            return None
        self._latest = {
            "loss": sum(self._losses) / len(self._losses),
            "lr": lr,
            "images_per_s": len(self._losses) * self._batch_size / seconds,
            "data_wait": waited / seconds,
        }
        self._losses, self._seconds, self._waited = [], 0.0, 0.0
        return self._latest

    def summary(self) -> str:
        """Return the latest reading as text for the progress bar."""
        template = "loss {loss:.4f}, lr {lr:.3g}, {data_wait:.0%} waiting for data"
        return template.format(**self._latest) if self._latest else ""
