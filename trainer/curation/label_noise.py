"""Estimating which labels are wrong, from the images' features alone.

Each image is classified by the cosine of its features to every class's mean, after whitening them by the scatter
within classes, as in linear discriminant analysis. An image's own label must not vouch for it, so the scatter is
estimated on the other folds, and the image is left out of its own class's mean.

To learn how a wrong label scores, each image is also scored under a few classes drawn at random, its decoys. Comparing
the real labels' scores with the decoys' gives the share of wrong labels (Storey 2002) and each label's chance of being
one (the local false discovery rate of Efron et al. 2001). Neither needs the classifier to be accurate or calibrated.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.common.terminal import progress
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.blocks import products

FOLDS = 5
SHRINKAGE = 0.3  # The covariance is shrunk this far towards a multiple of the identity.
RIVALS = 16  # Only this many other classes are kept for each image, since the rest have almost no probability.
SCALES = np.geomspace(2, 200, 24).tolist()
DECOYS = 4
USUAL_ERROR_RATE = 0.05  # The scale is fitted with this much label noise, so that wrong labels do not lower it.
HIGHEST_ERROR_RATE = 0.4  # A higher estimate would mean that the features are poor, not the labels.
IMAGES_FOR_FIT = 10_000


class Doubts(NamedTuple):
    """What the features say about a set's labels.

    Attributes:
        order: The rows of the images, the most doubtful first. An image that is alone in its class is left out.
        doubt: For each image, the probability that its label is wrong.
        suggested: For each image, the likeliest other class.
        error_rate: The estimated share of wrong labels, at most HIGHEST_ERROR_RATE.
    """

    order: np.ndarray
    doubt: np.ndarray
    suggested: np.ndarray
    error_rate: float


@torch.no_grad()
def doubt_labels(features: FeatureTable, labels: np.ndarray) -> Doubts:
    """Judge every label. `labels` must be class ids that count from 0 without gaps, with at least two classes."""
    counts, random = np.bincount(labels), np.random.default_rng(0)
    decoys = (labels[:, None] + random.integers(1, len(counts), (len(labels), DECOYS))) % len(counts)
    cosines, to_decoys, suggested = _out_of_fold_cosines(features, labels, decoys)
    judged, doubt, others = np.flatnonzero(counts[labels] > 1), np.zeros(len(labels)), len(counts) - 1
    if not len(judged):
        return Doubts(judged, doubt, suggested, 0.0)
    scale = _fitted_scale(cosines[random.permutation(judged)[:IMAGES_FOR_FIT]], others)
    logits = scale * cosines[judged].double()
    total = logits.logsumexp(1, keepdim=True)
    losses, decoy_losses = (total - logits[:, :1]).numpy().ravel(), (total - scale * to_decoys[judged]).numpy().ravel()
    # Half of the wrong labels, and hardly any right ones, have a higher loss than the median decoy.
    rate = min(HIGHEST_ERROR_RATE, 2 * (np.count_nonzero(losses > np.median(decoy_losses)) + 0.5) / len(judged))
    # The decoys cannot single out a lone mistake in a clean set, so the classifier's own odds are used as well.
    log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0] + np.log(rate / others / (1 - rate))
    doubt[judged] = np.maximum(log_odds.sigmoid().numpy(), (rate * _density_ratio(losses, decoy_losses)).clip(max=1))
    return Doubts(judged[np.argsort(-log_odds.numpy(), kind="stable")], doubt, suggested, rate)


def _density_ratio(losses: np.ndarray, decoy_losses: np.ndarray) -> np.ndarray:
    """For each label's loss, return how much more often it occurs among the decoys than among the labels.

    The ratio is fitted by isotonic regression, so it never falls as the loss rises.
    """
    from scipy.optimize import isotonic_regression

    order = np.argsort(np.concatenate([decoy_losses, losses]), kind="stable")
    decoy_share = np.empty(len(order))
    decoy_share[order] = isotonic_regression(order < len(decoy_losses)).x
    at_labels = decoy_share[len(decoy_losses) :]
    return at_labels / (1 - at_labels) / DECOYS


def _out_of_fold_cosines(
    features: FeatureTable, labels: np.ndarray, decoys: np.ndarray
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Compare each image with the class means, in a space that is whitened without the image's fold.

    The result has three parts: the cosines to the image's own class followed by those to its nearest other classes, the
    cosines to its decoys, and the id of its nearest other class.
    """
    counts, device = torch.from_numpy(np.bincount(labels)), features.group.device
    folds = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
    centre = features.class_sums(labels, len(counts)).sum(0) / len(labels)
    rivals = min(RIVALS, len(counts) - 1)
    cosines, suggested = torch.zeros(len(labels), 1 + rivals), np.zeros(len(labels), np.int64)
    to_decoys = torch.zeros(decoys.shape)
    with progress("Comparing labels", len(labels)) as advance:
        for fold in range(FOLDS):
            members, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
            whitening = _whitening(features.select(others), labels[others], len(counts))
            sums = torch.zeros(len(counts), len(whitening))
            for rows, values in features.chunks():
                sums.index_add_(
                    0, torch.from_numpy(labels[rows]), F.normalize((F.normalize(values) - centre) @ whitening)
                )
            within_class = _within_class_cosine(sums, counts)
            means = (F.normalize(sums) / _attenuation(counts, within_class)[:, None]).to(device)
            for places, values in features.select(members).chunks():
                rows, values = members[places], F.normalize((F.normalize(values) - centre) @ whitening)
                own = torch.from_numpy(labels[rows])
                to_own = (values * F.normalize(sums[own] - values)).sum(1) / _attenuation(counts[own] - 1, within_class)
                to_decoys[rows], to_rivals, suggested[rows] = _cosines_to_other_classes(
                    values, means, own, decoys[rows], rivals
                )
                cosines[rows] = torch.column_stack([to_own, to_rivals])
                advance(len(rows))
    return cosines, to_decoys, suggested


