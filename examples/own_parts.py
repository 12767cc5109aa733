import torch.nn.functional as F

from longtail.trainer.objective.losses import Loss
from longtail.trainer.plan.samplers import Sampler


class RarityMargin(Loss):
    margin: float = 1.0  # fields are settings, checked like any other

    def per_sample(self, logits, labels, batch):
        rarity = 1 - batch.counts / batch.counts.max()
        logits = logits - self.margin * rarity * F.one_hot(labels, len(rarity))
        return F.cross_entropy(logits, labels, reduction="none")


class Power(Sampler):
    power: float = 0.3

    def weights(self, counts, progress):
        return counts**self.power
