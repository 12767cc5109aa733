"""Head, medium and tail: the classes grouped by their number of training images."""

import numpy as np

HEAD_FROM = 100
TAIL_UP_TO = 20


def class_groups(counts: np.ndarray, head_from: int = HEAD_FROM, tail_up_to: int = TAIL_UP_TO) -> dict[str, np.ndarray]:
    """A mask over the classes for each group. A class with no training image is in none."""
    return {
        "head": counts >= head_from,
        "medium": (counts > tail_up_to) & (counts < head_from),
        "tail": (counts > 0) & (counts <= tail_up_to),
    }