def _cosines_to_other_classes(
    values: Tensor, means: Tensor, own: Tensor, decoys: np.ndarray, rivals: int
) -> list[Tensor]:
    """Return the images' cosines to their decoys, those to their nearest other classes, and the very nearest class."""
    own, decoy_columns = own[:, None].to(means.device), torch.from_numpy(decoys).to(means.device)
    to_decoys, to_rivals = means.new_empty(decoys.shape), means.new_empty(len(values), rivals)
    nearest = own.new_empty(len(values), rivals)
    for rows, to_all in products(values.to(means.device), means):
        to_decoys[rows] = to_all.gather(1, decoy_columns[rows])
        to_rivals[rows], nearest[rows] = to_all.scatter_(1, own[rows], -torch.inf).topk(rivals)
    return [to_decoys.cpu(), to_rivals.cpu(), nearest[:, 0].cpu()]


def _whitening(features: FeatureTable, labels: np.ndarray, classes: int) -> Tensor:
    """Return the matrix that whitens the features by their within-class covariance, after shrinking it."""
    counts = torch.from_numpy(np.bincount(labels, minlength=classes))
    means = features.class_sums(labels, classes) / counts.clamp(min=1)[:, None]
    scatter = torch.zeros(features.width, features.width)
    for rows, values in features.chunks():
        deviations = F.normalize(values) - means[labels[rows]]
        scatter.addmm_(deviations.T, deviations)
    variances, axes = torch.linalg.eigh(scatter.double())
    return (axes / torch.lerp(variances, variances.mean(), SHRINKAGE).clamp(min=1e-12).sqrt()).float()


def _within_class_cosine(sums: Tensor, counts: Tensor) -> float:
    """Return the mean cosine between two images of one class, given each class's sum of unit vectors."""
    by_class = ((sums.square().sum(1) - counts) / (counts * (counts - 1)))[counts > 1]
    return max(0.05, float(by_class.mean())) if len(by_class) else 1.0


def _attenuation(counts: Tensor, within_class: float) -> Tensor:
    """Return the factor by which a cosine to the mean of only `counts` images falls short of that to the true mean.

    This is the Spearman-Brown formula. Without the correction, the rare classes would fill the list of doubts.
    """
    counts = counts.clamp(min=1)
    return (counts * within_class / (1 + (counts - 1) * within_class)).sqrt()


def _fitted_scale(cosines: Tensor, other_classes: int) -> float:
    """Return the factor that turns cosines into logits, fitted by maximum likelihood to the given labels."""

    def log_likelihood(scale: float) -> float:
        own = (scale * cosines).softmax(1)[:, 0]
        return float(torch.lerp(own, (1 - own) / other_classes, USUAL_ERROR_RATE).log().sum())

    return max(SCALES, key=log_likelihood)
