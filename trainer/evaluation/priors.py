"""Class priors and calibration: reading the prior that a user asks for, and fitting a temperature on `val`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.terminal import say
from longtail.trainer.evaluation.class_tables import read_weights, weights_by_class
from longtail.trainer.model.blocks import rows_per_block
from longtail.trainer.model.metadata import ModelMetadata, PriorFit, ValFit

NamedPrior = Literal["balanced", "train"]
PRIORS: tuple[NamedPrior, ...] = ("balanced", "train")
IMAGES_FOR_FIT = 4096
TEMPERATURE_SHRINKAGE = 300
NO_SHARE = 1e-100  # Used in place of a zero prior, so that logits stay finite and the prior can be removed again.


@dataclass(frozen=True)
class ClassMix:
    """A class prior that the user supplied. `str()` gives its name, as it does for "balanced" and "train"."""

    name: str
    shares: tuple[float, ...]  # These are indexed by class id.

    def __str__(self) -> str:
        return self.name


Prior = NamedPrior | ClassMix
PriorChoice = AnyPath | Mapping[str, float] | ClassMix | None


def choose_prior(choice: PriorChoice, metadata: ModelMetadata) -> Prior | None:
    """Resolve `--prior`: `balanced`, `train`, the path of a table, or a mapping from class names to weights."""
    if choice is None or isinstance(choice, ClassMix):
        return choice
    if metadata.prior is None:
        raise UserError(
            "--prior cannot be applied: this model's method has no exact prior, and none was fitted on val. "
            "Train it on a set with val images that trained neither it nor its start or teacher "
            "(`shard --holdout 0.1` cuts a val split), or use ce or balanced-softmax."
        )
    if not metadata.prior_is_checked:
        say("This file does not name its method. --prior is right only if that has an exact prior, as ce has.")
    if isinstance(choice, str) and choice in PRIORS:
        return choice
    classes = metadata.trained_classes
    if hasattr(choice, "items"):  # This accepts a dictionary or a pandas Series.
        name, weights = "custom", weights_by_class("The prior", list(choice.items()), classes)
    elif local_path(choice, "The prior").is_file():
        name, weights = Path(choice).name, read_weights(Path(choice), classes)
    else:
        raise UserError(
            f"The prior must be 'balanced', 'train' or a table of class names and counts. There is no file '{choice}'."
        )
    return _class_mix(name, weights, metadata)


def _class_mix(name: str, weights: dict[str, float], metadata: ModelMetadata) -> ClassMix:
    total, others = sum(weights.values()), len(metadata.trained_classes) - len(weights)
    rest = (1 - total) / others if others and total < 0.995 else 0.0
    if rest:
        say(f"Prior {name}: {len(weights):,} classes have {total:.1%}; the other {others:,} share the rest equally.")
    elif never := others + list(weights.values()).count(0):
        say(f"Prior {name}: {never:,} of the model's classes have no share in it, and are never predicted.")
    shares = np.array([weights.get(name, rest) for name in metadata.classes])
    shares = np.maximum(shares / total, NO_SHARE) * np.sign(metadata.train_counts)
    return ClassMix(name, tuple((shares / shares.sum()).tolist()))


def distribution(metadata: ModelMetadata, prior: Prior) -> np.ndarray:
    """Return the prior's probability for each class id."""
    if isinstance(prior, ClassMix):
        return np.array(prior.shares)
    weights = np.array(metadata.train_counts) if prior == "train" else np.sign(metadata.train_counts)
    return weights / weights.sum()


def calibrate(
    logits: Tensor,
    labels: np.ndarray,
    train_counts: np.ndarray,
    exact_prior: np.ndarray | None = None,
    shrink: bool = True,
) -> ValFit | None:
    """Fit a temperature, and the model's class prior unless `exact_prior` gives it. Return None for non-finite logits.

    The fit maximises the likelihood of held-out images, which must cover every column of `logits`. The class prior has
    only two parameters, because rare classes have too few images to fit a bias for each.

    With `shrink`, the temperature is pulled towards 1: almost all the way for five images, and hardly at all for
    several hundred. Turn it off for scores whose scale is arbitrary.
    """
    if not logits.isfinite().all():
        return None
    blank = PriorFit(slope=0, sizes=(int(train_counts.min()), int(train_counts.max())))
    logits, targets, terms = logits.cpu(), torch.from_numpy(labels), torch.from_numpy(blank.terms(train_counts))
    # Give each class a total weight of √(its image count). Equal weight per image would let common classes dominate,
    # and equal weight per class would amplify the noise of rare classes.
    class_totals = torch.bincount(targets).double().sqrt()
    weights, size = 1 / class_totals / class_totals.sum(), rows_per_block(len(class_totals))
    # The parameters are the log temperature and the prior's slope and curvature. Each has a Gaussian penalty.
    start, spread = torch.tensor([[0, 0.5, 0], [1, 1, 2]], dtype=torch.float64)
    if shrink:
        # With few images, one confident mistake can dominate the likelihood. So the fewer the images, the stronger the
        # penalty on the temperature.
        spread[0] = (2 + TEMPERATURE_SHRINKAGE / len(labels)) ** -0.5
    values = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = ((values - start) / spread).square().sum() / 2 / len(labels)
        penalty.backward()
        total = penalty.detach()
        for block, own in zip(logits.split(size), targets.split(size), strict=True):
            log_prior = terms @ values[1:] if exact_prior is None else torch.from_numpy(exact_prior).log()
            shifted = block.double() * (-values[0]).exp() + (class_totals.log() - log_prior)
            part = F.cross_entropy(shifted, own, weight=weights, reduction="sum")
            part.backward()
            total += part.detach()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    log_temperature, slope, curvature = values.tolist()
    fitted_prior = PriorFit(slope=slope, curvature=curvature, sizes=blank.sizes)
    return ValFit(math.exp(log_temperature), fitted_prior if exact_prior is None else None)
