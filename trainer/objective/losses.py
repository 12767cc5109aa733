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
    """Stand in for all-gather when there is only one process, by returning the tensor unchanged."""
    return own


@dataclass(frozen=True)
class Batch:
    """The context that a loss gets along with logits and labels, for one micro-batch on one rank.

    If the loss sets `needs_whole_batch`, it covers all of that rank's micro-batches together.

    Attributes:
        counts: The number of training images in each class, as floats.
        output: The network's `logits` and `features` for the first view of each image.
        noise: Uniform random numbers in [0, 1), as images × classes. None unless the loss sets `needs_noise`.
        views: The network's output for each augmented view of the images. `views[0]` is `output`.
        state: The module that the loss's `build` returned.
        position: The progress of training: `epoch` (from 1), total `epochs`, their ratio `progress`, and `step`.
        sum_over_processes: All-reduces a tensor by summing, without gradient. Collective: call it on all ranks.
        gather: All-gathers a tensor with one row per local image into one with a row per image of the global batch.
            Gradients flow back to every rank. Collective: call it on all ranks. Set `needs_whole_batch` to use it.
        own: This rank's slice of the global batch, so that `gather(x)[own]` is `x`.
        rows: Each image's index in the training set, for a loss that keeps state per image. Generated images come after
            the originals. Under mixing, the loss is called a second time with the labels of the mixed-in images, and
            `rows` then holds their indices.
        candidates: If the set has coarse labels, a mask of the classes that each image may have, as images × classes.
            The label of an image with several is only one of them. Set `takes_coarse_labels` to get such images.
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
    candidates: Tensor | None = None
    head: Classifier | None = None
    log: Callable[[str, Tensor], None] = lambda name, values: None


class Loss(Component):
    """The base class of losses. Subclass it, declare its settings as fields, and implement `per_sample`.

    The trainer averages the loss over the global batch, so the gradient is the same for any number of ranks and
    micro-batches. To keep that true, a loss that compares images with each other must get them from `batch.gather`.

    Class attributes:
        needs_head: The head that the loss needs, such as "cosine".
        needs_noise: Whether `batch.noise` is drawn.
        needs_features: Whether it reads `batch.output.features`. `longtail.criterion` then insists on being given them.
        needs_views: How many augmented views of each image it needs. Several views rule out mixing by default.
        needs_whole_batch: Whether it calls `batch.gather`. With `accumulate`, most images then run forward twice.
        takes_mixed_views: Whether a multi-view loss accepts mixing. All views of an image get the same partner and λ.
        takes_coarse_labels: Whether it reads `batch.candidates`. A subclass that overrides `per_sample` or `numerators`
            does not inherit this.
        balances: Whether it corrects class imbalance by other means than `class_weights` or `prior_shift`.
    """

    needs_head: ClassVar[str | None] = None
    needs_noise: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False
    needs_views: ClassVar[int | None] = None
    needs_whole_batch: ClassVar[bool] = False
    takes_mixed_views: ClassVar[bool] = False
    takes_coarse_labels: ClassVar[bool] = False
    balances: ClassVar[bool] = False

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        """Return the loss of each image.

        With mixup or other mixing, this is called twice: with the images' own labels, and with the labels of the images
        that were mixed in. With an ensemble, it is called for each member.

        Args:
            logits: Images × classes, in float32.
            labels: A class id for each image.
            batch: Class counts, features, the loss's state and more.

        Returns:
            One value for each image, not reduced.
        """
        raise NotImplementedError

    def class_weights(self, counts: Tensor) -> Tensor:
        """Return a weight for each class, given the class sizes. The batch's loss is a mean with these weights."""
        return torch.ones_like(counts)

    def prepare_views(self, views: list[Tensor], noise: Tensor | None) -> list[Tensor]:
        """Change a micro-batch's views before the forward pass. Each is a uint8 tensor of images × 3 × side × side."""
        return views

    def for_backbone(self, backbone: Backbone) -> "Loss":
        """Return this loss with any settings that depend on the backbone filled in."""
        return self

    def build(self, counts: Tensor, width: int) -> nn.Module | None:
        """Build a module for the loss's own parameters and buffers. `per_sample` receives it as `batch.state`.

        The module's parameters are optimised together with the network's, and its parameters and buffers are saved in
        checkpoints. Each run builds a new module. A stage that `continues` the previous stage with the same loss keeps
        it.

        Args:
            counts: The number of training images in each class.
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
        """Return the per-image values of each term of the loss, as terms × images.

        Override this and `denominators` if the loss has several terms that are averaged with different weights.

        A term's value is the sum of its numerators over the global batch, divided by the sum of its denominators.
        """
        return (self.class_weights(batch.counts)[labels] * self.over_members(batch.output, labels, batch))[None]

    def over_members(self, output: Output, labels: Tensor, batch: Batch) -> Tensor:
        """Return `per_sample` of the output's logits. For an ensemble, return its mean over the members."""
        if not output.is_ensemble:
            return self.per_sample(output.logits, labels, batch)
        return torch.stack([self.per_sample(logits, labels, batch) for logits in output.members]).mean(0)

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        """Return each image's weight in each loss term, as terms × images. `labels` covers the global batch."""
        return self.class_weights(counts)[labels][None]

    def prior_shift(self, counts: np.ndarray) -> np.ndarray | None:
        """Return the factor by which this loss scales each class's prior.

        A model that minimises the loss learns a prior proportional to this factor times the class's sampling frequency.
        For weighted cross-entropy, for example, the factor is the class weight.

        Define this method only if the factor is exact, since `--prior` relies on it. If it returns None, the prior is
        estimated on `val` instead. A subclass that overrides `per_sample` or `numerators` must define it again.
        """
        return None

    def exact_prior_shift(self, counts: np.ndarray) -> np.ndarray | None:
        """Return `prior_shift`, or None if a subclass changed the loss's formula but did not override `prior_shift`."""
        return self.prior_shift(counts) if self._fits_formula("prior_shift") else None

    def learns_from_coarse_labels(self) -> bool:
        return self.takes_coarse_labels and self._fits_formula("takes_coarse_labels")

    def _fits_formula(self, attribute: str) -> bool:
        """Tell whether `attribute` was defined with the loss's formula or after it, and so is true of that formula."""
        latest = next(cls for cls in type(self).__mro__ if vars(cls).keys() & {attribute, "per_sample", "numerators"})
        return attribute in vars(latest)

    def corrects_imbalance(self, counts: np.ndarray) -> bool:
        """Return whether the loss treats classes differently by size, through class weights or logit shifts."""
        if self.balances:
            factors = counts
        elif (shift := self.prior_shift(counts)) is not None:
            factors = shift
        else:
            factors = self.class_weights(torch.from_numpy(counts).double()).numpy()
        return bool(np.ptp(np.log(factors)) > 1e-9)

    def initial_bias(self, classes: int) -> float | None:
        """Return the initial value of a new head's biases, or None. Biases set this way get no weight decay."""
        return None

    def check(self, counts: np.ndarray) -> None:
        """Raise a UserError if the settings do not suit these classes."""


def class_weights(counts: Tensor, kind: Weighting, power: float, beta: float) -> Tensor:
    if kind == "cs":
        return (counts.min() / counts) ** power
    if kind == "cb":
        inverse_effective = 1 / torch.expm1(counts * math.log(beta))  # expm1, since 1 - β^n loses precision in float32
        return inverse_effective / inverse_effective.mean()
    return torch.ones_like(counts)


class WeightedLoss(Loss):
    """A loss with optional class weights.

    Attributes:
        weights: "cs" (cost-sensitive) weights each class by (class size) ** -`power`. "cb" (class-balanced) weights it
            by the inverse of its effective number of images, which depends on `beta`.
    """

    weights: Weighting = "none"
    power: float = 1.0
    beta: Beta = 0.9999

    def class_weights(self, counts: Tensor) -> Tensor:
        return class_weights(counts, self.weights, self.power, self.beta)
