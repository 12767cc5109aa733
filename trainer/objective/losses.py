"""The base class of losses, and the class weights that several of them use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from longtail.trainer.config.settings.components import Component
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.heads import Classifier, Output
from longtail.trainer.plan.plan import Position

Beta = Annotated[float, Field(gt=0, lt=1)]
Weighting = Literal["none", "cs", "cb"]


Sum = Callable[[Tensor], Tensor]
Gather = Callable[[Tensor], Tensor]
ALL = slice(None)


def alone(own: Tensor) -> Tensor:
    """The all-gather of a single process, which already holds the whole batch."""
    return own


@dataclass(frozen=True)
class Batch:
    """What a loss may use beside logits and labels. It covers one micro-batch of one process.

    For a loss that `needs_whole_batch`, it covers all that process's micro-batches.

    Attributes:
        counts: The training images of each class, as floats.
        output: The network's `logits` and `features` for the first view of each image.
        noise: Images × classes, uniform in [0, 1), if the loss sets `needs_noise`.
        views: The output for every view, if the stage has further `views`. The first is `output`.
        state: The module that the loss's `build` returned.
        position: The step's `epoch` (from 1), the schedule's `epochs`, their ratio `progress`, and its `step`.
        sum_over_processes: All-reduces a tensor by summing, without gradient. Collective: call it on all ranks.
        gather: All-gathers a tensor with one row per local image into one with a row per image of the global batch.
            Gradients flow back to every rank. Collective: call it on all ranks. Set `needs_whole_batch` to use it.
        own: Where these images lie in the global batch, so that `gather(x)[own]` is `x`.
        rows: Each image's index in the training set, for a loss that keeps state per image. Generated images come
            after the originals. When the loss is called with the partners' labels, these are the partners' indices.
        head: The network's classifier.
        log: `log(name, values)` takes one value per image, and logs their mean over the epoch as `loss_NAME`.
    """

    counts: Tensor
    output: Output
    noise: Tensor | None = None
    views: tuple[Output, ...] = ()
    state: Any = None
    position: Position = Position()  # noqa: RUF009 (immutable)
    sum_over_processes: Sum = Tensor.detach
    gather: Gather = alone
    own: slice = field(default_factory=lambda: ALL)
    rows: Tensor | None = None
    head: Classifier | None = None
    log: Callable[[str, Tensor], None] = lambda name, values: None


class Loss(Component):
    """The base of every loss. Subclass it, declare its settings as fields, and write `per_sample`.

    The engine reduces over the global batch, so the gradient is the same on any number of processes and micro-batches,
    as long as an image's loss reads other images only through `batch.gather`.

    Class attributes:
        needs_head: The head that the loss needs, such as "cosine".
        needs_noise: Whether `batch.noise` is drawn.
        needs_views: How many augmented views of each image it needs in all. By default, such a loss forbids mixing.
        needs_whole_batch: Whether it calls `batch.gather`. With `accumulate`, most images then run forward twice.
        takes_mixed_views: Whether a loss with several views allows a mixing that has one function per view.
        balances: Whether it corrects class imbalance by other means than `class_weights` or `prior_shift`.
    """

    needs_head: ClassVar[str | None] = None
    needs_noise: ClassVar[bool] = False
    needs_views: ClassVar[int | None] = None
    needs_whole_batch: ClassVar[bool] = False
    takes_mixed_views: ClassVar[bool] = False
    balances: ClassVar[bool] = False

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        """The loss of each image. Under mixing it is called twice: with each image's label, and with its partner's.

        Args:
            logits: Images × classes, in float32.
            labels: A class id for each image.
            batch: Class counts, features, the loss's state and more.

        Returns:
            One value for each image, not reduced.
        """
        raise NotImplementedError

    def class_weights(self, counts: Tensor) -> Tensor:
        """A weight for each class, given its training images. The loss is the mean under these weights."""
        return torch.ones_like(counts)

    def prepare_views(self, views: list[Tensor], noise: Tensor | None) -> list[Tensor]:
        """Change a micro-batch's views before the forward pass. Each is a uint8 tensor of images × 3 × side × side."""
        return views

    def for_backbone(self, backbone: Backbone) -> "Loss":
        """Return this loss with any settings that depend on the backbone filled in."""
        return self

    def build(self, counts: Tensor, width: int) -> nn.Module | None:
        """Build a module for the loss's own parameters and buffers. `per_sample` receives it as `batch.state`.

        It is made anew for each run. Its parameters are optimised with the network's, and they and its buffers are
        checkpointed. It carries over into a stage that `continues` with the same loss.

        Args:
            counts: The training images of each class.
            width: The number of features that the backbone gives.
        """
        return None

    def before_step(self, state: Any, position: Position) -> None:
        """Called before each step's first micro-batch, with the module from `build`."""

    def after_step(self, state: Any, sum_over_processes: Sum) -> None:
        """Called after each optimiser step, with the module from `build`.

        A checkpoint holds only the state of rank 0. To keep the state equal on all ranks, collect local statistics in
        `per_sample`, and all-reduce them here with `sum_over_processes(tensor)`.
        """

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        """Return terms × images. Override this and `denominators` if the loss's terms are averaged differently.

        A term's value is the sum of its numerators over the global batch, divided by the sum of its denominators.
        """
        return (self.class_weights(batch.counts)[labels] * self.per_sample(batch.output.logits, labels, batch))[None]

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        """Return each image's weight in each term, as terms × images. `labels` covers the whole global batch."""
        return self.class_weights(counts)[labels][None]

    def prior_shift(self, counts: np.ndarray) -> np.ndarray | None:
        """Return, for each class, the prior of a model that minimises this loss divided by the sampler's frequency.

        Define it only if it is exact, since `--prior` relies on it. With None, the prior is fitted on `val`. A subclass
        that overrides `per_sample` or `numerators` does not inherit it.
        """
        return None

    def exact_prior_shift(self, counts: np.ndarray) -> np.ndarray | None:
        """Return `prior_shift`, or None if a subclass has changed the loss's formula without redefining it."""
        for cls in type(self).__mro__:
            if "prior_shift" in vars(cls):
                return self.prior_shift(counts)
            if "per_sample" in vars(cls) or "numerators" in vars(cls):
                break
        return None

    def corrects_imbalance(self, counts: np.ndarray) -> bool:
        """Whether the loss weights or shifts the classes unequally."""
        if self.balances:
            factors = counts
        elif (shift := self.prior_shift(counts)) is not None:
            factors = shift
        else:
            factors = self.class_weights(torch.from_numpy(counts).double()).numpy()
        return bool(np.ptp(np.log(factors)) > 1e-9)

    def initial_bias(self, classes: int) -> float | None:
        """Return an initial value for a new head's biases, if the loss needs one. They then get no weight decay."""
        return None

    def check(self, counts: np.ndarray) -> None:
        """Raise a UserError if the settings do not suit these classes."""


def class_weights(counts: Tensor, kind: Weighting, power: float, beta: float) -> Tensor:
    if kind == "cs":
        return (counts.min() / counts) ** power
    if kind == "cb":
        inverse_effective = 1 / torch.expm1(counts * math.log(beta))  # 1 - β^n loses its digits in float32
        return inverse_effective / inverse_effective.mean()
    return torch.ones_like(counts)


class WeightedLoss(Loss):
    """A loss with optional class weights.

    Attributes:
        weights: "cs" (cost-sensitive) weights each class by its size to the power of minus `power`. "cb"
            (class-balanced) weights it by the inverse of its effective number of images, which depends on `beta`.
    """

    weights: Weighting = "none"
    power: float = 1.0
    beta: Beta = 0.9999

    def class_weights(self, counts: Tensor) -> Tensor:
        return class_weights(counts, self.weights, self.power, self.beta)
