"""Class-weighted ridge regression onto one-hot labels, with closed-form leave-one-group-out cross-validation."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.evaluation.feature_table import FeatureTable

# This share of a layer's mean variance is added to each feature's variance. Otherwise standardising would blow up a
# feature that hardly varies.
VARIANCE_FLOOR = 0.3


class Moments:
    """The class-balanced means and covariances that ridge regression needs. Collective: construct on all ranks."""

    def __init__(self, features: FeatureTable, labels: np.ndarray, counts: np.ndarray) -> None:
        self.weights = torch.from_numpy(1 / (len(counts) * counts))  # The weight of a single image, for each class.
        means = features.class_sums(labels, len(counts), unit_features=False).div_(torch.from_numpy(counts)[:, None])
        self.centre = means.mean(0)
        self.with_labels = means.sub_(self.centre).div_(len(counts))  # This is the covariance of labels and features.
        # On a large set this sum takes minutes on one CPU thread, which is all that a rank with a GPU may have.
        device = features.group.device
        covariance = torch.zeros(features.width, features.width, dtype=torch.float64, device=device)
        centre, root_weights = self.centre.to(device), self.weights.sqrt()
        for rows, values in features.chunks():
            weighted = (values.to(device) - centre) * root_weights[labels[rows], None].to(device)
            covariance.addmm_(weighted.T, weighted)
        self.covariance = features.total(covariance.cpu())


class Ridge:
    """A ridge regression on features that are concatenated from several backbone layers.

    It uses only the last `len(widths)` layers, whose sizes are `widths`, and scales them to count equally.

    One eigendecomposition serves all penalties. A penalty is a multiple of the standardised features' mean variance.
    """

    def __init__(self, moments: Moments, widths: Sequence[int]) -> None:
        self.moments, used = moments, slice(-sum(widths), None)
        covariance = moments.covariance[used, used]
        layers = covariance.diagonal().split(list(widths))
        scales = torch.cat([(own + VARIANCE_FLOOR * own.mean()) * len(own) for own in layers]).clamp(min=1e-12).rsqrt()
        variances, axes = torch.linalg.eigh(covariance * scales * scales[:, None])
        unit = variances.mean().clamp(min=1e-12)
        self.variances = (variances.clamp(min=0) / unit).to(moments.centre)
        unused = len(moments.centre) - len(axes)
        # This matrix maps centred features to uncorrelated ones, which have the variances above.
        self.axes = F.pad(scales[:, None] * axes / unit.sqrt(), (0, 0, unused, 0)).to(moments.centre)

    def head(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the fitted linear head. The bias omits a constant 1 / classes."""
        weight = self.moments.with_labels @ ((self.axes / (self.variances + penalty)) @ self.axes.T)
        return weight, -weight @ self.moments.centre

    def left_out_scores(
        self, features: Tensor, labels: np.ndarray, groups: np.ndarray, penalties: Sequence[float]
    ) -> Tensor:
        """Score each training image as if the regression had been fitted without that image's group.

        `groups` gives each image's group number. The weights of the remaining images and the feature scaling are kept
        from the full fit.

        Returns:
            The scores, as penalties × images × the classes that occur in `labels`.
        """
        moments, (classes, columns) = self.moments, np.unique(labels, return_inverse=True)
        rotated, class_rows = (features - moments.centre) @ self.axes, moments.with_labels[classes] @ self.axes
        targets = F.one_hot(torch.from_numpy(columns)).to(rotated) - 1 / len(moments.weights)
        scores = rotated.new_empty(len(penalties), *targets.shape)
        sizes, order = np.bincount(groups)[groups], np.argsort(groups, kind="stable")
        for size in np.unique(sizes).tolist():
            rows = order[sizes[order] == size].reshape(-1, size)
            own, weights = rotated[rows], moments.weights[labels[rows]].to(rotated)
            for at, penalty in enumerate(penalties):
                shrunk = own / (self.variances + penalty)
                # The + 1 accounts for the fitted bias. Without it, the left-out labels would leak in through the mean,
                # which matters in a small data set.
                influence = (shrunk @ own.mT + 1) * weights[:, None]
                from_others = shrunk @ class_rows.T - influence @ targets[rows]
                scores[at, rows] = torch.linalg.inv(torch.eye(size) - influence) @ from_others
        return scores
