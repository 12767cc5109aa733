"""Which images a score may cover: those of a class that the model knows, and that did not train it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longtail.common.files import digest
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, seen_among
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.files import Tensors, model_file, read_tensors, write_tensors

SIGNATURES, CONTENTS, COMPLETE = "trained_images", "trained_images_contents", "trained_images_complete"
RECORD = "trained_images_record"  # among a model's extras: the checksum in the name of the record's file
RECORD_FILES = "trained-images-*.safetensors"
UNKNOWN = -1


@dataclass(frozen=True)
class TrainedImages:
    """The images that have shaped a network's weights. A run keeps this record, and an export has none."""

    signatures: np.ndarray  # images × 64 bytes
    contents: np.ndarray  # the hash of each one's pixels, or 0 where it was not recorded
    complete: bool = True  # false if a model without the record is among its ancestors or teachers

    @classmethod
    def of_model(cls, model: Path, extras: Tensors) -> "TrainedImages":
        """From the record beside the model, or in it as it once was. Without either, no image is known."""
        if RECORD in extras and (file := _record_file(model_file(model).resolve(), extras[RECORD])).exists():
            extras = read_tensors(file)[0]
        signatures = extras[SIGNATURES].numpy() if SIGNATURES in extras else np.empty((0, SIGNATURE_BYTES), np.uint8)
        contents = extras[CONTENTS].numpy() if CONTENTS in extras else np.zeros(len(signatures), np.int64)
        return cls(signatures, contents.view(np.uint64), bool(extras.get(COMPLETE, False)))

    def write_beside(self, model: Path) -> Tensors:
        """Returns the extras by which that model finds it. The file is named by its content, so it fits no other."""
        arrays = {SIGNATURES: self.signatures, CONTENTS: self.contents.view(np.int64), COMPLETE: [self.complete]}
        tensors = {name: torch.as_tensor(values) for name, values in arrays.items()}
        checksum = torch.tensor(list(bytes.fromhex(tensors_checksum(tensors))), dtype=torch.uint8)
        write_tensors(_record_file(model, checksum), tensors, {})
        return {RECORD: checksum}

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        signatures, contents = (
            np.vstack([self.signatures, other.signatures]),
            np.hstack([self.contents, other.contents]),
        )
        both = np.hstack([signatures, contents[:, None].view(np.uint8)])
        distinct = np.unique(both.view(f"V{both.shape[1]}")[:, 0], return_index=True)[1]
        return TrainedImages(signatures[distinct], contents[distinct], self.complete and other.complete)

    def among(self, shard_set: ShardSet, name: str) -> np.ndarray:
        """A mask of the split's images that trained the network."""
        if not len(self.signatures):
            return np.zeros(shard_set.manifest.splits[name].images, bool)
        split = shard_set.split(name)
        return seen_among(split.signatures(), self.signatures, split.index["content"], self.contents)


def _record_file(model: Path, checksum: Tensor) -> Path:
    return model.with_name(RECORD_FILES.replace("*", checksum.numpy().tobytes().hex()))


@dataclass(frozen=True)
class Selection:
    """The images to score, and what became of the others."""

    rows: np.ndarray
    labels: np.ndarray  # of those rows, in the model's class ids
    fingerprint: str = ""  # of the splits that the rows number
    trained_on: int = 0
    unknown_class: int = 0
    trained_on_kept: int = 0  # among a published set's own test images
    knows_training_images: bool = True

    def summary(self) -> Settings:
        trained_on = self.trained_on if self.knows_training_images else self.trained_on or None
        return {
            "images": len(self.rows),
            "classes_scored": len(np.unique(self.labels)),
            "left_out": {"trained_on": trained_on, "unknown_class": self.unknown_class},
            "trained_on_kept": self.trained_on_kept,
            "knows_training_images": self.knows_training_images,
            "split_fingerprint": self.fingerprint,
        }


def select(shard_set: ShardSet, splits: Sequence[str], class_ids: np.ndarray, trained: TrainedImages) -> Selection:
    """From `splits`, laid end to end. `class_ids` has the model's id, or UNKNOWN, for each of the set's classes."""
    labels = class_ids[np.concatenate([shard_set.split(name).labels for name in splits])]
    masks = [trained.among(shard_set, name) for name in splits]
    seen = np.concatenate(masks) & (labels != UNKNOWN)
    # A published test split stays whole, to be comparable with the papers, unless it was itself trained on.
    keeps_seen = len(splits) == 1 and _is_published(shard_set.manifest, splits[0]) and not masks[0].all()
    rows = np.flatnonzero((labels != UNKNOWN) & (keeps_seen | ~seen))
    return Selection(
        rows,
        labels[rows],
        splits_fingerprint(shard_set.manifest, splits),
        trained_on=0 if keeps_seen else int(seen.sum()),
        unknown_class=int((labels == UNKNOWN).sum()),
        trained_on_kept=int(seen.sum()) if keeps_seen else 0,
        knows_training_images=trained.complete,
    )


def splits_fingerprint(manifest: Manifest, splits: Sequence[str]) -> str:
    return digest([manifest.splits[name].fingerprint for name in splits])


def _is_published(manifest: Manifest, split: str) -> bool:
    return manifest.dataset is not None and (split == "test" or (split == "val" and not manifest.automatic_holdout))
