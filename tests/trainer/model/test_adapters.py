"""Adapters in each family of timm's transformers."""

import copy

import pytest
import torch
from timm.models import Beit, Eva, SwinTransformer, SwinTransformerV2, VisionTransformer
from timm.models.vision_transformer import Block, ResPostBlock
from torch import nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.model.backbones import Backbone, build_backbone
from longtail.trainer.model.structures import Structure

SIZE = 16
COMMON = {"img_size": SIZE, "patch_size": 4, "embed_dim": 16, "num_classes": 0}
FLAT = COMMON | {"depth": 2, "num_heads": 2}
STAGED = COMMON | {"depths": (1, 1), "num_heads": (2, 2), "window_size": 2}
FAMILIES = {
    "vit": lambda: VisionTransformer(**FLAT),
    "dinov2": lambda: VisionTransformer(**FLAT, init_values=0.3),
    "beit": lambda: Beit(**FLAT, init_values=0.3),
    "eva": lambda: Eva(**FLAT, init_values=0.3, use_rot_pos_emb=True),
    "eva02": lambda: Eva(**FLAT, qkv_fused=False, swiglu_mlp=True),
    "swin": lambda: SwinTransformer(**STAGED),
}
OTHERS = {
    "convolutional": lambda: build_backbone("cifar_resnet8", "batch", SIZE),
    "post-norm vit": lambda: Backbone(VisionTransformer(**FLAT, block_fn=ResPostBlock), SIZE),
    "swin v2": lambda: Backbone(SwinTransformerV2(**STAGED), SIZE),
}


def structure(name, classes=10, **settings):
    return build_component(Structure, {"name": name, **settings}, "network").for_classes(classes)


def adapter_parameters(module):
    return {name: parameter for name, parameter in module.named_parameters() if "adapter" in name}


@pytest.mark.parametrize("name", ["adaptformer", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_start_without_effect_and_every_one_learns(family, name):
    torch.manual_seed(0)
    plain, images = Backbone(FAMILIES[family](), SIZE), torch.randn(3, 3, SIZE, SIZE)
    for parameter in plain.parameters():  # so that a norm or bias that went missing would show
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted = structure(name, rank=4).build(copy.deepcopy(plain)).eval()
    torch.testing.assert_close(adapted(images), plain(images))

    added = adapter_parameters(adapted)
    assert len(added) == len(list(adapted.parameters())) - len(list(plain.parameters())) > 0
    for parameter in added.values():
        nn.init.normal_(parameter, std=0.3)
    features = adapted(images)
    (features * torch.randn_like(features)).sum().backward()
    assert all(parameter.grad.abs().max() > 1e-6 for parameter in added.values())


@pytest.mark.parametrize(("classes", "count"), [(100, 101_436), (365, 175_212), (1000, 617_868), (8142, 4_749_324)])
def test_vit_b_gains_as_many_parameters_as_in_lift(classes, count):
    stored = structure("adaptformer", classes).model_dump()
    with torch.device("meta"):
        blocks = build_component(Structure, stored, "network").build(
            nn.Sequential(*(Block(768, 12) for _ in range(12)))
        )
    assert sum(parameter.numel() for parameter in adapter_parameters(blocks).values()) == count


def test_starting_weights_are_spread_as_in_lift():
    torch.manual_seed(0)
    down = structure("adaptformer", rank=64).build(Block(192, 3)).mlp.adapter.down.weight
    assert down.var().item() == pytest.approx(1 / (3 * 192), rel=0.05)
    first = structure("lora", rank=16).build(Block(192, 3)).attn.qkv.adapter["q"].A
    assert (first.min().item(), first.max().item()) == pytest.approx((-0.25, 0.25), abs=0.005)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_backbones_are_refused_unless_adapters_are_optional(kind):
    backbone = OTHERS[kind]()
    for name in ("adaptformer", "lora"):
        with pytest.raises(UserError, match=f"network={name} needs a transformer"):
            structure(name).build(backbone)
        assert not adapter_parameters(structure(f"{name}-if-possible").build(backbone))
