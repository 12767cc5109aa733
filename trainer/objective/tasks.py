"""What a stage predicts: the classes, or the labels of a self-supervised pretext task."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.config.settings.components import Component, register


@register("classes")
class Task(Component):
    """What a stage's network predicts for each image. The base class predicts the image's class.

    For a pretext task, subclass it, set `predicts_classes = False`, and implement `counts`, `labels` and `images`. The
    stage then trains with cross-entropy and is not evaluated, and the next stage gets a new head.
    """

    predicts_classes: ClassVar[bool] = True

    def counts(self, class_counts: np.ndarray) -> np.ndarray:
        """Return the relative frequency of each of the task's labels, given the number of images in each class."""
        return class_counts

    def labels(self, classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return the target for each image of a global batch.

        Args:
            classes: Each image's class id.
            random: The step's generator, which is the same in every process.
        """
        return classes

    def images(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the network's input for a micro-batch, with the shape and type of `images`.

        Args:
            images: The augmented uint8 images on the device, as images × 3 × side × side.
            labels: These images' targets, as returned by the `labels` method.
        """
        return images


@register("rotation")
class Rotation(Task):
    """Rotation prediction (Gidaris et al. 2018): was the image turned by 0, 90, 180 or 270 degrees?"""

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
