"""Turning logits into calibrated predictions. `eval`, `predict` and every export share this code."""

from itertools import accumulate
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.trainer.evaluation.checklist import Checklist, listed_classes
from longtail.trainer.evaluation.class_tables import read_taxonomy
from longtail.trainer.evaluation.priors import NO_SHARE, PRIORS, Prior, distribution
from longtail.trainer.model.metadata import ModelMetadata

NEVER = -1e4  # The logit of a class that must never be predicted. It is finite in half precision.
SAME_WITHIN = 0.05  # Two priors count as the same if no log probability differs by more than this.


class Answer(NamedTuple):
    label: str
    rank: str


NO_ANSWER = Answer("", "none")


class Readout(nn.Module):
    """Applies, in this order, the temperature, the class prior, the context, the checklist and the taxonomy.

    Attributes:
        metadata: The model's metadata, updated as if the temperature and the prior were built into its weights.
        prior_name: One of `balanced`, `train`, `other` and `unknown`, or the name of the user's prior.
        possible_classes: The number of classes whose prior is above zero.
    """

    shift: Tensor
    is_unlisted: Tensor | None
    members: Tensor  # `members[rank, output]` is the index of that output's ancestor at that taxonomic rank.

    def __init__(self, metadata: ModelMetadata, prior: Prior | None = None) -> None:
        super().__init__()
        self.prior_name, self.temperature = str(prior or _name_of_own_prior(metadata)), metadata.temperature
        built_in: dict[str, object] = {"temperature": 1.0}
        outputs = metadata.output_ids
        shift = _log_ratio(metadata, prior) if prior else np.zeros(len(outputs))
        if prior:
            built_in |= {"prior": distribution(metadata, prior).tolist(), "prior_fit": None}
        self.metadata = metadata.model_copy(update=built_in)
        self.register_buffer("shift", torch.from_numpy(shift).float())
        is_listed = np.array(metadata.checklist or metadata.train_counts, bool)
        self.register_buffer("is_unlisted", torch.from_numpy(~is_listed[outputs]) if metadata.checklist else None)
        has_share = np.array(self.metadata.prior or metadata.train_counts) > 2 * NO_SHARE
        self.possible_classes = int((has_share & is_listed).sum())
        if not self.possible_classes:
            raise UserError("The prior gives no share to any class on the checklist, so no answer is left.")
        members = [torch.tensor(rank.parents)[outputs] for rank in metadata.coarser_ranks]
        self.register_buffer("members", torch.stack(members) if members else None)
        self._sizes = [len(outputs), *(len(rank.names) for rank in metadata.coarser_ranks)]

    def forward(self, logits: Tensor, context: Tensor | None = None) -> Tensor:
        """Return calibrated logits. `context` holds the offsets for each image's or group's place, date and site."""
        logits = logits / self.temperature + self.shift
        if context is not None:
            logits = logits + context.to(logits.device)
        return logits if self.is_unlisted is None else logits.masked_fill(self.is_unlisted, NEVER)

    def after(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Fold the temperature, the prior and the checklist into a linear layer. Return its new weight and bias."""
        return weight / self.temperature, self(bias)

    def best_by_rank(self, probabilities: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return (top probability, its index) per image, for the classes and then for each coarser taxonomic rank."""
        sums = [probabilities]
        for at, size in enumerate(self._sizes[1:]):
            empty = probabilities.new_zeros(probabilities.shape[0], size)
            sums.append(empty.scatter_add(1, self.members[at].expand_as(probabilities), probabilities))
        return [(values.amax(1).clamp(max=1), values.argmax(1)) for values in sums]

    def answer(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's prediction and its probability, at the most specific rank that reaches `confidence`.

        A prediction is an index into `answers()`: for example a species, or a genus if no species is likely enough. If
        no rank reaches the confidence, it is `NO_ANSWER`, with the probability of the likeliest class.
        """
        best, starts = self.best_by_rank(probabilities), [0, *accumulate(self._sizes)]
        probability, answer = best[0][0], torch.full_like(best[0][1], starts.pop())
        for (summed, position), start in zip(reversed(best), reversed(starts), strict=True):
            passes = summed >= (self.metadata.confidence or 0)
            probability, answer = summed.where(passes, probability), (start + position).where(passes, answer)
        return answer, probability

    def answers(self) -> list[Answer]:
        """Return every possible answer: the classes, then each coarser rank's taxa, and finally `NO_ANSWER`."""
        metadata = self.metadata
        names = [metadata.output_classes, *(rank.names for rank in metadata.coarser_ranks)]
        by_rank = zip(metadata.rank_titles, names, strict=True)
        return [*(Answer(name, title) for title, own in by_rank for name in own), NO_ANSWER]


def answering(
    metadata: ModelMetadata,
    taxonomy: AnyPath | None,
    confidence: float | None,
    only: Checklist | None = None,
    needs_confidence: bool = True,
) -> ModelMetadata:
    """Return a copy of the metadata with the user's `--taxonomy` and `--confidence` applied, if they were given.

    If the model already has a checklist, `only` can remove classes from it, but cannot add any.
    """
    if confidence is not None:
        if not isinstance(confidence, Real) or not 0 < confidence < 1:
            raise UserError(f"--confidence is a probability between 0 and 1, such as 0.8, not {confidence!r}.")
        metadata = metadata.model_copy(update={"confidence": float(confidence)})
    if taxonomy is not None:
        if needs_confidence and metadata.confidence is None and only is None:
            raise UserError("--taxonomy needs --confidence, the probability that an answer must reach, such as 0.8.")
        ranks = read_taxonomy(local_path(taxonomy, "--taxonomy"), metadata.classes, metadata.train_counts)
        metadata = metadata.model_copy(update={"taxonomy": ranks})
    return metadata if only is None else metadata.model_copy(update={"checklist": listed_classes(only, metadata)})


def _log_ratio(metadata: ModelMetadata, prior: Prior) -> np.ndarray:
    own, wanted = (np.array(shares)[metadata.output_ids] for shares in (metadata.prior, distribution(metadata, prior)))
    return np.log(np.divide(wanted, own, out=np.ones(len(own)), where=own > 0))


def _name_of_own_prior(metadata: ModelMetadata) -> str:
    if metadata.prior is None:
        return "unknown"
    named = () if metadata.prior_fit else PRIORS
    return next((prior for prior in named if np.abs(_log_ratio(metadata, prior)).max() < SAME_WITHIN), "other")
