"""Predictions from given logits, without a network."""

import numpy as np
import torch

from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.evaluation.predictions import Scorer
from longtail.trainer.evaluation.selection import Selection
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Architecture


def metadata_of(train_counts, names=None):
    shape = {"model": "none", "norm": "batch", "image_size": 8, "preprocessing": Preprocessing(), "head": {}}
    return ModelMetadata(
        architecture=Architecture(**shape, outputs=np.count_nonzero(train_counts)),
        classes=names or [f"class {label}" for label in range(len(train_counts))],
        train_counts=list(train_counts),
        prior=(np.array(train_counts) / sum(train_counts)).tolist(),
        short_side=0,
    )


def predictions_of(logits, labels, metadata, prior=None):
    scorer = Scorer(metadata, torch.device("cpu"), prior)
    summaries = scorer.summarise(torch.tensor(logits, dtype=torch.float32))
    return scorer.predictions(summaries, Selection(np.arange(len(labels)), np.array(labels)))
