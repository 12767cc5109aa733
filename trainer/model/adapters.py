"""Small trained modules inside a frozen transformer: AdaptFormer and LoRA."""

from functools import cache
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.backbones import Backbone, build_backbone
from longtail.trainer.model.structures import Structure

MAX_RANK = 4096


def adaptable_blocks(backbone: nn.Module) -> list[Any]:
    """Find the pre-norm transformer blocks. Types must match exactly, since a subclass may be wired differently."""
    from timm.models import beit, eva, swin_transformer, vision_transformer

    known = (vision_transformer.Block, eva.EvaBlock, beit.Block, swin_transformer.SwinTransformerBlock)
    return [module for module in backbone.modules() if type(module) in known]


@cache
def _takes_adapters(model: str, image_size: int) -> bool:
    return bool(adaptable_blocks(build_backbone(model, "batch", image_size)))


class Bottleneck(nn.Module):
    """AdaptFormer's branch. Its output is zero at first, so adding it does not change the backbone's features."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.norm, self.down, self.up = nn.LayerNorm(width), nn.Linear(width, rank), nn.Linear(rank, width)
        self.scale = nn.Parameter(torch.ones(1))
        nn.init.normal_(self.down.weight, std=(3 * width) ** -0.5)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.up(F.relu(self.down(self.norm(tokens))))


class AdaptedMlp(nn.Module):
    """A block's MLP with a bottleneck beside it.

    The block's norm and layer scale are moved into this module, because the bottleneck needs the tokens from before the
    norm, and its output is added after the layer scale.
    """

    def __init__(self, block: Any, rank: int) -> None:
        super().__init__()
        self.norm2, self.mlp = block.norm2, block.mlp
        self.ls2, self.gamma_2 = getattr(block, "ls2", nn.Identity()), getattr(block, "gamma_2", None)
        self.adapter = Bottleneck(len(block.norm2.weight), rank)

    @classmethod
    def insert(cls, block: Any, rank: int) -> None:
        block.mlp, block.norm2, block.ls2 = cls(block, rank), nn.Identity(), nn.Identity()
        if block.mlp.gamma_2 is not None:  # BEiT and EVA blocks multiply by this layer scale themselves
            del block.gamma_2
            block.gamma_2 = 1.0

    def forward(self, tokens: Tensor) -> Tensor:
        branch = self.ls2(self.mlp(self.norm2(tokens)))
        return (branch if self.gamma_2 is None else self.gamma_2 * branch) + self.adapter(tokens)


class LowRank(nn.Module):
    """LoRA's low-rank update to one linear projection. Its output is zero at initialisation."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(inputs, rank).uniform_(-(rank**-0.5), rank**-0.5))
        self.B = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens @ self.A / len(self.B)) @ self.B


class AdaptedLinear(nn.Module):
    """An attention layer's linear projection, with LoRA added to the queries and values.

    `projections` has one letter for each part of the layer's output: "qkv" for a fused layer, or "q" or "v".
    """

    def __init__(self, linear: nn.Linear, projections: str, rank: int) -> None:
        super().__init__()
        self.weight, self.bias, self.projections = linear.weight, linear.bias, projections
        shape = linear.in_features, linear.out_features // len(projections)
        self.adapter = nn.ModuleDict({name: LowRank(*shape, rank) for name in projections if name != "k"})

    @classmethod
    def insert(cls, block: Any, rank: int) -> None:
        attention = block.attn
        if attention.qkv is None:
            attention.q_proj, attention.v_proj = cls(attention.q_proj, "q", rank), cls(attention.v_proj, "v", rank)
            return
        attention.qkv = cls(attention.qkv, "qkv", rank)
        if hasattr(attention, "qkv_bias_separate"):  # otherwise BEiT and EVA use the weight without calling the layer
            attention.qkv_bias_separate = True

    def forward(self, tokens: Tensor) -> Tensor:
        parts = F.linear(tokens, self.weight, self.bias).chunk(len(self.projections), -1)
        named = zip(self.projections, parts, strict=True)
        return torch.cat([part if name == "k" else part + self.adapter[name](tokens) for name, part in named], -1)

    def merged_weight(self) -> Tensor:
        """Return the weight of the plain linear layer that equals this one."""
        identity = torch.eye(self.weight.shape[1]).to(self.weight)
        named = zip(self.projections, self.weight.chunk(len(self.projections)), strict=True)
        return torch.cat([part if name == "k" else part + self.adapter[name](identity).T for name, part in named])


