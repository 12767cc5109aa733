"""The losses of `train`, as torch modules."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.model.heads import Output
from longtail.trainer.objective.losses import Batch, Loss


def criterion(loss: str | Loss, counts: ArrayLike, *, scale: float = 1.0, **settings: Any) -> "Criterion":
    """Return one of `train`'s losses as a module. `module(logits, labels)` is the mean loss, with its class weights.

    The loss is computed in float32, also under autocast. The mean covers this rank's images alone, as in
    `torch.nn.CrossEntropyLoss`. "influence-balanced" also takes the head's input: `module(logits, labels, features)`.

    Args:
        loss: A name such as "balanced-softmax", "cb-focal" or "ldam", or an instance of your own `longtail.Loss`.
        counts: The number of training images in each class.
        scale: Multiplies the logits, and LDAM's margins. For LDAM as published, pass cosines and set `scale=30`.
        settings: The loss's settings as in a recipe, such as `gamma=1` or `weights="cb"`.

    Raises:
        UserError: There is no such loss or setting, a class has no images, or the loss needs more than logits.
    """
    if isinstance(loss, Loss) and settings:
        raise UserError(f"Give {', '.join(settings)} to {type(loss).__name__} itself.")
    rule = loss if isinstance(loss, Loss) else build_component(Loss, {"name": loss, **settings}, "loss")
    has_state = type(rule).build is not Loss.build or type(rule).after_step is not Loss.after_step
    if has_state or rule.needs_views or rule.needs_whole_batch or rule.needs_head not in (None, "cosine"):
        raise UserError(
            f"The loss {rule.name or type(rule).__name__} needs several views, several heads or a state of its own, "
            "which only longtail.train provides."
        )
    sizes = np.asarray(counts)
    if sizes.ndim != 1 or not len(sizes) or sizes.dtype.kind not in "iuf" or not (sizes > 0).all():
        raise UserError("counts must list the number of training images in each class, and none may be 0.")
    rule.check(sizes)
    return Criterion(rule, sizes, scale)


class Criterion(nn.Module):
    """What `criterion` returns.

    Attributes:
        initial_bias: The value with which `train` fills a new head's biases for this loss, or None. The sigmoid losses
            diverge without it when there are many classes.
    """

    def __init__(self, loss: Loss, counts: np.ndarray, scale: float) -> None:
        super().__init__()
        self.loss, self.scale, self.initial_bias = loss, scale, loss.initial_bias(len(counts))
        # This is not a buffer, because `.half()` on the user's model would round the counts.
        self._counts = torch.tensor(counts, dtype=torch.float32)

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None = None) -> Tensor:
        if logits.shape[1:] != self._counts.shape or labels.shape != logits.shape[:1]:
            raise UserError(
                f"The loss takes logits of images × {len(self._counts):,} classes and one label for each image, not "
                f"the shapes {tuple(logits.shape)} and {tuple(labels.shape)}."
            )
        if features is None and self.loss.needs_features:
            raise UserError(f"The loss {self.loss.name} needs the head's input too: loss(logits, labels, features).")
        counts = self._counts = self._counts.to(logits.device)
        with torch.autocast(logits.device.type, enabled=False):
            logits = self.scale * logits.float()
            output = Output(logits, logits[:, :0] if features is None else features.float(), logits[None], self.scale)
            batch = Batch(counts, output, torch.rand_like(logits) if self.loss.needs_noise else None, (output,))
            return (self.loss.numerators(labels, batch).sum(1) / self.loss.denominators(labels, counts).sum(1)).sum()
