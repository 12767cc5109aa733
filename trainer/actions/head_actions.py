"""Setting a head without training it."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from longtail.common.errors import UserError
from longtail.trainer.actions.action import Action
from longtail.trainer.actions.cam import CamGeneration
from longtail.trainer.model.network import Network
from longtail.trainer.settings.schema import Config

if TYPE_CHECKING:
    from longtail.trainer.engine.session import Session
    from longtail.trainer.recipe.stages import Stage


class LinearHeadAction(Action):
    tau: float = 1.0

    def check(self, config: Config, stage: "Stage") -> None:
        super().check(config, stage)
        if stage.head.name != "linear":
            raise UserError(f"{self.name} needs a linear head, not {stage.head.name}.")


class TauNorm(LinearHeadAction):
    keep_bias: bool = True

    @torch.no_grad()
    def run(self, session: "Session", stage: "Stage", network: Network) -> None:
        weight, bias = network.head.folded()
        weight /= weight.norm(dim=1, keepdim=True) ** self.tau
        bias *= self.keep_bias

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before ** (1 - min(1, self.tau))


class AdjustLogits(LinearHeadAction):
    @torch.no_grad()
    def run(self, session: "Session", stage: "Stage", network: Network) -> None:
        _, bias = network.head.folded()
        bias -= self.tau * torch.from_numpy(np.log(session.counts / session.counts.sum())).to(bias)

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before * counts.astype(float) ** -self.tau


class ClassMeans(Action):
    """Points each row of a cosine head at its class's mean feature: a sound classifier before any step."""

    uses_features = True

    @torch.no_grad()
    def run(self, session: "Session", stage: "Stage", network: Network) -> None:
        features = F.normalize(session.features(network, "train").cpu())
        weight = network.head.get_parameter("weight")
        sums = torch.zeros(weight.shape).index_add_(0, torch.from_numpy(session.pool().labels), features)
        weight.copy_(F.normalize(sums))

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.ones(len(counts))

    def check(self, config: Config, stage: "Stage") -> None:
        if stage.head.name != "cosine":
            raise UserError(f"{self.name} needs head=cosine, not {stage.head.name}.")


ACTIONS: dict[str, type[Action]] = {
    "tau-norm": TauNorm,
    "adjust-logits": AdjustLogits,
    "class-means": ClassMeans,
    "cam": CamGeneration,
}
