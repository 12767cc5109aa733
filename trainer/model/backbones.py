"""Building a backbone from its name: CIFAR ResNets, `wideN`, ResNet-10 and -50, timm's models, or a user's own."""

import re
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.cifar_resnet import CifarResNet
from longtail.trainer.model.cpu_convolutions import with_cpu_guards
from longtail.trainer.model.user_backbone import UserBackbone
from longtail.trainer.model.wide import WideEnsemble, wide_network

RESNETS: dict[str, tuple[str, Settings]] = {
    "resnet10": ("resnet18", {"layers": (1, 1, 1, 1)}),
    "resnet50": ("resnet50", {}),
}
NORM_GROUPS = 8
# The modules of `timm.models` whose transformers accept `dynamic_img_size`.
RESIZABLE_TRANSFORMERS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
# A model pretrained above this size defaults to USUAL_SIZE. DINOv2's 518 pixels cost five times as much as 224, and
# gain little.
LARGEST_OWN_SIZE = 384
USUAL_SIZE = 224
SMALLEST_STEP = 8
FITS = {"center": "crop", "border": "pad", "squash": "squash"}  # maps timm's `crop_mode` to our `fit`


class Backbone(nn.Module):
    """Wraps a network that has timm's `forward_features` and `forward_head`.

    Calling it turns normalised images into a feature map, and `pool` turns that into images × `width`.

    Attributes:
        net: The wrapped network.
        width: The number of pooled features.
        members: The number of networks in an ensemble, and otherwise 1. Each gives an equal share of the features.
        pooled_norm: A layer that `pool` applies last.
        stage_names: The names of the network's stages within `net`, from first to last.
        is_convolutional: Whether the feature map is images × channels × rows × columns.
        pools_by_mean: Whether the pooled features are simply the map's average over rows and columns.
    """

    def __init__(self, net: Any, image_size: int) -> None:
        super().__init__()
        self.net = net
        self.members = len(net.members) if isinstance(net, WideEnsemble) else 1
        self.pooled_norm: nn.Module = nn.Identity()
        self.is_vision_transformer = type(net).__name__ == "VisionTransformer"
        info = getattr(net, "feature_info", [])
        names = [stage["module"] for stage in getattr(info, "info", info)]
        self.stage_names = [name for name in names if name in dict(net.named_modules()) and name != "act1"]
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in net.modules())
        with torch.no_grad():
            probe = torch.linspace(-2, 2, 3 * image_size**2).reshape(1, 3, image_size, image_size)
            net.eval()
            feature_map = self.forward(probe)
            *self._earlier_widths, own_width = (layer.shape[1] for layer in self.layer_features(feature_map))
        # switching modes clears values that layers cached in the probe, such as TinyViT's attention biases
        net.train().eval()
        self.width: int = sum(self._earlier_widths) + own_width
        is_grid = isinstance(feature_map, Tensor) and feature_map.ndim == 4  # CrossViT, for example, returns a list
        self.is_convolutional = is_grid and getattr(net, "output_fmt", "NCHW") == "NCHW"
        # Decide this from the network's class. A numerical test could give different answers for different weights.
        self.pools_by_mean = isinstance(net, CifarResNet) or type(net).__name__ == "ResNet"

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images)

    def pool(self, feature_map: Tensor) -> Tensor:
        layers = self.layer_features(feature_map)
        return self.pooled_norm(torch.cat(layers, dim=1) if self._earlier_widths else layers[0])

    def layer_features(self, feature_map: Tensor) -> list[Tensor]:
        return [self.net.forward_head(feature_map, pre_logits=True)]

    @property
    def widths(self) -> list[int]:
        """The number of features from each layer that `pool` concatenates. The final layer comes last."""
        return [*self._earlier_widths, self.width - sum(self._earlier_widths)]

    @torch.no_grad()
    def check_sizes(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            try:
                self.pool(self.eval()(torch.zeros(1, 3, size, size)))
            except (AssertionError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"A stage has image_size={size}, which this model cannot take: {_first_line(error)} "
                    "To keep one size throughout, give stages.*.image_size=100%."
                ) from None


def check_backbone(model: str, norm: str) -> None:
    if model.startswith("timm/") or user_code.is_user_code(model):
        if norm != "batch":
            raise UserError("norm=group is for the built-in networks. Any other backbone keeps its own layers.")
        # Each of these raises a UserError if there is no such model.
        if user_code.is_user_code(model):
            user_code.find(model)
        else:
            _timm_defaults(model)
    elif model not in RESNETS and not (_cifar_depth(model) or _wide_width(model)):
        names = ["cifar_resnet8", "cifar_resnet20", "cifar_resnet32", "wide48", "wide96", *RESNETS, "timm/NAME"]
        raise UserError(
            f"There is no model '{model}'. {suggest(model, names)} "
            "(Any depth 6n+2, any width 8n, timm/NAME, hf-hub:NAME or local-dir:FOLDER.)"
        )


def sized_options(model: str, image_size: int, is_resized: bool) -> Settings:
    """Return the `model_options` needed for this image size. `is_resized` says whether stages change the size."""
    if _wide_width(model):
        return {"side": image_size}
    if is_resized and model.startswith("timm/") and _timm_defaults(model):
        from timm.models import model_entrypoint

        if model_entrypoint(model.removeprefix("timm/")).__module__.rpartition(".")[2] in RESIZABLE_TRANSFORMERS:
            return {"dynamic_img_size": True, "dynamic_img_pad": True}
    return {}


def pretrained_settings(model: str) -> Settings:
    """The image size and preprocessing that a timm model was trained with."""
    defaults = _timm_defaults(model) if model.startswith("timm/") else None
    return {} if defaults is None else input_settings(defaults.to_dict())


def input_settings(trained: Settings) -> Settings:
    """Translate a `pretrained_cfg` of timm's into our `image_size` and `preprocessing`."""
    size = trained["input_size"][-1]
    return {
        "image_size": size if size <= LARGEST_OWN_SIZE else USUAL_SIZE,
        "preprocessing": {
            "fit": FITS[trained.get("crop_mode") or "center"],
            "crop_fraction": min(1, trained["crop_pct"]),
            "interpolation": "bicubic" if trained["interpolation"] == "bicubic" else "bilinear",
            "mean": trained["mean"],
            "std": trained["std"],
        },
    }


def build_backbone(model: str, norm: str, image_size: int, **options: Any) -> Backbone:
    """Build a backbone. Its weights are random, unless timm's `options` or the user's own function load some."""
    if user_code.is_user_code(model):  # errors in the user's code keep their traceback
        return Backbone(UserBackbone(model, options), image_size)
    try:
        return Backbone(_built_in_or_timm(model, norm, image_size, options), image_size)
    except Exception as error:  # timm, the hub and the weight readers each raise their own types
        raise UserError(f"Cannot build {model} at image_size={image_size}: {_first_line(error)}") from None


def inspect_backbone(config: Config) -> Backbone:
    """An untrained backbone, for checking a recipe against."""
    return build_backbone(config.model, config.norm, config.image_size, **config.model_options)


def is_timm_convnet(model: object) -> bool:
    """Whether `model` names a timm model without attention layers. An unknown name raises a UserError."""
    return isinstance(model, str) and model.startswith("timm/") and not _has_attention(model)


@cache
def _has_attention(model: str) -> bool:
    size = _timm_defaults(model).input_size[-1] if _timm_defaults(model) else USUAL_SIZE
    with torch.device("meta"):
        net = _built_in_or_timm(model, "batch", size, {})
    return any("attn" in name or "attention" in name for name, _ in net.named_modules())


def patch_side(config: Config) -> int:
    """The number of pixels that the model's image size should be a multiple of."""
    embedding = getattr(inspect_backbone(config).net, "patch_embed", None)
    return max(SMALLEST_STEP, getattr(embedding, "patch_size", [0])[0])


def _built_in_or_timm(model: str, norm: str, image_size: int, options: Settings) -> nn.Module:
    norm_layer = nn.BatchNorm2d if norm == "batch" else partial(nn.GroupNorm, NORM_GROUPS)
    if depth := _cifar_depth(model):
        return CifarResNet(depth, norm_layer, **options)
    if width := _wide_width(model):
        return wide_network(width, norm_layer, **({"side": image_size} | options))
    import timm

    arguments = timm_arguments(model, image_size)
    assert arguments is not None
    name, own = arguments
    if model in RESNETS:
        own = own | {"zero_init_last": False, "norm_layer": norm_layer}
    return with_cpu_guards(timm.create_model(name, num_classes=0, **(own | options)))


def timm_arguments(model: str, image_size: int) -> tuple[str, Settings] | None:
    """Return the name and the keyword arguments with which timm builds `model`, or None if it is not timm's."""
    if not model.startswith("timm/"):
        return RESNETS.get(model)
    has_fixed_size = getattr(_timm_defaults(model), "fixed_input_size", False)
    return model.removeprefix("timm/"), {"img_size": image_size} if has_fixed_size else {}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _wide_width(model: str) -> int | None:
    match = re.fullmatch(r"wide([1-9][0-9]{0,2})", model)
    return int(match[1]) if match and int(match[1]) % NORM_GROUPS == 0 else None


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
    except RuntimeError:  # timm knows the architecture, but not this pretrained tag
        pass
    known = [*timm.list_models(), *timm.list_models(pretrained=True)]
    hint = suggest(name, known)
    raise UserError(f"timm has no model '{name}'. {hint if len(hint) < 200 else 'See timm.list_models().'}")
