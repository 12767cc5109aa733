"""Which unlabelled images are most worth labelling, out of any number, in memory that does not grow with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from longtail.data_prep.images.perceptual_hash import copies, in_crowds
from longtail.data_prep.splits.graphs import components

RARE, FAR, RANDOM = "probably of a rare class", "far from all that is labelled", "drawn at random"
FAR_SHARE, RANDOM_SHARE = 0.2, 0.1
LEAST_DOUBT = 0.03
ALIKE_ABOVE = 0.9  # the cosine from which two images teach about the same


@dataclass(frozen=True)
class Candidates:
    """The little that is kept of each image."""

    paths: np.ndarray
    contents: np.ndarray  # the hashes of their pixels
    signatures: np.ndarray
    classes: np.ndarray  # the likeliest few outputs, if all classes were equally common
    probabilities: np.ndarray  # of those, if classes are as common as in training
    doubt: np.ndarray  # 1 less the highest probability, if all classes were equally common
    nearness: np.ndarray  # the cosine to the nearest class mean
    directions: np.ndarray  # short unit vectors, with about the cosines that the features have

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
    """Up to `count` images, each with its reason. Those chosen so far compete again with every further chunk."""
    chosen, reasons = None, {}
    for chunk in chunks:
        candidates = Candidates.joined([chosen, chunk]) if chosen else chunk
        reasons = _choose(candidates, count, train_counts, seed)
        chosen = candidates[np.fromiter(reasons, np.int64)]
    return chosen, list(reasons.values())


def _choose(candidates: Candidates, count: int, train_counts: np.ndarray, seed: int) -> dict[int, str]:
    """One row at a time, so that each is the best addition to those before it."""
    reasons: dict[int, str] = {}
    originals, sizes = _originals(candidates), train_counts.astype(np.float32)
    is_free, likeness = np.ones(len(candidates), bool), np.full(len(candidates), -1, np.float32)
    # A hash, so that an image's luck is the same in every chunk.
    luck = (candidates.contents * (np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | np.uint64(1))) / 2**64
    novelty = np.maximum(candidates.doubt, LEAST_DOUBT) ** 2  # an image that the model is sure of teaches it little
    at_random, far = round(RANDOM_SHARE * count), round(FAR_SHARE * count)

    for reason in [RANDOM] * at_random + [RARE] * (count - at_random - far) + [FAR] * far:
        if not is_free.any():
            break
        if reason == RARE:
            growth = (candidates.probabilities / sizes[candidates.classes]).sum(1)  # of its class, as a share
            worth = growth * novelty - (likeness > ALIKE_ABOVE)  # one that is alike comes after all others
        else:
            worth = luck if reason == RANDOM else -np.maximum(candidates.nearness, likeness)
        row = int(np.where(is_free, worth, -np.inf).argmax())
        reasons[row] = reason
        is_free &= originals != originals[row]
        likeness = np.maximum(likeness, candidates.directions @ candidates.directions[row])
        sizes[candidates.classes[row]] += candidates.probabilities[row]
    return reasons


def _originals(candidates: Candidates) -> np.ndarray:
    """A number that an image shares with its copies. A fixed camera's frames are copies only if they are identical."""
    pairs = copies(candidates.signatures)
    same_pixels = np.unique(candidates.contents, return_inverse=True)[1]
    is_frame = in_crowds(candidates.signatures, candidates.contents, pairs)
    return np.where(is_frame, len(candidates) + same_pixels, components(len(candidates), pairs))
