"""Training as anyone would write it in PyTorch, matched step for step.

The loops take only the random draws from longtail: the first weights, each step's rows, λ and the rotations.
"""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, kl_divergence

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.engine.setup import NetworkBuilder
from longtail.trainer.engine.step import Updater
from longtail.trainer.plan.seeds import Purpose
from tests.helpers import metrics, train
from tests.samples import COUNTS

pytestmark = pytest.mark.usefixtures("no_reports", "float64")

LR, DECAY, EPOCHS, STEPS = 0.05, 0.01, 2, 4
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
SETTINGS = (
    *(f"epochs={EPOCHS}", "batch_size=16", f"lr={LR}", "pretrained=false", f"optimizer.weight_decay={DECAY}"),
    "schedule={decay: cosine, milestones: [], warmup: 0}",
    "augment={crop: pad, padding: 0, mirror: false, jitter: 0}",
    f"preprocessing={{fit: crop, crop_fraction: 1, mean: {list(MEAN)}, std: {list(STD)}}}",
)
LOG_PRIOR = torch.tensor(list(COUNTS.values()), dtype=torch.float64).div(sum(COUNTS.values())).log()


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Plain(nn.Module):
    """The same layers with an ordinary forward pass."""

    def __init__(self, network):
        super().__init__()
        self.net, self.head = network.backbone.net, network.head

    def features(self, images):
        return self.net.forward_features(images).mean((2, 3))

    def forward(self, images):
        return F.linear(self.features(images), self.head.weight, self.head.bias)


