"""A report's advice: which classes most need more images, and which got worse than in the starting model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from longtail.data_prep.dataset.class_groups import class_groups

CLASSES_SHOWN = 10
MORE_IMAGES = 10
# A class's error rate is smoothed towards that of its group (head, medium or tail), which is weighted like this many
# scored images.
GROUP_WEIGHT = 4
CHANCE = 0.05


def neediest_classes(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of `per_class` that would gain most from MORE_IMAGES further training images, best first.

    The error rate is assumed to fall as 1 / √images. A class with few scored images, or none, is assumed to be as
    accurate as the rest of its group (head, medium or tail).
    """
    rows = results["per_class"]
    counts, support, correct = (np.array([row[key] for row in rows]) for key in ("train_count", "support", "correct"))
    usual_error = np.full(len(rows), 0.5)
    for group, members in class_groups(counts, **results["groups"]).items():
        if results[group] is not None:
            usual_error[members] = 1 - results[group] / 100
    error = np.where(counts > 0, (support - correct + GROUP_WEIGHT * usual_error) / (support + GROUP_WEIGHT), 1)
    gain = error * (1 - np.sqrt(counts / (counts + MORE_IMAGES)))
    return [rows[at] for at in np.argsort(-gain, kind="stable")[:CLASSES_SHOWN] if gain[at] > 0]


def worse_classes(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of `per_class` where the starting model did better, the most significant drop first."""
    from scipy.special import bdtrc

    rows = []
    for row, before in zip(results["per_class"], results["correct_at_start"] or (), strict=False):
        if before is not None and (lost := before - row["correct"]) > 0:
            # A sign test needs the numbers of images that went from right to wrong and from wrong to right, but only
            # the totals are known. Assume that as many as possible changed, which makes the test conservative.
            gained = min(row["correct"], row["support"] - before)
            chance = float(bdtrc(lost + gained - 1, lost + 2 * gained, 0.5))
            rows.append(row | {"before": before, "chance": chance, "is_clear": chance < CHANCE})
    return sorted(rows, key=lambda row: row["chance"])
