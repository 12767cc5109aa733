"""What mixing, a second branch and SSD's two losses do to a batch, as the network and the labels see it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from longtail.trainer.model.heads import HardAndSoftClassifier, Output
from longtail.trainer.objective.mixing import CutMix, MinorityOversampling, Mixing
from longtail.trainer.objective.objective import Objective
from longtail.trainer.objective.softmax_losses import CrossEntropy
from longtail.trainer.objective.tasks import Task
from longtail.trainer.plan.plan import Position, Step
from longtail.trainer.plan.samplers import Pool
from tests.trainer.config.test_config import load

COUNTS = np.array([1000, 100, 4])


def step_of(labels, number=0, branches=1):
    return Step(np.arange(len(labels)), np.array(labels), 0.0, (0, 0, 0), number, Position(100, 200), branches)


def answer(logits, features=None):
    return Output(logits, logits if features is None else features, logits[None])


@given(st.sampled_from([CutMix(), MinorityOversampling(probability=1)]), st.integers(4, 40), st.integers(0, 999))
def test_a_pasted_label_weighs_as_much_as_its_pixels(mixing, side, number):
    objective, seen = Objective(torch.ones(4), CrossEntropy(), mixing, Task(), image_size=side), []
    step = step_of([0, 1, 2, 3], number, objective.branches)
    images, targets = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, side, side), objective.targets(step)

    def network(images, blend):
        seen.extend(blend(images))
        return answer(torch.zeros(len(seen), 4))

    objective.forward(network, [images], targets)
    assert len(seen) == 4 // objective.branches
    for image, label, partner, share in zip(
        seen, *map(targets.get, ("labels", "partners", "label_shares")), strict=True
    ):
        pasted = image[0] == partner
        assert partner == label ^ 1
        assert ((image == label) | pasted).all()
        assert pasted.float().mean().item() == pytest.approx(1 - share.item(), abs=1e-6)
        assert (pasted == pasted.any(0) & pasted.any(1, keepdim=True)).all()  # one box


def test_cmo_pastes_on_half_the_steps_but_not_in_the_first_four_or_last_three_epochs():
    random = np.random.default_rng(0)
    for preset in ("cifar", "imagenet-lt", "inat2018"):
        (stage,) = load("cmo", preset=preset).stages
        epochs = range(1, stage.epochs + 1)
        assert [epoch for epoch in epochs if stage.mixing.is_active(Position(epoch, stage.epochs))] == [*epochs[4:-3]]
    assert all(stage.mixing.choose(random, Position(1, 200), 224)[0] == 1 for _ in range(20))
    areas = np.array([1 - stage.mixing.choose(random, Position(9, 200), 224)[0] for _ in range(2000)])
    assert (areas > 0).mean() == pytest.approx(0.5, abs=0.04)
    # A side w = √U keeps w - w²/4 after clipping, on average.
    assert areas[areas > 0].mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.025)


@pytest.mark.parametrize(("name", "weights"), [("cmo", np.ones(3)), ("bbn", 1 / COUNTS)])
def test_a_second_branch_joins_each_image_of_one_instance_pass(name, weights):
    recipe = load(name, "batch_size=92")
    pool = Pool(np.repeat(np.arange(3), COUNTS), COUNTS)
    steps = list(recipe.stages[0].plan(pool, recipe.config).epoch(0))
    assert {(step.branches, len(step.rows)) for step in steps} == {(2, 184)}
    images, partners = np.concatenate([step.rows for step in steps]).reshape(-1, 2).T
    assert sorted(images) == list(range(COUNTS.sum()))
    assert np.bincount(pool.labels[partners], minlength=3) / 1104 == pytest.approx(weights / weights.sum(), abs=0.04)


def test_partners_count_among_the_trained_classes_by_their_weight():
    (stage,) = load("bbn").stages
    step = step_of([0, 2] * 100, branches=2)  # in epoch 100 of 200, so α = 0.755
    objective = Objective(torch.ones(3), stage.loss, stage.mixing, Task())
    assert np.bincount(objective.trained_classes(step)).tolist() == [75, 0, 25]


def test_ssd_turns_the_second_view_and_asks_by_how_much():
    loss, counts, seen = load("ssd").stages[0].loss, torch.ones(2), []
    objective = Objective(counts, loss, Mixing(), Task(), state=lambda corners: 50 * corners)
    images, targets = torch.zeros(40, 3, 2, 2), objective.targets(step_of([0] * 40))
    images[:, :, 0, 0] = 1

    def network(images, blend):  # its features show where the top left corner went, anticlockwise
        seen.extend(images[:, 0].flatten(1)[:, [0, 2, 3, 1]].chunk(2))
        return answer(torch.zeros(80, 2), torch.cat(seen))

    total = objective.forward(network, [images, images], targets) / objective.denominators(targets)
    assert set(seen[0].argmax(1).tolist()) == {0}
    assert set(seen[1].argmax(1).tolist()) == {0, 1, 2, 3}
    assert total.item() == pytest.approx(np.log(2))  # the classes' part alone
    objective.state = torch.zeros_like
    seen.clear()
    assert objective.forward(network, [images, images], targets).item() == pytest.approx(40 * np.log(2 * 4))


def test_ssd_gives_the_labels_to_the_hard_head_and_the_teacher_to_the_one_that_predicts():
    stage, head = load("ssd").stages[-1], HardAndSoftClassifier(5, 3)
    features, taught, labels = torch.randn(4, 5), torch.randn(4, 3), torch.tensor([0, 2, 1, 0])
    objective, targets = Objective(torch.ones(3), stage.loss, Mixing(), Task(), stage.distill), {"labels": labels}
    output = head(features, None)
    total = (objective.numerators(output, targets, answer(taught)) / objective.denominators(targets)).sum()
    soft = F.kl_div((head.soft(features) / 2).log_softmax(1), (taught / 2).softmax(1), reduction="batchmean")
    torch.testing.assert_close(total, F.cross_entropy(head.hard(features), labels) + 4 * soft)
    torch.testing.assert_close(output.logits, head.soft(features))
