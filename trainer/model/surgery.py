"""Changing a trained head: adapting it to new classes for `start=RUN`, and converting it to one linear layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.model.blocks import products
from longtail.trainer.model.heads import Classifier, CosineClassifier, Linear, LinearClassifier
from longtail.trainer.model.network import Network, exact_float32

CLASSES_FOR_MARGIN = 2048  # a sample of this size is enough to estimate the median margin


class ClassFeatures(NamedTuple):
    """Statistics of the backbone's features on the training images of the new data set."""

    directions: Tensor  # classes × width: each class's mean feature, scaled to length 1
    lengths: Tensor  # each class's mean feature norm
    length: float  # the mean feature norm of all images


@torch.no_grad()
def take_over_rows(
    head: LinearClassifier | CosineClassifier,
    classes: Sequence[str],
    theirs: Classifier,
    their_rows: dict[str, int],
    features: Callable[[], ClassFeatures],
) -> None:
    """Initialise `head` from the trained classifier `theirs`, which may have other classes.

    A class that is listed in `their_rows` gets a copy of its trained weight row. A new class gets a row in the
    direction of its mean feature. Calling `features` costs a pass over the images, so it is called only when needed.
    """
    known = torch.tensor([name in their_rows for name in classes])
    rows = [their_rows[name] for name in classes if name in their_rows]
    their_weight, their_bias = _rows_for(head, theirs, features)
    weight, bias = torch.zeros(head.weight.shape), torch.zeros(len(classes))
    weight[known], bias[known] = their_weight[rows], their_bias[rows]
    if not known.all():
        means, lengths, _ = features()
        if not rows:
            weight = means * their_weight.norm(dim=1).mean()
        elif isinstance(head, CosineClassifier):
            weight[~known] = _cosine_rows(weight, means, known) * weight[known].norm(dim=1).mean()
        else:
            centres = means if head.unit_features else means * lengths[:, None].to(means)
            weight[~known] = means[~known] * weight[known].norm(dim=1).mean()
            wanted = _winning_logits(centres, weight[known], bias[known], known)
            bias[~known] = wanted - (weight * centres)[~known].sum(1)
    head.weight.copy_(weight)
    if isinstance(head, LinearClassifier):
        head.bias.copy_(bias)


def _winning_logits(centres: Tensor, weight: Tensor, bias: Tensor | float, known: Tensor) -> Tensor:
    """Return the target logit for each new class, at that class's mean feature.

    The target is the best logit of any known class there, plus the median margin by which known classes win at their
    own mean features.

    `centres` holds every class's mean feature, while `weight` and `bias` cover only the known classes. Without this
    target, a weight row that is just a class mean would be similar to every image's features, and would beat the
    trained rows everywhere.
    """
    sample = torch.randperm(len(weight), generator=torch.Generator().manual_seed(0))[:CLASSES_FOR_MARGIN, None]
    margins, to_beat = weight.new_empty(len(sample)), weight.new_empty(len(known) - len(weight))
    for rows, logits in products(centres[known.nonzero()[sample[:, 0], 0]], weight):
        at_own = logits.add_(bias).gather(1, sample[rows])[:, 0]
        margins[rows] = at_own - logits.scatter_(1, sample[rows], logits.amin(1, keepdim=True)).amax(1)
    for rows, logits in products(centres[~known], weight):
        to_beat[rows] = logits.add_(bias).amax(1)
    return to_beat + margins.median().abs()


def _cosine_rows(weight: Tensor, means: Tensor, known: Tensor) -> Tensor:
    """Return the weight rows of the new classes in a cosine head.

    A cosine head has no bias to adjust, so each row is rotated away from its class's mean feature until its cosine with
    that mean equals the target from `_winning_logits`.
    """
    wanted = _winning_logits(means, F.normalize(weight[known]), 0.0, known).clamp(-1, 1)[:, None]
    new, shared = means[~known], means.mean(0)
    away = F.normalize(new * (new @ shared)[:, None] - shared)
    return wanted * new + (1 - wanted**2).sqrt() * away


def _rows_for(head: Classifier, theirs: Classifier, features: Callable[[], ClassFeatures]) -> tuple[Tensor, ...]:
    """The weights and biases of `theirs`, rescaled if only one of the two heads normalises its features."""
    if isinstance(head, CosineClassifier) and isinstance(theirs, CosineClassifier):
        return theirs.weight, torch.zeros(len(theirs.weight))
    weight, bias = theirs.folded()
    if isinstance(head, CosineClassifier):
        return F.normalize(weight), bias
    if head.unit_features != theirs.unit_features:
        weight = weight * features().length if head.unit_features else weight / features().length
    return weight, bias


def with_linear_head(network: Network, weight: Tensor, bias: Tensor) -> Network:
    """Return a network with the same backbone and a linear head. It normalises features if the old head did."""
    unit_features = network.head.unit_features
    head = LinearClassifier(weight.shape[1], len(weight), unit_features).to(weight)
    head.load_state_dict({"weight": weight, "bias": bias})
    settings = Linear(name="linear", unit_features=unit_features).model_dump()
    architecture = network.architecture.model_copy(update={"head": settings, "outputs": len(weight)})
    return Network(architecture, network.backbone, head).to(weight.device).eval()


@torch.no_grad()
def folded(network: Network) -> Network | None:
    """An equivalent network with a linear head, or None if no linear layer can replace the present head."""
    try:
        weight, bias = network.eval().head.folded()
    except NotImplementedError:
        return None
    plain = with_linear_head(network, weight, bias)
    # A user's head may override `forward` but inherit a `folded` that no longer matches it. So compare the logits of
    # the two networks on random images.
    size = network.architecture.image_size
    probe = torch.randint(256, (2, 3, size, size), generator=torch.Generator().manual_seed(0))
    with exact_float32(network):
        own, folded_logits = (each(probe.to(weight.device)).logits for each in (network, plain))
    return plain if (own - folded_logits).abs().max() <= 1e-3 * own.abs().max() else None
