"""The closed-form probe, against scikit-learn and against fitting again."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as TheirRidge

from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.evaluation.ridge import VARIANCE_FLOOR, Moments, Ridge
from longtail.trainer.posthoc.ridge_head import _leave_out_groups, _score_candidate

WIDTHS = [3, 9]


def problem(seed, counts=(14, 6, 3, 2), noise=1.0):
    random, counts = np.random.default_rng(seed), np.array(counts)
    labels = random.permutation(np.repeat(np.arange(len(counts)), counts))
    features = random.normal(size=(len(counts), 12))[labels] + noise * random.normal(size=(len(labels), 12))
    features = 5 + features * random.uniform(0.1, 3, 12)
    table = FeatureTable.holding(torch.from_numpy(features), ProcessGroup())
    return features, labels, Ridge(Moments(table, labels, counts), WIDTHS)


def standardised(features, labels):
    """The features, of mean variance 1, and each image's weight."""
    weights = 1 / np.bincount(labels)[labels] / (labels.max() + 1)
    centred = features - weights @ features
    layers = np.split(weights @ centred**2, np.cumsum(WIDTHS)[:-1])
    centred /= np.sqrt(np.concatenate([(each + VARIANCE_FLOOR * each.mean()) * len(each) for each in layers]))
    return centred / np.sqrt((weights @ centred**2).mean()), weights


@given(st.integers(0, 99), st.sampled_from([0.03, 1, 30]))
def test_the_head_is_scikit_learns(seed, penalty):
    features, labels, ridge = problem(seed)
    inputs, weights = standardised(features, labels)
    theirs = TheirRidge(alpha=penalty).fit(inputs, np.eye(4)[labels], sample_weight=weights)
    weight, bias = ridge.head(penalty)
    np.testing.assert_allclose(features @ weight.T.numpy() + bias.numpy() + 1 / 4, theirs.predict(inputs), atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_scores_without_a_unit_are_those_of_a_ridge_that_never_saw_it(size):
    features, labels, ridge = problem(size)
    inputs, weights = standardised(features, labels)
    units = np.random.default_rng(0).permutation(25) // size
    expected = np.zeros((25, 4))
    for unit in set(units):
        others = units != unit
        theirs = TheirRidge(alpha=0.3)
        theirs.fit(inputs[others], np.eye(4)[labels[others]] - 1 / 4, sample_weight=weights[others])
        expected[~others] = theirs.predict(inputs[~others])
    (scores,) = ridge.left_out_scores(torch.from_numpy(features), labels, units, [0.3])
    np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_a_ridge_on_the_last_layer_ignores_the_others():
    features, labels, ridge = problem(0)
    alone = Moments(
        FeatureTable.holding(torch.from_numpy(features[:, 3:]), ProcessGroup()), labels, np.bincount(labels)
    )
    (weight, bias), (expected, expected_bias) = Ridge(ridge.moments, [9]).head(1), Ridge(alone, [9]).head(1)
    torch.testing.assert_close((weight[:, 3:], bias), (expected, expected_bias))
    assert not weight[:, :3].any()


@pytest.mark.parametrize("noise", [1.5, 3])
def test_the_scaled_scores_are_about_as_sure_as_they_are_right(noise):
    features, labels, ridge = problem(0, (600, 300, 200, 100), noise)
    counts = np.bincount(labels)
    (scores,) = ridge.left_out_scores(torch.from_numpy(features), labels, np.arange(len(labels)), [1])
    chosen = _score_candidate(0, 1, scores, labels, counts)
    confidence, predicted = (
        (chosen.scale * scores - torch.tensor(chosen.fitted_prior.prior(counts)).log()).softmax(1).max(1)
    )
    errors = confidence.numpy() - (predicted.numpy() == labels)
    assert np.average(errors, weights=1 / counts[labels]) == pytest.approx(0, abs=0.04)


def test_a_unit_keeps_to_one_class_and_never_takes_most_of_it():
    labels, ties = np.array([0, 0, 0, 0, 1, 1, 1, 1]), np.array([7, 7, 1, 2, 7, 7, 7, 3])
    units = _leave_out_groups(ties, labels, np.bincount(labels))
    assert units[0] == units[1]
    assert len(set(units)) == 7
