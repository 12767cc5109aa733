"""The corrections that people have made to a shard set, such as relabelling an image or merging two classes.

Each correction is called a *decision*, and a set stores its decisions in order. When images are added to the set, the
decisions are applied again, so that an uncorrected label file cannot undo them. They are also used to map an older
model's class names to the current names.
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
    """A user's correction to one image. The image is identified by its hashes, not by its name or pixels."""

    action: Literal["relabel", "keep", "remove", "restore"]
    key: str = ""  # a unique id, which stays the same in every set derived from this one
    image_id: Hash = UNKNOWN
    content: Hash = UNKNOWN
    # The signature (perceptual hash) contains a tiny thumbnail of the image. It is therefore stored only if the image
    # has no `image_id`.
    signature: Annotated[str, StringConstraints(pattern=f"^([0-9a-f]{{{2 * SIGNATURE_BYTES}}})?$")] = ""
    label: str | None = None  # the label that was chosen or confirmed


class ClassDecision(BaseModel, frozen=True):
    """A user's correction to the class `old`. Its images move to the class `new`, or are removed if that is None."""

    action: Literal["rename", "merge", "remove class"]
    key: str = ""
    old: str
    new: str | None = None


Decision = Annotated[ImageDecision | ClassDecision, Field(discriminator="action")]


def extended(earlier: Sequence[Decision], added: Iterable[Decision]) -> list[Decision]:
    """Return the `earlier` decisions followed by the `added` decisions.

    Each added decision gets a unique key: a hash of its own content and of the previous decision's key.
    """
    decisions = list(earlier)
    for decision in added:
        key = digest([decisions[-1].key if decisions else "", decision.model_dump()])
        decisions.append(decision.model_copy(update={"key": key}))
    return decisions


def combined(histories: Iterable[Sequence[Decision]]) -> list[Decision]:
    """Concatenate the decision lists of several sets, oldest set first, and drop repeated decisions."""
    return list({decision.key: decision for history in histories for decision in history}.values())


def class_decisions(decisions: Iterable[Decision]) -> list[ClassDecision]:
    return [decision for decision in decisions if isinstance(decision, ClassDecision)]


def image_decisions(decisions: Iterable[Decision]) -> list[ImageDecision]:
    return [decision for decision in decisions if isinstance(decision, ImageDecision)]


def follow_classes(names: Sequence[str], pending: Iterable[ClassDecision]) -> list[str | None]:
    """Apply the `pending` renames, merges and removals to the class `names`, in order.

    Returns the final name of each class, or None for a class that was removed.
    """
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
    """Return the class renames, merges and removals that have not yet been applied to the class list `names`.

    `names` are the classes of a model or of another set, and `applied` holds the keys of the decisions that they
    already reflect. If `applied` is None, it is inferred by comparing `names` with the set's current `classes`.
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
        else:  # If a removed or merged name was later reused, assume that it means the current class.
            is_earlier = change.old in today and change.old not in handed_on
        if change.old in present and not is_earlier:
            pending.append(change)
            present.remove(change.old)
            if change.new is not None:
                present.add(change.new)
    return pending


def former_names(decisions: Sequence[Decision]) -> dict[str, list[str | None]]:
    """Map each former class name to the class that holds its images now, or to None if they were removed.

    A name may have been reused and then changed again, so each name maps to a list, with its most recent use first.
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
    """Find the users' corrections that currently apply to the images whose hashes are `keys`.

    Returns two dictionaries, both keyed by row of `keys`. The first holds each removal that has not been undone. The
    second holds the latest decision that changed or confirmed each image's label.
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
