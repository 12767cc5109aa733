"""A linear probe in closed form."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from longtail.common.errors import UserError
from longtail.data_prep.splits.feature_holdout import leakage_groups_of
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.evaluation.ood import sampled_rows
from longtail.trainer.evaluation.priors import IMAGES_FOR_FIT, calibrate
from longtail.trainer.evaluation.ridge import Moments, Ridge
from longtail.trainer.model.heads import Head
from longtail.trainer.model.metadata import PriorFit
from longtail.trainer.model.network import Network
from longtail.trainer.posthoc.action import Action, ActionContext

MAX_VALIDATION_CLASSES = 256
LARGEST_GROUP = 256  # The cost of leaving out a group grows with the cube of its size.
USUAL_SPREAD = 2  # Scores are scaled to this standard deviation before they are calibrated.


class Candidate(NamedTuple):
    """One choice of feature layers and ridge penalty, with its cross-validated loss.

    Multiplying its scores by `scale` and subtracting the log of `fitted_prior` gives class-balanced logits.
    """

    loss: float
    ridge: int
    penalty: float
    scale: float
    fitted_prior: PriorFit


@register("ridge")
class RidgeHead(Action):
    """Fits a linear head by class-weighted ridge regression, on all feature layers or only on the last.

    The layers and the penalty are chosen by leave-one-out log loss. Each image is left out together with its leakage
    group: the related images, such as its copies.
    """

    allows_coarse_labels = True
    uses_features = True
    penalties: list[PositiveFloat] = Field([0.1, 0.3, 1, 3, 10, 30], min_length=1)
    keeps_start: bool = False  # If true, a head that was loaded from `start=RUN` is kept.

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        if self.keeps_start and context.is_warm_start:
            return
        exact = context.exact_rows
        features, labels = context.features(network).select(exact), context.pool.labels[exact]
        counts = np.bincount(labels)
        moments, widths = Moments(features, labels, counts), tuple(network.backbone.widths)
        ridges = [Ridge(moments, used) for used in dict.fromkeys([widths, widths[-1:]])]
        rows = _validation_rows(labels, counts, context.images.index["content"][exact])
        validation = features.select(rows).joined() if len(rows) else None

        def best() -> Candidate:
            if validation is None:
                return Candidate(0, 0, float(np.median(self.penalties)), 10, PriorFit(slope=0))
            values = validation[np.arange(len(rows))]
            groups = _leave_out_groups(leakage_groups_of(context.images, exact[rows]), labels[rows], counts)
            return min(
                _score_candidate(at, penalty, scores, labels[rows], counts)
                for at, ridge in enumerate(ridges)
                for penalty, scores in zip(
                    self.penalties, ridge.left_out_scores(values, labels[rows], groups, self.penalties), strict=True
                )
            )

        chosen = context.group.on_main(best)
        layers = "the last layer" if chosen.ridge or len(widths) == 1 else f"{len(widths)} layers"
        context.say(f"Ridge on {layers}, with a penalty of {chosen.penalty:g}.")
        (weight, bias), (own_weight, own_bias) = ridges[chosen.ridge].head(chosen.penalty), network.head.folded()
        own_weight.copy_(weight.mul_(chosen.scale))
        own_bias.copy_(chosen.scale * bias - torch.from_numpy(np.log(len(counts) * chosen.fitted_prior.prior(counts))))

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        if head.name != "linear" or getattr(head, "unit_features", False):
            raise UserError(f"{self.name} needs head=linear, without unit_features.")


def _validation_rows(labels: np.ndarray, counts: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Sample images for cross-validation, from both rare and common classes.

    The sample is empty unless at least two classes have two or more images each.
    """
    classes = np.argsort(counts, kind="stable")[np.count_nonzero(counts < 2) :]
    if len(classes) < 2:
        return np.empty(0, np.int64)
    stride = math.ceil(len(classes) / MAX_VALIDATION_CLASSES)
    rows = np.flatnonzero(np.isin(labels, classes[::stride]))
    return rows[sampled_rows(labels[rows], contents[rows], IMAGES_FOR_FIT)]


def _leave_out_groups(leakage_groups: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each image's cross-validation group. In a leakage group that is too large, each image gets its own."""
    _, groups, sizes = np.unique(
        np.column_stack([leakage_groups, labels]), axis=0, return_inverse=True, return_counts=True
    )
    is_too_large = sizes[groups] > np.minimum(LARGEST_GROUP, counts[labels] / 2)
    return np.where(is_too_large, len(sizes) + np.arange(len(groups)), groups)


def _score_candidate(ridge: int, penalty: float, scores: Tensor, labels: np.ndarray, counts: np.ndarray) -> Candidate:
    classes, columns, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    scale = USUAL_SPREAD / max(float(scores.std()), 1e-9)
    fit = calibrate(scale * scores, columns, counts[classes], shrink=False)
    if not fit or not fit.prior:
        raise UserError("The backbone's features are not finite. Try precision=fp32.")
    scale /= fit.temperature
    logits = scale * scores - torch.from_numpy(np.log(fit.prior.prior(counts[classes])))
    loss = F.cross_entropy(logits, torch.from_numpy(columns), weight=torch.from_numpy(1 / sizes))
    return Candidate(float(loss), ridge, penalty, scale, fit.prior)
