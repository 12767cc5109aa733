"""A process pool whose workers exit when their parent dies, and whose queue of tasks is limited in bytes."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from types import TracebackType

from longtail.common.errors import UserError
from longtail.common.machine import keep_freed_memory

MAX_BYTES_HELD = 400 << 20


class Workers:
    """Runs tasks in worker processes, or in this process if `count` is 1. Each task returns its number of images.

    If `needs_torch` is true, torch is imported before forking, so that each worker does not pay for the import again in
    time and memory.
    """

    def __init__(self, count: int, needs_torch: bool) -> None:
        self._count = count
        self._running: dict[Future[int], int] = {}
        self._pool = None
        if count > 1:
            if needs_torch:
                importlib.import_module("torch")
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker)
            # A no-op task forces the fork to happen here, before this process starts threads or loads data into memory.
            self._pool.submit(int).result()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            raise UserError("A worker was killed, perhaps for memory. Run the command again, with fewer --workers.")

    def start(self, task: Callable[[], int], bytes_held: int, advance: Callable[[int], None]) -> None:
        """Submit a task, then block until the queue has room. `advance` is called with each task's result."""
        if self._pool is None:
            advance(task())
            return
        self._running[self._pool.submit(task)] = bytes_held
        while len(self._running) > 2 * self._count or sum(self._running.values()) > MAX_BYTES_HELD:
            self._collect(advance)

    def finish(self, advance: Callable[[int], None]) -> None:
        while self._running:
            self._collect(advance)

    def _collect(self, advance: Callable[[int], None]) -> None:
        for task in wait(self._running, return_when=FIRST_COMPLETED).done:
            del self._running[task]
            advance(task.result())


def _start_worker() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    keep_freed_memory()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A forked process hangs if it uses the OpenMP threads that its parent started.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the worker without a traceback.
    threading.Thread(target=end_with_parent, daemon=True).start()
