"""Reading and decoding images, on the CPU or the GPU. Each image is decoded once, however many crops it needs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice, tee
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.data_prep.dataset.manifest import JPEG
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data.crops import regions
from longtail.trainer.data.transfer import to_device
from longtail.trainer.data.views import centre_view, draw_box, evaluation_view

FIVE_CROPS = 5


class Request(NamedTuple):
    """A request to decode some images (`rows` of an `ImageStore`), and the crops (views) to take from each.

    The result is a uint8 tensor of views × rows × size × size × 3.
    """

    rows: np.ndarray
    boxes: np.ndarray | None = None  # the random crop boxes, as views × rows × 4
    fixed: int = 0  # how many evaluation crops follow the random crops: 0, 1 (the centre) or FIVE_CROPS

    @property
    def views(self) -> int:
        return self.fixed + (0 if self.boxes is None else len(self.boxes))

    def subset(self, positions: np.ndarray) -> "Request":
        return Request(self.rows[positions], None if self.boxes is None else self.boxes[:, positions], self.fixed)


class Decoder:
    """Decodes and crops the images of each `Request` on the CPU.

    It keeps its data in NumPy arrays, so that forked workers share the data without copying it.
    """

    def __init__(self, store: ImageStore, size: int, preprocessing: Preprocessing) -> None:
        self.store, self.size, self.preprocessing = store, size, preprocessing

    def shape(self, request: Request) -> tuple[int, ...]:
        return request.views, len(request.rows), self.size, self.size, 3

    def start_reading(self, rows: Sequence[int]) -> Iterator[bytes]:
        return self.store.start_reading(rows)

    def read_many(self, rows: Iterable[int]) -> Iterator[bytes]:
        return self.store.read_many(rows)

    def pixels(self, row: int, data: bytes, rows_needed: int | None) -> np.ndarray:
        return self.store.decoded(row, data, rows_needed)

    def with_files(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Iterator[bytes]]]:
        """Pair each request with an iterator over its encoded images. Exhaust it before taking the next pair."""
        requests, ahead = tee(requests)
        files = self.read_many(row for request in ahead for row in request.rows.tolist())
        return ((request, islice(files, len(request.rows))) for request in requests)

    def answers(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        for request, files in self.with_files(requests):
            batch = torch.empty(self.shape(request), dtype=torch.uint8)
            self.fill(batch.numpy(), request, files)
            yield batch

    def fill(self, batch: np.ndarray, request: Request, files: Iterable[bytes]) -> None:
        fixed_view = evaluation_view if request.fixed == FIVE_CROPS else centre_view
        for at, (row, data) in enumerate(zip(request.rows.tolist(), files, strict=True)):
            boxes = [] if request.boxes is None else request.boxes[:, at].tolist()
            rows_needed = None if request.fixed else max(top + height for top, _, height, _ in boxes)
            pixels = self.pixels(row, data, rows_needed)
            for view, box in enumerate(boxes):
                draw_box(pixels, box, batch[view, at], self.preprocessing)
            if request.fixed:
                batch[len(boxes) :, at] = fixed_view(pixels, self.size, self.preprocessing)


def decoded_on_device(decoder: Decoder, requests: Iterable[Request], device: torch.device) -> Iterator[Tensor]:
    """Decode each request's JPEGs in one nvJPEG call and crop them on the GPU. The CPU only reads the files."""
    from torchvision.io import ImageReadMode, decode_jpeg

    store = decoder.store
    background = to_device(np.array(decoder.preprocessing.mean_colour, np.float32), device)
    for request, arriving in decoder.with_files(requests):
        assert request.boxes is not None
        stored = list(arriving)
        is_jpeg = store.index["encoding"][request.rows] == JPEG
        files = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in compress(stored, is_jpeg)]
        jpegs = iter(decode_jpeg(files, ImageReadMode.RGB, device) if files else [])
        batch = background.expand(decoder.shape(request)).contiguous()
        for at, (row, jpeg) in enumerate(zip(request.rows, is_jpeg, strict=True)):
            image = next(jpegs) if jpeg else to_device(store.decoded(row, stored[at]), device).permute(2, 0, 1)
            for view, box in enumerate(request.boxes[:, at].tolist()):
                source, target = regions(box, image.shape[1], image.shape[2], decoder.size)
                place, crop = batch[view, at][target].permute(2, 0, 1), image[None, :, *source].float()
                place.copy_(F.interpolate(crop, place.shape[1:], mode="bilinear", antialias=True)[0])
        yield batch.round_().to(torch.uint8)
