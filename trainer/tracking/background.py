"""Each tracker is updated from its own thread, so that an outage of its server neither stalls nor ends a run."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import read_json, write_json
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.tracking.trackers import TRACKERS, Tracker

# This file holds the run's id in each tracker, and the number of epochs that were sent to it.
TRACKED = "trackers.json"
TRACKED_VERSION = 1
PATIENCE_SECONDS = 20  # A run that resumes or ends waits this long for a tracker that does not answer.
MOST_WAITING_STEPS = 1000  # During an outage, at most this many step metrics are queued. Older ones are dropped.
_editing = threading.Lock()  # Guards `trackers.json`, which the threads of all trackers write to.


class TrackerFeed:
    """Sends a run's metrics to one tracker, from a background thread.

    The tracker gets each epoch exactly once, including epochs that it missed during an outage, and epochs that were
    taken from another run of a comparison.

    Raises:
        UserError: The tracker cannot start for a new run, which probably means that it is misconfigured.
    """

    def __init__(self, name: str, folder: Path, settings: Settings, say: Callable[[str], None]) -> None:
        self._name, self._folder, self._settings, self._say = name, folder, settings, say
        self._record = self._read().get(name, {"id": None, "epochs": 0})
        self._tracker: Tracker | None = None
        self._epochs: list[Settings] = []
        self._final: Settings | None = None
        self._steps: deque[tuple[str, int, dict[str, float]]] = deque(maxlen=MOST_WAITING_STEPS)
        self._is_closing = self._is_abandoned = self._has_warned = False
        self._news, self._started, self._ended = threading.Event(), threading.Event(), threading.Event()
        self._answered_at = time.monotonic()
        if self._record["id"] is None:
            try:
                self._connected()
            except Exception as error:  # Each tracker's library raises its own exception types.
                raise UserError(f"The tracker {name} cannot start: {error}") from None
        self._news.set()
        threading.Thread(target=self._run, daemon=True).start()
        # Wait until the thread has imported the tracker's library, which must happen before loader workers are forked.
        self._wait_for(self._started)

    def update(self, epochs: list[Settings], final: Settings | None = None) -> None:
        """Queue the epochs that were not sent yet, without blocking. `epochs` holds all lines of `metrics.jsonl`."""
        self._epochs, self._final, self._has_warned = epochs, final, False
        self._news.set()

    def add_step(self, stage: str, step: int, values: dict[str, float]) -> None:
        """Queue metrics from the middle of an epoch, without blocking."""
        self._steps.append((stage, step, values))
        self._news.set()

    def close(self) -> None:
        self._is_closing = True
        self._news.set()
        if not self._wait_for(self._ended):
            self._is_abandoned = True
            self._say(f"warning: The tracker {self._name} does not answer, and lacks the end of this run's log.")

    def _wait_for(self, event: threading.Event) -> bool:
        self._answered_at = time.monotonic()
        while (left := self._answered_at + PATIENCE_SECONDS - time.monotonic()) > 0 and not event.wait(left):
            pass
        return event.is_set()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._news.wait()
            self._news.clear()
            is_last = self._is_closing
            self._attempt(self._catch_up)
            self._started.set()
        self._attempt(self._finish)
        self._ended.set()

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            if not self._is_abandoned:
                work()
        except Exception as error:
            if not self._is_abandoned and (self._is_closing or not self._has_warned):
                self._has_warned = True  # `update` resets this, so the warning appears at most once per epoch.
                self._say(f"warning: The tracker {self._name} failed, and lacks what it was being sent: {error}")

    def _catch_up(self) -> None:
        tracker = self._connected()
        for line in self._epochs:
            if line["epoch"] > self._record["epochs"] and not self._is_abandoned:
                tracker.log_epoch(line["epoch"], _numbers(line))
                self._note(epochs=line["epoch"])
        while self._steps and not self._is_abandoned:
            tracker.log_step(*self._steps[0])
            self._steps.popleft()
            self._answered_at = time.monotonic()

    def _finish(self) -> None:
        if self._tracker is None:
            return
        try:
            if self._final is not None:
                words = {key: value for key, value in self._final.items() if isinstance(value, str)}
                self._tracker.log_final(self._record["epochs"], _numbers(self._final), words)
        finally:
            self._tracker.close(finished=self._final is not None)

    def _connected(self) -> Tracker:
        if self._tracker is None:
            self._tracker = TRACKERS[self._name](self._folder.resolve(), self._settings, self._record["id"])
            if self._tracker.run_id != self._record["id"]:
                self._note(id=self._tracker.run_id, epochs=0)
        return self._tracker

    def _note(self, **changes: object) -> None:
        self._record |= changes
        self._answered_at = time.monotonic()
        with _editing:
            write_json(self._folder / TRACKED, self._read() | {self._name: self._record})

    def _read(self) -> Settings:
        file = self._folder / TRACKED
        tracked = read_json(file) if file.exists() else {"version": TRACKED_VERSION}
        if not isinstance(tracked, dict) or tracked.get("version") != TRACKED_VERSION:
            raise UserError(f"{file} is not from this longtail. Delete it to begin new tracker runs.")
        return tracked


def _numbers(values: Settings) -> dict[str, float]:
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
