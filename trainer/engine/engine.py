"""A recipe from its first unfinished stage to its results."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.compare.sharing import SharedEpochs
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests
from longtail.trainer.engine.finishing import write_results
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.training import Training
from longtail.trainer.evaluation.scores import Predictions, accuracies
from longtail.trainer.model.network import Network
from longtail.trainer.recipe.checks import check_division, warnings
from longtail.trainer.recipe.resolve import Recipe
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.run.checkpoints import Checkpoint, Progress
from longtail.trainer.run.folder import claimed
from longtail.trainer.run.log import check_trackers
from longtail.trainer.run.results import RESULTS, read_results
from longtail.trainer.settings.base import Settings


def run_recipe(
    recipe: Recipe,
    shard_set: ShardSet,
    folder: Path,
    group: ProcessGroup,
    stop: StopRequests,
    shared: SharedEpochs | None = None,
) -> Settings:
    """Start or continue the run in `folder`, and return its results. Asked to stop, it saves and raises `Stopped`."""
    check_division(recipe.config, recipe.stages, group.size)
    check_trackers(recipe.config)
    group.check(recipe.config)
    with ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(claimed(folder, recipe, shard_set.manifest)))
        stop.files.append(folder / STOP)
        if not group.on_main((folder / RESULTS).exists):
            session = Session(recipe, shard_set, group, folder, stop)
            with closing(session.log), advising_on_memory(recipe, group.size):
                Engine(session, shared).run()
        return group.on_main(lambda: read_results(folder))


class Engine:
    def __init__(self, session: Session, shared: SharedEpochs | None) -> None:
        self.session, self.group, self.say, self.shared = session, session.group, session.log.say, shared
        self._predictions: dict[str, Predictions] = {}

    def run(self) -> None:
        session, stages = self.session, self.session.recipe.stages
        self._announce()
        try:
            for stage in stages:
                self._run_stage(stage)
            predictions = self._predictions.get(stages[-1].name)
            if predictions is None:
                network = self.group.place(session.end_of(stages[-1]).network(), session.config)
                predictions = session.predictions(stages[-1], network, session.shard_set.scored_split)
        except Stopped:
            self.say("Stopped. The same command continues the run.")
            raise
        self.group.on_main(lambda: write_results(session, predictions))

    def _run_stage(self, stage: Stage) -> None:
        session = self.session
        newest = self.group.on_main(lambda: session.checkpoints.newest(stage.name, self.say))
        resumed = Checkpoint.read(newest) if newest else None
        if stage.parent is None or not stage.keeps_backbone:
            session.forget_features()
        if resumed and resumed.progress.scores is not None:
            session.log.set_epochs(stage.name, resumed.progress.epochs)
            return
        session.stop_if_asked()
        checkpoint = self._act(stage) if stage.action else self._train(stage, resumed)
        self.group.on_main(lambda: session.checkpoints.save(stage.name, checkpoint))
        if scores := checkpoint.progress.scores:
            split = session.shard_set.scored_split
            self.say(f"{stage.name} ended: {split} top-1 {scores['top1']:.2f}, balanced {scores['balanced_top1']:.2f}")

    def _act(self, stage: Stage) -> Checkpoint:
        assert stage.action is not None
        started = time.monotonic()
        network = self.session.starting_network(stage).eval()
        stage.action.run(self.session, stage, network)
        progress = Progress(scores=self._score(stage, network), seconds=time.monotonic() - started)
        no_draws = np.zeros((1, len(self.session.counts)), np.int32)
        return Checkpoint(network.architecture, network.state_dict(), {}, no_draws, progress)

    def _train(self, stage: Stage, resumed: Checkpoint | None) -> Checkpoint:
        if resumed:
            self.say(f"Resuming {stage.name} at step {resumed.progress.step}.")
        if self.shared:
            resumed = self._furthest_shared(stage, resumed, self.shared)
        training = Training(self.session, stage, resumed, self.shared)
        try:
            training.run()
            checkpoint = training.checkpoint()
            checkpoint.progress.scores = self._score(stage, training.network)
        except Stopped:
            training.save()
            self.say(f"Saved {stage.name} at step {training.progress.step}.")
            raise
        return checkpoint

    def _furthest_shared(self, stage: Stage, own: Checkpoint | None, shared: SharedEpochs) -> Checkpoint | None:
        steps_per_epoch = stage.sampler.length(self.session.counts) // self.session.config.batch_size
        theirs = self.group.on_main(lambda: shared.furthest(stage, steps_per_epoch))
        if theirs is None or (own and own.progress.step >= theirs.progress.step):
            return own
        self.say(f"{stage.name}: {len(theirs.progress.epochs)} epochs are taken from a run that has them in common.")
        return theirs

    def _score(self, stage: Stage, network: Network) -> Settings:
        if not stage.task.predicts_classes:
            return {}
        self._predictions[stage.name] = self.session.predictions(stage, network, self.session.shard_set.scored_split)
        return accuracies(self._predictions[stage.name], self.session.config.groups)

    def _announce(self) -> None:
        session, group, config = self.session, self.group, self.session.config
        stages = ", ".join(
            f"{stage.name} ({stage.epochs})" if stage.epochs else stage.name for stage in session.recipe.stages
        )
        self.say(
            f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
            f"{len(session.train):,} images of {len(session.counts):,} classes. Stages (epochs): {stages}."
        )
        self.say(
            f"Batch {config.batch_size} over {group.size} {group.device.type} process(es), "
            f"{group.backend}, {group.precision(config)}."
        )
        for warning in warnings(session.recipe.stages, session.counts):
            self.say(f"warning: {warning}")
        if session.shard_set.scored_split == "train":
            self.say("warning: The set has no val or test split, so the results are on the training images.")


@contextmanager
def advising_on_memory(recipe: Recipe, processes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        accumulate, own = recipe.config.accumulate, recipe.config.batch_size // processes
        units = own // (2 if any(stage.mixing.pairs_images for stage in recipe.stages) else 1)
        larger = next((count for count in range(accumulate + 1, units + 1) if units % count == 0), None)
        way_out = f"Run the same command with accumulate={larger}" if larger else "Use a smaller model or image_size"
        raise UserError(f"Out of memory with {own // accumulate} images at a time. {way_out}.") from None
