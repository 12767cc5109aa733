"""A user's own changes to training images, made after those of `augment`."""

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
    """What is known of the images that one process augments in a step.

    Attributes:
        labels: Each image's class id, on the host.
        counts: The training images of each class, on the host.
        noise: Images × the augmentation's `noise_columns`, uniform in [0, 1), on the images' device.
        seeds: A seed for each image. Like its noise, it does not depend on the number of processes.
        view: Which of the stage's views these are, counted from 0.
        position: The step's `epoch` (from 1), the schedule's `epochs`, their ratio `progress`, and its `step`.
    """

    labels: np.ndarray
    counts: np.ndarray
    noise: Tensor
    seeds: np.ndarray
    view: int
    position: Position


class Augmentation(Component):
    """A random change to training images. Subclass it, declare its settings as fields, and write `one` or `many`.

    It acts on every view, on the device, after the stage's `augment` and before any mixing.

    Class attributes:
        noise_columns: How many random numbers `many` gets for each image.
    """

    noise_columns: ClassVar[int] = 0

    def one(self, image: Tensor, label: int) -> Tensor:
        """One image of 3 × side × side bytes, changed.

        Torch's generator for the CPU is seeded for this image, so torchvision's transforms can be used as they are.
        """
        raise NotImplementedError

    def many(self, images: Tensor, context: AugmentationContext) -> Tensor:
        """Images × 3 × side × side bytes, changed all at once, which is faster. Take all chance from the `context`."""
        changed = []
        for image, label, seed in zip(images, context.labels.tolist(), context.seeds.tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            changed.append(_checked(self, self.one(image, label), image))
        return torch.stack(changed)


def own_augmented(part: Augmentation, images: Tensor, step: Step, view: int, rows: slice, counts: np.ndarray) -> Tensor:
    """`images` are the step's `rows`. Every choice is drawn for the global batch, then sliced."""
    random, total = step.random(Purpose.OWN_AUGMENTATION, view), len(step.rows)
    seeds = random.integers(2**62, size=total)[rows]
    noise = to_device(random.random((total, part.noise_columns), np.float32)[rows], images.device)
    context = AugmentationContext(step.labels[rows], counts, noise, seeds, view, step.position)
    return _checked(part, part.many(images, context), images)


def _checked(part: Augmentation, changed: Tensor, given: Tensor) -> Tensor:
    def described(value: object) -> str:
        return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

    if described(changed) != described(given):
        raise UserError(
            f"The augmentation {short_name(part.name)} must return {described(given)}, as it was given, "
            f"not {described(changed)}. The network normalises the images itself."
        )
    return changed
