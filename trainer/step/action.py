"""A stage that does not train."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from longtail.data_prep.errors import UserError
from longtail.trainer.config.parts import Part
from longtail.trainer.config.schema import Config
from longtail.trainer.model.network import Network

if TYPE_CHECKING:
    from longtail.trainer.config.stages import Stage
    from longtail.trainer.step.session import Session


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
