"""Running each stage from its latest checkpoint, and scoring the network at its end."""

import time
from functools import partial

from longtail.common.files import digest
from longtail.data_prep.dataset.taxonomy import Taxonomy
from longtail.trainer.checkpoint.manager import Checkpoint, Draws, Progress
from longtail.trainer.config.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import stage_generator
from longtail.trainer.engine.trainer import SharedEpochs, Trainer
from longtail.trainer.evaluation.pooling import Grouping, grouping_to_report
from longtail.trainer.evaluation.predictions import Predictions
from longtail.trainer.evaluation.scores import accuracies
from longtail.trainer.model.metadata import ValFit
from longtail.trainer.model.network import Network
from longtail.trainer.plan.seeds import Purpose
from longtail.trainer.posthoc.action import ActionContext
from longtail.trainer.report.formatting import score_line
from longtail.trainer.workflow.final_model import CheckpointDescriber, model_metadata
from longtail.trainer.workflow.trained_images import held_out


class StageRunner:
    """Runs a recipe's stages in order. All methods are collective: call them on all ranks.

    Args:
        shared: In a comparison, the store through which runs share their identical early epochs.
        scores_stages: Whether to score the network at the end of each stage.

    Attributes:
        predictions: The predictions of the stages that this runner has scored, by stage name.
    """

    def __init__(self, session: Session, shared: SharedEpochs | None = None, scores_stages: bool = True) -> None:
        self.session, self.group, self.say, self.shared = session, session.group, session.log.say, shared
        self.split, self.scores_stages = session.scored_split, scores_stages
        # A hash of what the stages are scored on. Stored scores with another hash are out of date.
        self._scored_on = ""
        if scores_stages:
            manifest, groups = session.data.shard_set.manifest, session.config.groups.model_dump()
            self._scored_on = digest([self.split, manifest.splits[self.split].fingerprint, manifest.dataset, groups])
        self.predictions: dict[str, Predictions] = {}

    def run_all(self) -> None:
        for stage in self.session.recipe.stages:
            self.run(stage)

    def last_network(self) -> Network:
        checkpoint = self.session.checkpoints.load_stage_end(self.session.recipe.stages[-1].name)
        return self.group.place(checkpoint.network(), self.session.config)

    def run(self, stage: Stage) -> None:
        """Run or resume a stage until it ends. If it has already ended, just score it again if its scores are stale."""
        session = self.session
        describe = CheckpointDescriber(session.recipe, session.data, stage, session.folder)
        newest = self.group.on_main(lambda: session.checkpoints.find_latest(stage.name, self.say))
        checkpoint = Checkpoint.load(newest) if newest else None
        if checkpoint and checkpoint.progress.scores is not None:
            session.log.set_epochs(stage.name, checkpoint.progress.epochs)
            if checkpoint.progress.scored_on == self._scored_on:
                return
            self._score(stage, self.group.place(checkpoint.network(), session.config), checkpoint.progress)
        else:
            session.stop_if_asked()
            if isinstance(stage, TrainingStage):
                checkpoint = self._train(stage, checkpoint, describe)
            else:
                checkpoint = self._run_action(stage)
        self.group.on_main(lambda: session.checkpoints.save(stage.name, describe(checkpoint)))
        if scores := checkpoint.progress.scores:
            self.say(f"{stage.name} ended: {self.split} {score_line(scores)}")

    def predict_model(self, network: Network, fit: ValFit | None, known: Predictions | None = None) -> Predictions:
        """Predict the scored split with the run's model, with its calibration, the taxonomy and the set's groups.

        The last stage's `known` predictions serve if none of these would change them.
        """
        session, stage = self.session, self.session.recipe.stages[-1]
        selection = held_out(session.recipe, session.data, session.evaluator, stage, self.split)
        groups = session.data.shard_set.split(self.split).groups()
        grouping, taxonomy = grouping_to_report(groups, selection.rows, selection.labels), session.recipe.taxonomy
        if known and not (fit or taxonomy or grouping):
            return known
        return self.predict(stage, network, self.split, fit, taxonomy, grouping)

    def predict(
        self,
        stage: Stage,
        network: Network,
        split: str,
        fit: ValFit | None = None,
        taxonomy: Taxonomy | None = None,
        grouping: Grouping | None = None,
        is_interim: bool = False,
    ) -> Predictions:
        """Predict the images of `split`, except those that the stage's network was trained on.

        The scored split is predicted in float32, as an exported model would be. The run's faster precision is used for
        other splits, for a first stage that only initialises the head, and with `is_interim`.
        """
        session = self.session
        only_initialises = (
            isinstance(stage, ActionStage) and stage.parent is None and stage is not session.recipe.stages[-1]
        )
        return session.evaluator.predictions(
            network,
            model_metadata(session.recipe, session.data, stage, network.architecture, fit).model_copy(
                update={"taxonomy": taxonomy}
            ),
            session.data.loader(split),
            held_out(session.recipe, session.data, session.evaluator, stage, split),
            exact=split == session.scored_split and not only_initialises and not is_interim,
            frozen=stage.uses_cached_features,
            grouping=grouping,
        )

    def _run_action(self, stage: Stage) -> Checkpoint:
        assert isinstance(stage, ActionStage)
        session, data, started = self.session, self.session.data, time.monotonic()
        cpu_started = time.process_time()
        session.report_position(stage.name)
        network = session.networks.starting_network(stage).eval()
        context = ActionContext(
            stage=stage.name,
            config=session.config,
            folder=session.folder,
            group=self.group,
            shard_set=data.shard_set,
            images=data.train,
            pool=data.pool(),
            exact_rows=data.exact_rows,
            class_ids=data.class_ids,
            class_names=data.class_names,
            is_warm_start=stage.start is not None,
            batch_size=session.evaluator.batch_size,
            generated=data.generated(stage),
            features=session.training_features,
            random=partial(stage_generator, session.config.seed, stage, Purpose.GENERATION),
            say=self.say,
            stop_if_asked=session.stop_if_asked,
        )
        with self.group.watchdog.long_work():
            stage.action.run(context, network)
        progress = Progress()
        self._score(stage, network, progress)
        progress.seconds, progress.cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
        session.log.set_epochs(stage.name, [])
        no_draws = Draws.none(len(data.counts))
        return Checkpoint(network.architecture, network.state_dict(), {}, no_draws, progress)

    def _train(self, stage: TrainingStage, resumed: Checkpoint | None, describe: CheckpointDescriber) -> Checkpoint:
        if resumed:
            self.say(f"Resuming {stage.name} at step {resumed.progress.step}.")
        if self.shared:
            resumed = self._furthest_shared(stage, resumed, self.shared)
        has_val = "val" in self.session.data.shard_set and stage.is_scored
        on_val: Predictions | None = None

        def validate(network: Network) -> Settings:
            nonlocal on_val
            # Cached features are computed only once, so a second precision would only add work.
            is_interim = trainer.progress.step < trainer.plan.total_steps and not stage.uses_cached_features
            on_val = self.predict(stage, network, "val", is_interim=is_interim)
            return accuracies(on_val, self.session.config.groups)

        trainer = Trainer(self.session, stage, resumed, self.shared, validate if has_val else None, describe)
        try:
            trainer.run()
            checkpoint = trainer.checkpoint()
            with trainer.averaged_weights():
                # Reuse the last epoch's val predictions if val is the scored split, unless a callback may have changed
                # the network since then.
                known = on_val if self.split == "val" and not stage.callback else None
                self._score(stage, trainer.network, checkpoint.progress, known)
        except Stopped:
            trainer.save()
            self.say(f"Saved {stage.name} at step {trainer.progress.step}.")
            raise
        return checkpoint

    def _furthest_shared(self, stage: TrainingStage, own: Checkpoint | None, shared: SharedEpochs) -> Checkpoint | None:
        """Return the checkpoint to resume from: `own`, or a later one from a run that has the same early epochs."""
        steps_per_epoch = stage.steps_per_epoch(self.session.data.counts, self.session.config.batch_size)
        theirs = self.group.on_main(lambda: shared.furthest(stage, steps_per_epoch))
        if theirs is None or (own and own.progress.step >= theirs.progress.step):
            return own
        self.say(f"{stage.name}: {len(theirs.progress.epochs)} epochs are taken from a run that has them in common.")
        return theirs

    def _score(self, stage: Stage, network: Network, progress: Progress, known: Predictions | None = None) -> None:
        scores: Settings = {}
        if self.scores_stages and stage.is_scored:
            self.predictions[stage.name] = known or self.predict(stage, network, self.split)
            scores = accuracies(self.predictions[stage.name], self.session.config.groups)
        progress.scores, progress.scored_on = scores, self._scored_on
