"""What the stages of one run share: its data, its processes and its folder."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longtail.data_prep.shard_set import ImageStore, ShardSet
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import Stopped, StopRequests
from longtail.trainer.evaluation.inference import Batches, infer
from longtail.trainer.evaluation.scores import Predictions, Scorer
from longtail.trainer.load.generated import GeneratedImages
from longtail.trainer.load.loader import Loader
from longtail.trainer.load.transfer import to_device
from longtail.trainer.model.backbones import build_backbone
from longtail.trainer.model.files import ModelMetadata, load_model
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.objective.objective import Objective
from longtail.trainer.plan.samplers import Pool
from longtail.trainer.plan.seeds import Purpose, generator, seed_torch
from longtail.trainer.recipe.resolve import Recipe
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.run.checkpoints import Checkpoint, Checkpoints
from longtail.trainer.run.log import RunLog

MIN_EVALUATION_BATCH = 32


class Session:
    def __init__(
        self, recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, folder: Path, stop: StopRequests
    ) -> None:
        self.recipe, self.config, self.counts = recipe, recipe.config, recipe.counts
        self.shard_set, self.group, self.folder, self.stop = shard_set, group, folder, stop
        self.train = shard_set.split("train")
        # Training knows only the classes that have images. These are their ids.
        self.class_ids = np.flatnonzero(self.train.record.counts)
        self.checkpoints = Checkpoints(folder / "checkpoints", [stage.name for stage in recipe.stages])
        self.log = RunLog(folder, recipe.config, group.is_main)
        self.evaluation_batch = max(MIN_EVALUATION_BATCH, group.micro_batch(recipe.config))
        self._loaders: dict[str, Loader] = {}
        self._features: dict[str, Tensor] = {}

    def generated(self, stage: Stage) -> GeneratedImages:
        return GeneratedImages(self.folder / "generated" / stage.name)

    def loader(self, split: str, generated: Stage | None = None) -> Loader:
        name = f"{split}+{generated.name}" if generated else split
        if name not in self._loaders:
            store: ImageStore = self.shard_set.split(split)
            config = self.config
            self._loaders[name] = Loader(
                store.joined(self.generated(generated).store()) if generated else store,
                config.image_size,
                config.preprocessing,
                self.group.device,
                self.group.workers(config),
                config.overlap_copies,
                config.gpu_decode,
            )
        return self._loaders[name]

    def pool(self, generated: Stage | None = None) -> Pool:
        return Pool(np.searchsorted(self.class_ids, self.loader("train", generated).store.labels), self.counts)

    def random(self, stage: Stage, purpose: Purpose, position: int = 0) -> np.random.Generator:
        return generator(self.config.seed, stage.stream, stage.epochs_before, purpose, position)

    def end_of(self, stage: Stage) -> Checkpoint:
        return Checkpoint.read(self.checkpoints.end_of(stage.name))

    def starting_network(self, stage: Stage) -> Network:
        """Always from a checkpoint, so that a resumed run and an unbroken one take the same path."""
        config, device = self.config, self.group.device
        previous = self.end_of(stage.parent).network() if stage.parent else None
        if previous and not stage.new_head:
            return self.group.place(previous, config)
        seed_torch(self.random(stage, Purpose.BACKBONE), device)
        backbone = (
            previous.backbone
            if previous
            else build_backbone(config.model, config.norm, config.image_size, config.pretrained)
        )
        seed_torch(self.random(stage, Purpose.HEAD), device)
        outputs = len(stage.task.counts(self.counts))
        head = stage.head.build(backbone, outputs, previous.head if previous else None)
        if (bias := stage.loss.initial_bias(outputs)) is not None and hasattr(head, "bias"):
            head.get_parameter("bias").data.fill_(bias)
        shape = config.model_dump(include={"model", "norm", "image_size", "preprocessing"})
        architecture = Architecture(**shape, head=stage.head.model_dump(mode="json"), outputs=outputs)
        return self.group.place(Network(architecture, backbone, head), config)

    def teacher(self, stage: Stage) -> Network | None:
        if stage.teacher is None:
            return None
        network = (
            load_model(stage.teacher)[0] if isinstance(stage.teacher, Path) else self.end_of(stage.teacher).network()
        )
        return self.group.place(network, self.config).requires_grad_(False)

    def objective(self, stage: Stage, teacher: Network | None) -> Objective:
        counts = torch.tensor(stage.task.counts(self.counts), dtype=torch.float32, device=self.group.device)
        return Objective(counts, stage.loss, stage.mixing, stage.task, stage.distill, teacher)

    def metadata(self, stage: Stage, architecture: Architecture) -> ModelMetadata:
        prior = np.zeros(len(self.shard_set.classes))
        prior[self.class_ids] = stage.prior(self.counts)
        record = self.train.record
        return ModelMetadata(
            architecture=architecture,
            classes=self.shard_set.classes,
            train_counts=record.counts,
            prior=prior.tolist(),
            short_side=record.short_side,
        )

    def stop_if_asked(self, or_tell: bool = False) -> bool:
        """Raise `Stopped` in all processes if any was asked to. Otherwise return whether any had `or_tell`."""
        stop, told = self.group.sum(np.array([self.stop.pending(self.group.is_main), or_tell], np.int64))
        if stop:
            raise Stopped
        return bool(told)

    def features(self, network: Network, split: str) -> Tensor:
        """The backbone's features of a split, computed once for as long as the backbone stays as it is."""
        if split not in self._features:
            features = self._infer(
                network, split, self.loader(split).evaluation, lambda images: network(images).features
            )
            self._features[split] = features.to(self.group.device)
        return self._features[split]

    def forget_features(self) -> None:
        self._features.clear()

    def predictions(self, stage: Stage, network: Network, split: str) -> Predictions:
        self.group.broadcast_buffers(network)
        batches: Batches = self.loader(split).evaluation
        if stage.cache_features or (stage.action and stage.action.uses_features):
            features = self.features(network, split)

            def batches(requests: Iterable[np.ndarray]) -> Generator[Tensor]:
                yield from (features[to_device(rows, features.device)] for rows in requests)

        scorer = Scorer(self.metadata(stage, network.architecture), self.group.device)
        rows = self._infer(network, split, batches, lambda inputs: scorer.summarise(network(inputs).logits))
        return scorer.predictions(rows, self.shard_set.split(split).labels)

    def _infer(self, network: Network, split: str, batches: Batches, compute: Callable[[Tensor], Tensor]) -> Tensor:
        network.eval()
        count = len(self.shard_set.split(split))
        autocast = network.autocast
        if split == self.shard_set.scored_split:  # in float32, as `predict` and exported models run
            network.autocast = None
        try:
            return infer(batches, count, compute, self.evaluation_batch, self.group, self.stop_if_asked)
        finally:
            network.autocast = autocast
