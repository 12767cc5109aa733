import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.trainer.config.settings.components import registered
from longtail.trainer.plan.samplers import Pool, Sampler
from tests.trainer.config.test_config import load

class_counts = st.lists(st.integers(1, 30), min_size=2, max_size=6).map(np.array)


def pool_of(counts):
    return Pool(np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts)), counts)


@pytest.mark.parametrize("name", registered(Sampler))
def test_drawn_frequencies_match_the_samplers(name):
    pool, sampler = pool_of(np.array([1000, 100, 2])), registered(Sampler)[name]()
    drawn = np.concatenate([pool.labels[sampler.draw(pool, 0.4, np.random.default_rng(seed))] for seed in range(60)])
    expected = sampler.probabilities(pool.counts, 0.4) * len(drawn)
    assert (np.abs(np.bincount(drawn) - expected) <= 4 * np.sqrt(expected)).all()


@given(class_counts, st.integers(0, 99))
def test_samplers_without_replacement(counts, seed):
    pool = pool_of(counts)

    def uses(name):
        return np.bincount(
            registered(Sampler)[name]().draw(pool, 1, np.random.default_rng(seed)), minlength=counts.sum()
        )

    assert (uses("instance") == 1).all()
    assert sorted(registered(Sampler)["bbn-sampling"]().draw(pool, 1, np.random.default_rng(seed))[::2]) == list(
        range(counts.sum())
    )
    for name, per_class in (("over-sampling", counts.max()), ("under-sampling", counts.min())):
        for rows in pool.by_class():
            assert uses(name)[rows].sum() == per_class
            assert np.ptp(uses(name)[rows]) <= 1


def test_generated_images_join_their_class_but_do_not_change_its_chance():
    pool = Pool(np.array([0] * 900 + [1] * 100 + [1] * 300), np.array([900, 100]))
    rows = registered(Sampler)["square-root"]().draw(pool, 1, np.random.default_rng(0))
    assert len(rows) == 1000
    assert np.mean(rows >= 900) == pytest.approx(0.25, abs=0.05)
    assert np.mean(rows >= 1000) == pytest.approx(0.25 * 0.75, abs=0.05)


def steps_of(name, stage, done=0, seed=0):
    recipe = load(name, "epochs=5", f"seed={seed}", "batch_size=2048", classes=10)
    plan = recipe.stages[stage].plan(pool_of(recipe.counts), recipe.config)
    return [(step.rows.tolist(), step.lr, step.address, step.number) for step in plan.steps(done)]


def test_epochs_count_along_the_lineage_and_any_step_can_be_reached():
    whole = steps_of("ce", 0)
    assert steps_of("drw", 0) + steps_of("drw", 1) == whole
    assert steps_of("ce", 0, done=9) == whole[9:]
    assert steps_of("ce", 0, seed=1)[0][0] != whole[0][0] != whole[6][0]
