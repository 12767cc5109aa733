"""A recipe from its first unfinished stage to its results."""

import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.actions.action import ActionContext
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests
from longtail.trainer.engine.failures import explaining_failures
from longtail.trainer.engine.finishing import write_results
from longtail.trainer.engine.scoring import has_current_results, scored_on, scored_split, stage_predictions
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.shipping import ship_model
from longtail.trainer.engine.starting import kept_labels, starting_network
from longtail.trainer.engine.training import SharedEpochs, Training
from longtail.trainer.evaluation.scores import Predictions, accuracies
from longtail.trainer.model.files import MODEL, load_model
from longtail.trainer.model.network import Network
from longtail.trainer.plan.seeds import Purpose
from longtail.trainer.recipe.checks import check_division, warnings
from longtail.trainer.recipe.resolve import Recipe
from longtail.trainer.recipe.stages import ActionStage, Stage, TrainingStage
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
        is_current = group.on_main(
            lambda: (folder / MODEL).exists() and has_current_results(folder, recipe.config, shard_set)
        )
        if not is_current:
            session = Session(recipe, shard_set, group, folder, stop)
            with closing(session.log), explaining_failures(recipe, group.size):
                Engine(session, shared).run()
        return group.on_main(lambda: read_results(folder))


class Engine:
    def __init__(self, session: Session, shared: SharedEpochs | None) -> None:
        self.session, self.group, self.say, self.shared = session, session.group, session.log.say, shared
        self.split = scored_split(session.config, session.data.shard_set)
        self._predictions: dict[str, Predictions] = {}

    def run(self) -> None:
        session, group, last = self.session, self.group, self.session.recipe.stages[-1]
        model = session.folder / MODEL
        # A finished run's model stays as it is: only its scores are out of date, and its checkpoints may be gone.
        is_trained = group.on_main(lambda: model.exists() and (session.folder / RESULTS).exists())
        self._announce()
        try:
            if is_trained:
                self.say(f"The images or groups to score have changed, so the model is scored again on {self.split}.")
            for stage in session.recipe.stages:
                if not is_trained or group.on_main(session.checkpoints.end_of(stage.name).exists):
                    self._run_stage(stage)
            network = load_model(model)[0] if is_trained else session.checkpoints.read_end(last.name).network()
            network = group.place(network, session.config)
            predictions = self._predictions.get(last.name) or stage_predictions(session, last, network, self.split)
            if not is_trained:
                ship_model(session, network)
        except Stopped:
            self.say("Stopped. The same command continues the run.")
            raise
        group.on_main(lambda: write_results(session, network, predictions))

    def _run_stage(self, stage: Stage) -> None:
        session = self.session
        newest = self.group.on_main(lambda: session.checkpoints.newest(stage.name, self.say))
        checkpoint = Checkpoint.read(newest) if newest else None
        if checkpoint and checkpoint.progress.scores is not None:
            session.log.set_epochs(stage.name, checkpoint.progress.epochs)
            if checkpoint.progress.scored_on == scored_on(session):
                return
            self._score(stage, self.group.place(checkpoint.network(), session.config), checkpoint.progress)
        else:
            session.stop_if_asked()
            checkpoint = self._train(stage, checkpoint) if isinstance(stage, TrainingStage) else self._act(stage)
        self.group.on_main(lambda: session.checkpoints.save(stage.name, checkpoint))
        if scores := checkpoint.progress.scores:
            self.say(
                f"{stage.name} ended: {self.split} top-1 {scores['top1']:.2f}, balanced {scores['balanced_top1']:.2f}"
            )

    def _act(self, stage: Stage) -> Checkpoint:
        assert isinstance(stage, ActionStage)
        session, data, started = self.session, self.session.data, time.monotonic()
        network = starting_network(session, stage).eval()
        context = ActionContext(
            stage=stage.name,
            config=session.config,
            folder=session.folder,
            group=self.group,
            images=data.train,
            pool=data.pool(),
            class_ids=data.class_ids,
            class_names=data.class_names,
            kept_labels=kept_labels(session, stage),
            batch_size=session.evaluator.batch_size,
            generated=data.generated(stage),
            features=session.training_features,
            random=partial(session.random, stage, Purpose.GENERATION),
            say=self.say,
            stop_if_asked=session.stop_if_asked,
        )
        stage.action.run(context, network)
        progress = Progress()
        self._score(stage, network, progress)
        progress.seconds = time.monotonic() - started
        session.log.set_epochs(stage.name, [])
        no_draws = np.zeros((1, len(data.counts)), np.int32)
        return Checkpoint(network.architecture, network.state_dict(), {}, no_draws, progress)

    def _train(self, stage: TrainingStage, resumed: Checkpoint | None) -> Checkpoint:
        if resumed:
            self.say(f"Resuming {stage.name} at step {resumed.progress.step}.")
        if self.shared:
            resumed = self._furthest_shared(stage, resumed, self.shared)
        training = Training(self.session, stage, resumed, self.shared)
        try:
            training.run()
            checkpoint = training.checkpoint()
            with training.averaged():
                self._score(stage, training.network, checkpoint.progress)
        except Stopped:
            training.save()
            self.say(f"Saved {stage.name} at step {training.progress.step}.")
            raise
        return checkpoint

    def _furthest_shared(self, stage: TrainingStage, own: Checkpoint | None, shared: SharedEpochs) -> Checkpoint | None:
        steps_per_epoch = stage.sampler.length(self.session.data.counts) // self.session.config.batch_size
        theirs = self.group.on_main(lambda: shared.furthest(stage, steps_per_epoch))
        if theirs is None or (own and own.progress.step >= theirs.progress.step):
            return own
        self.say(f"{stage.name}: {len(theirs.progress.epochs)} epochs are taken from a run that has them in common.")
        return theirs

    def _score(self, stage: Stage, network: Network, progress: Progress) -> None:
        scores: Settings = {}
        if stage.task.predicts_classes:
            self._predictions[stage.name] = stage_predictions(self.session, stage, network, self.split)
            scores = accuracies(self._predictions[stage.name], self.session.config.groups)
        progress.scores, progress.scored_on = scores, scored_on(self.session)

    def _announce(self) -> None:
        session, group, config = self.session, self.group, self.session.config
        stages = ", ".join(
            f"{stage.name} ({stage.epochs})" if stage.epochs else stage.name for stage in session.recipe.stages
        )
        self.say(
            f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
            f"{len(session.data.train):,} images of {len(session.data.counts):,} classes. Stages (epochs): {stages}."
        )
        self.say(
            f"Batch {config.batch_size} over {group.size} {group.device.type} process(es), "
            f"{group.backend}, {group.precision(config)}."
        )
        for warning in warnings(session.recipe.stages, session.data.counts):
            self.say(f"warning: {warning}")
        if self.split == "train":
            self.say("warning: The set has no val or test split, so the results are on the training images.")
