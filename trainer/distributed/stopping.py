"""Asking a run to stop. A request only raises a flag; the processes then agree on the step."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

STOP = "STOP"
# A batch job's own stop file. Unlike STOP it is never cleared, so a warning during start-up is not lost.
JOB_STOP_VARIABLE = "LONGTAIL_STOP_FILE"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
SECONDS_BETWEEN_LOOKS = 0.1


class Stopped(Exception):
    """Raised in every process at the same point."""


class StopRequests:
    """The stop files of a run, and the signals that the command line listens for."""

    def __init__(self) -> None:
        self.files = [Path(os.environ[JOB_STOP_VARIABLE])] if JOB_STOP_VARIABLE in os.environ else []
        self.signal: int | None = None
        self._looked = 0.0
        # The launcher starts each rank in a session of its own, where it would train on after the launcher's death.
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def pending(self, look_for_files: bool) -> bool:
        if self.signal or (self._launcher and os.getppid() != self._launcher):
            return True
        if not look_for_files or time.monotonic() - self._looked < SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        return any(file.exists() for file in self.files)

    @contextmanager
    def listening(self) -> Iterator["StopRequests"]:
        before = {number: signal.signal(number, self._on_signal) for number in SIGNALS}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal and self._launcher is None:
            raise KeyboardInterrupt
        self.signal = number


def lost_peer(error: Exception) -> bool:
    """Whether this error only follows from the end of another process."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("by peer", "Broken pipe"))
