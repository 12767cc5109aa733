"""Noticing that a run has hung, naming the rank that holds it up, and ending it so that it can be requeued.

Each rank counts the collectives that it has entered. All ranks enter the same ones, so a hang stops every count, and
the rank with the lowest count is the one that the others wait for. The ranks tell each other their counts through
the process group's key-value store, which still works while a collective is stuck.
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

FEWEST_BEATS = 20  # The limit is measured in at least this many beats.
LONGEST_BEAT_SECONDS = 10
BEATS_FOR_SPEAKER = 3  # One rank reports a hang. The others do so this much later, if they are still alive.
FRAMES_SHOWN, RANKS_SHOWN = 12, 4
COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


@dataclass(frozen=True)
class Heartbeat:
    """What a rank last said about itself. The `number` rises with each beat, for as long as the process runs."""

    number: int
    host: str
    collectives: int
    is_in_long_work: bool
    stack: str


class Watchdog:
    """Records this rank's progress. Within `watching`, two threads share it with the other ranks and judge it."""

    def __init__(self) -> None:
        self.collectives = 0
        self._long_works = 0

    def note_collective(self) -> None:
        """Count a collective that this rank is about to enter. All ranks must count the same ones."""
        self.collectives += 1

    @contextmanager
    def long_work(self) -> Iterator[None]:
        """Let this block take any time. While one rank is in such a block, the others may wait for it."""
        self._long_works += 1
        try:
            yield
        finally:
            self._long_works -= 1

    def heartbeat(self, number: int, thread: int) -> Heartbeat:
        frames = sys._current_frames()
        # The backward pass is compiled on one of autograd's threads, so all threads are searched.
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
    """One rank's watch over a run. Every rank must have created its watch before any enters `running`.

    Args:
        store: A connection to the ranks' store that nothing else uses.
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
        # A call to the store blocks for ever if the process that hosts it is frozen, so judging has its own thread.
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
        """Yield at each beat whether this rank has made progress since the last.

        Time is counted in beats and not read from a clock, so that a job which was suspended as a whole is no hang.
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
        with suppress(dist.DistError):  # The store's host has gone, which `_judge` notices as silence.
            for number, has_progressed in enumerate(self._beats(), start=1):
                self._publish(number)
                if not has_progressed:
                    self._listen()

    def _judge(self) -> None:
        before, silent_beats = self._heard, [0] * len(self._keys)
        idle_beats = stalled_beats = 0  # Long work on any rank resets only the second count.
        for has_progressed in self._beats():
            heard = self._heard
            for rank, (old, new) in enumerate(zip(before, heard, strict=True)):
                silent_beats[rank] = 0 if has_progressed or new.number != old.number else silent_beats[rank] + 1
            working = [rank for rank, beat in enumerate(heard) if beat.is_in_long_work and not silent_beats[rank]]
            idle_beats = 0 if has_progressed else idle_beats + 1
            stalled_beats = 0 if has_progressed or working else stalled_beats + 1
            before = heard

            silent = [rank for rank, beats in enumerate(silent_beats) if beats > self._limit // 2]
            # If no rank is heard, the store has failed. It is on rank 0's host, so rank 1 speaks.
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
    """Return the lines that name the ranks which hold the run up."""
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
    """Exit at once, since the main thread cannot unwind. The loader's workers ignore SIGTERM, so they are killed."""
    for worker in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    os._exit(1)
