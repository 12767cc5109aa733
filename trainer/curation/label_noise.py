"""Estimating which labels are wrong, from the images' features alone.

Each image is classified by the cosine between its features and each class's mean. The features are first whitened by
the within-class covariance, as in linear discriminant analysis. An image's own label must not influence its score, so
the covariance is estimated on the other cross-validation folds, and the image is left out of its own class's mean.

To learn what score a wrong label gets, each image is also scored with a few random other classes as its label. These
are its decoys. Comparing the scores of real labels and decoys gives the fraction of labels that are wrong (Storey
2002), and each label's probability of being wrong (the local false discovery rate of Efron et al. 2001). Neither
estimate needs an accurate or calibrated classifier.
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
RIVALS = 16  # Each image keeps its cosines to this many nearest other classes. The rest are negligible.
SCALES = np.geomspace(2, 200, 24).tolist()
DECOYS = 4
# The label noise that is assumed when fitting the logit scale, so that wrong labels do not lower the scale.
USUAL_ERROR_RATE = 0.05
# The cap on the estimated error rate. A higher estimate points to poor features, not to wrong labels.
HIGHEST_ERROR_RATE = 0.4
IMAGES_FOR_FIT = 10_000


class Doubts(NamedTuple):
    """The estimates of which labels in a data set are wrong.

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
    """Estimate each label's probability of being wrong. `labels` must use every id from 0 to n - 1, with n ≥ 2."""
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
    # Estimate the error rate. A wrong label scores like a random one (a decoy), so half of the wrong labels have a
    # higher loss than the median decoy, while hardly any correct labels do.
    rate = min(HIGHEST_ERROR_RATE, 2 * (np.count_nonzero(losses > np.median(decoy_losses)) + 0.5) / len(judged))
    # Comparing with decoys (random labels) cannot find a single mistake in an otherwise clean set. So also use the
    # classifier's own odds that the label is wrong, and take the larger estimate.
    log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0] + np.log(rate / others / (1 - rate))
    doubt[judged] = np.maximum(log_odds.sigmoid().numpy(), (rate * _density_ratio(losses, decoy_losses)).clip(max=1))
    return Doubts(judged[np.argsort(-log_odds.numpy(), kind="stable")], doubt, suggested, rate)


def _density_ratio(losses: np.ndarray, decoy_losses: np.ndarray) -> np.ndarray:
    """Return, at each label's loss, the density of losses of random labels (decoys) over that of real labels.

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
    """Compute each image's cosines to the class means, with whitening that was fitted on the other folds.

    Returns three arrays with one row per image: the cosines to its own class and then to its nearest other classes; the
    cosines to its decoys (random wrong classes); and the id of its nearest other class.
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
    """Return each image's cosines to its `decoys` and to its `rivals` nearest other classes, and the nearest's id."""
    own, decoy_columns = own[:, None].to(means.device), torch.from_numpy(decoys).to(means.device)
    to_decoys, to_rivals = means.new_empty(decoys.shape), means.new_empty(len(values), rivals)
    nearest = own.new_empty(len(values), rivals)
    for rows, to_all in products(values.to(means.device), means):
        to_decoys[rows] = to_all.gather(1, decoy_columns[rows])
        to_rivals[rows], nearest[rows] = to_all.scatter_(1, own[rows], -torch.inf).topk(rivals)
    return [to_decoys.cpu(), to_rivals.cpu(), nearest[:, 0].cpu()]


def _whitening(features: FeatureTable, labels: np.ndarray, classes: int) -> Tensor:
    """Return the matrix that whitens the features by their within-class covariance, regularised by shrinkage."""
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
    """Return the factor by which a cosine to a class mean shrinks when the mean is estimated from `counts` images.

    This is the Spearman-Brown formula. Without dividing by it, rare classes would dominate the doubtful labels.
    """
    counts = counts.clamp(min=1)
    return (counts * within_class / (1 + (counts - 1) * within_class)).sqrt()


def _fitted_scale(cosines: Tensor, other_classes: int) -> float:
    """Return the factor that turns cosines into logits, fitted by maximum likelihood to the given labels."""

    def log_likelihood(scale: float) -> float:
        own = (scale * cosines).softmax(1)[:, 0]
        return float(torch.lerp(own, (1 - own) / other_classes, USUAL_ERROR_RATE).log().sum())

    return max(SCALES, key=log_likelihood)
