"""Mixing each image with its neighbour in the batch: position i with i XOR 1, however the batch is sliced."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from longtail.common.errors import UserError
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.settings.base import Share
from longtail.trainer.settings.parts import Part, register
from longtail.trainer.settings.schema import Config


@register("none")
class Mixing(Part):
    """The base mixes nothing."""

    pairs_images: ClassVar[bool] = False

    @property
    def place(self) -> str:
        return "input"

    def draw(self, random: np.random.Generator) -> float:
        """λ, the weight of each image against its partner."""
        return 1.0

    def label_shares(self, lam: float, counts: np.ndarray, partner_counts: np.ndarray) -> np.ndarray:
        """The weight of each image's own label, given the sizes of its class and its partner's."""
        return np.full(len(counts), lam)

    def check(self, config: Config) -> None:
        """Raise a UserError if the model cannot be mixed so."""


@register("mixup")
class Mixup(Mixing):
    pairs_images = True
    alpha: PositiveFloat = 1.0

    def draw(self, random: np.random.Generator) -> float:
        return float(random.beta(self.alpha, self.alpha))


@register("manifold-mixup")
class ManifoldMixup(Mixup):
    at: Annotated[str, Field(pattern=r"^(features|logits|stage[1-9][0-9]?)$")] = "features"

    @property
    def place(self) -> str:
        return self.at

    def check(self, config: Config) -> None:
        if self.at.startswith("stage"):
            stages = len(inspect_backbone(config).stage_names)
            if int(self.at.removeprefix("stage")) > stages:
                raise UserError(f"mixing.at={self.at}, but {config.model} has {stages} stages.")


@register("remix")
class Remix(Mixup):
    kappa: Annotated[float, Field(ge=1)] = 3.0
    tau: Share = 0.5

    def label_shares(self, lam: float, counts: np.ndarray, partner_counts: np.ndarray) -> np.ndarray:
        yields = (counts >= self.kappa * partner_counts) & (lam < self.tau)
        prevails = (self.kappa * counts <= partner_counts) & (1 - lam < self.tau)
        return np.select([yields, prevails], [0.0, 1.0], lam)
