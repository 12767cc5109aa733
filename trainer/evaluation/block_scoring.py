"""Scoring images whose answers need more than their own logits, because of their groups or a context."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.evaluation.pooling import Grouping, GroupMeans
from longtail.trainer.evaluation.predictions import GroupPredictions, Predictions, Scorer
from longtail.trainer.evaluation.selection import Selection

LOGITS_AT_A_TIME = 1 << 24
# A function that returns the context's logit offsets for some predictions, given the image rows behind each.
ContextOf = Callable[[Iterable[np.ndarray]], Tensor]


def score_in_blocks(
    scorer: Scorer,
    logits_of: Callable[[np.ndarray], Tensor | None],
    selection: Selection,
    grouping: Grouping | None,
    context_of: ContextOf | None = None,
) -> Predictions:
    """Return the predictions for the images, and for their groups if they have any. Collective: call on all ranks.

    A group's images may be spread over several ranks, so `logits_of(rows)` must return those images' logits on every
    rank. The images are sorted by group and processed in blocks, so that memory does not grow with images × classes.
    """

    def summaries(logits: Tensor, answers: Iterable[np.ndarray]) -> Tensor:
        return scorer.summarise(logits, context_of(answers) if context_of else None).cpu()

    members = grouping.members() if grouping else []
    order = np.concatenate(members) if grouping else np.arange(len(selection.rows))
    means, rows_of_groups = GroupMeans(map(len, members)), (selection.rows[own] for own in members)
    size, of_images, of_groups = max(1, LOGITS_AT_A_TIME // len(scorer.metadata.output_ids)), [], []
    for rows in np.split(selection.rows[order], range(size, len(order), size)):
        logits = logits_of(rows)
        assert logits is not None
        of_images.append(summaries(logits, rows[:, None]))
        if grouping and len(pooled := means.add(logits)):
            of_groups.append(summaries(pooled, islice(rows_of_groups, len(pooled))))
    predictions = scorer.predictions(torch.cat(of_images)[np.argsort(order)], selection)
    if grouping is None:
        return predictions
    scored = grouping.first_of_each_class(selection.labels)
    groups = replace(selection, rows=selection.rows[scored], labels=selection.labels[scored])
    by_group = GroupPredictions(grouping, scorer.predictions(torch.cat(of_groups)[grouping.numbers[scored]], groups))
    return replace(predictions, by_group=by_group)
