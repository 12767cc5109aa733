"""Noticing that a run has hung, naming the rank that holds it up, and ending it so that it can be requeued.

Each rank counts the collectives that it has entered. All ranks enter the same collectives, so in a hang every count
stops, and the rank with the lowest count is the one that the others are waiting for. The ranks exchange their counts
through the process group's key-value store, which still works while a collective is stuck.
"""

import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import psutil
import torch.distributed as dist

FEWEST_BEATS = 20  # The hang timeout is divided into at least this many heartbeat intervals.
LONGEST_BEAT_SECONDS = 10
# One rank reports a hang. The other ranks report it this many heartbeats later, if they are still alive.
BEATS_FOR_SPEAKER = 3
FRAMES_SHOWN, RANKS_SHOWN = 12, 4
COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


@dataclass(frozen=True)
class Heartbeat:
    """The status that a rank last published. `number` increases with each heartbeat while the process is alive."""

    number: int
    host: str
    collectives: int
    is_in_long_work: bool
    stack: str


class Watchdog:
    """Records this rank's progress.

    A `Watch` shares that with the other ranks, and decides whether the run has hung.
    """

    def __init__(self) -> None:
        self.collectives = 0
        self._long_works = 0

    def note_collective(self) -> None:
        """Count a collective that this rank is about to enter. All ranks must count the same collectives."""
        self.collectives += 1

    @contextmanager
    def long_work(self) -> Iterator[None]:
        """Mark this context as slow work. While any rank is inside it, waiting ranks do not count as hung."""
        self._long_works += 1
        try:
            yield
        finally:
            self._long_works -= 1

    def heartbeat(self, number: int, thread: int) -> Heartbeat:
        frames = sys._current_frames()
        # Check every thread for torch.compile, because the backward pass is compiled on one of autograd's threads.
        modules = {frame.f_globals.get("__name__") for top in frames.values() for frame, _ in traceback.walk_stack(top)}
        is_in_long_work = self._long_works > 0 or not modules.isdisjoint(COMPILER_MODULES)
        # Source lines are left out, because reading them would block if the hang is in the file system.
        places = [
            f"    {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            for frame, line in traceback.walk_stack(frames[thread])
        ]
        stack = "\n".join(reversed(places[:FRAMES_SHOWN]))
        return Heartbeat(number, socket.gethostname(), self.collectives, is_in_long_work, stack)


