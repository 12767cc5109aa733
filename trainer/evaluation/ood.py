"""Out-of-distribution detection. An image is "unfamiliar" if it fails either of two tests.

The first test checks the cosine between the image's features and the nearest class mean. It works well only with a
pretrained backbone, because a backbone trained from scratch maps even noise or a blank frame close to some class. The
second test checks the Mahalanobis distance between a few of the image's pixel statistics and those of the training
images.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.blocks import products
from longtail.trainer.model.files import Tensors

FLAGGED_SHARE = 0.01  # The cosine threshold is set so that it flags this fraction of the training images.
IMAGES_PER_CLASS = 32  # More images would hardly change a class mean.
IMAGES_FOR_THRESHOLD = 20_000
FLAGGED_SHARE_BY_PIXELS = 0.005
IMAGES_FOR_PIXELS = 1024
LEAST_VARIANCE = 1e-3  # This floor tolerates small changes in a statistic that was constant in training.
MEANS, THRESHOLD, CENTRE, WHITENING = "class_means", "unfamiliar_below", "pixel_centre", "pixel_whitening"


class Familiarity(nn.Module):
    """Flags unfamiliar images, given their features and their pixels (images × 3 × side × side, from 0 to 255)."""

    class_means: Tensor  # One mean feature per class, scaled to unit norm.
    unfamiliar_below: Tensor
    pixel_centre: Tensor | None  # This is None if the model was stored without the pixel test.
    pixel_whitening: Tensor  # A whitening matrix, scaled so that a whitened distance above 1 is unfamiliar.

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        for name in (MEANS, THRESHOLD, CENTRE, WHITENING):
            self.register_buffer(name, tensors.get(name))

    @classmethod
    def stored_in(cls, extras: Tensors) -> "Familiarity | None":
        """Return the detector stored with a model, or None. A model trained on too few images has no detector."""
        return cls(extras) if MEANS in extras else None

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        is_far = self._cosines(F.normalize(features)).amax(1) < self.unfamiliar_below
        if self.pixel_centre is None:
            return is_far
        return is_far | (((pixel_statistics(pixels) - self.pixel_centre) @ self.pixel_whitening).square().sum(1) > 1)

    def _cosines(self, unit_features: Tensor) -> Tensor:
        return F.linear(unit_features, self.class_means)

    def quantised(self) -> "Familiarity":
        """Return a copy with int8 class means. In float32 they would add as much to a model's size as its head."""
        return _Int8Familiarity(self.state_dict())


class _Int8Familiarity(Familiarity):
    steps: Tensor

    def __init__(self, tensors: Tensors) -> None:
        steps = tensors[MEANS].abs().amax(1).clamp(min=1e-12) / 127
        super().__init__(tensors | {MEANS: (tensors[MEANS] / steps[:, None]).round_().to(torch.int8)})
        self.register_buffer("steps", steps)

    def _cosines(self, unit_features: Tensor) -> Tensor:
        return F.linear(unit_features, self.class_means.to(unit_features.dtype)) * self.steps


def pixel_statistics(pixels: Tensor) -> Tensor:
    """Return 15 statistics for each image.

    For each of three colour planes (brightness and two colour differences), there are five: the mean, the contrast, and
    the mean absolute gradient at three scales.
    """
    red, green, blue = pixels.float().unbind(1)
    planes = torch.stack([(red + green + blue) / 3, (red - green) / 2, (red + green - 2 * blue) / 4], dim=1)
    statistics = [planes.mean((2, 3)) / 64, planes.var((2, 3), correction=0).log1p() / 2]
    for _ in range(3):
        steps = planes.diff(dim=2).abs().sum((2, 3)) + planes.diff(dim=3).abs().sum((2, 3))
        statistics.append((steps / planes.shape[-1] ** 2).log1p())
        planes = F.avg_pool2d(planes, 2, ceil_mode=True)
    return torch.cat(statistics, dim=1)


def sampled_rows(
    labels: np.ndarray, contents: np.ndarray, most: int | None = None, per_class: int = IMAGES_PER_CLASS
) -> np.ndarray:
    """Return the sorted indices of a class-balanced sample of images.

    The sample has `most` images in total if that is given, and otherwise up to `per_class` from each class.

    The images' pixel hashes decide which are chosen, so the sample changes little when the set grows.
    """
    order = np.lexsort((contents, labels))
    rank_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.lexsort((contents[order], rank_in_class))[:most] if most else rank_in_class < per_class])


def fit_familiarity(features: FeatureTable, labels: np.ndarray, statistics: Tensor) -> Familiarity | None:
    """Fit the out-of-distribution detector on a sample of the training images. Collective: call on all ranks.

    `labels` has one label for each row of `features`, and `statistics` comes from `pixel_statistics`. The thresholds
    are set by leave-one-out, since an image is always close to a mean that includes it. For privacy, a class with only
    one image gets no mean, because the mean would be that image's features.
    """
    counts, device = np.bincount(labels), features.group.device
    if not (has_mean := counts > 1).any():
        return None
    sums = features.class_sums(labels, len(counts))[torch.from_numpy(has_mean)]
    means, columns = F.normalize(sums).to(device), np.cumsum(has_mean) - 1
    judged = np.sort(np.random.default_rng(0).permutation(len(labels))[:IMAGES_FOR_THRESHOLD])
    nearest = torch.zeros(len(judged))
    for rows, values in features.select(judged).chunks():
        values, own = F.normalize(values), labels[judged[rows]]
        nearest[rows] = _leave_one_out_cosines(
            values, sums, means, torch.from_numpy(np.where(has_mean[own], columns[own], -1))
        )
    threshold = features.total(nearest).quantile(FLAGGED_SHARE, interpolation="lower")
    return Familiarity({MEANS: means.cpu(), THRESHOLD: threshold} | _fit_pixel_test(statistics.cpu().double()))


def _leave_one_out_cosines(values: Tensor, sums: Tensor, means: Tensor, own: Tensor) -> Tensor:
    """Return each image's highest cosine to a class mean, with the image left out of its own class's mean.

    `own` gives the row of `means` for each image's class, or -1 if that class has no mean.
    """
    without_itself = (values * F.normalize(sums[own] - values)).sum(1, keepdim=True).to(means.device)
    own, nearest = own[:, None].to(means.device), means.new_empty(len(values))
    for rows, cosines in products(values.to(means.device), means):
        columns = own[rows].clamp(min=0)
        replaced = without_itself[rows].where(own[rows] >= 0, cosines.gather(1, columns))
        nearest[rows] = cosines.scatter_(1, columns, replaced).amax(1)
    return nearest.cpu()


def _fit_pixel_test(statistics: Tensor) -> Tensors:
    count, centre = len(statistics), statistics.mean(0)
    deviations = statistics - centre
    scatter = deviations.T @ deviations + count * LEAST_VARIANCE * torch.eye(len(centre))
    whitening = torch.linalg.cholesky(torch.linalg.inv(scatter))
    # The Sherman-Morrison formula gives each image's squared distance as if the fit had left it out.
    factor, squared = count / (count - 1), (deviations @ whitening).square().sum(1)
    limit = (factor**2 * squared / (1 - factor * squared)).quantile(1 - FLAGGED_SHARE_BY_PIXELS)
    return {CENTRE: centre.float(), WHITENING: (whitening / limit.clamp(min=1 / count).sqrt()).float()}
