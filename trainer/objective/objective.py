"""A stage's task, mixing, loss and distillation as one fraction over the global batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.load.transfer import to_device
from longtail.trainer.model.heads import Output
from longtail.trainer.model.network import Blend
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.tasks import Task

# One row for each image: "labels"; with mixing "partners", "label_shares" and "image_shares"; "noise" on request.
Targets = dict[str, Tensor]
Model = Callable[[Tensor, Blend | None], Output]


@dataclass
class Objective:
    counts: Tensor
    loss: Loss
    mixing: Mixing
    task: Task
    distill: Distillation | None = None
    teacher: Model | None = None

    def __post_init__(self) -> None:
        self._host_counts = self.counts.cpu().numpy()

    def targets(self, classes: np.ndarray, random: np.random.Generator) -> Targets:
        """The targets of a whole global batch."""
        labels = self.task.labels(classes, random)
        columns = {"labels": labels}
        if self.mixing.pairs_images:
            partners, lam = labels[np.arange(len(labels)) ^ 1], self.mixing.draw(random)
            shares = self.mixing.label_shares(lam, self._host_counts[labels], self._host_counts[partners])
            columns["partners"], columns["label_shares"] = partners, shares.astype(np.float32)
            columns["image_shares"] = np.full(len(labels), lam, np.float32)
        if self.loss.needs_noise:
            columns["noise"] = random.random((len(labels), len(self.counts)), np.float32)
        return {name: to_device(column, self.counts.device) for name, column in columns.items()}

    def denominators(self, targets: Targets) -> Tensor:
        """One for each term, from the global batch's labels alone. A term that no image belongs to adds nothing."""

        def of(labels: Tensor) -> Tensor:
            own = self.loss.denominators(labels, self.counts)
            return torch.cat([own, self.distill.denominators(labels, self.counts, self.loss)]) if self.distill else own

        sums = _summed(of, targets)
        return torch.where(sums > 0, sums, 1)

    def numerators(self, output: Output, targets: Targets, teacher: Output | None = None) -> Tensor:
        batch = Batch(self.counts, output, targets.get("noise"))

        def of(labels: Tensor) -> Tensor:
            own = self.loss.numerators(labels, batch)
            if self.distill is None or teacher is None:
                return own
            return torch.cat(
                [self.distill.label_weight * own, self.distill.numerators(labels, batch, teacher, self.loss)]
            )

        return _summed(of, targets)

    def forward(self, model: Model, images: Tensor, targets: Targets) -> Tensor:
        """The numerators of a micro-batch."""
        images = self.task.images(images, targets["labels"])
        blend = Blend(self.mixing.place, targets["image_shares"]) if self.mixing.pairs_images else None
        with torch.no_grad():
            teacher = self.teacher(images, blend) if self.teacher else None
        return self.numerators(model(images, blend), targets, teacher)


def _summed(of: Callable[[Tensor], Tensor], targets: Targets) -> Tensor:
    values = of(targets["labels"])
    if "partners" in targets:
        values = torch.lerp(of(targets["partners"]), values, targets["label_shares"].to(values.dtype))
    return values.sum(1)
