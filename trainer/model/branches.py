"""ResNets whose last layers are duplicated: BBN's two branches, and RIDE's experts.

The copies' feature maps are concatenated along the channels, so the result is still one backbone with one feature
vector.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.backbones import RESNETS, Backbone, inspect_backbone
from longtail.trainer.model.cifar_resnet import WIDTHS, CifarResNet, NormLayer, residual_stage
from longtail.trainer.model.structures import Structure

CHANNEL_MULTIPLE = 8  # channel counts are rounded to a multiple of this, for group norm and tensor cores


class Fork(nn.Module):
    """Runs parallel branches on one input, and concatenates their feature maps.

    With `unit_features`, each map is scaled so that its pooled features have unit norm.
    """

    def __init__(self, branches: Iterable[nn.Module], unit_features: bool = False) -> None:
        super().__init__()
        self.branches, self.unit_features = nn.ModuleList(branches), unit_features
        self._chosen: int | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self._chosen is not None:
            return self.branches[self._chosen](inputs)
        maps = [branch(inputs) for branch in self.branches]
        if self.unit_features:  # normalising here keeps the head linear, so that it exports as one matrix
            maps = [own / own.mean((2, 3), keepdim=True).norm(dim=1, keepdim=True).clamp_min(1e-12) for own in maps]
        return torch.cat(maps, dim=1)

    @contextmanager
    def only(self, branch: int) -> Iterator[None]:
        """Run only the given branch inside this context."""
        self._chosen = branch
        try:
            yield
        finally:
            self._chosen = None


def forks(backbone: Backbone) -> list[Fork]:
    return [module for module in backbone.modules() if isinstance(module, Fork)]


class ForkedResNet(Structure):
    keeps_features = False

    def check(self, config: Config) -> None:
        if config.layers > 1:
            raise UserError(f"network={self.name} has branches, whose features are of one layer. Set layers=1.")
        is_built_in = config.model in RESNETS or config.model.startswith("cifar_resnet")
        if not is_built_in and not inspect_backbone(config).pools_by_mean:
            raise UserError(f"network={self.name} needs a ResNet or ResNeXt, and {config.model} is not one.")


@register("two-branches")
class TwoBranches(ForkedResNet):
    """BBN's network (Zhou et al. 2020): a ResNet with two copies of its last residual block."""

    def build(self, backbone: Backbone) -> Backbone:
        stage = backbone.net.get_submodule(backbone.stage_names[-1])
        stage[-1] = Fork([stage[-1], copy.deepcopy(stage[-1])])
        backbone.width *= 2
        return backbone


@register("experts")
class Experts(ForkedResNet):
    """RIDE's network (Wang et al. 2021): each expert has its own, narrower copy of a ResNet's last two stages."""

    needs_head = "experts"
    replaced_stages = 2
    count: Annotated[int, Field(ge=2, le=16)] = 3
    # An expert's channels, as a fraction of the original stages'. At 1, each expert is initialised with the backbone's
    # weights.
    width: Annotated[float, Field(ge=0.5, le=1)] = 0.75

    def build(self, backbone: Backbone) -> Backbone:
        net, (*shared, first, last) = backbone.net, backbone.stage_names
        if self.width == 1:
            stages = nn.Sequential(net.get_submodule(first), net.get_submodule(last))
            experts = [copy.deepcopy(stages) for _ in range(self.count)]
        else:
            experts = [self._narrow_stages(net) for _ in range(self.count)]
        net.set_submodule(first, Fork(experts, unit_features=True))
        net.set_submodule(last, nn.Identity())
        with torch.no_grad():
            backbone.width = backbone.pool(backbone.eval()(torch.zeros(1, 3, 32, 32))).shape[1]
        backbone.stage_names = shared
        return backbone

    def check_pretrained(self, config: Config) -> None:
        super().check_pretrained(config)
        if self.width < 1:
            raise UserError(
                f"Experts at network.width={self.width} cannot take the trained weights of the last two stages. "
                "Set network.width=1, or start from scratch."
            )

    def _narrowed(self, channels: int) -> int:
        return CHANNEL_MULTIPLE * round(self.width * channels / CHANNEL_MULTIPLE)

    def _narrow_stages(self, net: Any) -> nn.Sequential:
        """Build narrower versions of the last two stages of `net`, with random weights."""
        is_grouped = isinstance(net.bn1, nn.GroupNorm)
        norm: NormLayer = partial(nn.GroupNorm, net.bn1.num_groups) if is_grouped else nn.BatchNorm2d
        if isinstance(net, CifarResNet):
            blocks, (middle, last) = net.blocks_per_stage, map(self._narrowed, WIDTHS[1:])
            return nn.Sequential(
                residual_stage(WIDTHS[0], middle, blocks, 2, norm), residual_stage(middle, last, blocks, 2, norm)
            )
        import timm

        stages = [net.layer1, net.layer2, net.layer3, net.layer4]
        widths = [info["num_chs"] // net.layer1[0].expansion for info in net.feature_info[1:]]
        narrow = timm.create_model(
            net.pretrained_cfg["architecture"],
            layers=[len(stage) for stage in stages],
            channels=[*widths[:2], *map(self._narrowed, widths[2:])],
            norm_layer=norm,
            zero_init_last=False,
            num_classes=0,
        )
        return nn.Sequential(narrow.get_submodule("layer3"), narrow.get_submodule("layer4"))
