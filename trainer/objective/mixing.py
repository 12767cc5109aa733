"""Mixup, CutMix and related methods, which mix each image with a partner image.

The partner is the image's neighbour in the batch, or is drawn by a second sampler.
"""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.config.settings.base import Proportion
from longtail.trainer.config.settings.components import Component, build_component, register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.model.branches import TwoBranches
from longtail.trainer.model.network import BRANCHES
from longtail.trainer.model.structures import Structure
from longtail.trainer.plan.plan import Position
from longtail.trainer.plan.samplers import Reversed, Sampler

# For runs of 90 or 180 epochs, BBN's published code computes the mixing weight as if there were 100 or 200.
BBN_HORIZONS = {90: 100, 180: 200}
Mix = Callable[[Tensor, Tensor, Tensor], Tensor]


@register("none")
class Mixing(Component):
    """How each image is mixed with a partner image, as in mixup. The base class does no mixing.

    Subclass it and set `pairs_images`. Override `draw` to change the distribution of the mixing weight λ, or `choose`
    and `mix` to change the operation. The loss is λ × loss(image's label) + (1 - λ) × loss(partner's label).

    Class attributes:
        pairs_images: Whether it mixes at all.
        balances: Whether it trains the model towards a uniform class prior, whatever the stage's sampler draws.
    """

    pairs_images: ClassVar[bool] = False
    balances: ClassVar[bool] = False

    @property
    def place(self) -> str:
        """Where `mix` acts: "input", "stage1" and so on, "features" or "logits"."""
        return "input"

    @property
    def partner_sampler(self) -> Sampler | None:
        """The sampler that draws an extra image to mix with each image. If None, images 2i and 2i+1 are mixed."""
        return None

    @property
    def view_mixes(self) -> tuple[Mix, ...]:
        """The mixing functions: either one for all augmented views, or one per view.

        With one function per view, each view gets a separate forward pass.
        """
        return (self.mix,)

    def draw(self, random: np.random.Generator) -> float:
        """Draw λ, the weight of each image. Its partner gets 1 - λ."""
        return 1.0

    def choose(self, random: np.random.Generator, position: Position, side: int) -> tuple[float, ...]:
        """Make the random choices for one global batch. This runs on the CPU.

        Args:
            random: The step's generator, which is the same in every process.
            position: The current `epoch` and the total `epochs`. If you use `epochs`, set `follows_progress`.
            side: The images' side in pixels.

        Returns:
            λ, and then any other numbers that `mix` needs. Their count must not change between steps.
        """
        return (self.draw(random),)

    def mix(self, values: Tensor, partners: Tensor, choices: Tensor) -> Tensor:
        """Mix a micro-batch with its partners, on the device. The default is the weighted mean.

        Args:
            values: The activations at `place`. At the input they are normalised images × 3 × side × side.
            partners: The activations of each image's partner, in the same shape.
            choices: The numbers that `choose` returned, repeated in one row for each image.
        """
        return torch.lerp(partners, values, choices[:, 0].to(values.dtype).view(-1, *[1] * (values.ndim - 1)))

    def label_shares(self, lam: float, counts: np.ndarray, partner_counts: np.ndarray) -> np.ndarray:
        """Return the weight of each image's own label in the loss. The partner's label gets the rest.

        `counts` and `partner_counts` hold, for each image, the size of its class and of its partner's class.
        """
        return np.full(len(counts), lam)

    @property
    def keeps_prior(self) -> bool:
        """Whether the mixed labels keep the sampler's class frequencies. If not, the prior is estimated on `val`."""
        return not (self.balances or self.partner_sampler) and type(self).label_shares is Mixing.label_shares

    def check(self, config: Config) -> None:
        """Raise a UserError if this mixing cannot be applied to the model."""


@register("mixup")
class Mixup(Mixing):
    """Mixup (Zhang et al. 2018): a weighted mean of two images."""

    pairs_images = True
    alpha: PositiveFloat = 1.0

    def draw(self, random: np.random.Generator) -> float:
        return float(random.beta(self.alpha, self.alpha))


@register("manifold-mixup")
class ManifoldMixup(Mixup):
    """Manifold mixup (Verma et al. 2019): mixup inside the network."""

    at: Annotated[str, Field(pattern=r"^(features|logits|stage[1-9][0-9]?)$")] = "features"

    @property
    def place(self) -> str:
        return self.at

    def check(self, config: Config) -> None:
        if self.at.startswith("stage"):
            replaced = build_component(Structure, config.network, "network").replaced_stages
            stages = len(inspect_backbone(config).stage_names) - replaced
            if int(self.at.removeprefix("stage")) > stages:
                shared = f" before its {config.network['name']}" if replaced else ""
                raise UserError(f"mixing.at={self.at}, but {config.model} has {stages} stages{shared}.")


