"""Choosing validation images, while keeping each group of related images in one split."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from longtail.common.terminal import say
from longtail.data_prep.splits.image_table import UNDECIDED, ImageTable


def choose_holdout(
    labels: Sequence[int],
    contents: Sequence[int],
    groups: Sequence[int],
    targets: Mapping[int, int],
    already_in_train: Mapping[int, int] | None = None,
) -> np.ndarray:
    """Return a mask of the images to hold out, with about `targets[c]` images of each class c.

    Images with the same number in `groups` are held out together or not at all, and every class keeps at least one
    training image. The random choice is seeded by the pixel hashes (`contents`), so it does not depend on the images'
    names or order.
    """
    totals = Counter(labels) + Counter(already_in_train)
    rows_of = defaultdict(list)
    for row, group in enumerate(groups):
        rows_of[group].append(row)
    # Sorting the groups by the sum of their pixel hashes shuffles them. Sorting by the smallest hash would be biased,
    # because large groups would tend to come first.
    ordered = sorted(rows_of.values(), key=lambda rows: sum({contents[row] for row in rows}) % 2**64)
    taken: Counter[int] = Counter()
    held = np.zeros(len(labels), bool)

    def take(rows: list[int], sizes: Counter[int]) -> None:
        if all(taken[label] + size < totals[label] for label, size in sizes.items()):
            taken.update(sizes)
            held[rows] = True

    for rows in ordered:
        sizes = Counter(labels[row] for row in rows)
        # `gain` is how much closer this group brings its classes to their targets. Each class's term is divided by its
        # target, so that a common class does not outweigh a rare class.
        gain = sum(
            (abs(targets[c] - taken[c]) - abs(targets[c] - taken[c] - n)) / max(1, targets[c]) for c, n in sizes.items()
        )
        if gain > 0:
            take(rows, sizes)
    # A class may still have no held-out image because all its groups are larger than its target. Hold out its smallest
    # group, provided that this is at most half of the class.
    for rows in sorted(ordered, key=len):
        if not held[rows[0]] and any(taken[labels[row]] == 0 < targets[labels[row]] for row in rows):
            sizes = Counter(labels[row] for row in rows)
            if all(2 * (taken[label] + size) <= totals[label] for label, size in sizes.items()):
                take(rows, sizes)
    return held


def hold_out(table: ImageTable, groups: np.ndarray, share: float, is_new: np.ndarray, is_coarse: np.ndarray) -> None:
    """Assign the images that have no split yet to `train` or `val`.

    `val` grows by about the fraction `share` of the images marked in `is_new`.
    A class that `is_coarse` cannot be scored, so its images are held out only along with others of their group.
    """
    splits, labels = table.splits, table.labels
    free = np.flatnonzero(splits == UNDECIDED)
    if not share or not len(free):
        return

    def by_class(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[mask], minlength=len(is_coarse))

    is_val, is_pooled = splits == "val", np.isin(splits, ["train", "val", UNDECIDED])
    # Round the cumulative total and not each addition, so that adding images in many small batches gives `val` the same
    # size as adding them all at once.
    added = np.round(share * by_class(is_pooled)) - np.round(share * by_class(is_pooled & ~is_new))
    wanted = (by_class(is_val & ~is_new) + added.astype(int)).clip(1)
    wanted[is_coarse] = 0
    targets = dict(enumerate((wanted - by_class(is_val)).tolist()))
    in_train = Counter(labels[splits == "train"].tolist())
    contents = table.keys.contents[free].tolist()
    held = choose_holdout(labels[free].tolist(), contents, groups[free].tolist(), targets, in_train)
    splits[free] = np.where(held, "val", "train")

    sizes, line = np.bincount(groups[free]), f"Held out {held.sum():,} of {len(free):,} images as val."
    if grouped := sizes[sizes > 1].sum():
        line += f" Near-identical images, bursts and groups were kept together ({grouped:,} images)."
    if missing := len(np.setdiff1d(labels[(splits == "train") & ~is_coarse[labels]], labels[splits == "val"])):
        line += f" Classes with too few unrelated images to hold one out: {missing:,}."
    say(line)
