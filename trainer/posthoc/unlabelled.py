"""Unlabelled images for a student, each filed under the class that its teacher gives it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.files import digest
from longtail.common.text import counted
from longtail.data_prep.images.decode import BadImage, RegularImage, decode, read_image_file, regularise
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, seen_among
from longtail.data_prep.sources.files.places import ImageWalk
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import IMAGES_PER_PART
from longtail.trainer.data.views import centre_view
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import Head
from longtail.trainer.model.network import Network
from longtail.trainer.posthoc.action import Action, ActionContext


@register("unlabelled")
class Unlabelled(Action):
    """Copies the images below the folder `images` into the run. Copies of the images that score it are left out."""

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
        files, left_out = self._files(), Counter[str]()
        teacher = context.group.place(load_model(Path(self.teacher))[0], context.config).eval()
        scored = [context.shard_set.split(name) for name in context.shard_set.manifest.splits if name != "train"]
        signatures = np.concatenate([np.empty((0, SIGNATURE_BYTES), np.uint8), *(one.signatures() for one in scored)])
        contents = np.concatenate([np.empty(0, np.uint64), *(one.index["content"] for one in scored)])

        def labelled(part: int) -> Iterator[tuple[RegularImage, int, str]]:
            images = self._read(files[part * IMAGES_PER_PART : (part + 1) * IMAGES_PER_PART], context, left_out)
            own = np.frombuffer(b"".join(image.signature for image in images.values()), np.uint8)
            own_contents = np.array([image.content for image in images.values()], np.uint64)
            is_scored = seen_among(own.reshape(-1, SIGNATURE_BYTES), signatures, own_contents, contents)
            left_out["scored"] += int(is_scored.sum())
            names = [name for name, is_out in zip(images, is_scored, strict=True) if not is_out]
            for start in range(0, len(names), context.batch_size):
                batch = names[start : start + context.batch_size]
                for name, label in zip(batch, _labels(teacher, [images[name] for name in batch]), strict=True):
                    yield images[name], context.class_ids[label], name

        context.generate(-(-len(files) // IMAGES_PER_PART), labelled)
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

    def _read(self, files: list[Path], context: ActionContext, left_out: Counter[str]) -> dict[str, RegularImage]:
        """By name, as `shard` stored the set's own."""
        manifest, images = context.shard_set.manifest, {}
        for file in files:
            try:
                images[self._name(file)] = regularise(
                    read_image_file(file), context.images.record.short_side, manifest.white_level, manifest.decoding
                )
            except BadImage:
                left_out["bad"] += 1
        return images


@torch.no_grad()
def _labels(teacher: Network, images: list[RegularImage]) -> list[int]:
    size, preprocessing = teacher.architecture.image_size, teacher.architecture.preprocessing
    views = np.stack([centre_view(decode(image.data), size, preprocessing) for image in images])
    return teacher(torch.from_numpy(views).permute(0, 3, 1, 2).to(teacher.gain.device)).logits.argmax(1).tolist()
