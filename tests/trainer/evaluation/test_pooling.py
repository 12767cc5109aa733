"""Pooling, against means that are taken by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from longtail.data_prep.dataset.migrations import BURST
from longtail.trainer.evaluation import block_scoring
from longtail.trainer.evaluation.pooling import Grouping, grouping_to_report
from longtail.trainer.evaluation.predictions import Scorer
from longtail.trainer.evaluation.selection import Selection
from tests.trainer.evaluation.synthetic import metadata_of

COUNTS = np.array([50, 20, 5, 1])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=30), st.integers(1, 9))
def test_a_group_gets_its_mean_calibrated_logits_and_the_prior_once(images, block):
    hashes, labels = np.array(images).T
    logits = np.random.default_rng(block).normal(0, 3, (len(labels), 4)).astype(np.float32)
    scorer = Scorer(metadata_of(COUNTS).model_copy(update={"temperature": 2.0}), torch.device("cpu"), "balanced")
    selection = Selection(np.arange(len(labels)), labels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_scoring, "LOGITS_AT_A_TIME", 4 * block)
        found = block_scoring.score_in_blocks(
            scorer, lambda rows: torch.from_numpy(logits[rows]), selection, Grouping.of("track", hashes)
        )

    def probabilities(own):
        return softmax(own / 2 - np.log(COUNTS), -1)

    np.testing.assert_allclose(found.confidence, probabilities(logits).max(1), atol=1e-5)
    pooled, alone = found.by_group.predictions, np.where(hashes, hashes, 10 + selection.rows)
    assert sorted(zip(alone[pooled.selection.rows], pooled.labels, strict=True)) == sorted(
        {*zip(alone, labels, strict=True)}
    )
    expected = np.array([probabilities(logits[alone == alone[row]].mean(0)) for row in pooled.selection.rows])
    np.testing.assert_allclose(pooled.confidence, expected.max(1), atol=1e-5)
    assert pooled.predicted.tolist() == expected.argmax(1).tolist()


def test_a_report_pools_by_the_finest_named_groups_that_hold_one_class():
    rows, labels = np.arange(8), np.repeat([0, 1], 4)
    groups = {"site": rows % 2 + 1, "photo": rows + 1, BURST: rows // 2 + 1}
    assert grouping_to_report(groups, rows, labels) is None
    groups |= {"patient": labels + 1, "lesion": np.array([1, 1, 2, 2, 3, 3, 3, 3])}
    assert grouping_to_report(groups, rows, labels).kind == "lesion"
