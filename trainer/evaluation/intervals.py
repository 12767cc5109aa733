"""Confidence intervals at 95%, for one score, for a mean over seeds, and for the difference of two recipes."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

Z_95 = 1.96


def wilson_interval(percent: float, images: float) -> list[float]:
    share, spread = percent / 100, Z_95**2 / images
    half = math.sqrt(max(0, spread * share * (1 - share)) + spread**2 / 4)
    return [min(max(100 * (share + spread / 2 + sign * half) / (1 + spread), 0.0), 100.0) for sign in (-1, 1)]


def effective_images(support: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return Kish's effective sample size for a weighted mean of class accuracies."""
    weights = np.ones(len(support)) if weights is None else weights
    return float(weights.sum() ** 2 / (weights**2 / support).sum())


def interval_over_seeds(scores: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """Return the 95% interval of the mean score over seeds. It includes both test-image and seed variation."""
    mean, (low, high) = statistics.mean(scores), np.mean(intervals, axis=0)
    below, above = (_margin(((end - mean) / Z_95) ** 2, [scores]) for end in (low, high))
    return [max(0.0, mean - below), min(100.0, mean + above)]


def paired_difference(
    right: np.ndarray, baseline: np.ndarray, weights: np.ndarray, same_seeds: bool
) -> tuple[float, list[float]]:
    """Return one recipe's accuracy minus another's, and its interval over images and seeds.

    Args:
        right, baseline: Each recipe's mask of correct predictions, as seeds × images.
        weights: Each image's share in the accuracy. They sum to 1.
        same_seeds: Whether both recipes used the same seeds in the same order. If so, runs are compared in pairs.
    """
    by_image = 100 * (right.mean(0) - baseline.mean(0))
    difference, images = float(weights @ by_image), 1 / (weights**2).sum()
    # Adding one disagreement in each direction (Bonett and Price, 2012) keeps the interval from having zero width when
    # the two recipes agree on every image.
    variance = weights**2 @ (by_image - difference) ** 2 + 2 * (100 / (images + 2)) ** 2
    own, theirs = 100 * right @ weights, 100 * baseline @ weights
    margin = _margin(variance, [(own - theirs).tolist()] if same_seeds else [own.tolist(), theirs.tolist()])
    return difference, [max(-100.0, difference - margin), min(100.0, difference + margin)]


def _margin(image_variance: float, samples: Sequence[Sequence[float]]) -> float:
    """Return the half-width of a 95% interval that includes both test-image and seed variation.

    Each item of `samples` is a list of scores, one per seed. The total variance is `image_variance` plus the variance
    of each list's mean. The degrees of freedom follow Satterthwaite's approximation.
    """
    from scipy.special import stdtrit  # This gives Student's t without the slow import of scipy.stats.

    seeds = [(statistics.variance(sample) / len(sample), len(sample) - 1) for sample in samples if len(sample) > 1]
    total = image_variance + sum(variance for variance, _ in seeds)
    if not total:
        return 0.0
    reciprocal = sum((variance / total) ** 2 / freedom for variance, freedom in seeds)
    return float(stdtrit(1 / reciprocal, 0.975) if reciprocal else Z_95) * math.sqrt(total)
