"""Patch dropout: training a vision transformer on a random subset of its patches, to save time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longtail.trainer.data.transfer import to_device

DROPS_UNTIL = 0.8  # after this fraction of the schedule, the network sees all patches


class PatchDrop(nn.Module):
    """Takes the place of timm's `patch_drop`.

    All images of a batch keep the same patch positions, so the result does not depend on the number of ranks.
    """

    kept: Tensor

    def __init__(self, net: Any, image_size: int, share: float) -> None:
        super().__init__()
        embedding, self.leading, self.is_active = net.patch_embed, net.num_prefix_tokens, False
        with torch.no_grad():
            probe = next(embedding.parameters()).new_zeros(1, 3, image_size, image_size)
            self.patches = embedding(probe).shape[1:-1].numel()
        count = self.leading + max(1, round((1 - share) * self.patches))
        self.register_buffer("kept", torch.arange(count, device=probe.device), persistent=False)
        net.patch_drop = self

    def draw(self, random: np.random.Generator) -> None:
        """Choose the patches for the next step. The buffer changes in place, so that a CUDA graph sees the choice."""
        chosen = random.permutation(self.patches)[: len(self.kept) - self.leading]
        self.kept[self.leading :].copy_(to_device(self.leading + chosen, self.kept.device))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(1, self.kept) if self.is_active else tokens
