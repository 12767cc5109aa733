"""Which images a score may cover: those of a class that the model knows, and that did not train it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from longtail.common.files import digest
from longtail.data_prep.manifest import Manifest
from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.signatures import SIGNATURE_BYTES, seen_among
from longtail.trainer.model.files import Tensors
from longtail.trainer.settings.base import Settings

SIGNATURES, COMPLETE = "trained_images", "trained_images_complete"
UNKNOWN = -1


@dataclass(frozen=True)
class TrainedImages:
    """The images that have shaped a network's weights."""

    signatures: np.ndarray  # images × 64 bytes
    complete: bool = True  # false if a model of 0.1.0, which recorded none, is among its ancestors or teachers

    @classmethod
    def from_extras(cls, extras: Tensors) -> "TrainedImages":
        if SIGNATURES not in extras:
            return cls(np.empty((0, SIGNATURE_BYTES), np.uint8), complete=False)
        return cls(extras[SIGNATURES].numpy(), bool(extras[COMPLETE]))

    def extras(self) -> Tensors:
        """For a model file."""
        return {SIGNATURES: torch.from_numpy(self.signatures), COMPLETE: torch.tensor([self.complete])}

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        distinct = np.unique(np.concatenate([self.signatures, other.signatures]).view(f"V{SIGNATURE_BYTES}"))
        return TrainedImages(distinct.view(np.uint8).reshape(-1, SIGNATURE_BYTES), self.complete and other.complete)

    def among(self, shard_set: ShardSet, split: str) -> np.ndarray:
        """A mask of the split's images that trained the network."""
        if not len(self.signatures):
            return np.zeros(shard_set.manifest.splits[split].images, bool)
        return seen_among(shard_set.split(split).signatures(), self.signatures)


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
