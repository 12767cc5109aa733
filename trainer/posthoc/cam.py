"""CAM-based generation (Zhang et al. 2021): new images of rare classes, for a later stage to sample."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import PNG
from longtail.data_prep.images.decode import RegularImage, encode_png
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import IMAGES_PER_PART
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

PIXELS_PER_BATCH = 1 << 22
PICTURED_CLASSES = 6
PICTURED_RESULTS = 5


@dataclass
class CamSource:
    """A training image, with three uniform random numbers for each new image that is made from it."""

    row: int
    label: int
    choices: np.ndarray


@register("cam")
class CamGeneration(Action):
    makes_images = True
    cap: PositiveInt | None = None  # Only smaller classes get new images, and each gets at most this many.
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

        def images(part: int) -> Iterator[tuple[RegularImage, int, str]]:
            for pixels, label, source in self._images(context, network, parts[part]):
                yield RegularImage(encode_png(pixels), PNG, len(pixels), pixels.shape[1], NO_CONTENT), label, source

        context.generate(len(parts), images)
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

    def _images(
        self, context: ActionContext, network: Network, sources: list[CamSource]
    ) -> Iterator[tuple[np.ndarray, int, str]]:
        for start in range(0, len(sources), context.batch_size):
            batch = sources[start : start + context.batch_size]
            for source, _, _, results in self._generate(context, network, batch):
                label = int(context.class_ids[source.label])
                yield from ((pixels, label, f"train row {source.row}") for pixels in results)

    def _generate(
        self, context: ActionContext, network: Network, sources: list[CamSource]
    ) -> Iterator[tuple[CamSource, np.ndarray, Tensor, np.ndarray]]:
        """Yield each source with its pixels, activation map and new images. Sources of one size form a batch."""
        config, device = context.config, context.group.device
        square = (config.image_size, config.image_size)
        pictures = [_shrink_for_storage(context.images.pixels(source.row), config) for source in sources]
        squares = np.stack([np.asarray(picture.resize(square, Image.Resampling.BILINEAR)) for picture in pictures])
        labels = torch.tensor([source.label for source in sources], device=device)
        small_maps = activation_maps(network, torch.from_numpy(squares).to(device).permute(0, 3, 1, 2), labels)
        by_size = defaultdict(list)
        for position, picture in enumerate(pictures):
            by_size[picture.size].append(position)
        for (width, height), positions in by_size.items():
            pixels = np.stack([np.asarray(pictures[position]) for position in positions])
            images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2)
            maps = resized_maps(small_maps[positions], height, width)
            masks = foreground(maps, self.threshold)
            copies = [len(sources[position].choices) for position in positions]
            moves = [
                inverse_move(mask, choices, self.geometry)
                for mask, position in zip(masks.cpu().numpy(), positions, strict=True)
                for choices in sources[position].choices
            ]
            per_batch = max(1, PIXELS_PER_BATCH // (height * width))
            owners = torch.from_numpy(np.repeat(np.arange(len(positions)), copies)).to(device).split(per_batch)
            matrices = torch.from_numpy(np.stack(moves)).float().to(device).split(per_batch)
            results = torch.cat(
                [composite(images[own], masks[own], move).cpu() for own, move in zip(owners, matrices, strict=True)]
            )
            for at, own_results in enumerate(results.permute(0, 2, 3, 1).split(copies)):
                yield sources[positions[at]], pixels[at], maps[at], own_results.numpy()

    def _draw_picture(self, context: ActionContext, network: Network, sources: list[CamSource]) -> None:
        most_used = {source.label: source for source in sorted(sources, key=lambda source: len(source.choices))}
        rarest = sorted(most_used, key=lambda label: context.pool.counts[label])[:PICTURED_CLASSES]
        rows = []
        for source in (most_used[label] for label in rarest):
            shown = CamSource(source.row, source.label, source.choices[:PICTURED_RESULTS])
            _, pixels, heat, results = next(self._generate(context, network, [shown]))
            name = context.class_names[source.label]
            rows.append((name, pixels, heat.cpu().numpy(), results))
        if rows:
            write_cam_picture(context.folder / f"{context.stage}.png", rows)


def _shrink_for_storage(pixels: np.ndarray, config: Config) -> Image.Image:
    """Shrink an image to the size that evaluation resizes it to. Full-size PNG copies would fill the disk."""
    picture = Image.fromarray(pixels)
    scale = config.image_size / config.preprocessing.crop_fraction / min(picture.size)
    if scale >= 1:
        return picture
    return picture.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.BICUBIC)
