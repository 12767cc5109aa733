"""The model that a run leaves for use."""

import numpy as np

from longtail.trainer.engine.session import Session
from longtail.trainer.model.files import MODEL, ModelMetadata, save_model
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.recipe.stages import Stage


def model_metadata(session: Session, stage: Stage, architecture: Architecture) -> ModelMetadata:
    data = session.data
    prior = np.zeros(len(data.shard_set.classes))
    prior[data.class_ids] = stage.prior(data.counts)
    return ModelMetadata(
        architecture=architecture,
        classes=data.shard_set.classes,
        train_counts=data.train.record.counts,
        prior=prior.tolist(),
        short_side=data.train.record.short_side,
    )


def ship_model(session: Session, network: Network) -> None:
    """Write the last stage's network as the run's model. Every process calls this."""
    metadata = model_metadata(session, session.recipe.stages[-1], network.architecture)
    session.group.on_main(lambda: save_model(session.folder / MODEL, network, metadata))
