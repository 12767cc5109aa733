"""Which images a long-tail cut keeps, and which a holdout takes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from longtail.data_prep.union_find import UnionFind


def long_tail_counts(largest: int, classes: int, imbalance: float) -> list[int]:
    return [max(1, int(largest * (1 / imbalance) ** (rank / max(1, classes - 1)))) for rank in range(classes)]


def cut_long_tail(labels: np.ndarray, imbalance: float) -> np.ndarray:
    """The rows kept by the cut of Cui et al. (2019). Classes are ranked by falling count, ties by id."""
    present, counts = np.unique(labels, return_counts=True)
    keep = np.empty_like(counts)
    keep[np.argsort(-counts, kind="stable")] = long_tail_counts(int(counts.max()), len(present), imbalance)
    generator = np.random.RandomState(0)  # the legacy generator and this seed define the standard CIFAR-LT subsets
    kept = []
    for rows, count in zip(np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1]), keep, strict=True):
        generator.shuffle(rows)
        kept.append(rows[:count])
    return np.concatenate(kept)


def choose_holdout(
    labels: Sequence[int],
    contents: Sequence[int],
    groups: Sequence[Hashable],
    share: float,
    targets: Mapping[int, int] | None = None,
    already_in_train: Mapping[int, int] | None = None,
) -> np.ndarray:
    """A mask of about `share` of each class: one image at least, never the last, and never part of a unit.

    `targets`, by class, take the place of `share`. The images' content decides the draw, not their names or order.
    """
    totals = Counter(labels) + Counter(already_in_train)
    if targets is None:
        targets = {label: max(1, round(share * total)) for label, total in totals.items()}
    # Ordered by the sum of their images' hashes: by the least hash, large units would come first.
    units = sorted(_units(contents, groups), key=lambda rows: sum({contents[row] for row in rows}) % 2**64)
    taken: Counter[int] = Counter()
    held = np.zeros(len(labels), bool)

    def take(rows: list[int], sizes: Counter[int]) -> None:
        if all(taken[label] + size < totals[label] for label, size in sizes.items()):
            taken.update(sizes)
            held[rows] = True

    for rows in units:
        sizes = Counter(labels[row] for row in rows)
        # Relative to each class's target, so that a common class cannot drag a rare one's images along.
        gain = sum(
            (abs(targets[c] - taken[c]) - abs(targets[c] - taken[c] - n)) / max(1, targets[c]) for c, n in sizes.items()
        )
        if gain > 0:
            take(rows, sizes)
    for rows in sorted(units, key=len):  # for classes whose units all overshoot
        if not held[rows[0]] and any(taken[labels[row]] == 0 < targets[labels[row]] for row in rows):
            sizes = Counter(labels[row] for row in rows)
            if all(2 * (taken[label] + size) <= totals[label] for label, size in sizes.items()):
                take(rows, sizes)
    return held


def _units(contents: Sequence[int], groups: Sequence[Hashable]) -> list[list[int]]:
    """Rows that must stay together: identical images, images of one group, and chains of both."""
    joined = UnionFind(len(contents))
    first_with: dict[Hashable, int] = {}
    for row, ties in enumerate(zip(contents, groups, strict=True)):
        for tie in enumerate(ties):
            if tie[1] is not None:
                joined.join(row, first_with.setdefault(tie, row))
    units = defaultdict(list)
    for row in range(len(contents)):
        units[joined.root(row)].append(row)
    return list(units.values())
