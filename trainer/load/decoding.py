"""Reading and decoding requested rows, in worker processes or on the GPU."""

import signal
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from longtail.common.errors import UserError
from longtail.data_prep.manifest import JPEG
from longtail.data_prep.shard_set import ImageStore
from longtail.trainer.load.transfer import to_device
from longtail.trainer.load.views import centre_view, resized_box
from longtail.trainer.settings.images import Preprocessing

BATCHES_AHEAD = 4


class Request(NamedTuple):
    rows: np.ndarray
    boxes: np.ndarray | None = None  # None: the centre of each image


class Decoder(Dataset):
    """A request in, images × height × width × 3 bytes out. It holds arrays only, so workers copy no memory."""

    def __init__(self, store: ImageStore, size: int, preprocessing: Preprocessing) -> None:
        self.store, self.size, self.preprocessing = store, size, preprocessing

    def __getitem__(self, request: Request) -> Tensor | UserError:
        batch = torch.empty((len(request.rows), self.size, self.size, 3), dtype=torch.uint8)
        if get_worker_info():
            batch = batch.new(batch.untyped_storage()._new_shared(batch.numel())).view(batch.shape)  # saves a copy
        images = batch.numpy()
        try:
            for at, row in enumerate(request.rows.tolist()):
                if request.boxes is None:
                    images[at] = centre_view(self.store.pixels(row), self.size, self.preprocessing)
                else:
                    box = request.boxes[at].tolist()
                    images[at] = resized_box(self.store.pixels(row, rows_needed=box[0] + box[2]), box, self.size)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return batch


def decoded(decoder: Decoder, requests: Iterable[Request], workers: int, pin: bool) -> Iterator[Tensor]:
    batches: Iterable[Tensor | UserError] = map(decoder.__getitem__, requests)
    if workers:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            batches = iter(
                DataLoader(
                    decoder,
                    batch_size=None,
                    sampler=requests,
                    num_workers=workers,
                    prefetch_factor=BATCHES_AHEAD,
                    pin_memory=pin,
                    worker_init_fn=_outlast_signals,
                )
            )
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        # Now, not when a traceback lets go of them: at exit Python would send TERM, which they ignore, and wait.
        getattr(batches, "_shutdown_workers", lambda: None)()


def decoded_on_device(
    store: ImageStore, requests: Iterable[Request], size: int, device: torch.device
) -> Iterator[Tensor]:
    """Each request's JPEGs in one call to nvJPEG, which leaves the CPU only the reading."""
    from torchvision.io import ImageReadMode, decode_jpeg

    for rows, boxes in requests:
        assert boxes is not None
        is_jpeg = store.index["encoding"][rows] == JPEG
        files = [torch.frombuffer(bytearray(store.read(row)), dtype=torch.uint8) for row in rows[is_jpeg]]
        jpegs = iter(decode_jpeg(files, ImageReadMode.RGB, device) if files else [])
        crops = []
        for row, jpeg, (top, left, height, width) in zip(rows, is_jpeg, boxes.tolist(), strict=True):
            image = next(jpegs) if jpeg else to_device(store.pixels(row), device).permute(2, 0, 1)
            crop = image[None, :, top : top + height, left : left + width].float()
            crops.append(F.interpolate(crop, (size, size), mode="bilinear", antialias=True))
        yield torch.cat(crops).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def _outlast_signals(worker: int) -> None:
    """A scheduler or a terminal signals every process; the trainer needs its workers until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
