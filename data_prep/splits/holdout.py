"""Drawing a holdout from leakage groups."""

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
    """Return a mask that holds out about `targets[c]` images of each class c. Every holdout is drawn by this.

    A leakage group is taken whole or not at all, and a class always keeps an image to train on. The images' pixels
    decide the draw, so their names and order do not matter.
    """
    totals = Counter(labels) + Counter(already_in_train)
    rows_of = defaultdict(list)
    for row, group in enumerate(groups):
        rows_of[group].append(row)
    # The sum of a group's hashes gives a random order. Their minimum would put large groups first.
    ordered = sorted(rows_of.values(), key=lambda rows: sum({contents[row] for row in rows}) % 2**64)
    taken: Counter[int] = Counter()
    held = np.zeros(len(labels), bool)

    def take(rows: list[int], sizes: Counter[int]) -> None:
        if all(taken[label] + size < totals[label] for label, size in sizes.items()):
            taken.update(sizes)
            held[rows] = True

    for rows in ordered:
        sizes = Counter(labels[row] for row in rows)
        # Each class's gain is relative to its target, so that a common class cannot outvote a rare one.
        gain = sum(
            (abs(targets[c] - taken[c]) - abs(targets[c] - taken[c] - n)) / max(1, targets[c]) for c, n in sizes.items()
        )
        if gain > 0:
            take(rows, sizes)
    # A class whose groups are all larger than its target gives its smallest, if that is at most half of the class.
    for rows in sorted(ordered, key=len):
        if not held[rows[0]] and any(taken[labels[row]] == 0 < targets[labels[row]] for row in rows):
            sizes = Counter(labels[row] for row in rows)
            if all(2 * (taken[label] + size) <= totals[label] for label, size in sizes.items()):
                take(rows, sizes)
    return held


def hold_out(table: ImageTable, groups: np.ndarray, share: float, is_new: np.ndarray) -> None:
    """Divide the undecided images between `train` and `val`, so that `val` gains `share` of the `is_new` images."""
    splits, labels = table.splits, table.labels
    free = np.flatnonzero(splits == UNDECIDED)
    if not share or not len(free):
        return

    def by_class(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[mask], minlength=labels.max() + 1)

    is_val, is_pooled = splits == "val", np.isin(splits, ["train", "val", UNDECIDED])
    # The running total is rounded, so that many small additions give `val` the same share as one large one.
    added = np.round(share * by_class(is_pooled)) - np.round(share * by_class(is_pooled & ~is_new))
    wanted = (by_class(is_val & ~is_new) + added.astype(int)).clip(1)
    targets = dict(enumerate((wanted - by_class(is_val)).tolist()))
    in_train = Counter(labels[splits == "train"].tolist())
    contents = table.keys.contents[free].tolist()
    held = choose_holdout(labels[free].tolist(), contents, groups[free].tolist(), targets, in_train)
    splits[free] = np.where(held, "val", "train")

    sizes, line = np.bincount(groups[free]), f"Held out {held.sum():,} of {len(free):,} images as val."
    if grouped := sizes[sizes > 1].sum():
        line += f" Near-identical images, bursts and groups were kept together ({grouped:,} images)."
    if missing := len(np.setdiff1d(labels[splits == "train"], labels[splits == "val"])):
        line += f" Classes with too few unrelated images to hold one out: {missing:,}."
    say(line)
