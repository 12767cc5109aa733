import numpy as np
import pytest
import torch

from longtail.trainer.config.settings.components import registered
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.model.branches import forks
from longtail.trainer.model.heads import LinearClassifier, Output
from longtail.trainer.model.network import BRANCHES, Architecture, Blend, Network
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.mixing import CumulativeLearning, Mixing, Mixup
from longtail.trainer.objective.objective import Objective
from longtail.trainer.objective.tasks import Rotation, Task


def network(model="cifar_resnet8", head="linear", outputs=10, structure="plain", **settings):
    shape = {"model": model, "norm": "batch", "image_size": 32, "preprocessing": Preprocessing(), "outputs": outputs}
    parts = {"head": {"name": head}, "network": {"name": structure, **settings}}
    return Network.untrained(Architecture(**shape, **parts)).eval()


def pixels(count):
    return torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("model", "head", "classes", "parameters"),
    [
        ("cifar_resnet32", "linear", 10, 464_154),
        ("cifar_resnet32", "linear", 100, 470_004),
        ("cifar_resnet32", "three-head", 10, 464_538),
        ("cifar_resnet32", "three-head", 100, 470_388),
        ("resnet10", "linear", 1000, 5_418_792),
        ("resnet50", "linear", 8142, 40_190_990),
    ],
)
def test_parameter_counts(model, head, classes, parameters):
    assert sum(parameter.numel() for parameter in network(model, head, classes).parameters()) == parameters


@pytest.mark.parametrize(
    ("model", "structure", "head", "classes", "parameters"),
    [
        ("cifar_resnet32", "two-branches", "linear", 100, 550_388),
        ("cifar_resnet32", "experts", "experts", 100, 783_856),
        ("resnet50", "experts", "experts", 1000, 43_677_248),
        ("resnet50", "experts", "experts", 8142, 76_587_584),
    ],
)
def test_parameter_counts_of_forked_networks(model, structure, head, classes, parameters):
    with torch.device("meta"):
        assert sum(own.numel() for own in network(model, head, classes, structure).parameters()) == parameters


@pytest.mark.parametrize("settings", [{}, {"width": 0.5, "count": 2}, {"width": 1}])
@pytest.mark.parametrize("model", ["cifar_resnet8", "timm/test_resnet"])
def test_experts_are_cosine_classifiers_whose_mean_folds(model, settings):
    net, images = network(model, "experts", structure="experts", **settings), pixels(3)
    fork, inputs = forks(net.backbone)[0], []
    fork.register_forward_pre_hook(lambda module, arguments: inputs.extend(arguments))
    output = net(images)
    for branch, weight, logits in zip(fork.branches, net.head.weight, output.heads, strict=True):
        cosines = torch.cosine_similarity(branch(inputs[0]).mean((2, 3))[:, None], weight, dim=2)
        torch.testing.assert_close(logits, 30 * cosines)
    torch.testing.assert_close(torch.nn.functional.linear(output.features, *net.head.folded()), output.heads.mean(0))


def test_each_branch_sees_only_its_own_images_and_equal_weights_are_evaluation():
    net, images = network(structure="two-branches"), pixels(8)
    torch.nn.init.normal_(forks(net.backbone)[0].branches[1].conv2.weight)  # they start as copies
    blend = Blend(BRANCHES, CumulativeLearning().mix, torch.full((4, 1), 0.5), is_mutual=False)
    torch.testing.assert_close(net(images[:4].repeat_interleave(2, 0), blend).logits, net(images[:4]).logits)

    net.train()  # batch norm would now let the other branch's images leak in
    first, second = net(images, blend).features.chunk(2, dim=1)
    torch.testing.assert_close(first, net(images[0::2]).features[:, :64])
    torch.testing.assert_close(second, net(images[1::2]).features[:, 64:])


@pytest.mark.parametrize("place", ["input", "stage1", "stage4", "features", "logits"])
@pytest.mark.parametrize("head", ["linear", "three-head"])
def test_mixing_with_share_0_swaps_neighbours_at_any_place(place, head):
    model, images = network("resnet10", head), pixels(4)
    mixed, plain = model(images, Blend(place, Mixup().mix, torch.zeros(4, 1))), model(images)
    torch.testing.assert_close(mixed.heads, plain.heads[:, [1, 0, 3, 2]])
    assert not torch.allclose(mixed.logits, plain.logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in registered(Loss)), ("focal", {"gamma": 0}), ("focal", {"gamma": 0.5})],
)
def test_extreme_logits_have_finite_gradients(name, settings, dtype):
    heads = torch.tensor([[[100, -100, 0], [-100, 100, 100]]] * 3, dtype=dtype, requires_grad=True)
    loss, counts = registered(Loss)[name](**settings), torch.tensor([90, 9, 1], dtype=dtype)
    views, state = heads.repeat(1, loss.needs_views or 1, 1), loss.build(counts.float(), 4)
    output = Output(views[0], torch.ones(len(views[0]), 4, dtype=dtype), views)
    objective = Objective(counts.float(), loss, Mixing(), Task(), state=state and state.to(dtype))
    objective.head = LinearClassifier(4, 3).to(dtype)
    objective.counts = counts  # NumPy could not have copied bfloat16
    objective.numerators(output, {"labels": torch.tensor([0, 0]), "noise": torch.zeros(2, 3)}).sum().backward()
    assert heads.grad.isfinite().all()


def test_rotation_turns_each_image_by_its_label():
    task, images = Rotation(), torch.rand(40, 3, 5, 5)
    labels = task.labels(np.zeros(40), np.random.default_rng(0))
    assert set(np.bincount(labels)) <= {7, 8, 9, 10, 11}
    for image, turned, quarters in zip(images, task.images(images, torch.from_numpy(labels)), labels, strict=True):
        assert np.array_equal(np.rot90(image.numpy(), quarters, (1, 2)), turned)


def test_a_stride_over_one_pixel_has_the_right_gradient_in_bf16():
    torch.manual_seed(0)
    layer = network("resnet10").backbone.net.layer4[0].conv1
    for _ in range(5):  # the faulty kernel leaves memory unwritten, and new memory happens to hold the right zeros
        maps = torch.randn(8, layer.in_channels, 1, 1)
        (exact,) = torch.autograd.grad(layer(maps).square().sum(), layer.weight)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = layer(maps.bfloat16())
        torch.ones(4 * layer.weight.numel())
        (ours,) = torch.autograd.grad(outputs.float().square().sum(), layer.weight)
        assert (ours - exact).norm() < 0.02 * exact.norm()
