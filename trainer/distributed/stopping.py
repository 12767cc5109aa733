"""Requests to stop a run. A request only sets a flag, and the ranks then agree on the step at which to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")
STOP = "STOP"
# The environment variable that names a SLURM job's own stop file. Unlike the run's STOP file, it is not cleared at
# start-up, so a request that arrives during start-up is not lost.
JOB_STOP_VARIABLE = "LONGTAIL_STOP_FILE"
# The environment variable that gives a `--part` worker its parent's process id. The worker stops if that dies.
PARENT_VARIABLE = "LONGTAIL_PARENT_PID"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_TO_FINISH = 1.0  # `interruptible` lets work run for at least this long before interrupting it


class Stopped(Exception):
    """Raised on all ranks at the same point, after a request to stop."""


class _Interrupted(BaseException):
    """Derives from BaseException, like KeyboardInterrupt, so that `except Exception` does not catch it."""


class StopRequests:
    """Watches for a request to stop, which is either a stop file or a signal."""

    def __init__(self) -> None:
        self.files = [Path(os.environ[JOB_STOP_VARIABLE])] if JOB_STOP_VARIABLE in os.environ else []
        self.signal: int | None = None
        # True if our signal handlers are installed, which means that this process is a longtail command.
        self.is_listening = False
        self._looked = 0.0
        self._left_over: dict[Path, int | None] = {}
        # Torch's launcher starts each rank in its own session, so the ranks would keep training if the launcher died.
        # To prevent that, they treat a change of parent process as a request to stop.
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        if PARENT_VARIABLE in os.environ:
            self._launcher = int(os.environ[PARENT_VARIABLE])

    def pending(self, look_for_files: bool) -> bool:
        if self.signal or (self._launcher and os.getppid() != self._launcher):
            return True
        if not look_for_files or time.monotonic() - self._looked < SECONDS_BETWEEN_LOOKS:
            return False
        found = any(_touched_at(file) not in (None, self._left_over.get(file)) for file in self.files)
        self._looked = 0.0 if found else time.monotonic()
        return found

    def watch(self, folder: Path) -> None:
        """Start watching for a STOP file in `folder`. One that is already there is ignored until it is touched."""
        self.files.append(folder / STOP)
        self._left_over[folder / STOP] = _touched_at(folder / STOP)

    def interruptible(self, work: Callable[[], Result]) -> Result:
        """Run `work`, but abort it and raise `Stopped` if a stop is requested. It must be safe to abort at any point.

        Only Python's main thread can be interrupted. On any other thread, the work runs to its end.
        """
        if threading.current_thread() is not threading.main_thread():
            return work()
        main, ended = threading.get_ident(), threading.Event()

        def look() -> None:
            while not ended.wait(SECONDS_TO_FINISH):
                if self.pending(look_for_files=True):
                    # SIGURG interrupts a blocking read, and does no harm if it arrives after the work has ended.
                    signal.pthread_kill(main, signal.SIGURG)
                    return

        def interrupt(number: int, frame: FrameType | None) -> None:
            if not ended.is_set():
                raise _Interrupted

        before = signal.signal(signal.SIGURG, interrupt)
        try:
            try:
                threading.Thread(target=look, daemon=True).start()
                return work()
            finally:
                ended.set()
        except _Interrupted:
            raise Stopped from None
        finally:
            signal.signal(signal.SIGURG, before)

    @contextmanager
    def listening(self) -> Iterator["StopRequests"]:
        before = {number: signal.signal(number, self._on_signal) for number in SIGNALS}
        self.is_listening = True
        try:
            yield self
        finally:
            self.is_listening = False
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal and self._launcher is None:
            raise KeyboardInterrupt
        self.signal = number


def _touched_at(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return None


def lost_peer(error: Exception) -> bool:
    """Return whether this error merely reports that another rank has died."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("by peer", "Broken pipe"))
