"""Decoding in worker processes, which hand their batches back without using /dev/shm."""

import gc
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

REQUESTS_AHEAD = 4  # how many requests are queued for each worker
MAX_VIEWS = 64  # the most crops in one request; it is small so that a large batch is spread over all workers
# Torch's DataLoader needs 3 locks per worker, plus 8. The surplus lets a second loader run at the same time.
LOCKS_PER_WORKER = 8
# A worker's task: the index of the buffer (slot) to fill, the request to decode, and the rows of that worker's upcoming
# requests, so that it can prefetch them.
Order = tuple[int, Request, list[np.ndarray]]
# a worker's reply: the buffer it filled and the batch's shape, or an error
Answer = tuple[int, tuple[int, ...]] | UserError


class _Slots(Dataset):
    """Buffers for batches, which forked workers share with their parent.

    Torch would put batches in /dev/shm, of which a container has only 64 MB by default. Anonymous shared memory has no
    such limit.
    """

    def __init__(self, decoder: Decoder, count: int) -> None:
        self.decoder = decoder
        self.memory = [mmap.mmap(-1, MAX_VIEWS * decoder.size**2 * 3) for _ in range(count)]
        self._readings: dict[bytes, Iterator[bytes]] = {}  # reads that have been started, keyed by their rows

    def batch(self, slot: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.memory[slot], np.uint8, math.prod(shape)).reshape(shape)

    def __getitem__(self, order: Order) -> Answer:
        slot, request, upcoming = order
        shape = self.decoder.shape(request)
        try:
            wanted = {rows.tobytes(): rows.tolist() for rows in (request.rows, *upcoming)}
            self._readings = {
                key: self._readings.get(key) or self.decoder.start_reading(rows) for key, rows in wanted.items()
            }
            self.decoder.fill(self.batch(slot, shape), request, self._readings.pop(request.rows.tobytes()))
        except UserError as error:
            return error  # returned, not raised, since torch would add the worker's traceback to the message
        return slot, shape


@cache
def affordable_workers(wanted: int) -> int:
    """Return how many of the `wanted` workers can start. Their queues need locks, which take space in /dev/shm."""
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
    """Decode the requests in worker processes, and yield the batches in order, in pinned memory if `pin`.

    A request may ask for at most MAX_VIEWS crops.
    """
    # There is one buffer for each request in flight, plus one for the batch that is being copied out.
    slots = _Slots(decoder, workers * REQUESTS_AHEAD + 1)
    answers = _started(slots, _orders(requests, len(slots.memory), workers, bool(decoder.store.absent)), workers)
    try:
        for answer in answers:
            if isinstance(answer, UserError):
                raise answer
            batch = torch.from_numpy(slots.batch(*answer))
            yield batch.pin_memory() if pin else batch.clone()
    finally:
        # Shut the workers down now. If a traceback kept them alive until exit, Python would send them SIGTERM, which
        # they ignore, and wait for ever.
        answers._shutdown_workers()  # type: ignore[attr-defined]


def _orders(requests: Iterable[Request], slots: int, workers: int, look_ahead: bool) -> Iterator[Order]:
    """Assign each request a shared buffer (slot), and list the rows that its worker should prefetch.

    The DataLoader hands out requests round-robin, so each worker's upcoming requests are known in advance.
    """
    remaining, waiting = iter(requests), deque[Request]()
    requests_ahead = workers * REQUESTS_AHEAD if look_ahead else 0
    for slot in cycle(range(slots)):
        waiting += islice(remaining, 1 + requests_ahead - len(waiting))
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
            worker_init_fn=_ignore_signals,
            multiprocessing_context="fork",
        )
        # Freeze the garbage collector while forking. Otherwise a worker could collect CUDA objects that it inherited,
        # and freeing those aborts a forked process.
        gc.freeze()
        try:
            return iter(loader)
        finally:
            gc.unfreeze()


def _ignore_signals(worker: int) -> None:
    """Ignore the stop signals that SLURM or a terminal sends to all processes.

    The trainer needs its workers to keep running until it has saved a checkpoint.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
