"""The class distribution that probabilities assume, and shifting them to another."""

from typing import Literal

import numpy as np

from longtail.trainer.model.files import ModelMetadata

Prior = Literal["balanced", "train"]
PRIORS: tuple[Prior, ...] = ("balanced", "train")
SAME_WITHIN = 0.05  # in log probability


def distribution(metadata: ModelMetadata, prior: Prior) -> np.ndarray:
    counts = np.array(metadata.train_counts, float)
    weights = counts if prior == "train" else np.sign(counts)
    return weights / weights.sum()


def logit_shift(metadata: ModelMetadata, prior: Prior | None) -> np.ndarray:
    """What to add to each output's logit, by Bayes' rule."""
    ids = metadata.output_ids
    if prior is None:
        return np.zeros(len(ids), np.float32)
    own, wanted = np.array(metadata.prior)[ids], distribution(metadata, prior)[ids]
    return np.log(np.divide(wanted, own, out=np.ones(len(ids)), where=own > 0)).astype(np.float32)


def prior_name(metadata: ModelMetadata) -> str:
    """`balanced`, `train`, or `other` for a recipe that corrects only partly, or twice."""
    return next((prior for prior in PRIORS if np.abs(logit_shift(metadata, prior)).max() < SAME_WITHIN), "other")
