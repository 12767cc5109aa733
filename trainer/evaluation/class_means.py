"""Each class's mean feature."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROWS_AT_A_TIME = 4096  # so that no second copy of all the features is made


def in_chunks(
    features: Tensor, labels: np.ndarray, rows: np.ndarray | None = None, unit_features: bool = True
) -> Iterator[tuple[Tensor, Tensor]]:
    """The features and labels of `rows`, or of all images, a few at a time on the CPU. `labels` has one for each."""
    for start in range(0, len(labels), ROWS_AT_A_TIME):
        part = slice(start, start + ROWS_AT_A_TIME)
        values = features[part if rows is None else torch.from_numpy(rows[part]).to(features.device)].cpu()
        yield F.normalize(values) if unit_features else values, torch.from_numpy(labels[part])


def class_sums(
    features: Tensor, labels: np.ndarray, classes: int, rows: np.ndarray | None = None, unit_features: bool = True
) -> Tensor:
    """Classes × width, on the CPU, where the sums do not depend on the order of threads."""
    sums = torch.zeros(classes, features.shape[1])
    for values, own in in_chunks(features, labels, rows, unit_features):
        sums.index_add_(0, own, values)
    return sums


def class_means(features: Tensor, labels: np.ndarray, classes: int, unit_features: bool = True) -> Tensor:
    """Classes × width, each row of length 1."""
    return F.normalize(class_sums(features, labels, classes, unit_features=unit_features))
