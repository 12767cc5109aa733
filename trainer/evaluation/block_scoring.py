"""Scoring images whose answers need more than their own logits, because they are pooled over groups."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.evaluation.pooling import Grouping, GroupMeans
from longtail.trainer.evaluation.predictions import GroupPredictions, Predictions, Scorer
from longtail.trainer.evaluation.selection import Selection

LOGITS_AT_A_TIME = 1 << 24


def score_in_blocks(
    scorer: Scorer, logits_of: Callable[[np.ndarray], Tensor | None], selection: Selection, grouping: Grouping
) -> Predictions:
    """Return the predictions for the images and for their groups. Collective: call on all ranks.

    A group's images may be on several ranks, so `logits_of` gathers the logits of some rows on all of them. The images
    are taken in the order of their groups and a block at a time, so that memory does not grow with images × classes.
    """
    order, means = np.argsort(grouping.numbers, kind="stable"), GroupMeans(np.bincount(grouping.numbers).tolist())
    size = max(1, LOGITS_AT_A_TIME // len(scorer.metadata.output_ids))
    of_images, of_groups = [], []
    for block in np.split(order, range(size, len(order), size)):
        logits = logits_of(selection.rows[block])
        assert logits is not None
        of_images.append(scorer.summarise(logits).cpu())
        of_groups.append(scorer.summarise(means.add(logits)).cpu())
    scored = grouping.first_of_each_class(selection.labels)
    groups = replace(selection, rows=selection.rows[scored], labels=selection.labels[scored])
    by_group = GroupPredictions(grouping, scorer.predictions(torch.cat(of_groups)[grouping.numbers[scored]], groups))
    return replace(scorer.predictions(torch.cat(of_images)[np.argsort(order)], selection), by_group=by_group)