@register("remix")
class Remix(Mixup):
    """Remix (Chou et al. 2020): mixup in which the whole label can go to the image whose class is much rarer."""

    kappa: Annotated[float, Field(ge=1)] = 3.0
    tau: Proportion = 0.5

    def label_shares(self, lam: float, counts: np.ndarray, partner_counts: np.ndarray) -> np.ndarray:
        yields = (counts >= self.kappa * partner_counts) & (lam < self.tau)
        prevails = (self.kappa * counts <= partner_counts) & (1 - lam < self.tau)
        return np.select([yields, prevails], [0.0, 1.0], lam)


def random_box(lam: float, random: np.random.Generator, side: int) -> np.ndarray:
    """Draw CutMix's box of area 1 - λ, clipped to the image: top, left, bottom and right, as fractions of the side."""
    half, centre = int(side * math.sqrt(1 - lam)) // 2, random.integers(side, size=2)
    return np.clip([*centre - half, *centre + half], 0, side) / side


def pasted(values: Tensor, partners: Tensor, choices: Tensor) -> Tensor:
    """Paste a box of each partner into its image. Each row of `choices` holds λ and then the box."""
    side = values.shape[-1]
    centres = (torch.arange(side, device=values.device) + 0.5) / side
    rows, columns = ((choices[:, 1:3, None] < centres) & (centres < choices[:, 3:5, None])).unbind(1)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], partners, values)


@register("cutmix")
class CutMix(Mixup):
    """CutMix (Yun et al. 2019): a box from another image is pasted in, and the labels are weighted by area."""

    probability: Proportion = 1.0  # the probability that a batch is mixed

    def choose(self, random: np.random.Generator, position: Position, side: int) -> tuple[float, ...]:
        is_mixed = random.random() < self.probability and self.is_active(position)
        top, left, bottom, right = random_box(self.draw(random) if is_mixed else 1, random, side)
        return 1 - (bottom - top) * (right - left), top, left, bottom, right

    def is_active(self, position: Position) -> bool:
        return True

    def mix(self, values: Tensor, partners: Tensor, choices: Tensor) -> Tensor:
        return pasted(values, partners, choices)


@register("cmo")
class MinorityOversampling(CutMix):
    """CMO (Park et al. 2022): CutMix whose boxes come from a class-balanced batch."""

    follows_progress = True
    probability: Proportion = 0.5
    partners: Literal["class-balanced", "square-root", "reversed"] = "class-balanced"
    # Mixing is off for these fractions at the start and the end of the schedule. With 200 epochs, the defaults skip the
    # first four and the last three.
    skip_first: Proportion = 0.02
    skip_last: Proportion = 0.015

    @property
    def partner_sampler(self) -> Sampler:
        return build_component(Sampler, {"name": self.partners}, "mixing.partners")

    def is_active(self, position: Position) -> bool:
        return self.skip_first <= (position.epoch - 0.5) / position.epochs <= 1 - self.skip_last

    def check(self, config: Config) -> None:
        if self.skip_first + self.skip_last >= 1:
            raise UserError("mixing.skip_first and skip_last are shares of the schedule, and leave none of it to mix.")


@register("bbn")
class CumulativeLearning(Mixing):
    """BBN (Zhou et al. 2020): training shifts from a uniformly sampled branch to one that favours rare classes."""

    pairs_images = True
    balances = True
    follows_progress = True

    @property
    def place(self) -> str:
        return BRANCHES

    @property
    def partner_sampler(self) -> Sampler:
        return Reversed(name="reversed")

    def choose(self, random: np.random.Generator, position: Position, side: int) -> tuple[float, ...]:
        return (1 - ((position.epoch - 1) / BBN_HORIZONS.get(position.epochs, position.epochs)) ** 2,)

    def mix(self, values: Tensor, partners: Tensor, choices: Tensor) -> Tensor:
        # Double the weights, so that λ = 0.5 gives the unscaled concatenation that is used in evaluation.
        return torch.cat([2 * choices * values, 2 * (1 - choices) * partners], dim=1)

    def check(self, config: Config) -> None:
        if not isinstance(build_component(Structure, config.network, "network"), TwoBranches):
            raise UserError("the bbn mixing needs network=two-branches.")
