"""Features from several depths of a backbone.

Pretraining teaches the last layer to ignore colour and fine texture, which often tell similar classes apart.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.model.backbones import Backbone


class SeveralLayers(Backbone):
    """Concatenates the average-pooled outputs of earlier layers with the final features, each scaled to length 1."""

    def __init__(self, net: Any, image_size: int, earlier: list[int]) -> None:
        self._earlier = earlier
        super().__init__(net, image_size)
        self.is_convolutional = self.pools_by_mean = False  # these features come from several maps

    def forward(self, images: Tensor) -> Any:
        # tokens cannot be reshaped to a grid if patches are dropped
        layout = "NLC" if self.is_vision_transformer else "NCHW"
        last, earlier = self.net.forward_intermediates(images, indices=self._earlier, norm=True, output_fmt=layout)
        return last, [layer.float().mean(1 if layout == "NLC" else (2, 3)) for layer in earlier]

    def layer_features(self, feature_map: Any) -> list[Tensor]:
        last, earlier = feature_map
        return [F.normalize(layer.float()) for layer in (*earlier, *super().layer_features(last))]


@torch.no_grad()
def with_layers(backbone: Backbone, count: int, image_size: int) -> Backbone:
    """Return a backbone that concatenates features from up to `count` evenly spaced depths.

    A backbone without timm's `forward_intermediates` is returned unchanged.
    """
    if count == 1 or not hasattr(backbone.net, "forward_intermediates"):
        return backbone
    depth = len(backbone.net.forward_intermediates(torch.zeros(1, 3, image_size, image_size))[1])
    earlier = sorted({math.ceil(depth * step / count) - 1 for step in range(1, count)} - {depth - 1})
    return SeveralLayers(backbone.net, image_size, earlier) if earlier else backbone
