"""Computing scores, in percent, from predictions. The accuracy of head, medium or tail is a mean over classes."""

from dataclasses import replace
from typing import cast

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.class_groups import class_groups, group_support
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.evaluation.intervals import effective_images, wilson_interval
from longtail.trainer.evaluation.predictions import TOP, Predictions
from longtail.trainer.evaluation.priors import distribution
from longtail.trainer.evaluation.results import Evaluation

CALIBRATION_BINS = 10
CONFUSIONS_KEPT = 12
THRESHOLDS = (*(step / 20 for step in range(20)), 0.99)
# The confidence thresholds at which predictions with a taxonomy are scored, unless the user gives `--confidence`.
CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95)
IMBALANCES = (50, 25, 10, 5, 2)  # These are the test distributions' imbalance ratios, as in LADE (Hong et al. 2021).

# Maps a score's name to (percentage, effective sample size), or to None if there are no images to compute it on.
Estimates = dict[str, tuple[float, float] | None]


def accuracies(predictions: Predictions, groups: ClassGroups) -> Settings:
    """Return the accuracies that are logged for an epoch or a stage, or {} if there are no images to score."""
    if not len(predictions.labels):
        return {}
    return _with_intervals(_accuracies(predictions, groups)) | predictions.selection.summary()


def evaluation(predictions: Predictions, groups: ClassGroups) -> Evaluation:
    """Return all the scores that `results.json` holds for one split."""
    metadata = predictions.metadata
    if broken := np.isnan(predictions.confidence).sum():
        raise UserError(
            f"The model's logits are not finite for {broken:,} of {len(predictions.labels):,} images, so it has no "
            "score. Train it again with a lower lr, in a new --out."
        )
    support, correct = predictions.support_and_correct()
    predicted = np.bincount(predictions.predicted, minlength=len(support))
    has_top5 = np.count_nonzero(metadata.checklist or metadata.train_counts) > TOP
    estimates = _accuracies(predictions, groups) | {
        "top5": _accuracy((predictions.ranked == predictions.labels[:, None]).any(1)) if has_top5 else None,
        "macro_precision": _class_mean(correct / np.maximum(predicted, 1), support, support > 0),
        "macro_f1": _class_mean(2 * correct / np.maximum(support + predicted, 1), support, support > 0),
    }
    scores = {
        **_with_intervals(estimates),
        **predictions.selection.summary(),
        "support": group_support(np.array(metadata.train_counts), support, **groups.model_dump()),
        "groups": groups.model_dump(),
        "prior": predictions.prior_name,
        "by_prior": {
            name: _scores_under_prior(replace(predictions, ranked=best[:, None]), groups)
            for name, best in predictions.by_prior.items()
        },
        "calibration": _calibration(predictions),
        "thresholds": _thresholds(predictions),
        "taxonomy": {
            rank.title: _coarser_scores(predictions, np.array(rank.parents)) for rank in metadata.coarser_ranks
        },
        "answers": _answers(predictions),
        "test_mixes": _test_mixes(np.array(metadata.train_counts), support, correct),
        "confusions": _confusions(predictions),
        "per_class": [
            {"name": name, "train_count": count, "support": images, "correct": right}
            for name, count, images, right in zip(
                metadata.classes, metadata.train_counts, support.tolist(), correct.tolist(), strict=True
            )
        ],
        "predicted_counts": predicted.tolist(),
    }
    if pooled := predictions.by_group:
        about = {"kind": pooled.grouping.kind, "groups": pooled.grouping.count}
        scores["by_group"] = about | brief_scores(pooled.predictions)
    return cast(Evaluation, scores)


def brief_scores(predictions: Predictions) -> Settings:
    """Return only top-1 and the balanced accuracy, with the numbers of images and classes behind them."""
    classes = len(predictions.metadata.classes)
    return _coarser_scores(predictions, np.arange(classes)) | {"classes": len(predictions.metadata.trained_classes)}


def _coarser_scores(predictions: Predictions, parents: np.ndarray) -> Settings:
    """Score one taxonomic rank. An image is correct if its prediction and its label share a parent at that rank."""
    labels = parents[predictions.labels]
    is_right = labels == parents[predictions.predicted]
    support, correct = (np.bincount(chosen, minlength=parents.max() + 1) for chosen in (labels, labels[is_right]))
    balanced = _class_mean(correct / np.maximum(support, 1), support, support > 0)
    covered = {"images": len(labels), "classes_scored": int(np.count_nonzero(support)), "classes": len(support)}
    return _with_intervals({"top1": _accuracy(is_right), "balanced_top1": balanced}) | covered


