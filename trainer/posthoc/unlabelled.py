"""Pseudo-labelling: a teacher labels a folder of images, which are then added to the student's training set."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.files import digest
from longtail.common.prefetch import batched
from longtail.common.text import counted
from longtail.data_prep.images.decode import BadImage, RegularImage, decode, read_image_file, regularise
from longtail.data_prep.images.identity import ImageKeys, image_id
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.data_prep.sources.files.places import ImageWalk
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import IMAGES_PER_PART
from longtail.trainer.data.views import centre_view
from longtail.trainer.evaluation.extractor import run_network
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.model.class_mapping import check_teacher_classes, current_class_names, map_outputs
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import Head
from longtail.trainer.model.network import Network
from longtail.trainer.posthoc.action import Action, ActionContext


class _PoolImage(NamedTuple):
    name: str
    id: int
    stored: RegularImage


@register("unlabelled")
class Unlabelled(Action):
    """Pseudo-labels the images in the folder `images`, and stores them in the run. Skips val and test images."""

    makes_images = True
    images: str
    teacher: str

    def checksums(self) -> dict[str, str]:
        return {self.images: digest([(self._name(file), file.stat().st_size) for file in self._files()])}

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        pass

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before

    def run(self, context: ActionContext, network: Network) -> None:
        files, left_out, shard_set = self._files(), Counter[str](), context.shard_set
        teacher, metadata = load_model(Path(self.teacher))
        names = current_class_names(metadata, shard_set.manifest)
        check_teacher_classes(Path(self.teacher), metadata, names, context.class_names)
        map_outputs(teacher, metadata, names, context.class_names)
        teacher = context.group.place(teacher, context.config).eval()
        scored_splits = [shard_set.split(name) for name in shard_set.manifest.splits if name != "train"]
        scored = TrainedImages.union([TrainedImages.of(split.keys()) for split in scored_splits])

        def labelled(part: int) -> Iterator[tuple[RegularImage, int, str]]:
            own_files = files[part * IMAGES_PER_PART : (part + 1) * IMAGES_PER_PART]
            images = list(self._read(own_files, context))
            is_scored = scored.contains(_keys(images))
            left_out.update(bad=len(own_files) - len(images), scored=int(is_scored.sum()))
            images = list(compress(images, ~is_scored))
            TrainedImages.of(_keys(images)).write(context.generated.folder)
            for batch in batched(images, context.batch_size):
                labels = _labels(teacher, [image.stored for image in batch])
                for image, label in zip(batch, labels, strict=True):
                    yield image.stored, context.class_ids[label], image.name

        context.generate(math.ceil(len(files) / IMAGES_PER_PART), labelled)
        bad, held = context.group.sum(np.array([left_out["bad"], left_out["scored"]])).tolist()
        kept = context.group.on_main(lambda: len(context.generated.store()))
        reasons = f"{bad:,} cannot be read, and {held:,} are among those that score the run."
        if not kept:
            raise UserError(f"No image below {self.images} can be used: {reasons}")
        context.say(f"Added {counted(kept, 'unlabelled image')}." + (f" Left out: {reasons}" if bad or held else ""))

    def _files(self) -> list[Path]:
        folder = Path(self.images)
        if not folder.is_dir() or not (files := list(ImageWalk().images(folder))):
            raise UserError(f"unlabelled={folder} is not a folder with images in it.")
        return files

    def _name(self, file: Path) -> str:
        return file.relative_to(self.images).as_posix()

    def _read(self, files: list[Path], context: ActionContext) -> Iterator[_PoolImage]:
        """Preprocess the files as `shard` did the set's images, and skip those that cannot be read."""
        manifest, short_side = context.shard_set.manifest, context.images.record.short_side
        for file in files:
            with suppress(BadImage):
                data = read_image_file(file)
                stored = regularise(data, short_side, manifest.white_level, manifest.decoding)
                yield _PoolImage(self._name(file), image_id(data), stored)


def _keys(images: list[_PoolImage]) -> ImageKeys:
    signatures = np.frombuffer(bytearray().join(image.stored.signature for image in images), np.uint8)
    return ImageKeys(
        np.array([image.id for image in images], np.uint64),
        np.array([image.stored.content for image in images], np.uint64),
        signatures.reshape(-1, SIGNATURE_BYTES),
    )


def _labels(teacher: Network, images: list[RegularImage]) -> list[int]:
    size, preprocessing = teacher.architecture.image_size, teacher.architecture.preprocessing
    views = np.stack([centre_view(decode(image.data), size, preprocessing) for image in images])
    pixels = torch.from_numpy(views).permute(0, 3, 1, 2).to(teacher.gain.device)
    return run_network(teacher, lambda batch: teacher(batch).logits, pixels).argmax(1).tolist()
