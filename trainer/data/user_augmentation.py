"""User-defined augmentations, which apply after the built-in ones."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import Component
from longtail.trainer.config.settings.user_code import short_name
from longtail.trainer.data.transfer import to_device
from longtail.trainer.plan.plan import Position, Step
from longtail.trainer.plan.seeds import Purpose


@dataclass(frozen=True)
class AugmentationContext:
    """Information about the images that one rank augments in a step.

    Attributes:
        labels: Each image's class id, on the host.
        counts: The number of training images in each class, on the host.
        noise: `noise_columns` uniform random numbers in [0, 1) for each image, on the images' device.
        seeds: A random seed for each image. Like `noise`, it does not depend on the number of processes.
        view: Which augmented view this is, counted from 0, in a stage that makes several views of each image.
        position: The progress of training: `epoch` (from 1), total `epochs`, their ratio `progress`, and `step`.
    """

    labels: np.ndarray
    counts: np.ndarray
    noise: Tensor
    seeds: np.ndarray
    view: int
    position: Position


class Augmentation(Component):
    """A random change to training images. Subclass it, declare settings as fields, and implement `one` or `many`.

    It is applied on the device to every view of an image, after the stage's built-in `augment` and before any mixing
    such as mixup.

    Class attributes:
        noise_columns: How many random numbers `many` gets for each image.
    """

    noise_columns: ClassVar[int] = 0

    def one(self, image: Tensor, label: int) -> Tensor:
        """Augment one uint8 image of 3 × side × side, and return a tensor of the same shape and dtype.

        Torch's CPU generator is seeded for this image, so torchvision's transforms can be used as they are.
        """
        raise NotImplementedError

    def many(self, images: Tensor, context: AugmentationContext) -> Tensor:
        """Augment a whole uint8 batch of images × 3 × side × side. This is faster than calling `one` per image.

        Take every random number from `context`, so that the result does not depend on the number of ranks.
        """
        changed = []
        for image, label, seed in zip(images, context.labels.tolist(), context.seeds.tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            changed.append(_checked(self, self.one(image, label), image))
        return torch.stack(changed)


def own_augmented(
    component: Augmentation, images: Tensor, step: Step, view: int, rows: slice, counts: np.ndarray
) -> Tensor:
    """Apply a user's augmentation to this rank's images, which are the slice `rows` of the global batch."""
    random, total = step.random(Purpose.OWN_AUGMENTATION, view), len(step.rows)
    seeds = random.integers(2**62, size=total)[rows]
    noise = to_device(random.random((total, component.noise_columns), np.float32)[rows], images.device)
    context = AugmentationContext(step.labels[rows], counts, noise, seeds, view, step.position)
    return _checked(component, component.many(images, context), images)


def _checked(component: Augmentation, changed: Tensor, given: Tensor) -> Tensor:
    def described(value: object) -> str:
        return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

    if described(changed) != described(given):
        raise UserError(
            f"The augmentation {short_name(component.name)} must return {described(given)}, as it was given, "
            f"not {described(changed)}. The network normalises the images itself."
        )
    return changed
