"""Which labels the other images speak against.

Each image is classified by the cosine of its features to every class's mean, after whitening them by the scatter
within classes, as in linear discriminant analysis. The image has no part in either: the scatter comes from the other
folds, and it is taken out of its own class's mean.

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
SHRINKAGE = 0.3  # of the scatter, towards a sphere
RIVALS = 16  # the other classes that are kept for each image; the rest have next to no probability
SCALES = np.geomspace(2, 200, 24).tolist()
DECOYS = 4
USUAL_ERROR_RATE = 0.05  # keeps wrong labels from dragging down the fitted scale
HIGHEST_ERROR_RATE = 0.4  # a higher estimate says more about the features than about the labels
IMAGES_FOR_FIT = 10_000


class Doubts(NamedTuple):
    order: np.ndarray  # the rows of the images that are not alone in their class, the most doubtful first
    doubt: np.ndarray  # for each image, the probability that its label is wrong
    suggested: np.ndarray  # for each image, the likeliest other class
    error_rate: float  # the estimated share of wrong labels, at most HIGHEST_ERROR_RATE


@torch.no_grad()
def doubt_labels(features: FeatureTable, labels: np.ndarray) -> Doubts:
    """`labels` count from 0 without gaps, and there are at least two classes."""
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
    # Counting decoys cannot single out a lone mistake in a clean set. The classifier's own odds can.
    log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0] + np.log(rate / others / (1 - rate))
    doubt[judged] = np.maximum(log_odds.sigmoid().numpy(), (rate * _density_ratio(losses, decoy_losses)).clip(max=1))
    return Doubts(judged[np.argsort(-log_odds.numpy(), kind="stable")], doubt, suggested, rate)


def _density_ratio(losses: np.ndarray, decoy_losses: np.ndarray) -> np.ndarray:
    """How much commoner each of `losses` is among the decoys than among the labels. It rises with the loss."""
    from scipy.optimize import isotonic_regression

    order = np.argsort(np.concatenate([decoy_losses, losses]), kind="stable")
    decoy_share = np.empty(len(order))
    decoy_share[order] = isotonic_regression(order < len(decoy_losses)).x
    at_labels = decoy_share[len(decoy_losses) :]
    return at_labels / (1 - at_labels) / DECOYS


def _out_of_fold_cosines(
    features: FeatureTable, labels: np.ndarray, decoys: np.ndarray
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Each image's cosines to its own class and then its nearest rivals, those to its decoys, and its nearest rival."""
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
            likeness = _likeness(sums, counts)
            means = (F.normalize(sums) / _attenuation(counts, likeness)[:, None]).to(device)
            for places, values in features.select(members).chunks():
                rows, values = members[places], F.normalize((F.normalize(values) - centre) @ whitening)
                own = torch.from_numpy(labels[rows])
                to_own = (values * F.normalize(sums[own] - values)).sum(1) / _attenuation(counts[own] - 1, likeness)
                to_decoys[rows], to_rivals, suggested[rows] = _compared(values, means, own, decoys[rows], rivals)
                cosines[rows] = torch.column_stack([to_own, to_rivals])
                advance(len(rows))
    return cosines, to_decoys, suggested


def _compared(values: Tensor, means: Tensor, own: Tensor, decoys: np.ndarray, rivals: int) -> list[Tensor]:
    """The images' cosines to their decoys and to their nearest rivals, and the nearest rival of each."""
    own, decoy_columns = own[:, None].to(means.device), torch.from_numpy(decoys).to(means.device)
    to_decoys, to_rivals = means.new_empty(decoys.shape), means.new_empty(len(values), rivals)
    nearest = own.new_empty(len(values), rivals)
    for rows, to_all in products(values.to(means.device), means):
        to_decoys[rows] = to_all.gather(1, decoy_columns[rows])
        to_rivals[rows], nearest[rows] = to_all.scatter_(1, own[rows], -torch.inf).topk(rivals)
    return [to_decoys.cpu(), to_rivals.cpu(), nearest[:, 0].cpu()]


def _whitening(features: FeatureTable, labels: np.ndarray, classes: int) -> Tensor:
    """The matrix that makes the scatter of the features around their class means nearly a sphere."""
    counts = torch.from_numpy(np.bincount(labels, minlength=classes))
    means = features.class_sums(labels, classes) / counts.clamp(min=1)[:, None]
    scatter = torch.zeros(features.width, features.width)
    for rows, values in features.chunks():
        deviations = F.normalize(values) - means[labels[rows]]
        scatter.addmm_(deviations.T, deviations)
    variances, axes = torch.linalg.eigh(scatter.double())
    return (axes / torch.lerp(variances, variances.mean(), SHRINKAGE).clamp(min=1e-12).sqrt()).float()


def _likeness(sums: Tensor, counts: Tensor) -> float:
    """The usual cosine between two images of one class, from each class's sum of unit vectors."""
    by_class = ((sums.square().sum(1) - counts) / (counts * (counts - 1)))[counts > 1]
    return max(0.05, float(by_class.mean())) if len(by_class) else 1.0


def _attenuation(counts: Tensor, likeness: float) -> Tensor:
    """How much lower the cosine to a mean of so few images is than to the true mean, by the Spearman-Brown formula.

    Without this correction, the rare classes would fill the list.
    """
    counts = counts.clamp(min=1)
    return (counts * likeness / (1 + (counts - 1) * likeness)).sqrt()


def _fitted_scale(cosines: Tensor, other_classes: int) -> float:
    """The factor from cosines to logits under which the given labels are likeliest."""

    def log_likelihood(scale: float) -> float:
        own = (scale * cosines).softmax(1)[:, 0]
        return float(torch.lerp(own, (1 - own) / other_classes, USUAL_ERROR_RATE).log().sum())

    return max(SCALES, key=log_likelihood)