def _answers(predictions: Predictions) -> list[Settings]:
    """For each confidence threshold, count the images predicted at each taxonomic rank, and measure their accuracy."""
    metadata, total = predictions.metadata, len(predictions.labels)
    confidences = [metadata.confidence] if metadata.confidence else CONFIDENCES if metadata.taxonomy else ()
    probabilities = np.stack([predictions.confidence, *(summed for summed, _ in predictions.coarser)])
    coarser = zip(metadata.coarser_ranks, predictions.coarser, strict=True)
    is_right = np.stack(
        [predictions.is_right, *(np.array(rank.parents)[predictions.labels] == best for rank, (_, best) in coarser)]
    )
    rows = []
    for confidence in confidences if total else ():
        passes = probabilities >= confidence
        is_deepest = passes & (passes.cumsum(0) == 1)
        by_rank = zip(metadata.rank_titles, is_right, is_deepest, strict=True)
        ranks = {title: _coverage_and_accuracy(right[chosen], total) for title, right, chosen in by_rank}
        rows.append({"confidence": confidence, **_coverage_and_accuracy(is_right[is_deepest], total), "ranks": ranks})
    return rows


def _coverage_and_accuracy(is_right: np.ndarray, total: int) -> Settings:
    """Return coverage and accuracy. Of `total` images, `is_right` covers only those that got a prediction."""
    found = _accuracy(is_right)
    scores = {"accuracy": found[0] if found else None, "interval": wilson_interval(*found) if found else None}
    return {"images": len(is_right), "answered": 100 * len(is_right) / total} | scores


def _test_mixes(train_counts: np.ndarray, support: np.ndarray, correct: np.ndarray) -> Settings:
    """Return top-1 accuracy under simulated test distributions that fall, or rise, exponentially from head to tail."""
    order = np.argsort(-train_counts, kind="stable")
    order = order[support[order] > 0]
    if len(order) < 2:
        return {}
    ratios = {f"forward-{ratio}": 1 / ratio for ratio in IMBALANCES} | {"uniform": 1.0}
    ratios |= {f"backward-{ratio}": ratio for ratio in reversed(IMBALANCES)}
    mixes = {}
    for name, ratio in ratios.items():
        top1, images = _weighted_mean(support[order], correct[order], np.geomspace(1, ratio, len(order)))
        mixes[name] = {"top1": top1, "interval": wilson_interval(top1, images)}
    return mixes


def _weighted_mean(support: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    return float(100 * np.average(correct / support, weights=weights)), effective_images(support, weights)


def _accuracies(predictions: Predictions, groups: ClassGroups) -> Estimates:
    support, correct = predictions.support_and_correct()
    recall = correct / np.maximum(support, 1)
    members = class_groups(np.array(predictions.metadata.train_counts), groups.head_from, groups.tail_up_to)
    return {"top1": _accuracy(predictions.is_right)} | {
        name: _class_mean(recall, support, mask & (support > 0))
        for name, mask in ({"balanced_top1": support > 0} | members).items()
    }


def _accuracy(is_right: np.ndarray) -> tuple[float, float] | None:
    return (float(100 * is_right.sum() / len(is_right)), len(is_right)) if len(is_right) else None


def _class_mean(shares: np.ndarray, support: np.ndarray, members: np.ndarray) -> tuple[float, float] | None:
    return (float(100 * shares[members].mean()), effective_images(support[members])) if members.any() else None


def _with_intervals(estimates: Estimates) -> Settings:
    scores = {name: estimate[0] if estimate else None for name, estimate in estimates.items()}
    return scores | {"intervals": {name: wilson_interval(*found) for name, found in estimates.items() if found}}


def _scores_under_prior(predictions: Predictions, groups: ClassGroups) -> Settings:
    """Return the accuracies, and also top-1 with the classes weighted as in the training set."""
    support, correct = predictions.support_and_correct()
    scored, like_training = support > 0, None
    if (weights := distribution(predictions.metadata, "train")[scored]).any():
        like_training = _weighted_mean(support[scored], correct[scored], weights)
    return _with_intervals(_accuracies(predictions, groups) | {"train_weighted_top1": like_training})


def _calibration(predictions: Predictions) -> Settings:
    bins = np.minimum(predictions.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    images, confidence, right = (
        np.bincount(bins, weights, CALIBRATION_BINS) for weights in (None, predictions.confidence, predictions.is_right)
    )
    return {
        "error": float(100 * np.abs(confidence - right).sum() / len(bins)) if len(bins) else None,
        "temperature": predictions.metadata.temperature,
        "bins": [
            {"images": int(n), "confidence": float(100 * sure / n), "accuracy": float(100 * hits / n)}
            for n, sure, hits in zip(images, confidence, right, strict=True)
            if n
        ],
    }


def _thresholds(predictions: Predictions) -> list[Settings]:
    """For each confidence threshold, count the images that reach it and measure their accuracy."""
    is_right = predictions.is_right
    reached = {threshold: is_right[predictions.confidence >= threshold] for threshold in THRESHOLDS}
    return [
        {"threshold": at} | _coverage_and_accuracy(right, len(is_right)) for at, right in reached.items() if len(right)
    ]


def _confusions(predictions: Predictions) -> list[Settings]:
    mistakes = np.column_stack([predictions.labels, predictions.predicted])[~predictions.is_right]
    pairs, counts = np.unique(mistakes, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS_KEPT]
    return [{"label": int(pairs[at, 0]), "predicted": int(pairs[at, 1]), "images": int(counts[at])} for at in commonest]