class Watch:
    """One rank's hang detector for a run. Every rank must create its `Watch` before any rank enters `running`.

    Args:
        store: A connection to the process group's key-value store. Nothing else may use this connection.
        minutes: How long the run may go without progress.
        say: Writes a message to the run's log.
        ends_process: Whether a hang ends this process. Otherwise it is only reported.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        store: dist.Store,
        rank: int,
        size: int,
        minutes: float,
        say: Callable[[str], None],
        ends_process: bool,
    ) -> None:
        self._watchdog, self._store, self._rank = watchdog, store, rank
        self._minutes, self._say, self._ends_process = minutes, say, ends_process
        self._keys = [f"longtail/heartbeat/{number}" for number in range(size)]
        self._limit = max(FEWEST_BEATS, round(60 * minutes / LONGEST_BEAT_SECONDS))
        self._beat_seconds = 60 * minutes / self._limit
        self._thread, self._ended = threading.get_ident(), threading.Event()
        self._heard: list[Heartbeat] = []
        self._publish(0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._listen()
        # Detect hangs on a separate thread from the one that uses the store, because a call to the store blocks for
        # ever if the process that hosts it is frozen.
        threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._judge)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._ended.set()
            for thread in threads:
                thread.join(LONGEST_BEAT_SECONDS)

    def _beats(self) -> Iterator[bool]:
        """Once per heartbeat interval, yield whether this rank has entered a collective since the previous interval.

        Time is counted in intervals, not read from a clock, so that suspending the whole job does not look like a hang.
        """
        before = self._watchdog.collectives
        while not self._ended.wait(self._beat_seconds):
            now = self._watchdog.collectives
            yield now != before
            before = now

    def _publish(self, number: int) -> None:
        self._store.set(self._keys[self._rank], json.dumps(asdict(self._watchdog.heartbeat(number, self._thread))))

    def _listen(self) -> None:
        self._heard = [Heartbeat(**json.loads(text)) for text in self._store.multi_get(self._keys)]

    def _exchange(self) -> None:
        # The process that hosts the store has died. `_judge` notices that the heartbeats stop.
        with suppress(dist.DistError):
            for number, has_progressed in enumerate(self._beats(), start=1):
                self._publish(number)
                if not has_progressed:
                    self._listen()

    def _judge(self) -> None:
        before, silent_beats = self._heard, [0] * len(self._keys)
        # Both count heartbeats without progress, but `stalled_beats` also resets while any rank is in `long_work`.
        idle_beats = stalled_beats = 0
        for has_progressed in self._beats():
            heard = self._heard
            for rank, (old, new) in enumerate(zip(before, heard, strict=True)):
                silent_beats[rank] = 0 if has_progressed or new.number != old.number else silent_beats[rank] + 1
            working = [rank for rank, beat in enumerate(heard) if beat.is_in_long_work and not silent_beats[rank]]
            idle_beats = 0 if has_progressed else idle_beats + 1
            stalled_beats = 0 if has_progressed or working else stalled_beats + 1
            before = heard

            silent = [rank for rank, beats in enumerate(silent_beats) if beats > self._limit // 2]
            # The lowest responsive rank reports the hang. If none responds, the store on rank 0's host has failed, so
            # rank 1 reports it.
            speaker = next((rank for rank in range(len(heard)) if rank not in silent), 1)
            delay = 0 if self._rank == speaker else BEATS_FOR_SPEAKER
            if max(stalled_beats, *silent_beats) == self._limit + delay:
                self._report_hang(heard, silent)
            elif idle_beats == self._limit and self._rank == speaker and not silent:
                self._report_long_work(heard)

    def _report_long_work(self, heard: list[Heartbeat]) -> None:
        if working := [rank for rank, beat in enumerate(heard) if beat.is_in_long_work]:
            heading = f"After {self._minutes:g} minutes, the run is still waiting for work that may take long."
            self._say("\n".join([heading, *_described(heard, working[:1], "is at")]))

    def _report_hang(self, heard: list[Heartbeat], silent: list[int]) -> None:
        heading = f"The run has made no progress for {self._minutes:g} minutes (hang_minutes)."
        if not self._ends_process:  # This process is the user's own, and may be a notebook or in a debugger.
            self._say("\n".join([f"warning: {heading}", *_culprits(heard, silent)]))
            return
        advice = "The same command continues from the last checkpoint."
        # The message is written on another thread, so that a file system that hangs cannot keep the job alive.
        message = "\n".join([f"error: {heading}", *_culprits(heard, silent), advice])
        writer = threading.Thread(target=self._say, args=(message,), daemon=True)
        writer.start()
        writer.join(LONGEST_BEAT_SECONDS)
        _end_process()


def _culprits(heard: list[Heartbeat], silent: list[int]) -> list[str]:
    """Return the lines of the error message that say which ranks are holding up the run."""
    if len(silent) == len(heard):
        return [f"  Rank 0 on {heard[0].host} does not answer, or the network has failed."]
    if silent:
        return _described(heard, silent, "does not answer, and was last seen at")
    fewest = min(beat.collectives for beat in heard)
    behind = [rank for rank, beat in enumerate(heard) if beat.collectives == fewest]
    if len(behind) == len(heard) > 1:
        hint = "  No rank is behind the others. If they wait in a collective, suspect a GPU or the network."
        return [hint, *_described(heard, behind, "is at")]
    return _described(heard, behind, "is stuck at")


def _described(heard: list[Heartbeat], ranks: list[int], state: str) -> list[str]:
    lines = [f"  Rank {rank} on {heard[rank].host} {state}:\n{heard[rank].stack}" for rank in ranks[:RANKS_SHOWN]]
    if others := [f"{rank} on {heard[rank].host}" for rank in ranks[RANKS_SHOWN:]]:
        lines.append(f"  The same holds for ranks {', '.join(others)}.")
    return lines


def _end_process() -> None:
    """Kill the loader's workers, which ignore SIGTERM, and exit without clean-up, as the main thread is stuck."""
    for worker in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    os._exit(1)
