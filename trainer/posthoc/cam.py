"""CAM-based generation (Zhang et al. 2021): new images of rare classes, for a later stage to sample."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.prefetch import prefetch_map
from longtail.data_prep.dataset.manifest import JPEG, PNG
from longtail.data_prep.images.decode import SHRUNK_QUALITY, RegularImage, encode_jpeg, encode_png
from longtail.data_prep.images.resizing import resize
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import IMAGES_PER_PART
from longtail.trainer.data.transfer import to_device
from longtail.trainer.evaluation.feature_store import NO_CONTENT
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.model.heads import Head
from longtail.trainer.model.network import Network
from longtail.trainer.posthoc.action import Action, ActionContext
from longtail.trainer.posthoc.cam_maps import (
    Geometry,
    activation_maps,
    composite,
    foreground,
    inverse_move,
    resized_maps,
    write_cam_picture,
)

SOURCES_PER_BATCH = 32  # Evaluation always uses batches at least this large, so this many images fit on the device.
PIXELS_PER_BATCH = 1 << 22
LARGEST_LOSSLESS_SIDE = 64
PICTURED_CLASSES = 6
PICTURED_RESULTS = 5


@dataclass
class CamSource:
    """A training image, with three uniform random numbers for each new image that is made from it."""

    row: int
    label: int
    choices: np.ndarray


class CamResult(NamedTuple):
    source: np.ndarray  # The source image, resized to match the new images.
    heat: Tensor
    images: list[np.ndarray]


@register("cam")
class CamGeneration(Action):
    makes_images = True
    # Only classes with fewer images than this get new images, and each gets at most this many.
    cap: PositiveInt | None = None
    threshold: PositiveFloat = 0.75
    geometry: Geometry = "corrected"

    def new_counts(self, counts: np.ndarray) -> np.ndarray:
        wanted = counts.max() + counts.min() - counts
        return wanted if self.cap is None else np.where(counts >= self.cap, 0, np.minimum(wanted, self.cap))

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        super().check(config, head, is_new_head)
        if not inspect_backbone(config).is_convolutional:
            raise UserError(f"CAM needs a convolutional backbone, and {config.model} is not one.")

    def run(self, context: ActionContext, network: Network) -> None:
        group, generated = context.group, context.generated
        sources = list(self._sources(context))
        sizes = np.array([len(source.choices) for source in sources], np.int64)
        # The chunks do not depend on the number of ranks, so every launch writes the same files.
        starts = np.unique((sizes.cumsum() - sizes) // IMAGES_PER_PART, return_index=True)[1]
        parts = [sources[start:end] for start, end in zip(starts, [*starts[1:], len(sources)], strict=False)]
        missing = group.on_main(lambda: sum(not generated.has(number) for number in range(len(parts))))
        context.say(f"Generating {sizes.sum():,} images in {len(parts)} parts, {missing} still to do.")
        context.generate(len(parts), lambda part: self._stored_images(context, network, parts[part]))
        group.on_main(lambda: self._draw_picture(context, network, sources))

    def _sources(self, context: ActionContext) -> Iterator[CamSource]:
        for label, (rows, count) in enumerate(
            zip(context.pool.by_class(), self.new_counts(context.pool.counts), strict=True)
        ):
            numbers = context.random(label).random((count, 4))
            picks = (numbers[:, 0] * len(rows)).astype(np.int64)
            order = np.argsort(picks, kind="stable")
            picked, starts = np.unique(picks[order], return_index=True)
            for pick, choices in zip(picked, np.split(numbers[order, 1:], starts[1:]), strict=False):
                yield CamSource(int(rows[pick]), label, choices)

    def _stored_images(
        self, context: ActionContext, network: Network, sources: list[CamSource]
    ) -> Iterator[tuple[RegularImage, int, str]]:
        """Yield the new images of these sources, each with its class id and origin."""
        results = self._generate(context, network, sources)
        from_jpeg = context.images.index["encoding"][[source.row for source in sources]] == JPEG
        encoded = prefetch_map(_encoded, zip(results, from_jpeg, strict=True), _threads(context))
        for source, images in zip(sources, encoded, strict=True):
            yield from ((image, int(context.class_ids[source.label]), f"train row {source.row}") for image in images)

    def _generate(self, context: ActionContext, network: Network, sources: list[CamSource]) -> list[CamResult]:
        """Return a result for each source. Sources of one size are composited together on the device."""
        device = context.group.device
        pictures, squares = zip(*_loaded(context, [source.row for source in sources]), strict=True)
        small_maps = _maps_in_equal_batches(network, squares, [source.label for source in sources], device)
        by_size = defaultdict(list)
        for position, picture in enumerate(pictures):
            by_size[picture.shape[:2]].append(position)
        results = {}
        for (height, width), positions in by_size.items():
            images = to_device(np.stack([pictures[position] for position in positions]), device).permute(0, 3, 1, 2)
            maps = resized_maps(small_maps[positions], height, width)
            masks = foreground(maps, self.threshold)
            copies = [len(sources[position].choices) for position in positions]
            moves = [
                inverse_move(mask, choices, self.geometry)
                for mask, position in zip(masks.cpu().numpy(), positions, strict=True)
                for choices in sources[position].choices
            ]
            owners = to_device(np.repeat(np.arange(len(positions)), copies), device)
            made = _composited(images, masks, owners, to_device(np.array(moves, np.float32), device))
            for position, heat, count in zip(positions, maps, copies, strict=True):
                results[position] = CamResult(pictures[position], heat, list(islice(made, count)))
        return [results[position] for position in range(len(sources))]

    def _draw_picture(self, context: ActionContext, network: Network, sources: list[CamSource]) -> None:
        most_used = {source.label: source for source in sorted(sources, key=lambda source: len(source.choices))}
        rarest = sorted(most_used, key=lambda label: context.pool.counts[label])[:PICTURED_CLASSES]
        shown = [replace(most_used[label], choices=most_used[label].choices[:PICTURED_RESULTS]) for label in rarest]
        if shown:
            rows = [
                (context.class_names[label], result.source, result.heat.cpu().numpy(), result.images)
                for label, result in zip(rarest, self._generate(context, network, shown), strict=True)
            ]
            write_cam_picture(context.folder / f"{context.stage}.png", rows)


def _threads(context: ActionContext) -> int:
    """Return this rank's share of the cores. No loader worker runs during this stage."""
    return max(context.group.workers(context.config), torch.get_num_threads())


