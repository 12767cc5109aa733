"""Dividing the classes into head, medium and tail by their number of training images."""

import numpy as np

HEAD_FROM = 100
TAIL_UP_TO = 20


def class_groups(counts: np.ndarray, head_from: int = HEAD_FROM, tail_up_to: int = TAIL_UP_TO) -> dict[str, np.ndarray]:
    """Return one boolean mask over the classes for each of "head", "medium" and "tail".

    A class with no training images is in none of the three masks.
    """
    return {
        "head": counts >= head_from,
        "medium": (counts > tail_up_to) & (counts < head_from),
        "tail": (counts > 0) & (counts <= tail_up_to),
    }


def group_support(
    counts: np.ndarray, support: np.ndarray, head_from: int, tail_up_to: int
) -> dict[str, dict[str, int]]:
    """Count the evaluated images, the classes that have such images, and all classes.

    The counts are given overall, and for the head, medium and tail classes. For each class, `counts` holds the number
    of training images and `support` the number of evaluated images.
    """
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
