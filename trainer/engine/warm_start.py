"""`start=RUN`: a finished model's head for a set whose classes may differ."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.class_means import class_means
from longtail.trainer.model.files import read_model
from longtail.trainer.model.heads import Classifier, CosineClassifier, LinearClassifier
from longtail.trainer.model.network import Network
from longtail.trainer.model.weights import head_misfit


@torch.no_grad()
def take_over_head(session: Session, network: Network, source: Path) -> None:
    """Known classes, matched by name, keep their rows. A new one points at its mean features."""
    stored = read_model(source)
    metadata, (settings, weights) = stored.metadata, stored.trained_head()
    names, head = session.data.class_names, network.head
    if metadata.output_classes == names and settings == network.architecture.head:
        head.load_state_dict(weights)
        session.log.say(f"Starting from {source}, with all its {len(names):,} classes.")
        return
    if not isinstance(head, LinearClassifier | CosineClassifier):
        raise head_misfit(source, network.architecture.head["name"])
    trained = set(metadata.trained_classes)
    their_rows = {name: row for row, name in enumerate(metadata.output_classes) if name in trained}
    known = torch.tensor([name in their_rows for name in names])
    rows = [their_rows[name] for name in names if name in their_rows]
    session.log.say(
        f"Starting from {source}: {len(rows):,} classes keep their weights, {len(names) - len(rows):,} are new."
    )

    their_weight, their_bias = _rows_for(head, stored.network().head, session, network)
    weight, bias = torch.zeros(head.weight.shape), torch.zeros(len(names))
    weight[known], bias[known] = their_weight[rows], their_bias[rows]
    if not known.all():
        features, labels = session.training_features(network), session.data.pool().labels
        means = class_means(features, labels, len(names))
        if not rows:
            weight = means * their_weight.norm(dim=1).mean()
        elif isinstance(head, CosineClassifier):
            weight[~known] = _cosine_rows(weight, means, known) * weight[known].norm(dim=1).mean()
        else:
            lengths = np.bincount(labels, features.norm(dim=1).cpu().numpy()) / session.data.counts
            centres = means if head.unit_features else means * torch.from_numpy(lengths[:, None]).to(means)
            weight[~known] = means[~known] * weight[known].norm(dim=1).mean()
            wanted = _winning_logits(F.linear(centres, weight[known], bias[known]), known)
            bias[~known] = wanted - (weight * centres)[~known].sum(1)
    head.weight.copy_(weight)
    if isinstance(head, LinearClassifier):
        head.bias.copy_(bias)


def _winning_logits(logits: Tensor, known: Tensor) -> Tensor:
    """What each new class needs at its own mean, to win there by as much as the known ones typically do at theirs.

    `logits` are those of the known classes at every class's mean. A plain mean as a row is close to all images'
    features, and would outbid trained rows everywhere.
    """
    at_own = logits[known]
    margins = at_own.diagonal() - at_own.clone().fill_diagonal_(at_own.min().item()).amax(1)
    return logits[~known].amax(1) + margins.median().abs()


def _cosine_rows(weight: Tensor, means: Tensor, known: Tensor) -> Tensor:
    """Having no bias, each new class's mean is turned away from what all classes share until it is that strong."""
    wanted = _winning_logits(means @ F.normalize(weight[known]).T, known).clamp(-1, 1)[:, None]
    new, shared = means[~known], means.mean(0)
    away = F.normalize(new * (new @ shared)[:, None] - shared)
    return wanted * new + (1 - wanted**2).sqrt() * away


def _rows_for(head: Classifier, theirs: Classifier, session: Session, network: Network) -> tuple[Tensor, ...]:
    """Their weights and biases, scaled for the features that `head` reads."""
    if isinstance(head, CosineClassifier) and isinstance(theirs, CosineClassifier):
        return theirs.weight, torch.zeros(len(theirs.weight))
    weight, bias = theirs.folded()
    if isinstance(head, CosineClassifier):
        return F.normalize(weight), bias
    if head.unit_features != theirs.unit_features:
        length = session.training_features(network).norm(dim=1).mean().item()
        weight = weight * length if head.unit_features else weight / length
    return weight, bias
