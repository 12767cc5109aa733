"""A stage's task, mixing, loss and distillation as one fraction over the global batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from longtail.trainer.load.transfer import to_device
from longtail.trainer.model.heads import Output
from longtail.trainer.model.network import Blend
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import Batch, Loss, Sum
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.tasks import Task
from longtail.trainer.plan.plan import Position
from longtail.trainer.plan.seeds import uniform_rows

# One row for each image: "labels"; with mixing "partners", "label_shares" and "image_shares".
# "noise", which a loss may ask for, has this process's rows only.
Targets = dict[str, Tensor]
Model = Callable[[Tensor, Blend | None], Output]
ALL = slice(None)
START = Position()


@dataclass
class Objective:
    counts: Tensor
    loss: Loss
    mixing: Mixing
    task: Task
    distill: Distillation | None = None
    teacher: Model | None = None
    state: nn.Module | None = None  # what the loss built
    sum_over_processes: Sum = Tensor.detach

    def __post_init__(self) -> None:
        self._host_counts = self.counts.cpu().numpy()

    def targets(self, classes: np.ndarray, random: np.random.Generator, local: slice = ALL) -> Targets:
        """The targets of a whole global batch."""
        labels = self.task.labels(classes, random)
        columns = {"labels": labels}
        if self.mixing.pairs_images:
            partners, lam = labels[np.arange(len(labels)) ^ 1], self.mixing.draw(random)
            shares = self.mixing.label_shares(lam, self._host_counts[labels], self._host_counts[partners])
            columns["partners"], columns["label_shares"] = partners, shares.astype(np.float32)
            columns["image_shares"] = np.full(len(labels), lam, np.float32)
        if self.loss.needs_noise:
            columns["noise"] = uniform_rows(random, range(len(labels))[local], len(self.counts))
        return {name: to_device(column, self.counts.device) for name, column in columns.items()}

    def micro_batch(self, targets: Targets, local: slice, rows: slice) -> Targets:
        """The targets of `rows` of this process's slice."""
        return {name: column[ALL if name == "noise" else local][rows] for name, column in targets.items()}

    def denominators(self, targets: Targets) -> Tensor:
        """One for each term, from the global batch's labels alone. A term that no image belongs to adds nothing."""

        def of(labels: Tensor) -> Tensor:
            own = self.loss.denominators(labels, self.counts)
            return torch.cat([own, self.distill.denominators(labels, self.counts, self.loss)]) if self.distill else own

        sums = _summed(of, targets)
        return torch.where(sums > 0, sums, 1)

    def numerators(
        self, output: Output, targets: Targets, teacher: Output | None = None, position: Position = START
    ) -> Tensor:
        """`output` has the rows of one view after those of another."""
        count = len(targets["labels"])
        views = tuple(output.rows(slice(start, start + count)) for start in range(0, len(output.logits), count))
        batch = Batch(self.counts, views[0], targets.get("noise"), views, self.state, position, self.sum_over_processes)

        def of(labels: Tensor) -> Tensor:
            own = self.loss.numerators(labels, batch)
            if self.distill is None or teacher is None:
                return own
            return torch.cat(
                [self.distill.label_weight * own, self.distill.numerators(labels, batch, teacher, self.loss)]
            )

        return _summed(of, targets)

    def forward(self, model: Model, views: Sequence[Tensor], targets: Targets, position: Position = START) -> Tensor:
        """The numerators of a micro-batch. Its views pass through the network together, so batch norm sees all."""
        views = [self.task.images(images, targets["labels"]) for images in views]

        def blend(copies: int) -> Blend | None:
            return (
                Blend(self.mixing.place, targets["image_shares"].repeat(copies)) if self.mixing.pairs_images else None
            )

        with torch.no_grad():
            teacher = self.teacher(views[0], blend(1)) if self.teacher else None
        output = model(torch.cat(views) if len(views) > 1 else views[0], blend(len(views)))
        return self.numerators(output, targets, teacher, position)


def _summed(of: Callable[[Tensor], Tensor], targets: Targets) -> Tensor:
    values = of(targets["labels"])
    if "partners" in targets:
        values = torch.lerp(of(targets["partners"]), values, targets["label_shares"].to(values.dtype))
    return values.sum(1)
