"""Active learning: choosing the images that are most worth labelling, in memory that does not grow with the pool."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.images.perceptual_hash import copies, in_crowds
from longtail.data_prep.splits.graphs import components

RARE, FAR, RANDOM = "probably of a rare class", "far from all that is labelled", "drawn at random"
FAR_SHARE, RANDOM_SHARE = 0.2, 0.1
LEAST_DOUBT = 0.03  # The minimum uncertainty. Without it, confident predictions of a rare class would never be chosen.
REDUNDANT_COSINE = 0.9  # Labelling two images is redundant if their features' cosine exceeds this.


@dataclass(frozen=True)
class Candidates:
    """A summary of unlabelled images, as arrays with one row per image.

    Attributes:
        paths: The image's file.
        ids: The hash of that file.
        contents: The hash of its pixels.
        signatures: Its perceptual hash.
        classes: The model's few likeliest outputs, if all classes were equally common.
        probabilities: The probabilities of those outputs, if classes were as common as in training.
        doubt: One minus the top probability, if all classes were equally common.
        nearness: The cosine of its features to the nearest class mean.
        directions: Its features, projected to a short unit vector.
    """

    paths: np.ndarray
    ids: np.ndarray
    contents: np.ndarray
    signatures: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    doubt: np.ndarray
    nearness: np.ndarray
    directions: np.ndarray

    @property
    def keys(self) -> ImageKeys:
        return ImageKeys(self.ids, self.contents, self.signatures)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


def most_worth_labelling(
    chunks: Iterator[Candidates], count: int, train_counts: np.ndarray, seed: int
) -> tuple[Candidates | None, list[str]]:
    """Choose up to `count` images to label, and return them with the reason why each was chosen.

    The selection is repeated for each chunk, on that chunk plus the images chosen so far. So only one chunk is in
    memory at a time.
    """
    chosen, reasons = None, {}
    for chunk in filter(len, chunks):
        candidates = Candidates.joined([chosen, chunk]) if chosen else chunk
        reasons = _choose_greedily(candidates, count, train_counts, seed)
        chosen = candidates[np.fromiter(reasons, np.int64)]
    return chosen, list(reasons.values())


def _choose_greedily(candidates: Candidates, count: int, train_counts: np.ndarray, seed: int) -> dict[int, str]:
    """Choose `count` candidates greedily, one at a time. Return a map from each chosen row to the reason for it."""
    at_random, far = round(RANDOM_SHARE * count), round(FAR_SHARE * count)
    plan = [RANDOM] * at_random + [RARE] * (count - at_random - far) + [FAR] * far
    priority = _random_priority(candidates.contents, seed)
    # An image that the model is already sure of teaches it little.
    informativeness = np.maximum(candidates.doubt, LEAST_DOUBT) ** 2
    copy_groups = _copy_groups(candidates)
    class_sizes = train_counts.astype(np.float32)
    is_available = np.ones(len(candidates), bool)
    cosine_to_chosen = np.full(len(candidates), -1, np.float32)

    reasons: dict[int, str] = {}
    for reason in plan:
        if not is_available.any():
            break
        if reason == RANDOM:
            worth = priority
        elif reason == RARE:
            # The expected relative growth of the image's class if it is labelled: the sum of probability / class size.
            growth = (candidates.probabilities / class_sizes[candidates.classes]).sum(1)
            worth = growth * informativeness
            # `worth` is at most 1, so subtracting 1 ranks near-duplicates of chosen images below all other images.
            worth[cosine_to_chosen > REDUNDANT_COSINE] -= 1
        else:
            worth = -np.maximum(candidates.nearness, cosine_to_chosen)
        row = int(np.where(is_available, worth, -np.inf).argmax())
        reasons[row] = reason
        is_available &= copy_groups != copy_groups[row]
        cosine_to_chosen = np.maximum(cosine_to_chosen, candidates.directions @ candidates.directions[row])
        class_sizes[candidates.classes[row]] += candidates.probabilities[row]
    return reasons


def _random_priority(contents: np.ndarray, seed: int) -> np.ndarray:
    """Return a random number in [0, 1] for each image. It depends only on the seed and the image's pixel hash."""
    odd_multiplier = np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | np.uint64(1)
    return (contents * odd_multiplier) / 2**64


def _copy_groups(candidates: Candidates) -> np.ndarray:
    """Return a group number for each image, such that copies of one photo get the same number.

    Frames from a fixed camera all have matching perceptual hashes without being copies. So such frames count as copies
    only if their pixels are identical.
    """
    pairs = copies(candidates.signatures)
    same_pixels = np.unique(candidates.contents, return_inverse=True)[1]
    is_frame = in_crowds(candidates.signatures, candidates.contents, pairs)
    return np.where(is_frame, len(candidates) + same_pixels, components(len(candidates), pairs))
