"""Drawing a holdout from units of tied images, and finding the one that a damaged set had."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import is_intact
from longtail.data_prep.sources.catalog import CatalogEntry


def choose_holdout(
    labels: Sequence[int],
    contents: Sequence[int],
    unit_ids: Sequence[int],
    targets: Mapping[int, int],
    already_in_train: Mapping[int, int] | None = None,
) -> np.ndarray:
    """A mask of about `targets[c]` images of each class c: whole units only, and never a class's last image.

    The images' content decides the draw, not their names or order.
    """
    totals = Counter(labels) + Counter(already_in_train)
    rows_of = defaultdict(list)
    for row, unit in enumerate(unit_ids):
        rows_of[unit].append(row)
    # Ordered by the sum of their images' hashes: by the least hash, large units would come first.
    units = sorted(rows_of.values(), key=lambda rows: sum({contents[row] for row in rows}) % 2**64)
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


def restore_holdout(splits: np.ndarray, entries: list[CatalogEntry], manifest: Manifest, out: Path) -> None:
    """A set that is mended keeps its holdout, whatever rules chose it. Either split's list of sources tells it."""
    for name, other in (("val", "train"), ("train", "val")):
        record = manifest.splits.get(name)
        if record and is_intact(out, record.sources, read=True):
            listed = set(map(json.loads, (out / record.sources.name).read_text().splitlines()))
            if len({entry.source for entry in entries}) == len(entries):
                for position, entry in enumerate(entries):
                    if entry.split is None and splits[position] in (name, other):
                        splits[position] = name if entry.source in listed else other
            return
