"""Backbones by name: the CIFAR ResNets, ResNet-10, ResNet-50, any of timm's, and a user's own module."""

import re
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, suggest
from longtail.trainer.model.cifar_resnet import CifarResNet
from longtail.trainer.model.user_backbone import UserBackbone
from longtail.trainer.settings import user_code
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Config

RESNETS: dict[str, tuple[str, Settings]] = {
    "resnet10": ("resnet18", {"layers": (1, 1, 1, 1)}),
    "resnet50": ("resnet50", {}),
}
NORM_GROUPS = 8
LARGEST_OWN_SIZE = 384  # DINOv2's 518 pixels cost five times as much as 224, for little
USUAL_SIZE = 224
FITS = {"center": "crop", "border": "pad", "squash": "squash"}  # by timm's crop_mode


class Backbone(nn.Module):
    """Normalised images to a feature map, and that to one vector of `width` features. `net` has timm's methods."""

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
        net.train().eval()  # drops what layers cached from these weights, such as TinyViT's attention biases
        self.width: int = features.shape[1]
        is_grid = isinstance(feature_map, Tensor) and feature_map.ndim == 4  # CrossViT's, for one, is a list
        self.is_convolutional = is_grid and getattr(net, "output_fmt", "NCHW") == "NCHW"
        # Told from the structure, since a probe's values would make the answer depend on the weights.
        self.pools_by_mean = isinstance(net, CifarResNet) or type(net).__name__ == "ResNet"

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images)

    def pool(self, feature_map: Tensor) -> Tensor:
        return self.net.forward_head(feature_map, pre_logits=True)


def check_backbone(model: str, norm: str) -> None:
    if model.startswith("timm/") or user_code.is_user_code(model):
        if norm != "batch":
            raise UserError("norm=group is for the built-in ResNets. Any other backbone keeps its own layers.")
        user_code.find(model) if user_code.is_user_code(model) else _timm_defaults(model)
    elif model not in RESNETS and _cifar_depth(model) is None:
        names = ["cifar_resnet8", "cifar_resnet20", "cifar_resnet32", *RESNETS, "timm/NAME"]
        raise UserError(f"There is no model '{model}'. {suggest(model, names)} (Any depth 6n+2, or timm/NAME.)")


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
            "fit": FITS[defaults.crop_mode or "center"],
            "crop_fraction": min(1, defaults.crop_pct),
            "interpolation": interpolation,
            "mean": defaults.mean,
            "std": defaults.std,
        },
    }


def build_backbone(model: str, norm: str, image_size: int, **timm_options: Any) -> Backbone:
    """With random weights, unless `timm_options` or the user's own function load some."""
    norm_layer = nn.BatchNorm2d if norm == "batch" else partial(nn.GroupNorm, NORM_GROUPS)
    if depth := _cifar_depth(model):
        return Backbone(CifarResNet(depth, norm_layer), image_size)
    if user_code.is_user_code(model):
        return Backbone(UserBackbone(model), image_size)
    import timm

    if model in RESNETS:
        name, options = RESNETS[model]
        return Backbone(
            timm.create_model(name, num_classes=0, zero_init_last=False, norm_layer=norm_layer, **options), image_size
        )
    options = {"img_size": image_size} if getattr(_timm_defaults(model), "fixed_input_size", False) else {}
    try:
        net = timm.create_model(model.removeprefix("timm/"), num_classes=0, **options, **timm_options)
        return Backbone(net, image_size)
    except Exception as error:  # timm, the hub and the weight readers each raise their own
        cause = str(error).strip().split("\n")[0][:300]
        raise UserError(f"Cannot build {model} at image_size={image_size}: {cause}") from None


def inspect_backbone(config: Config) -> Backbone:
    """An untrained backbone, for checking a recipe against."""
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
