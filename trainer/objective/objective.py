"""Combines a stage's task, mixing, loss and distillation into the value that a step minimises.

Each loss term is a weighted mean: a sum of per-image numerators divided by a sum of per-image denominators. The
denominators depend only on the global batch's labels, so the gradient is the same however the batch is split over ranks
and micro-batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longtail.trainer.data.transfer import to_device
from longtail.trainer.model.heads import Classifier, Output
from longtail.trainer.model.network import Blend
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import ALL, Batch, Gather, Loss, Sum, alone
from longtail.trainer.objective.mixing import Mix, Mixing
from longtail.trainer.objective.tasks import Task
from longtail.trainer.objective.terms import LoggedTerms
from longtail.trainer.plan.plan import Position, Step
from longtail.trainer.plan.seeds import Purpose, uniform_rows

# The per-image inputs of the loss, each a tensor with one row per image of the global batch. "labels" and "rows"
# (indices in the training set) are always present. Mixing adds "partners", "partner_rows", "label_shares" and
# "choices". A loss may ask for "noise", which has rows for this rank's images only.
Targets = dict[str, Tensor]
Model = Callable[[Tensor, Blend | None], Output]
START = Position()


class LabelSets(NamedTuple):
    """Coarse labels, such as a genus, as sets of classes. Such an image's label is only a stand-in from its set."""

    levels: Tensor  # For each training image, this is 0, or the taxonomic rank that its label names.
    ancestors: Tensor  # For each level and class, this numbers the class's taxon.

    def candidates(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Return a mask of the classes that these images may have, as images × classes."""
        taxa = self.ancestors[self.levels[rows]]
        return taxa == taxa.gather(1, labels[:, None])


@dataclass
class Objective:
    counts: Tensor
    loss: Loss
    mixing: Mixing
    task: Task
    distill: Distillation | None = None
    teacher: Model | None = None
    state: nn.Module | None = None  # the module from `Loss.build`
    sum_over_processes: Sum = Tensor.detach
    image_size: int = 0
    label_sets: LabelSets | None = None
    # These three are passed on to the loss. See `Batch`.
    gather: Gather = alone
    own: slice = field(default_factory=lambda: ALL)
    head: Classifier | None = None

    def __post_init__(self) -> None:
        self.host_counts = self.counts.cpu().numpy()
        # If mixing partners are sampled separately, each training sample consists of two loaded images.
        self.branches = 2 if self.mixing.partner_sampler else 1
        self.logged = LoggedTerms()

    def targets(self, step: Step, local: slice = ALL) -> Targets:
        """Return the labels, mixing choices and other per-image inputs of the loss, for the whole global batch."""
        random = step.random(Purpose.TARGETS)
        columns = self._labels(step, random)
        if self.loss.needs_noise:
            columns["noise"] = uniform_rows(random, range(len(columns["labels"]))[local], len(self.counts))
        return {name: to_device(column, self.counts.device) for name, column in columns.items()}

    def trained_classes(self, step: Step) -> np.ndarray:
        """Return the class that each sample of the global batch counts towards, for the class statistics.

        If mixing partners are sampled separately, the fraction of samples that count towards the partner's class equals
        the partner's weight in the loss.
        """
        if step.branches == 1:
            return step.labels
        columns = self._labels(step, step.random(Purpose.TARGETS))
        shares = columns["label_shares"]
        return np.where((np.arange(len(shares)) + 0.5) / len(shares) < shares, columns["labels"], columns["partners"])

    def micro_batch(self, targets: Targets, local: slice, rows: slice) -> Targets:
        """Select a micro-batch's targets. `local` is this rank's slice of the global batch; `rows` slices `local`."""
        return {name: column[ALL if name == "noise" else local][rows] for name, column in targets.items()}

    def rows_of(self, images: slice) -> slice:
        """Convert a slice of samples to a slice of loaded images. A sample has two if its partner is loaded too."""
        return slice(self.branches * images.start, self.branches * images.stop)

    def denominators(self, targets: Targets) -> Tensor:
        """Return each loss term's total weight over the global batch. A total of 0 becomes 1, to allow dividing."""

        def of(labels: Tensor, is_partner: bool) -> Tensor:
            own = self.loss.denominators(labels, self.counts)
            return torch.cat([own, self.distill.denominators(labels, self.counts, self.loss)]) if self.distill else own

        sums = _summed(of, targets)
        return torch.where(sums > 0, sums, 1)

    def numerators(
        self, output: Output, targets: Targets, teacher: Output | None = None, position: Position = START
    ) -> Tensor:
        """Return each loss term summed over these images. `output` holds all augmented views, concatenated."""
        count = len(targets["labels"])
        views = tuple(output.rows(slice(start, start + count)) for start in range(0, len(output.logits), count))

        def of(labels: Tensor, is_partner: bool) -> Tensor:
            def log(name: str, values: Tensor) -> None:
                shares = targets["label_shares"] if "partners" in targets else torch.ones_like(labels)
                self.logged.add(name, values, 1 - shares if is_partner else shares)

            known = self.counts, views[0], targets.get("noise"), views, self.state, position, self.sum_over_processes
            rows = targets.get("partner_rows" if is_partner else "rows")
            batch = Batch(*known, gather=self.gather, own=self.own, rows=rows, head=self.head, log=log)
            if self.label_sets and rows is not None:
                batch = replace(batch, candidates=self.label_sets.candidates(rows, labels))
            if self.distill is None or teacher is None:
                return self.loss.numerators(labels, batch)
            seen = tuple(map(self.distill.for_labels, views))
            own = self.loss.numerators(labels, replace(batch, output=seen[0], views=seen))
            return torch.cat(
                [self.distill.label_weight * own, self.distill.numerators(labels, batch, teacher, self.loss)]
            )

        return _summed(of, targets)

    def outputs(
        self, model: Model, views: Sequence[Tensor], targets: Targets, with_teacher: bool = True
    ) -> tuple[Output, Output | None]:
        """Run the network and the teacher. Views share one forward pass, so batch norm sees all of them together."""
        views = [self.task.images(images, targets["labels"]) for images in views]
        views, mixes = self.loss.prepare_views(views, targets.get("noise")), self.mixing.view_mixes

        def blend(mix: Mix, copies: int = 1) -> Blend | None:
            if not self.mixing.pairs_images:
                return None
            return Blend(self.mixing.place, mix, targets["choices"].repeat(copies, 1), self.branches == 1)

        with torch.no_grad():
            teacher = self.teacher(views[0], blend(mixes[0])) if self.teacher and with_teacher else None
        if len(mixes) > 1:
            return Output.joined([model(view, blend(mix)) for view, mix in zip(views, mixes, strict=True)]), teacher
        return model(torch.cat(views) if len(views) > 1 else views[0], blend(mixes[0], len(views))), teacher

    def forward(self, model: Model, views: Sequence[Tensor], targets: Targets, position: Position = START) -> Tensor:
        """Run the forward pass on a micro-batch, and return each loss term summed over its images."""
        output, teacher = self.outputs(model, views, targets)
        return self.numerators(output, targets, teacher, position)

    def _labels(self, step: Step, random: np.random.Generator) -> dict[str, np.ndarray]:
        labels, rows = self.task.labels(step.labels[:: step.branches], random), step.rows[:: step.branches]
        if not self.mixing.pairs_images:
            return {"labels": labels, "rows": rows}
        of_partners = np.arange(len(step.rows))[:: step.branches] ^ 1  # this swaps rows 2i and 2i+1
        partners = (step.labels if step.branches == 2 else labels)[of_partners]
        choices, counts = self.mixing.choose(random, step.position, self.image_size), self.host_counts
        return {
            "labels": labels,
            "rows": rows,
            "partners": partners,
            "partner_rows": step.rows[of_partners],
            "label_shares": self.mixing.label_shares(choices[0], counts[labels], counts[partners]).astype(counts.dtype),
            "choices": np.tile(np.array(choices, counts.dtype), (len(labels), 1)),
        }


def _summed(of: Callable[[Tensor, bool], Tensor], targets: Targets) -> Tensor:
    """Sum `of(labels, is_partner)` over the images. With mixing, take a weighted mean over each image's two labels."""
    values = of(targets["labels"], False)
    if "partners" in targets:
        values = torch.lerp(of(targets["partners"], True), values, targets["label_shares"].to(values.dtype))
    return values.sum(1)
