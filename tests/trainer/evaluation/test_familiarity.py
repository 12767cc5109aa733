import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from longtail.trainer.evaluation.familiarity import IMAGES_PER_CLASS, fit_familiarity, sampled_rows


def test_the_threshold_is_that_of_a_plain_leave_one_out_loop():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(5), [120, 90, 3, 2, 1])
    features = normalize(random.normal(size=(5, 16))[labels] + random.normal(size=(len(labels), 16)))
    nearest = []
    for row in range(len(labels) - 1):
        others = np.arange(len(labels)) != row
        means = [features[others & (labels == label)].mean(0) for label in range(5)]
        nearest.append(cosine_similarity(features[[row]], means).max())
    lengths = random.uniform(1, 9, (len(labels), 1))
    fitted = fit_familiarity(
        torch.from_numpy(features * lengths).float().flip(0), np.arange(len(labels))[::-1].copy(), labels
    )
    assert float(fitted.threshold) == pytest.approx(sorted(nearest)[2], abs=1e-5)


def test_new_images_of_classes_of_two_are_familiar_and_others_are_not():
    random, labels = np.random.default_rng(1), np.repeat(np.arange(200), 2)
    centres = random.normal(size=(200, 256))[labels]
    train, new, foreign = (
        torch.from_numpy(share * centres + random.normal(size=centres.shape)).float() for share in (1, 1, 0)
    )
    unfamiliar = fit_familiarity(train, np.arange(len(labels)), labels)
    assert unfamiliar(new).float().mean() < 0.02
    assert unfamiliar(foreign).all()
    assert fit_familiarity(train, np.arange(3), np.arange(3)) is None


def test_the_sample_does_not_depend_on_the_order_of_the_images():
    random = np.random.default_rng(2)
    labels, contents, order = np.repeat([0, 1], [100, 3]), random.integers(1, 2**63, 103), random.permutation(103)
    rows = sampled_rows(labels, contents)
    assert np.bincount(labels[rows]).tolist() == [IMAGES_PER_CLASS, 3]
    assert set(order[sampled_rows(labels[order], contents[order])]) == set(rows)
