"""`start=RUN`: a finished model's head for a set whose classes may differ."""

from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.class_means import class_means
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import Classifier, CosineClassifier, LinearClassifier
from longtail.trainer.model.network import Network


@torch.no_grad()
def take_over_head(session: Session, network: Network, source: Path) -> None:
    """Known classes, matched by name, keep their rows. A new one points at its mean features."""
    stored, metadata = load_model(source)
    names, head = session.data.class_names, network.head
    if metadata.output_classes == names and metadata.architecture.head == network.architecture.head:
        head.load_state_dict(stored.head.state_dict())
        session.log.say(f"Starting from {source}, with all its {len(names):,} classes.")
        return
    if not isinstance(head, LinearClassifier | CosineClassifier):
        raise UserError(
            f"The head of {source} cannot become a {network.architecture.head['name']} head for these classes. "
            f"To take its backbone alone, give pretrained={source} in place of start."
        )
    trained = set(metadata.trained_classes)
    their_rows = {name: row for row, name in enumerate(metadata.output_classes) if name in trained}
    known = torch.tensor([name in their_rows for name in names])
    rows = [their_rows[name] for name in names if name in their_rows]
    session.log.say(
        f"Starting from {source}: {len(rows):,} classes keep their weights, {len(names) - len(rows):,} are new."
    )

    their_weight, their_bias = _rows_for(head, stored.head, session, network)
    weight, bias = torch.zeros(head.weight.shape), torch.zeros(len(names))
    weight[known], bias[known] = their_weight[rows], their_bias[rows]
    if not known.all():
        features, labels = session.training_features(network), session.data.pool().labels
        means = class_means(features, labels, len(names))
        typical = list(their_rows.values())
        weight[~known] = means[~known] * their_weight[typical].norm(dim=1).mean()
        if isinstance(head, LinearClassifier) and rows:
            # All features lean towards any class's mean, so a new row would outbid the trained ones on every image.
            centre = features.mean(0).cpu()
            centre = centre / centre.norm() if head.unit_features else centre
            bias[~known] = (weight[known] @ centre + bias[known]).mean() - weight[~known] @ centre
    head.weight.copy_(weight)
    if isinstance(head, LinearClassifier):
        head.bias.copy_(bias)


def _rows_for(head: Classifier, theirs: Classifier, session: Session, network: Network) -> tuple[torch.Tensor, ...]:
    """Their weights and biases, scaled for the features that `head` reads."""
    if isinstance(head, CosineClassifier) and isinstance(theirs, CosineClassifier):
        return theirs.weight, torch.zeros(len(theirs.weight))
    weight, bias = theirs.folded()
    if isinstance(head, CosineClassifier):
        return torch.nn.functional.normalize(weight), bias
    if head.unit_features != theirs.unit_features:
        length = float(np.mean(session.training_features(network).norm(dim=1).cpu().numpy()))
        weight = weight * length if head.unit_features else weight / length
    return weight, bias