class Recorded:
    """A run of longtail, with each stage's first weights, steps and losses."""

    def __init__(self, monkeypatch, data, out):
        self.data, self.out, self.first, self.steps = data, out, {}, []
        self.views, self.loss_state = [], None  # each step's; as the loss built it
        split = ShardSet(data).split("train")
        pixels = np.stack([split.pixels(row) for row in range(len(split))])
        self.images, self.labels = normalised(pixels), torch.from_numpy(split.labels)
        start, update = NetworkBuilder.starting_network, Updater.update

        def starting(builder, stage):
            network = start(builder, stage)
            weights = {name: value.clone() for name, value in network.state_dict().items()}
            self.first[stage.name] = Checkpoint(network.architecture, weights, {}, None, None)
            return network

        def updating(updater, step, views):
            self.views.append([normalised(view.permute(0, 2, 3, 1).numpy()) for view in views])
            self.loss_state = self.loss_state or copy.deepcopy(updater.objective.state)
            loss = update(updater, step, views)
            self.steps.append((list(self.first)[-1], step, loss.item()))
            return loss

        monkeypatch.setattr(NetworkBuilder, "starting_network", starting)
        monkeypatch.setattr(Updater, "update", updating)

    def train(self, recipe, *overrides):
        train(recipe, self.data, self.out, *SETTINGS, *overrides)

    def start(self, stage):
        return Plain(self.first[stage].network()).train()

    def end(self, stage):
        return Plain(Checkpoint.load(next((self.out / "checkpoints").glob(f"*-{stage}.end.*"))).network())

    def follow(self, stage, model, optimizer, loss_of, before_step=lambda: None, after_step=lambda: None):
        """Train `model` on the stage's batches, expecting its loss at every step."""
        steps = [(step, loss) for name, step, loss in self.steps if name == stage]
        assert len(steps) == EPOCHS * STEPS
        # Ours is read at the middle of each step, so torch's advances by half steps.
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(steps))
        optimizer.step()  # without gradients it changes nothing, and the scheduler expects it
        for step, ours in steps:
            schedule.step()
            loss = loss_of(self.images[step.rows], self.labels[step.rows], step.random(Purpose.TARGETS))
            assert ours == pytest.approx(loss.item(), rel=1e-6)
            optimizer.zero_grad()
            loss.backward()
            before_step()
            optimizer.step()
            after_step()
            schedule.step()

    def assert_ends_as(self, stage, model):
        ours, theirs = (
            {k: v for k, v in one.state_dict().items() if v.is_floating_point()} for one in (self.end(stage), model)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.fixture
def run(monkeypatch, tiny_set, tmp_path):
    return Recorded(monkeypatch, tiny_set, tmp_path)


def normalised(pixels):
    return ((torch.from_numpy(pixels).double() / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def sgd(parameters):
    return torch.optim.SGD(parameters, LR, momentum=0.9, nesterov=True, weight_decay=DECAY)


def test_plain_training_and_then_adjusting_the_logits(run):
    run.train("ce", "stages=[{name: train}, {name: adjust, action: adjust-logits}]")
    model = run.start("train")
    run.follow(
        "train", model, sgd(model.parameters()), lambda images, labels, _: F.cross_entropy(model(images), labels)
    )
    run.assert_ends_as("train", model)
    model.head.bias.data -= LOG_PRIOR
    run.assert_ends_as("adjust", model)


def test_mixup(run):
    run.train("ce", "stages.train.mixing=mixup")
    model = run.start("train")

    def mixed(images, labels, random):
        lam, partner = random.beta(1, 1), torch.arange(len(labels)) ^ 1
        logits = model(lam * images + (1 - lam) * images[partner])
        return lam * F.cross_entropy(logits, labels) + (1 - lam) * F.cross_entropy(logits, labels[partner])

    run.follow("train", model, sgd(model.parameters()), mixed)
    run.assert_ends_as("train", model)


def test_distillation(run):
    distill = "{name: kd, teacher: teacher, temperature: 3, alpha: 0.7}"
    run.train("ce", f"stages=[{{name: teacher}}, {{name: student, start: scratch, distill: {distill}}}]")
    teacher, student = run.end("teacher").eval(), run.start("student")

    def distilled(images, labels, _):
        logits, target = student(images), (teacher(images).detach() / 3).softmax(1)
        divergence = F.kl_div((logits / 3).log_softmax(1), target, reduction="batchmean")
        return 0.3 * F.cross_entropy(logits, labels) + 0.7 * 9 * divergence

    run.follow("student", student, sgd(student.parameters()), distilled)
    run.assert_ends_as("student", student)


def test_rotation(run):
    run.train("ce", "stages=[{name: rotation, task: rotation}, {name: train}]")
    model = run.start("rotation")

    def turned(images, labels, random):
        turns = random.permutation(np.tile(np.arange(4), len(labels) // 4 + 1))[: len(labels)]
        images = torch.stack([image.rot90(int(turn), (1, 2)) for image, turn in zip(images, turns, strict=True)])
        return F.cross_entropy(model(images), torch.from_numpy(turns))

    run.follow("rotation", model, sgd(model.parameters()), turned)
    run.assert_ends_as("rotation", model)
    torch.testing.assert_close(run.start("train").net.state_dict(), run.end("rotation").net.state_dict())


def test_fine_tuning_from_class_means(run):
    tune = "{name: tune, freeze: all-but-norms, update_bn: false, loss: logit-adjustment}"
    stages = f"stages=[{{name: means, action: class-means, head: cosine}}, {tune}]"
    run.train("ce", stages, "optimizer.kind=adamw", "optimizer.backbone_rate=0.1")
    model = run.start("tune").eval()
    features = F.normalize(model.features(run.images))
    means = torch.stack([features[run.labels == label].mean(0) for label in range(len(COUNTS))])
    torch.testing.assert_close(model.head.weight, F.normalize(means))

    def adjusted(images, labels, _):
        logits = 30 * F.normalize(model.features(images)) @ F.normalize(model.head.weight).T
        return F.cross_entropy(logits + LOG_PRIOR, labels)

    norms = [
        parameter
        for layer in model.net.modules()
        if isinstance(layer, nn.BatchNorm2d)
        for parameter in layer.parameters()
    ]
    groups = [{"params": norms, "lr": LR / 10}, {"params": model.head.parameters()}]
    run.follow("tune", model, torch.optim.AdamW(groups, LR, weight_decay=DECAY), adjusted)
    run.assert_ends_as("tune", model)


def test_the_first_layers_stay_as_they_are(run):
    run.train("ce", "stages.train.freeze=first-layers")
    model = run.start("train")
    for layer in (model.net.conv1, model.net.bn1):  # 464 of 74,000 weights, and the next layer has 2,304
        layer.requires_grad_(False)
    run.follow(
        "train", model, sgd(model.parameters()), lambda images, labels, _: F.cross_entropy(model(images), labels)
    )
    run.assert_ends_as("train", model)


def test_clipping_averaging_and_groups_of_parameters(run):
    groups = "[{match: 'head.*', rate: 3}, {match: backbone.net.conv1.weight, trained: false}]"
    run.train(
        "ce", f"optimizer={{weight_decay: {DECAY}, clip_norm: 0.5, ema: 0.8, decay_norms: false, groups: {groups}}}"
    )
    model = run.start("train")
    model.net.conv1.requires_grad_(False)
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True
    )
    average.update_parameters(model)
    groups = [
        {"params": [parameter], "lr": LR * (3 if "head" in name else 1), "weight_decay": DECAY * (parameter.ndim > 1)}
        for name, parameter in model.named_parameters()
    ]
    run.follow(
        "train",
        model,
        sgd(groups),
        lambda images, labels, _: F.cross_entropy(model(images), labels),
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        lambda: average.update_parameters(model),
    )
    run.assert_ends_as("train", average.module)


def test_bcl(run):
    loss = "{hidden: 16, dimensions: 8, temperature: 0.2, label_weight: 2, contrast_weight: 0.6}"
    run.train("bcl", f"stages.train.loss={loss}", "optimizer.nesterov=true", "augment.autoaugment=null")
    model, heads, views, contrasts = run.start("train"), run.loss_state, iter(run.views), []

    def balanced_contrast(_, labels, __):
        features = model.features(torch.cat(next(views)))
        embeddings = F.normalize(heads["images"](features))[len(labels) :]
        pool = torch.cat([embeddings, F.normalize(heads["prototypes"](model.head.weight))])
        classes, losses = [*labels.tolist(), *labels.tolist(), *range(len(COUNTS))], []
        for i, anchor in enumerate(embeddings):
            members = [[j for j, own in enumerate(classes) if own == c and j != i] for c in range(len(COUNTS))]
            by_class = [pool[own] @ anchor / 0.2 for own in members]
            losses.append(sum(s.exp().mean() for s in by_class).log() - by_class[classes[i]].mean())
        logits = F.linear(features[: len(labels)], model.head.weight, model.head.bias)
        contrasts.append(torch.stack(losses).mean())
        return 2 * F.cross_entropy(logits + LOG_PRIOR, labels) + 0.6 * contrasts[-1]

    run.follow("train", model, sgd([*model.parameters(), *heads.parameters()]), balanced_contrast)
    run.assert_ends_as("train", model)
    by_epoch = torch.stack(contrasts).view(EPOCHS, STEPS).mean(1).tolist()
    assert [epoch["loss_contrast"] for epoch in metrics(run.out)] == pytest.approx(by_epoch)


def test_glmc(run):
    run.train("glmc", "stages.train.views=[{mirror: true, padding: 2}]", "optimizer.nesterov=true")
    model, heads, views = run.start("train"), run.loss_state, iter(enumerate(run.views))
    weights = (-1.2 * LOG_PRIOR).softmax(0) * len(COUNTS)

    def consistent(_, labels, random):
        step, (first, second) = next(views)
        lam, alpha = random.beta(1, 1), 1 - (step // STEPS / EPOCHS) ** 2
        (y, x), half = random.integers(16, size=2), int(16 * np.sqrt(1 - lam)) // 2
        box = ..., slice(max(0, y - half), y + half), slice(max(0, x - half), x + half)
        cut = second[::2].clone()
        cut[box] = second[1::2][box]
        features = [model.features(lam * first[::2] + (1 - lam) * first[1::2]), model.features(cut)]
        onehot = F.one_hot(labels, len(COUNTS)).double()
        target, total = lam * onehot[::2] + (1 - lam) * onehot[1::2], 0
        for own, other in (features, features[::-1]):
            total += alpha * F.cross_entropy(model.head.hard(own), target)
            total -= (1 - alpha) * (model.head.soft(own).log_softmax(1) * weights * target).sum(1).mean()
            predicted = heads["predictor"](heads["projection"](own))
            total -= 4 * F.cosine_similarity(predicted, heads["projection"](other).detach()).mean()
        return total

    run.follow("train", model, sgd([*model.parameters(), *heads.parameters()]), consistent)
    run.assert_ends_as("train", model)


def test_view_consistency_under_mixup(run):
    loss = "{name: view-consistency, epsilon: 0.2, consistency: 3, temperature: 4}"
    run.train("ce", f"stages.train={{loss: {loss}, mixing: mixup, views: [{{mirror: true, padding: 2}}]}}")
    model, views, disagreements = run.start("train"), iter(run.views), []

    def consistent(_, labels, random):
        lam, partner = random.beta(1, 1), torch.arange(len(labels)) ^ 1
        first, second = model(torch.cat([lam * view + (1 - lam) * view[partner] for view in next(views)])).chunk(2)
        onehot = F.one_hot(labels, len(COUNTS)).double()
        target = 0.8 * (lam * onehot + (1 - lam) * onehot[partner]) + 0.2 * LOG_PRIOR.exp()
        supervised = disagreement = 0
        for own, other in ((first, second), (second, first)):
            supervised += F.cross_entropy(own + LOG_PRIOR, target) / 2
            taught, learnt = Categorical(logits=other.detach() / 4), Categorical(logits=own / 4)
            disagreement += 16 * kl_divergence(taught, learnt).mean() / 2
        disagreements.append(disagreement.item())
        return supervised + 3 * disagreement

    run.follow("train", model, sgd(model.parameters()), consistent)
    run.assert_ends_as("train", model)
    by_epoch = np.reshape(disagreements, (EPOCHS, STEPS)).mean(1)
    assert [epoch["loss_disagreement"] for epoch in metrics(run.out)] == pytest.approx(by_epoch)


def test_sam(run):
    run.train("ce", "optimizer.sam=0.5")
    model, batch = run.start("train"), []

    def loss_of(images, labels, _):
        batch[:] = images, labels
        return F.cross_entropy(model(images), labels)

    def take_the_gradient_further_up():
        ahead, length = copy.deepcopy(model), torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for theirs, ours in zip(ahead.parameters(), model.parameters(), strict=True):
            theirs.data += 0.5 * ours.grad / length
        gradients = torch.autograd.grad(F.cross_entropy(ahead(batch[0]), batch[1]), list(ahead.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient

    run.follow("train", model, sgd(model.parameters()), loss_of, take_the_gradient_further_up)
    run.assert_ends_as("train", model)


def test_a_step_schedule_is_torchs(run):
    run.train("ce", "epochs=5", "schedule={decay: step, milestones: [2, 4], factor: 0.3, warmup: 0}")
    optimizer = sgd([nn.Parameter(torch.zeros(1))])
    schedule, theirs = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.3), []
    for _ in range(5):
        theirs += schedule.get_last_lr() * STEPS
        optimizer.step()
        schedule.step()
    assert [step.lr for _, step, _ in run.steps] == pytest.approx(theirs)
