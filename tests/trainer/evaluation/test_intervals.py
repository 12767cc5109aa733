import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from longtail.trainer.evaluation.intervals import interval_over_seeds, paired_difference, wilson_interval


@given(st.integers(1, 500), st.floats(0, 1))
def test_an_interval_is_scipys_wilson(images, share):
    right = round(share * images)
    theirs = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert wilson_interval(100 * right / images, images) == pytest.approx(100 * np.array(theirs), abs=0.01)


def test_seeds_that_agree_leave_the_images_interval():
    own = wilson_interval(53.75, 80)
    assert interval_over_seeds([53.75] * 3, [own] * 3) == pytest.approx(own)


@pytest.mark.parametrize("seeds", [2, 3, 6, 15])
def test_on_endless_images_the_interval_is_students(seeds):
    scores = np.random.default_rng(seeds).normal(50, 1, seeds)
    theirs = stats.ttest_1samp(scores, 0).confidence_interval()
    assert interval_over_seeds(scores.tolist(), [[score, score] for score in scores]) == pytest.approx(theirs, abs=0.01)


def test_one_seeds_difference_is_the_paired_t_tests():
    random = np.random.default_rng(0)
    baseline = random.random((1, 2000)) < 0.6
    right = baseline ^ (random.random(2000) < 0.2)
    theirs = stats.ttest_rel(100.0 * right[0], 100.0 * baseline[0]).confidence_interval()
    assert paired_difference(right, baseline, np.full(2000, 1 / 2000), True)[1] == pytest.approx(theirs, abs=0.01)


def test_recipes_that_agree_on_few_images_may_still_differ():
    right = np.ones((3, 80), bool)
    assert paired_difference(right, right, np.full(80, 1 / 80), True) == (0, pytest.approx([-3.4, 3.4], abs=0.05))


@pytest.mark.parametrize(("images", "seed_sd", "same_seeds"), [(80, 0.0, True), (2000, 0.15, True), (500, 0.15, False)])
def test_a_difference_holds_the_truth_about_95_times_in_100(images, seed_sd, same_seeds):
    """An image is right if a run's skill exceeds its difficulty. Both recipes are equally skilled on average."""
    random, weights, held = np.random.default_rng(0), np.full(images, 1 / images), []
    for _ in range(300):
        difficulty = random.normal(size=images) + 0.5 * random.normal(size=(2, 1, images))
        right, baseline = random.normal(0, seed_sd, (2, 3, 1)) > difficulty + random.normal(0, 0.2, (2, 3, images))
        low, high = paired_difference(right, baseline, weights, same_seeds)[1]
        held.append(low <= 0 <= high)
    assert 0.9 <= np.mean(held) <= 0.99
