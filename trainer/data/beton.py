"""Loading training crops from a `.beton` file with FFCV, using our own sample order and crop boxes."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from ffcv.fields.rgb_image import IMAGE_MODES, ResizedCropRGBImageDecoder
from ffcv.libffcv import imdecode, resize_crop
from ffcv.loader import Loader
from ffcv.pipeline.compiler import Compiler
from torch import Tensor

from longtail.common.machine import usable_cores
from longtail.common.prefetch import batched
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.data.decoding import Request

BATCHES_PER_PASS = 256


class PlannedCrop(ResizedCropRGBImageDecoder):
    """An FFCV decoder that crops the boxes that we pass in, instead of drawing random boxes itself.

    Where FFCV normally passes a sample index, this decoder gets the index followed by one box (top, left, height,
    width) for each view. The crops of one sample are stacked vertically in its output image.
    """

    get_crop_generator = None

    def generate_code(self) -> Callable[..., Any]:
        jpeg, read, each = IMAGE_MODES["jpg"], self.memory_read, Compiler.get_iterator()
        decode_jpeg, resize = Compiler.compile(imdecode), Compiler.compile(resize_crop)

        def decode(draws: Any, memory: Any, metadata: Any, state: Any) -> Any:
            batch, scratch = memory
            for at in each(len(draws)):
                sample = metadata[draws[at, 0]]
                height, width = np.uint32(sample["height"]), np.uint32(sample["width"])
                data = read(sample["data_ptr"], state)
                if sample["mode"] == jpeg:
                    decode_jpeg(data, scratch[at], height, width, height, width, 0, 0, 1, 1, False, False)
                    pixels = scratch[at].reshape(-1)[: 3 * height * width].reshape(height, width, 3)
                else:
                    pixels = data.reshape(height, width, 3)
                size = batch.shape[2]
                for view in range(batch.shape[1] // size):
                    box = draws[at, 1 + 4 * view : 5 + 4 * view]
                    square = batch[at, view * size : (view + 1) * size]
                    resize(pixels, box[0], box[0] + box[2], box[1], box[1] + box[3], square)
            return batch[: len(draws)]

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


class BetonReader:
    """Reads batches through FFCV. Reuse it for a whole run, since FFCV compiles a pipeline for each new loader."""

    def __init__(self, store: ImageStore, size: int, views: int, batch_size: int, threads: int) -> None:
        self.store, self.size, self.views = store, size, views
        torch_threads = torch.get_num_threads()
        self.loader = Loader(
            str(store.shards[0]),
            batch_size,
            num_workers=min(max(1, threads), usable_cores()),
            pipelines={"image": [PlannedCrop((views * size, size))], "label": None},
            drop_last=False,
        )
        torch.set_num_threads(torch_threads)  # FFCV's Loader changes torch's thread count, so restore it
        sys.unraisablehook = _ignoring_numba(sys.unraisablehook)

    def decoded(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        for some in batched(requests, BATCHES_PER_PASS):
            # FFCV needs batches of one size, so a short request is padded with repeats.
            draws = np.concatenate(
                [
                    np.resize(np.column_stack([rows, *boxes]), (self.loader.batch_size, 1 + 4 * self.views))
                    for rows, boxes, _ in some
                    if boxes is not None
                ]
            )
            self.loader.indices = self.loader.traversal_order.indices = self.loader.first_traversal_order = draws
            torch_threads = torch.get_num_threads()
            batches = iter(self.loader)
            try:
                for request, (batch,) in zip(some, batches, strict=True):
                    torch.set_num_threads(torch_threads)
                    for row in request.rows.tolist():
                        self.store.read(row)  # This verifies the checksum. FFCV would decode damaged bytes silently.
                    views = batch[: len(request.rows)].reshape(-1, self.views, self.size, self.size, 3).swapaxes(0, 1)
                    yield torch.from_numpy(views.copy())  # copy, because FFCV reuses its buffer
            finally:
                batches.close()
                batches.join()


def _ignoring_numba(hook: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Wrap `sys.unraisablehook` to ignore the harmless KeyErrors that Numba raises when a pipeline is freed."""

    def filtered(event: Any) -> None:
        files = [frame.filename for frame in traceback.extract_tb(event.exc_traceback)]
        if not (event.exc_type is KeyError and any("numba" in file for file in files)):
            hook(event)

    return filtered
