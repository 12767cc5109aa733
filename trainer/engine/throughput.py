"""How training is going within an epoch: its loss, rate and speed, and how long it waits for data."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from longtail.trainer.distributed.group import ProcessGroup

SECONDS_BETWEEN_READINGS = 10
Batch = TypeVar("Batch")


class Pace:
    """Each reading covers the steps since the one before. Every process calls `reading`."""

    def __init__(self, group: ProcessGroup, batch_size: int) -> None:
        self._group, self._batch_size = group, batch_size
        self._latest: dict[str, float] = {}
        self._losses: list[float] = []
        self._seconds = self._waited = 0.0
        self._clock = time.monotonic()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self._clock = asked_at = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked_at
            yield batch
            asked_at = time.monotonic()

    def leave_out_pause(self) -> None:
        """The time since `reading` was last called, such as that of a validation, counts for no step."""
        self._clock = time.monotonic()

    def is_due(self) -> bool:
        return self._seconds + time.monotonic() - self._clock >= SECONDS_BETWEEN_READINGS

    def reading(self, losses: list[float], lr: float) -> dict[str, float] | None:
        """Note the latest steps' losses. None if it is too early for another reading."""
        self._losses += losses
        now = time.monotonic()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        # All wait for the slowest, and must agree on when a reading ends.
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

    def in_words(self) -> str:
        words = "loss {loss:.4f}, lr {lr:.3g}, {data_wait:.0%} waiting for data"
        return words.format(**self._latest) if self._latest else ""
