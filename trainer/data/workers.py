"""Decoding in worker processes, which hand their batches back without using /dev/shm."""

import math
import mmap
import multiprocessing
import signal
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import cache
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.trainer.data.decoding import Decoder, Request

REQUESTS_AHEAD = 4  # for each worker
MAX_VIEWS = 64  # in one request: few, so that every worker helps with a large batch
LOCKS_PER_WORKER = 8  # torch takes 3 for each and 8 for all; the rest is for a second loader at the same time
Order = tuple[int, Request, list[np.ndarray]]  # a slot, a request, and the rows that its worker will be asked for next
Answer = tuple[int, tuple[int, ...]] | UserError  # a slot, and the shape of the batch in it


class _Slots(Dataset):
    """Batches in memory that forked workers share with their parent.

    Torch would put them in /dev/shm, of which a container has 64 MB by default. An anonymous mapping has no such limit.
    """

    def __init__(self, decoder: Decoder, count: int) -> None:
        self.decoder = decoder
        self.memory = [mmap.mmap(-1, MAX_VIEWS * decoder.size**2 * 3) for _ in range(count)]
        self._begun: dict[bytes, Iterator[bytes]] = {}  # by their rows

    def batch(self, slot: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.memory[slot], np.uint8, math.prod(shape)).reshape(shape)

    def __getitem__(self, order: Order) -> Answer:
        slot, request, upcoming = order
        shape = self.decoder.shape(request)
        try:
            wanted, start = (
                {rows.tobytes(): rows for rows in (request.rows, *upcoming)},
                self.decoder.store.start_reading,
            )
            self._begun = {key: self._begun.get(key) or start(rows.tolist()) for key, rows in wanted.items()}
            self.decoder.fill(self.batch(slot, shape), request, self._begun.pop(request.rows.tobytes()))
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return slot, shape


@cache
def affordable_workers(wanted: int) -> int:
    """As many of `wanted` as /dev/shm has room for: their queues' locks are files there, of a page each."""
    locks: list[object] = []
    try:
        while wanted and len(locks) < LOCKS_PER_WORKER * (wanted + 1):
            locks.append(multiprocessing.get_context("fork").Lock())
    except OSError as error:
        workers = max(0, len(locks) // LOCKS_PER_WORKER - 1)
        say(
            f"Loading with {workers} of {wanted} workers, since /dev/shm cannot be used for more ({error.strerror}). "
            "It would be faster with a few megabytes free there: in Docker, pass --shm-size=1g."
        )
        return workers
    return wanted


def decoded_by_workers(decoder: Decoder, requests: Iterable[Request], workers: int, pin: bool) -> Generator[Tensor]:
    """The answer to each request of up to MAX_VIEWS views, in order. With `pin`, in pinned memory."""
    # A slot for each request under way, and one for the answer that is being copied out.
    slots = _Slots(decoder, workers * REQUESTS_AHEAD + 1)
    answers = _started(slots, _orders(requests, len(slots.memory), workers, bool(decoder.store.absent)), workers)
    try:
        for answer in answers:
            if isinstance(answer, UserError):
                raise answer
            batch = torch.from_numpy(slots.batch(*answer))
            yield batch.pin_memory() if pin else batch.clone()
    finally:
        # Now, not when a traceback lets go of them: at exit Python would send TERM, which they ignore, and wait.
        answers._shutdown_workers()  # type: ignore[attr-defined]


def _orders(requests: Iterable[Request], slots: int, workers: int, look_ahead: bool) -> Iterator[Order]:
    """Workers take turns, so each can fetch its next images from a remote store while it decodes."""
    remaining, waiting = iter(requests), deque[Request]()
    for slot in cycle(range(slots)):
        waiting += islice(remaining, 1 + look_ahead * workers * REQUESTS_AHEAD - len(waiting))
        if not waiting:
            return
        upcoming = [request.rows for request in islice(waiting, workers, None, workers)]
        yield slot, waiting.popleft(), upcoming


def _started(slots: _Slots, orders: Iterable[Order], workers: int) -> Iterator[Answer]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            slots,
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            collate_fn=lambda answer: answer,
            prefetch_factor=REQUESTS_AHEAD,
            worker_init_fn=_outlast_signals,
            multiprocessing_context="fork",
        )
        return iter(loader)


def _outlast_signals(worker: int) -> None:
    """A scheduler or a terminal signals every process; the trainer needs its workers until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
