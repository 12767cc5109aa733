import numpy as np
import pytest
import torch

from longtail.trainer.model.heads import Output
from longtail.trainer.model.network import Architecture, Blend, Network
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.tasks import Rotation
from longtail.trainer.settings.images import Preprocessing
from longtail.trainer.settings.parts import registered


def network(model="cifar_resnet8", head="linear", outputs=10, size=32):
    shape = Architecture(
        model=model, norm="batch", image_size=size, preprocessing=Preprocessing(), head={"name": head}, outputs=outputs
    )
    return Network.untrained(shape).eval()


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


@pytest.mark.parametrize("place", ["input", "stage1", "stage4", "features", "logits"])
@pytest.mark.parametrize("head", ["linear", "three-head"])
def test_mixing_with_share_0_swaps_neighbours_at_any_place(place, head):
    model, images = network("resnet10", head), torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    mixed, plain = model(images, Blend(place, torch.zeros(4))), model(images)
    torch.testing.assert_close(mixed.heads, plain.heads[:, [1, 0, 3, 2]])
    assert not torch.allclose(mixed.logits, plain.logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in registered(Loss)), ("focal", {"gamma": 0}), ("focal", {"gamma": 0.5})],
)
def test_extreme_logits_have_finite_gradients(name, settings, dtype):
    heads = torch.tensor([[[100, -100, 0], [-100, 100, 100]]] * 3, dtype=dtype, requires_grad=True)
    output = Output(heads[0], torch.ones(2, 4, dtype=dtype), heads)
    batch = Batch(torch.tensor([90, 9, 1], dtype=dtype), output, torch.zeros(2, 3))
    registered(Loss)[name](**settings).numerators(torch.tensor([0, 0]), batch).sum().backward()
    assert heads.grad.isfinite().all()


def test_rotation_turns_each_image_by_its_label():
    task, images = Rotation(), torch.rand(40, 3, 5, 5)
    labels = task.labels(np.zeros(40), np.random.default_rng(0))
    assert set(np.bincount(labels)) <= {7, 8, 9, 10, 11}
    for image, turned, quarters in zip(images, task.images(images, torch.from_numpy(labels)), labels, strict=True):
        assert np.array_equal(np.rot90(image.numpy(), quarters, (1, 2)), turned)
