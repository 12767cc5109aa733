"""Modifications to a backbone, such as adapters or experts. A recipe selects one with its `network` key."""

from functools import partial
from typing import ClassVar

from torch import nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import Component, register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.backbones import Backbone


@register("plain")
class Structure(Component):
    """A change to a backbone, such as adapters or experts. The base class changes nothing.

    Subclass it, declare its settings as fields, and implement `build`. The settings are saved with the model, and are
    used to rebuild it on loading. Parameters with `adapter` in their name stay trainable under every `freeze` setting
    except `freeze: backbone`.

    Class attributes:
        needs_head: The head that a stage gets by default, if neither the stage nor its loss names a head.
        keeps_features: Whether its initial features equal the plain backbone's, so that a trained head still fits.
        replaced_stages: How many of the backbone's last stages it replaces. Manifold mixup cannot act on those.
    """

    needs_head: ClassVar[str | None] = None
    keeps_features: ClassVar[bool] = True
    replaced_stages: ClassVar[int] = 0

    def for_classes(self, classes: int) -> "Structure":
        """Return this structure with the settings that depend on the number of classes filled in."""
        return self

    def build(self, backbone: Backbone) -> Backbone:
        """Return the backbone to train. New weights may be drawn from torch's generator, which is seeded.

        Args:
            backbone: The backbone that the `model` setting names, with its initial weights. It may be changed in place.
                Its `net` has timm's `forward_features` and `forward_head`.

        Returns:
            A backbone that turns normalised images × 3 × side × side into a feature map, whose `pool` turns that into
            images × `width`. Set its `width` if that has changed.
        """
        return backbone

    def adapter_parameters(self, network: nn.Module) -> set[str]:
        """Return the names of the parameters that `freeze` and `optimizer.adapter_rate` treat as adapters."""
        return {name for name, _ in network.named_parameters() if "adapter" in name}

    def notice(self, backbone: Backbone) -> str | None:
        """Return a message to print when a new network is built with this backbone, or None."""
        return None

    def check(self, config: Config) -> None:
        """Raise a UserError if this cannot be built around `config.model`."""

    def check_pretrained(self, config: Config) -> None:
        """Raise a UserError if `build` would discard trained weights. Called only for a pretrained backbone."""
        if config.start and not self.keeps_features:
            raise UserError(
                f"network={self.name} gives other features than the head of {config.start} reads. "
                "To take its backbone alone, give it as pretrained in place of start."
            )


@register("standardised")
class Standardised(Structure):
    """Standardises the pooled features, so that the mean that all images share does not dominate a cosine head."""

    keeps_features = False

    def build(self, backbone: Backbone) -> Backbone:
        kind = nn.BatchNorm1d if backbone.has_batch_norm else partial(nn.GroupNorm, 1)
        backbone.pooled_norm = kind(backbone.width, affine=False)
        backbone.pools_by_mean = False
        return backbone
