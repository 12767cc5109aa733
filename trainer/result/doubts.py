"""Which labels the other images speak against.

Each image is classified by the cosine of its features to every class's mean, after whitening them by the scatter
within classes, as in linear discriminant analysis. The image has no part in either: the scatter comes from the other
folds, and it is taken out of its own class's mean. A model of labels that are swapped at random then turns the cosines
into the odds that a label is wrong.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.common.terminal import progress
from longtail.trainer.evaluation.class_means import class_sums, in_chunks

FOLDS = 5
SHRINKAGE = 0.3  # of the scatter, towards a sphere
RIVALS = 16  # the other classes that are kept for each image; the rest have next to no probability
SCALES = np.geomspace(2, 200, 24).tolist()
ERROR_RATES = np.geomspace(0.001, 0.4, 14).tolist()
IMAGES_FOR_FIT = 10_000


class Doubts(NamedTuple):
    """One entry for each image."""

    log_odds: np.ndarray  # that its label is wrong; minus infinity if it is alone in its class
    suggested: np.ndarray  # the likeliest other class


@torch.no_grad()
def doubt_labels(features: Tensor, labels: np.ndarray) -> Doubts:
    """`labels` count from 0 without gaps, and there are at least two classes."""
    cosines, suggested = _out_of_fold_cosines(features, labels)
    counts = np.bincount(labels)
    is_judged, others = counts[labels] > 1, len(counts) - 1
    if not is_judged.any():
        return Doubts(np.full(len(labels), -np.inf), suggested)
    scale, error_rate = _fitted(cosines[np.random.default_rng(0).permutation(np.flatnonzero(is_judged))], others)
    against = (scale * cosines[:, 1:]).logsumexp(1) - scale * cosines[:, 0]
    log_odds = against.numpy() + np.log(error_rate / others / (1 - error_rate))
    return Doubts(np.where(is_judged, log_odds, -np.inf), suggested)


def _out_of_fold_cosines(features: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """For each image, the cosine to its own class and then to its nearest rivals; and the nearest rival."""
    counts = torch.from_numpy(np.bincount(labels))
    by_class = np.argsort(labels, kind="stable")
    folds = [by_class[fold::FOLDS] for fold in range(FOLDS)]
    centre = class_sums(features, labels, len(counts)).sum(0) / len(labels)
    rivals = min(RIVALS, len(counts) - 1)
    cosines, suggested = torch.zeros(len(labels), 1 + rivals), np.zeros(len(labels), np.int64)
    with progress("Comparing labels", len(labels)) as advance:
        for rows in folds:
            others = np.setdiff1d(by_class, rows)
            whitening = _whitening(features, labels[others], others, len(counts))
            sums = torch.zeros(len(counts), len(whitening))
            for values, own in in_chunks(features, labels):
                sums.index_add_(0, own, F.normalize((values - centre) @ whitening))
            likeness = _likeness(sums, counts)
            means, done = F.normalize(sums) / _attenuation(counts, likeness)[:, None], 0
            for values, own in in_chunks(features, labels[rows], rows):
                values, part = F.normalize((values - centre) @ whitening), rows[done : done + len(own)]
                to_own = (values * F.normalize(sums[own] - values)).sum(1) / _attenuation(counts[own] - 1, likeness)
                nearest = (values @ means.T).scatter_(1, own[:, None], -torch.inf).topk(rivals)
                cosines[part], suggested[part] = torch.column_stack([to_own, nearest.values]), nearest.indices[:, 0]
                done += len(own)
                advance(len(own))
    return cosines, suggested


def _whitening(features: Tensor, labels: np.ndarray, rows: np.ndarray, classes: int) -> Tensor:
    """The matrix that makes the scatter of `features[rows]` around their class means nearly a sphere."""
    counts = torch.from_numpy(np.bincount(labels, minlength=classes))
    means = class_sums(features, labels, classes, rows) / counts.clamp(min=1)[:, None]
    scatter = torch.zeros(features.shape[1], features.shape[1])
    for values, own in in_chunks(features, labels, rows):
        deviations = values - means[own]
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


def _fitted(cosines: Tensor, other_classes: int) -> tuple[float, float]:
    """The scale of the logits and the share of wrong labels under which the given labels are likeliest."""
    own = {scale: (scale * cosines[:IMAGES_FOR_FIT]).softmax(1)[:, 0] for scale in SCALES}

    def log_likelihood(pair: tuple[float, float]) -> float:
        scale, rate = pair
        return float(((1 - rate) * own[scale] + rate * (1 - own[scale]) / other_classes).log().sum())

    return max(product(SCALES, ERROR_RATES), key=log_likelihood)
