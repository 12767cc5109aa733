"""What a stage predicts: the classes, or a pretext that needs no labels."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.settings.parts import Part, register


@register("classes")
class Task(Part):
    """The base predicts the classes."""

    predicts_classes: ClassVar[bool] = True

    def counts(self, class_counts: np.ndarray) -> np.ndarray:
        """How common each output is."""
        return class_counts

    def labels(self, classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return classes

    def images(self, images: Tensor, labels: Tensor) -> Tensor:
        return images


@register("rotation")
class Rotation(Task):
    predicts_classes = False

    def counts(self, class_counts: np.ndarray) -> np.ndarray:
        return np.ones(4, np.int64)

    def labels(self, classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.permutation(np.tile(np.arange(4), len(classes) // 4 + 1))[: len(classes)]

    def images(self, images: Tensor, labels: Tensor) -> Tensor:
        turned = images
        for quarters in (1, 2, 3):
            turned = torch.where(labels[:, None, None, None] == quarters, images.rot90(quarters, (2, 3)), turned)
        return turned
