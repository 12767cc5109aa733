"""A finished model's scores on any set."""

from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.common.terminal import progress
from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.evaluation.scores import Scorer, evaluation
from longtail.trainer.load.loader import MAX_WORKERS, Loader
from longtail.trainer.result.predictor import Predictor
from longtail.trainer.run.results import RESULTS, read_results
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Groups

BATCH_SIZE = 64
NAMES_SHOWN = 5


@torch.no_grad()
def evaluate_run(run: Path, shard_set: ShardSet, split_name: str | None = None) -> Settings:
    predictor = Predictor(run)
    metadata, device, architecture = predictor.metadata, predictor.device, predictor.metadata.architecture
    only_split = next(iter(shard_set.manifest.splits)) if len(shard_set.manifest.splits) == 1 else None
    split = shard_set.split(split_name or only_split or shard_set.scored_split)

    own_ids = {name: label for label, name in enumerate(metadata.classes)}
    if unknown := [
        name
        for name, count in zip(shard_set.classes, split.record.counts, strict=True)
        if count and name not in own_ids
    ]:
        raise UserError(
            f"{len(unknown):,} of the classes in {shard_set.folder} are not among those of {run}, "
            f"such as {', '.join(map(repr, unknown[:NAMES_SHOWN]))}. Classes are matched by name."
        )
    labels = np.array([own_ids.get(name, -1) for name in shard_set.classes])[split.labels]

    workers = min(MAX_WORKERS, usable_cores()) if device.type == "cuda" else 0
    loader = Loader(split, architecture.image_size, architecture.preprocessing, device, workers)
    scorer, summaries = Scorer(metadata, device), []
    with progress("Evaluating", len(split)) as advance:
        for images in loader.evaluation(np.array_split(np.arange(len(split)), -(-len(split) // BATCH_SIZE))):
            summaries.append(scorer.summarise(predictor.network(images).logits))
            advance(len(images))
    groups = Groups(**read_results(run)["groups"]) if (run / RESULTS).is_file() else Groups()
    about = shard_set.manifest.model_dump(include={"dataset", "differences"})
    scores = evaluation(scorer.predictions(torch.cat(summaries).cpu(), labels), groups)
    return {"split": split.name, "fingerprint": shard_set.manifest.fingerprint, **about, **scores}