def merged_weights(net: nn.Module) -> dict[str, Tensor]:
    """Return a network's `state_dict` with each LoRA update added to its layer's weight."""
    weights = net.state_dict()
    for name, module in net.named_modules():
        if isinstance(module, AdaptedLinear):
            weights = {key: value for key, value in weights.items() if not key.startswith(f"{name}.adapter.")}
            weights[f"{name}.weight"] = module.merged_weight()
    return weights


class Adapters(Structure):
    """Adds an adapter with bottleneck width `rank` to every transformer block.

    The default `rank` follows LIFT (Shi et al. 2024): the largest power of two for which the adapters have about as few
    parameters as the head. The number of classes is saved in `classes`, so that a reloaded model gets the same rank.
    """

    rank: Annotated[int, Field(ge=1, le=MAX_RANK)] | None = None
    classes: PositiveInt | None = None

    def for_classes(self, classes: int) -> Self:
        return self if self.rank or self.classes else self.model_copy(update={"classes": classes})

    def build(self, backbone: Backbone) -> Backbone:
        blocks = adaptable_blocks(backbone)
        if not blocks:
            raise self._unfit("this model")
        rank = self.rank or 2 ** max(0, ((self.classes or 1) // (2 * len(blocks))).bit_length() - 1)
        for block in blocks:
            self.insert(block, rank)
        return backbone

    def insert(self, block: nn.Module, rank: int) -> None:
        raise NotImplementedError

    def check(self, config: Config) -> None:
        # A user-defined backbone may be slow to build or may load weights, so it is not checked until `build`.
        if not user_code.is_user_code(config.model) and not _takes_adapters(config.model, config.image_size):
            raise self._unfit(config.model)

    def _unfit(self, model: str) -> UserError:
        return UserError(
            f"network={self.name} needs a transformer of timm's ViT, EVA, BEiT or Swin blocks, and {model} has none. "
            "Choose another model, or the finetune recipe as it is, which tunes any backbone."
        )


@register("adaptformer")
class AdaptFormer(Adapters):
    """AdaptFormer (Chen et al. 2022) as used in LIFT: a norm, a bottleneck and a learnt scale beside each MLP."""

    def insert(self, block: nn.Module, rank: int) -> None:
        AdaptedMlp.insert(block, rank)


@register("lora")
class Lora(Adapters):
    """LoRA (Hu et al. 2022) as used in LIFT: a low-rank update to the query and value projections."""

    def insert(self, block: nn.Module, rank: int) -> None:
        AdaptedLinear.insert(block, rank)


class OptionalAdapters(Adapters):
    """Adapters that are added only if the backbone has suitable transformer blocks. Others are left unchanged."""

    def build(self, backbone: Backbone) -> Backbone:
        return super().build(backbone) if adaptable_blocks(backbone) else backbone

    def check(self, config: Config) -> None:
        pass

    def notice(self, backbone: Backbone) -> str | None:
        return None if adaptable_blocks(backbone) else "This backbone takes no adapters, so it is tuned without them."


@register("adaptformer-if-possible")
class AdaptFormerIfPossible(OptionalAdapters, AdaptFormer):
    """AdaptFormer if the backbone can take adapters."""


@register("lora-if-possible")
class LoraIfPossible(OptionalAdapters, Lora):
    """LoRA if the backbone can take adapters."""
