"""Choosing which images to score. The model must know an image's class, and must not have been trained on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longtail.common.files import digest
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, seen_among, signature_of
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.data.generated import COMPLETE as GENERATION_COMPLETE
from longtail.trainer.data.generated import GeneratedImages
from longtail.trainer.model.checkpoint_layout import run_folder
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.files import MODEL, Tensors, read_tensors, write_tensors

SIGNATURES, CONTENTS, COMPLETE = "trained_images", "trained_images_contents", "trained_images_complete"
HASHES = "trained_images_hashes"
# The key, among a model's extra tensors, of the checksum that identifies its file of training-image hashes.
RECORD = "trained_images_record"
RECORD_FILES = "trained-images-*.safetensors"
# With a million training images, about one new image in 70 million matches a hash of this size by chance.
HASH_BYTES = 6
UNKNOWN = -1


@dataclass(frozen=True)
class TrainedImages:
    """A record of the images that a network was trained on, directly or through its teachers and starting model.

    A run keeps the full record in a separate file beside its model. Model files and exports hold only `hashes`, because
    a perceptual hash (signature) amounts to a tiny thumbnail of its image.

    Attributes:
        signatures: The perceptual hashes, as images × 64 bytes. They recognise resized or recompressed copies.
        contents: The pixel hash for each signature, or 0 where it was not recorded.
        complete: Whether every training image has a signature here.
        hashes: The sorted, truncated hashes of the image files and of their pixels. They recognise exact copies.
    """

    signatures: np.ndarray = field(default_factory=lambda: np.empty((0, SIGNATURE_BYTES), np.uint8))
    contents: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    complete: bool = True
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of(cls, keys: ImageKeys) -> "TrainedImages":
        return cls(keys.signatures, keys.contents, hashes=_distinct_hashes(keys.ids, keys.contents))

    @classmethod
    def of_rows(cls, split: Split, rows: np.ndarray) -> "TrainedImages":
        return cls.of(ImageKeys(*(column[rows] for column in split.keys())))  # noqa: SIM118 (not a dictionary)

    @classmethod
    def of_model(cls, model: Path, extras: Tensors) -> "TrainedImages":
        """Read the full record from the model's folder. If that file is missing, use the model's `extras` instead."""
        folder = run_folder((model / MODEL if (model / MODEL).is_file() else model).resolve())
        if RECORD in extras and (file := _record_file(folder, extras[RECORD])).exists():
            extras = read_tensors(file)[0]
        record = cls._from_tensors(extras)
        # An older record, without hashes, does not list a student's unlabelled images, so add those from the run's
        # folder.
        if record.complete and HASHES not in extras:
            return cls.union([record, *map(cls.of_generated, folder.glob("generated/*"))])
        return record

    @classmethod
    def of_generated(cls, folder: Path) -> "TrainedImages":
        """Return a record of the extra training images that a stage stored in `folder`, such as unlabelled images."""
        recorded = cls.union([cls._from_tensors(read_tensors(file)[0]) for file in folder.glob(RECORD_FILES)])
        if not (folder / GENERATION_COMPLETE).exists():
            return recorded
        # Not every stage writes a record, so hash the stored images that are not yet in one. Skip those with a pixel
        # hash of 0, which were generated from training images.
        store = GeneratedImages(folder).store()
        rows = np.flatnonzero(~np.isin(store.index["content"], np.append(recorded.contents, np.uint64(0))))
        hashes = [signature_of(store.pixels(row)) for row in rows.tolist()]
        signatures = np.array(hashes, np.uint8).reshape(-1, SIGNATURE_BYTES)
        return recorded | cls.of(ImageKeys(np.zeros(len(rows), np.uint64), store.index["content"][rows], signatures))

    @classmethod
    def _from_tensors(cls, tensors: Tensors) -> "TrainedImages":
        signatures = tensors[SIGNATURES].numpy() if SIGNATURES in tensors else cls().signatures
        contents = tensors[CONTENTS].numpy() if CONTENTS in tensors else np.zeros(len(signatures), np.int64)
        contents = contents.view(np.uint64)
        if HASHES in tensors:
            hashes = np.pad(tensors[HASHES].numpy(), [(0, 0), (0, 8 - HASH_BYTES)]).view("<u8")[:, 0]
        else:
            hashes = _distinct_hashes(contents)
        return cls(signatures, contents, bool(tensors.get(COMPLETE, False)), hashes)

    @classmethod
    def union(cls, records: Sequence["TrainedImages"]) -> "TrainedImages":
        records = [cls(), *records]
        signatures = np.concatenate([record.signatures for record in records])
        contents = np.concatenate([record.contents for record in records])
        both = np.hstack([signatures, contents[:, None].view(np.uint8)])
        distinct = np.unique(both.view(f"V{both.shape[1]}")[:, 0], return_index=True)[1]
        hashes = np.unique(np.concatenate([record.hashes for record in records]))
        return cls(signatures[distinct], contents[distinct], all(record.complete for record in records), hashes)

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        return self.union([self, other])

    @property
    def is_empty(self) -> bool:
        return not len(self.signatures) and not len(self.hashes)

    def for_export(self) -> Tensors:
        """Return only the truncated hashes, which reveal nothing about the images and so can go in a model file."""
        return {HASHES: torch.from_numpy(self.hashes.astype("<u8")[:, None].view(np.uint8)[:, :HASH_BYTES].copy())}

    def write(self, folder: Path) -> Tensors:
        """Write the record into `folder`, and return the extra tensors that a model there needs to refer to it."""
        arrays = {SIGNATURES: self.signatures, CONTENTS: self.contents.view(np.int64), COMPLETE: [self.complete]}
        tensors = {name: torch.as_tensor(values) for name, values in arrays.items()} | self.for_export()
        checksum = torch.tensor(list(bytes.fromhex(tensors_checksum(tensors))), dtype=torch.uint8)
        write_tensors(_record_file(folder, checksum), tensors, {})
        return {RECORD: checksum, HASHES: tensors[HASHES]}

    def with_signatures_from(self, shard_set: ShardSet) -> "TrainedImages":
        """Add the perceptual hashes of the recorded images that are in `shard_set`, to recognise resized copies too."""
        if self.complete or not len(self.hashes):
            return self
        records = [self]
        for split in map(shard_set.split, shard_set.manifest.splits):
            if (is_same := self._has_hash(split.ids(), split.index["content"])).any():
                records.append(self.of_rows(split, is_same))
        return self.union(records)

    def among(self, shard_set: ShardSet, name: str) -> np.ndarray:
        """Return a mask of the images in split `name` that the network was trained on."""
        if self.is_empty:
            return np.zeros(shard_set.manifest.splits[name].images, bool)
        return self.contains(shard_set.split(name).keys())

    def contains(self, keys: ImageKeys) -> np.ndarray:
        """Return a mask of the images that are in this record, or are resized or recompressed copies of its images."""
        is_copy = seen_among(keys.signatures, self.signatures, keys.contents, self.contents)
        return is_copy | self._has_hash(keys.ids, keys.contents)

    def _has_hash(self, ids: np.ndarray, contents: np.ndarray) -> np.ndarray:
        return np.isin(_shortened(ids), self.hashes) | np.isin(_shortened(contents), self.hashes)


def _shortened(hashes: np.ndarray) -> np.ndarray:
    return hashes & np.uint64((1 << 8 * HASH_BYTES) - 1)


def _distinct_hashes(*columns: np.ndarray) -> np.ndarray:
    hashes = np.unique(_shortened(np.concatenate(columns)))
    return hashes[hashes != 0]


def _record_file(folder: Path, checksum: Tensor) -> Path:
    return folder / RECORD_FILES.replace("*", checksum.numpy().tobytes().hex())


@dataclass(frozen=True)
class Selection:
    """The images to score, and how many were left out for each reason.

    Attributes:
        rows: The images to score.
        labels: Their labels, as the model's class ids.
        fingerprint: The digest of the splits that `rows` refer to.
        trained_on_kept: How many images are scored although the model was trained on them. This happens only in a
            published test split.
    """

    rows: np.ndarray
    labels: np.ndarray
    fingerprint: str = ""
    trained_on: int = 0
    unknown_class: int = 0
    trained_on_kept: int = 0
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
    """Choose the images to score. The rows of `splits` are numbered consecutively.

    `class_ids` gives the model's class id, or UNKNOWN, for each of the set's classes.
    """
    labels = class_ids[np.concatenate([shard_set.split(name).labels for name in splits])]
    masks = [trained.among(shard_set, name) for name in splits]
    seen = np.concatenate(masks) & (labels != UNKNOWN)
    # A published test split is scored in full, even if the model was trained on some of it, so that results are
    # comparable with papers. The exception is a model that was trained on the entire split.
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
