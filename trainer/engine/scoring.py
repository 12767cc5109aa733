"""Scoring a stage's network, and knowing which images a stored score belongs to."""

from pathlib import Path

from longtail.common.files import digest
from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.shipping import model_metadata
from longtail.trainer.evaluation.scores import Predictions
from longtail.trainer.model.network import Network
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.run.results import RESULTS, read_results
from longtail.trainer.settings.schema import Config


def scored_split(config: Config, shard_set: ShardSet) -> str:
    return config.scored_split or shard_set.scored_split


def scored_on(session: Session) -> str:
    """Changes whenever a score would."""
    split = session.data.shard_set.split(scored_split(session.config, session.data.shard_set))
    return digest([split.name, split.record.fingerprint, session.config.groups.model_dump()])


def has_current_results(folder: Path, config: Config, shard_set: ShardSet) -> bool:
    if not (folder / RESULTS).exists():
        return False
    results = read_results(folder)
    wanted = shard_set.manifest.fingerprint, scored_split(config, shard_set), config.groups.model_dump()
    return (results["fingerprint"], results["split"], results["groups"]) == wanted


def stage_predictions(session: Session, stage: Stage, network: Network, split: str) -> Predictions:
    """The split that results are given on is scored in float32; any other in the run's precision."""
    return session.evaluator.predictions(
        network,
        model_metadata(session, stage, network.architecture),
        session.data.loader(split),
        exact=split == scored_split(session.config, session.data.shard_set),
        frozen=stage.uses_cached_features,
    )