def _loaded(context: ActionContext, rows: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each image, shrunk to the size that evaluation resizes it to, and the network's square view of it."""
    size, store = context.config.image_size, context.images

    def load(row_and_data: tuple[int, bytes]) -> tuple[np.ndarray, np.ndarray]:
        pixels = store.decoded(*row_and_data)
        height, width, _ = pixels.shape
        if (scale := size / context.config.preprocessing.crop_fraction / min(height, width)) < 1:
            pixels = resize(pixels, round(height * scale), round(width * scale), "bicubic")
        return pixels, resize(pixels, size, size, "bilinear")

    return prefetch_map(load, zip(rows, store.read_many(rows), strict=True), _threads(context))


def _maps_in_equal_batches(
    network: Network, squares: Sequence[np.ndarray], labels: list[int], device: torch.device
) -> Tensor:
    """Return the activation maps. The last batch is padded, because cuDNN tunes itself anew for each batch size."""
    maps = []
    for start in range(0, len(squares), SOURCES_PER_BATCH):
        batch = np.arange(start, start + SOURCES_PER_BATCH).clip(max=len(squares) - 1)
        images = to_device(np.stack([squares[at] for at in batch]), device).permute(0, 3, 1, 2)
        maps.append(activation_maps(network, images, to_device(np.take(labels, batch), device)))
    return torch.cat(maps)[: len(squares)]


def _composited(images: Tensor, masks: Tensor, owners: Tensor, moves: Tensor) -> Iterator[np.ndarray]:
    """Yield a new uint8 image (height × width × 3) for each affine matrix in `moves`.

    `owners` gives, for each move, the index of its source in `images`.
    """
    per_batch = max(1, PIXELS_PER_BATCH // masks[0].numel())
    for own, move in zip(owners.split(per_batch), moves.split(per_batch), strict=True):
        yield from composite(images[own], masks[own], move).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _encoded(result_and_kind: tuple[CamResult, bool]) -> list[RegularImage]:
    """Encode the images generated from one source. JPEG is used only if the source is a JPEG and is not small.

    Otherwise only the rare classes would have JPEG's artefacts, and the network could learn to look for those.
    """
    result, from_jpeg = result_and_kind
    height, width, _ = result.source.shape
    if from_jpeg and min(height, width) > LARGEST_LOSSLESS_SIDE:
        encoding, files = JPEG, [encode_jpeg(pixels, SHRUNK_QUALITY) for pixels in result.images]
    else:
        encoding, files = PNG, [encode_png(pixels) for pixels in result.images]
    return [RegularImage(data, encoding, height, width, NO_CONTENT) for data in files]
