"""A stage that does not train."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from longtail.common.errors import UserError
from longtail.trainer.model.network import Network
from longtail.trainer.settings.parts import Part
from longtail.trainer.settings.schema import Config

if TYPE_CHECKING:
    from longtail.trainer.engine.session import Session
    from longtail.trainer.recipe.stages import Stage


class Action(Part):
    makes_images: ClassVar[bool] = False
    uses_features: ClassVar[bool] = False

    def run(self, session: "Session", stage: "Stage", network: Network) -> None:
        """Change the network, or write beside it. Every process calls this."""
        raise NotImplementedError

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The class distribution that the network assumes afterwards, up to a factor."""
        return before

    def check(self, config: Config, stage: "Stage") -> None:
        if stage.new_head:
            raise UserError(f"{self.name} works on the head of an earlier stage, so it cannot have a new one.")
