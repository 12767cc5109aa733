"""What to do next: the classes that most need images, and those that got worse since the model before."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from longtail.data_prep.dataset.class_groups import class_groups

CLASSES_SHOWN = 10
MORE_IMAGES = 10
GROUP_WEIGHT = 4  # scored images that a class's group counts as, beside its own
CHANCE = 0.05


def neediest_classes(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Rows of `per_class`, in order of the errors that `MORE_IMAGES` would remove if errors fell as 1 / √images.

    A class with few scored images, or none, is taken to be like the others of its size.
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
    """Rows of `per_class` that had more right `before`, on the same images. The clearest loss comes first."""
    from scipy.special import bdtrc

    rows = []
    for row, before in zip(results["per_class"], results["correct_at_start"] or (), strict=False):
        if before is not None and (lost := before - row["correct"]) > 0:
            # A sign test, with as many images changing sides as these counts allow, so it errs towards chance.
            gained = min(row["correct"], row["support"] - before)
            chance = float(bdtrc(lost + gained - 1, lost + 2 * gained, 0.5))
            rows.append(row | {"before": before, "chance": chance, "is_clear": chance < CHANCE})
    return sorted(rows, key=lambda row: row["chance"])
