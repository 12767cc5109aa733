"""A linear probe in closed form."""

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

MOST_JUDGING_CLASSES = 256
LARGEST_UNIT = 256  # leaving a unit out takes the cube of its size
USUAL_SPREAD = 2  # the standard deviation of logits


class Candidate(NamedTuple):
    """A ridge whose scores become balanced logits when they are scaled and their `lean` to large classes is removed."""

    loss: float
    ridge: int
    penalty: float
    scale: float
    lean: PriorFit


@register("ridge")
class RidgeHead(Action):
    """Fits a linear head by class-weighted ridge regression, on all of the features' layers or on the last.

    That choice and the penalty go by the log loss of images that are left out, each with its copies and its group.
    """

    uses_features = True
    penalties: list[PositiveFloat] = Field([0.1, 0.3, 1, 3, 10, 30], min_length=1)
    keeps_start: bool = False  # whether a head from `start=RUN` stays as it is

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        if self.keeps_start and context.is_warm_start:
            return
        features, labels, counts = context.features(network), context.pool.labels, context.pool.counts
        moments, widths = Moments(features, labels, counts), tuple(network.backbone.widths)
        ridges = [Ridge(moments, used) for used in dict.fromkeys([widths, widths[-1:]])]
        rows = _judges(labels, counts, context.images.index["content"])
        judges = features.select(rows).joined() if len(rows) else None

        def best() -> Candidate:
            if judges is None:
                return Candidate(0, 0, float(np.median(self.penalties)), 10, PriorFit(slope=0))
            values, units = (
                judges[np.arange(len(rows))],
                _units(leakage_groups_of(context.images, rows), labels[rows], counts),
            )
            return min(
                _judged(at, penalty, scores, labels[rows], counts)
                for at, ridge in enumerate(ridges)
                for penalty, scores in zip(
                    self.penalties, ridge.left_out_scores(values, labels[rows], units, self.penalties), strict=True
                )
            )

        chosen = context.group.on_main(best)
        layers = "the last layer" if chosen.ridge or len(widths) == 1 else f"{len(widths)} layers"
        context.say(f"Ridge on {layers}, with a penalty of {chosen.penalty:g}.")
        (weight, bias), (own_weight, own_bias) = ridges[chosen.ridge].head(chosen.penalty), network.head.folded()
        own_weight.copy_(weight.mul_(chosen.scale))
        own_bias.copy_(chosen.scale * bias - torch.from_numpy(np.log(len(counts) * chosen.lean.prior(counts))))

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        if head.name != "linear" or getattr(head, "unit_features", False):
            raise UserError(f"{self.name} needs head=linear, without unit_features.")


def _judges(labels: np.ndarray, counts: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Rows of classes of all sizes. There are none unless two classes have a second image."""
    classes = np.argsort(counts, kind="stable")[np.count_nonzero(counts < 2) :]
    if len(classes) < 2:
        return np.empty(0, np.int64)
    rows = np.flatnonzero(np.isin(labels, classes[:: -(-len(classes) // MOST_JUDGING_CLASSES)]))
    return rows[sampled_rows(labels[rows], contents[rows], IMAGES_FOR_FIT)]


def _units(ties: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A number for each tie within a class. One that would take most of its class along is split up."""
    _, units, sizes = np.unique(np.column_stack([ties, labels]), axis=0, return_inverse=True, return_counts=True)
    is_too_large = sizes[units] > np.minimum(LARGEST_UNIT, counts[labels] / 2)
    return np.where(is_too_large, len(sizes) + np.arange(len(units)), units)


def _judged(ridge: int, penalty: float, scores: Tensor, labels: np.ndarray, counts: np.ndarray) -> Candidate:
    classes, columns, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    scale = USUAL_SPREAD / max(float(scores.std()), 1e-9)
    fit = calibrate(scale * scores, columns, counts[classes], shrink=False)
    if not fit or not fit.prior:
        raise UserError("The backbone's features are not finite. Try precision=fp32.")
    scale /= fit.temperature
    logits = scale * scores - torch.from_numpy(np.log(fit.prior.prior(counts[classes])))
    loss = F.cross_entropy(logits, torch.from_numpy(columns), weight=torch.from_numpy(1 / sizes))
    return Candidate(float(loss), ridge, penalty, scale, fit.prior)
