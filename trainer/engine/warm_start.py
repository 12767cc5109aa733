"""`start=RUN`: a finished model's head for a set whose classes may differ."""

from pathlib import Path

import torch
import torch.nn.functional as F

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
        means = class_means(session.training_features(network), session.data.pool().labels, len(names))
        trained_rows = list(their_rows.values())
        weight[~known] = _like(their_weight[trained_rows], means)[~known]
        bias[~known] = their_bias[trained_rows].mean()
    head.weight.copy_(weight)
    if isinstance(head, LinearClassifier):
        head.bias.copy_(bias)


def _like(trained: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
    """Class means as rows beside trained ones: as long, and leaning as little towards what all images share.

    A plain mean is close to every image's features, and would outbid the trained rows on all of them.
    """
    shared = F.normalize(means.mean(0), dim=0)
    lean = (F.normalize(trained) @ shared).mean()
    own = F.normalize(means - torch.outer(means @ shared, shared))
    return trained.norm(dim=1).mean() * (lean * shared + (1 - lean**2).sqrt() * own)


def _rows_for(head: Classifier, theirs: Classifier, session: Session, network: Network) -> tuple[torch.Tensor, ...]:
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
