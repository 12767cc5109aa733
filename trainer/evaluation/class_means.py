"""Each class's mean feature."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROWS_AT_A_TIME = 8192  # so that no second copy of all the features is made


def class_means(features: Tensor, labels: np.ndarray, classes: int, unit_features: bool = True) -> Tensor:
    """Classes × width, each row of length 1, on the CPU, where the sums do not depend on the order of threads."""
    sums = torch.zeros(classes, features.shape[1])
    for rows, own in zip(features.split(ROWS_AT_A_TIME), torch.from_numpy(labels).split(ROWS_AT_A_TIME), strict=True):
        sums.index_add_(0, own, F.normalize(rows.cpu()) if unit_features else rows.cpu())
    return F.normalize(sums)
