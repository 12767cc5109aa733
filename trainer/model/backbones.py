"""Backbones by name: the CIFAR ResNets, ResNet-10, ResNet-50 and any of timm's."""

import re
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, suggest
from longtail.trainer.model.cifar_resnet import CifarResNet
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Config

RESNETS: dict[str, tuple[str, Settings]] = {
    "resnet10": ("resnet18", {"layers": (1, 1, 1, 1)}),
    "resnet50": ("resnet50", {}),
}
NORM_GROUPS = 8
LARGEST_OWN_SIZE = 384  # DINOv2's 518 pixels cost five times as much as 224, for little
USUAL_SIZE = 224


class Backbone(nn.Module):
    def __init__(self, net: Any, image_size: int) -> None:
        super().__init__()
        self.net = net
        info = getattr(net, "feature_info", [])
        names = [stage["module"] for stage in getattr(info, "info", info)]
        self.stage_names = [name for name in names if name in dict(net.named_modules()) and name != "act1"]
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in net.modules())
        with torch.no_grad():
            probe = torch.linspace(-2, 2, 3 * image_size**2).reshape(1, 3, image_size, image_size)
            feature_map = net.eval().forward_features(probe)
            features = self.pool(feature_map)
        self.width: int = features.shape[1]
        self.is_convolutional = feature_map.ndim == 4 and getattr(net, "output_fmt", "NCHW") == "NCHW"
        # Told from the structure, since a probe's values would make the answer depend on the weights.
        self.pools_by_mean = isinstance(net, CifarResNet) or type(net).__name__ == "ResNet"

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images)

    def pool(self, feature_map: Tensor) -> Tensor:
        return self.net.forward_head(feature_map, pre_logits=True)


def check_backbone(model: str, pretrained: bool | str, norm: str) -> None:
    if isinstance(pretrained, str) and not Path(pretrained).is_file():
        raise UserError(f"pretrained={pretrained} is not a file. Give true, false or a file of weights.")
    if model.startswith("timm/"):
        if norm != "batch":
            raise UserError("norm=group is for the built-in ResNets. A timm backbone keeps its own layers.")
        _timm_defaults(model)
    elif model not in RESNETS and _cifar_depth(model) is None:
        names = ["cifar_resnet8", "cifar_resnet20", "cifar_resnet32", *RESNETS, "timm/NAME"]
        raise UserError(f"There is no model '{model}'. {suggest(model, names)} (Any depth 6n+2, or timm/NAME.)")
    elif pretrained:
        raise UserError(f"{model} has no pretrained weights. Set pretrained=false, or try model=timm/resnet50.a1_in1k.")


def pretrained_settings(model: str) -> Settings:
    """The image size and preprocessing that a timm model was trained with."""
    defaults = _timm_defaults(model) if model.startswith("timm/") else None
    if defaults is None:
        return {}
    size = defaults.input_size[-1]
    interpolation = "bicubic" if defaults.interpolation == "bicubic" else "bilinear"
    return {
        "image_size": size if size <= LARGEST_OWN_SIZE else USUAL_SIZE,
        "preprocessing": {
            "crop_fraction": min(1, defaults.crop_pct),
            "interpolation": interpolation,
            "mean": defaults.mean,
            "std": defaults.std,
        },
    }


def build_backbone(model: str, norm: str, image_size: int, pretrained: bool | str = False) -> Backbone:
    norm_layer = nn.BatchNorm2d if norm == "batch" else partial(nn.GroupNorm, NORM_GROUPS)
    if depth := _cifar_depth(model):
        return Backbone(CifarResNet(depth, norm_layer), image_size)
    import timm

    if model in RESNETS:
        name, options = RESNETS[model]
        return Backbone(
            timm.create_model(name, num_classes=0, zero_init_last=False, norm_layer=norm_layer, **options), image_size
        )
    options = {"img_size": image_size} if getattr(_timm_defaults(model), "fixed_input_size", False) else {}
    if isinstance(pretrained, str):
        options["pretrained_cfg_overlay"] = {"file": pretrained, "custom_load": False}
    try:
        net = timm.create_model(model.removeprefix("timm/"), pretrained=bool(pretrained), num_classes=0, **options)
        return Backbone(net, image_size)
    except Exception as error:  # timm, the hub and the weight readers each raise their own
        way_out = " Without a network, give a file of its weights as pretrained=FILE." if pretrained is True else ""
        cause = str(error).strip().split("\n")[0][:300]
        raise UserError(
            f"Cannot build {model} at image_size={image_size} with pretrained={pretrained}: {cause}{way_out}"
        ) from None


def inspect_backbone(config: Config) -> Backbone:
    """An untrained backbone, to ask questions of."""
    return build_backbone(config.model, config.norm, config.image_size)


def _cifar_depth(model: str) -> int | None:
    match = re.fullmatch(r"cifar_resnet([0-9]{1,4})", model)
    return int(match[1]) if match and int(match[1]) >= 8 and int(match[1]) % 6 == 2 else None


@cache
def _timm_defaults(model: str) -> Any:
    import timm

    name = model.removeprefix("timm/")
    try:
        if timm.is_model(name):
            return timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # the architecture exists, but not that tag
        pass
    known = [*timm.list_models(), *timm.list_models(pretrained=True)]
    hint = suggest(name, known)
    raise UserError(f"timm has no model '{name}'. {hint if len(hint) < 200 else 'See timm.list_models().'}")
