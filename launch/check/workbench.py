"""Shared tools for the steps of `longtail check`: generated images, training sessions and recording of results."""

import gc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from PIL import Image

import longtail
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.manifest import MANIFEST
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import open_set
from longtail.launch.check.results import Outcome, read_check, record
from longtail.trainer.config.recipe.resolve import Recipe, load_recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.session import Session

# These turn off every faster path that a run might otherwise choose by itself.
PLAIN = ("compile=false", "fused_optimizer=false", "overlap_copies=false")
HELD_OUT_EVERY = 8  # Every eighth class gets an image in `val`.
GRAIN = 7  # With this much noise, a JPEG has about as many bytes as a real photo of its size.
FULL_BATCH_BYTES = 38e9  # The GPU memory needed for a batch of 512 images together with a teacher.


@dataclass(frozen=True)
class Scale:
    """The models, image sizes and batch sizes that the timing steps use."""

    model: str
    transformer: str
    small_network: str
    image_size: int
    photo_side: int  # the short side of a stored photo
    classes: int
    batch_sizes: tuple[int, ...]  # The first is the main job's.
    seconds: float  # how long each rate is measured
    file_bytes: int  # the size of the files and collectives whose speed is measured


# iNaturalist 2018 as the manual prepares it. Its batch of 512 leaves each of 8 GPUs 64 images, and each of 32 GPUs 16.
MAIN_JOB = Scale("resnet50", "timm/vit_small_patch14_dinov2", "wide48", 224, 320, 8142, (512, 64, 16), 3, 160 << 20)
MINIATURE = Scale("resnet10", "timm/test_vit", "wide8", 32, 72, 12, (16, 8), 0.2, 4 << 20)


def scale_for(device: torch.device) -> Scale:
    if device.type != "cuda":
        return MINIATURE
    if torch.cuda.get_device_properties(device).total_memory < FULL_BATCH_BYTES:
        return replace(MAIN_JOB, batch_sizes=(128, 64, 16))
    return MAIN_JOB


class Workbench:
    """One rank's shared state for the steps of a check. All methods are collective: call them on all ranks.

    Args:
        folder: A scratch folder that all ranks see. Sets that an earlier worker made there are used again.
        file: The file of results.
        data: The user's set to time, or None for a generated one.
    """

    def __init__(self, group: ProcessGroup, scale: Scale, folder: Path, file: Path, data: str | None = None) -> None:
        self.group, self.scale, self.folder, self._file, self._data = group, scale, folder, file, data
        self._step, self.outcome = "", Outcome()

    def begin(self, step: str) -> None:
        self._step, self.outcome = step, Outcome(status="unfinished")
        self.save()

    def save(self) -> None:
        if self.group.is_main:
            record(self._file, self._step, self.outcome)

    def note(self, title: str, value: float | str) -> None:
        """Record a measurement for the current step."""
        self.outcome.figures[title] = value if isinstance(value, str) else float(f"{value:.3g}")
        self.save()

    def advise(self, change: str) -> None:
        self.outcome.advice.append(change)

    def outcome_of(self, step: str) -> Outcome:
        return self.group.on_main(lambda: read_check(self._file).steps.get(step, Outcome()))

    def new_folder(self) -> Path:
        return Path(self.group.on_main(lambda: mkdtemp(dir=self.folder)))

    def generated_set(self, name: str, counts: Sequence[int], short_side: int) -> ShardSet:
        """Return a generated data set with these class sizes. Its source JPEGs are kept in `photos_of(name)`."""
        folder = self.folder / name

        def make() -> None:
            if not (folder / MANIFEST).exists():
                _write_photos(self.photos_of(name), counts, short_side)
                longtail.shard(self.photos_of(name), out=folder, short_side=0)

        self.group.on_main(make)
        return ShardSet(folder)

    def photos_of(self, name: str) -> Path:
        return self.folder / f"{name}-photos"

    def long_tailed_set(self) -> ShardSet:
        counts = [max(1, round(120 / place**0.75)) for place in range(1, self.scale.classes + 1)]
        return self.generated_set("long-tailed", counts, self.scale.photo_side)

    @cached_property
    def timed_set(self) -> ShardSet:
        # Read a remote set with range requests, since copying it could take hours.
        return open_set(self._data, splits=(), cache_gb=0) if self._data else self.long_tailed_set()

    def recipe(self, name: str, shard_set: ShardSet, preset: str, *overrides: str) -> Recipe:
        recipe = load_recipe(name, shard_set.manifest, preset, [*PLAIN, "pretrained=false", *overrides])
        self.group.check(recipe.config)
        return recipe

    def session(self, recipe: Recipe, shard_set: ShardSet) -> Session:
        gc.collect()  # Free the previous session's networks, which have reference cycles.
        return Session(recipe, shard_set, self.group, self.new_folder(), StopRequests())


def _write_photos(folder: Path, counts: Sequence[int], short_side: int) -> None:
    """Write class folders of distinct JPEGs for `train` and `val`. Each class has its own colour."""
    size = (short_side * 4 // 3, short_side)
    grain = np.random.default_rng(0).normal(0, GRAIN, (size[1], size[0], 1)).astype(np.int16)

    def write_class(label: int) -> None:
        random = np.random.default_rng(label)
        colour = random.integers(60, 196, 3)
        for split, count in {"train": counts[label], "val": 4 * (label < 4) + (label % HELD_OUT_EVERY == 0)}.items():
            for number in range(count):
                blotches = Image.fromarray((colour + random.normal(0, 40, (6, 8, 3))).clip(0, 255).astype(np.uint8))
                pixels = (np.asarray(blotches.resize(size, Image.Resampling.BILINEAR)) + grain).clip(0, 255)
                (folder / split / f"class{label}").mkdir(parents=True, exist_ok=True)
                file = folder / split / f"class{label}" / f"{number}.jpg"
                Image.fromarray(pixels.astype(np.uint8)).save(file, quality=90)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(write_class, range(len(counts))))
