"""The decisions that people have made about a set's images and classes.

A set keeps them in the order in which they were made. They are replayed when the set grows, so that an uncorrected
source cannot undo them, and an older model's classes are mapped through them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, StringConstraints

from longtail.common.files import digest
from longtail.data_prep.images.identity import UNKNOWN, ImageKeys, identify
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES

Hash = Annotated[int, Field(ge=0, lt=1 << 64)]


class ImageDecision(BaseModel, frozen=True):
    """A decision about one image. It holds hashes of the image, and neither its name nor its pixels."""

    action: Literal["relabel", "keep", "remove", "restore"]
    key: str = ""  # identifies the decision in every set that inherits it
    image_id: Hash = UNKNOWN
    content: Hash = UNKNOWN
    # The perceptual hash holds a tiny thumbnail, so it is recorded only for an image that has no id.
    signature: Annotated[str, StringConstraints(pattern=f"^([0-9a-f]{{{2 * SIGNATURE_BYTES}}})?$")] = ""
    label: str | None = None  # the label that was chosen or confirmed


class ClassDecision(BaseModel, frozen=True):
    """A decision about the class `old`. Its images now belong to the class `new`, or to none if it was removed."""

    action: Literal["rename", "merge", "remove class"]
    key: str = ""
    old: str
    new: str | None = None


Decision = Annotated[ImageDecision | ClassDecision, Field(discriminator="action")]


def extended(earlier: Sequence[Decision], added: Iterable[Decision]) -> list[Decision]:
    """Return both lists as one. Each added decision gets a key that depends on it and on all that came before it."""
    decisions = list(earlier)
    for decision in added:
        key = digest([decisions[-1].key if decisions else "", decision.model_dump()])
        decisions.append(decision.model_copy(update={"key": key}))
    return decisions


def combined(histories: Iterable[Sequence[Decision]]) -> list[Decision]:
    """Join the decisions of several sets, oldest set first. A decision that they share appears once."""
    return list({decision.key: decision for history in histories for decision in history}.values())


def class_decisions(decisions: Iterable[Decision]) -> list[ClassDecision]:
    return [decision for decision in decisions if isinstance(decision, ClassDecision)]


def image_decisions(decisions: Iterable[Decision]) -> list[ImageDecision]:
    return [decision for decision in decisions if isinstance(decision, ImageDecision)]


def follow_classes(names: Sequence[str], pending: Iterable[ClassDecision]) -> list[str | None]:
    """Apply the decisions in order, and return the class that each name ends up in, or None if it is removed."""
    members: dict[str | None, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        members[name].append(position)
    for decision in pending:
        moved = members.pop(decision.old, [])
        members[decision.new] += moved
    final = {position: name for name, positions in members.items() for position in positions}
    return [final[position] for position in range(len(names))]


def pending_for(
    names: Collection[str], decisions: Sequence[Decision], classes: Collection[str], applied: Collection[str] | None
) -> list[ClassDecision]:
    """Return the class decisions that were made after a model, or another set, had the classes `names`.

    `applied` holds the keys of the decisions that were made before. If it is None, the names themselves are the
    evidence, and `classes` are the set's classes today.
    """
    changes = class_decisions(decisions)
    if applied is not None:
        known = set(applied)
        return [change for change in changes if change.key not in known]
    present, today, pending = set(names), set(classes), []
    handed_on = {change.new for change in changes if change.old in present}
    for change in changes:
        if change.action == "rename":
            is_earlier = change.new in present
        else:  # A name that is in use again means today's class, unless that class is present under another name.
            is_earlier = change.old in today and change.old not in handed_on
        if change.old in present and not is_earlier:
            pending.append(change)
            present.remove(change.old)
            if change.new is not None:
                present.add(change.new)
    return pending


def former_names(decisions: Sequence[Decision]) -> dict[str, list[str | None]]:
    """For each name that a class has given up, return the class that holds its images now, or None if none does.

    A name can be used again and given up again, so there is a list for each name, with the latest meaning first.
    """
    meanings: dict[str, list[str | None]] = {}
    next_meaning: dict[str | None, str | None] = {}
    for change in reversed(class_decisions(decisions)):
        next_meaning[change.old] = next_meaning.get(change.new, change.new)
        meanings.setdefault(change.old, []).append(next_meaning[change.old])
    return meanings


def standing_decisions(
    decisions: Sequence[Decision], keys: ImageKeys
) -> tuple[dict[int, ImageDecision], dict[int, ImageDecision]]:
    """Find the decisions that apply to the images `keys`.

    Returns:
        Two dictionaries by row: the removal that stands, and the latest decision on the label.
    """
    made, count = image_decisions(decisions), len(keys.ids)
    if not made or not count:
        return {}, {}
    signatures = b"".join(bytes.fromhex(decision.signature) or bytes(SIGNATURE_BYTES) for decision in made)
    decided = ImageKeys(
        np.array([decision.image_id for decision in made], np.uint64),
        np.array([decision.content for decision in made], np.uint64),
        np.frombuffer(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES),
    )
    images = identify(keys.followed_by(decided), np.repeat([0, 1], [count, len(made)])).tolist()
    removals: dict[int, ImageDecision] = {}
    labels: dict[int, ImageDecision] = {}
    for image, decision in zip(images[count:], made, strict=True):
        if decision.action == "remove":
            removals[image] = decision
        elif decision.action == "restore":
            removals.pop(image, None)
        else:
            labels[image] = decision
    rows = list(enumerate(images[:count]))
    return (
        {row: removals[image] for row, image in rows if image in removals},
        {row: labels[image] for row, image in rows if image in labels},
    )


def removed_among(decisions: Sequence[Decision], keys: ImageKeys) -> np.ndarray:
    """Return a mask of the images that someone removed from the set, or chose to leave out of it."""
    return np.isin(np.arange(len(keys.ids)), list(standing_decisions(decisions, keys)[0]))


def kept_among(decisions: Sequence[Decision], keys: ImageKeys) -> np.ndarray:
    """Return a mask of the images whose label someone has confirmed or chosen."""
    return np.isin(np.arange(len(keys.ids)), list(standing_decisions(decisions, keys)[1]))
