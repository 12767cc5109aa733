"""Head, medium and tail: the classes grouped by their number of training images."""

import numpy as np

HEAD_FROM = 100
TAIL_UP_TO = 20


def class_groups(counts: np.ndarray, head_from: int = HEAD_FROM, tail_up_to: int = TAIL_UP_TO) -> dict[str, np.ndarray]:
    """Return a mask over the classes for head, medium and tail. A class with no training image is in none."""
    return {
        "head": counts >= head_from,
        "medium": (counts > tail_up_to) & (counts < head_from),
        "tail": (counts > 0) & (counts <= tail_up_to),
    }


def group_support(
    counts: np.ndarray, support: np.ndarray, head_from: int, tail_up_to: int
) -> dict[str, dict[str, int]]:
    """Count the scored images, the scored classes and all classes, overall and for head, medium and tail."""
    return {
        name: {
            "images": int(support[members].sum()),
            "classes_scored": int(np.count_nonzero(support[members])),
            "classes": int(members.sum()),
        }
        for name, members in (
            {"all": (counts > 0) | (support > 0)} | class_groups(counts, head_from, tail_up_to)
        ).items()
    }
